"""Row scores against dense references, and what the samples built on them promise."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
import scipy.sparse
from jax.test_util import check_grads
from numpy.testing import assert_allclose

import sketchjax as sj
from sketchjax.losses import L1, Huber, Tukey

rng = np.random.default_rng(0)
A = rng.standard_t(2, (500, 5)) * (rng.random((500, 5)) < 0.5)
b = A.sum(1) + rng.standard_normal(500)


def leverage(A):
    return (scipy.linalg.orth(A) ** 2).sum(1)


@pytest.mark.parametrize("form", [np.asarray, scipy.sparse.csr_array])
@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float64, 1e-10), (np.float32, 1e-4)])
def test_leverage_ignores_units_and_collinear_columns(key, form, dtype, tolerance):
    awkward = np.c_[A * [1e-12, 1, 1e12, 1, 1], A[:, 1] + A[:, 3], np.zeros(500)]
    scores = sj.leverage_scores(key, form(awkward.astype(dtype)))
    assert scores.dtype == dtype
    assert_allclose(scores, leverage(A), atol=tolerance)


def test_leverage_over_several_blocks_of_an_ill_conditioned_matrix(key):
    tall = rng.standard_t(2, (70_001, 6))
    mixed = tall @ scipy.linalg.hilbert(6)
    assert_allclose(sj.leverage_scores(key, mixed), leverage(tall), rtol=1e-6)


def test_float64_timestamps_keep_their_digits_while_x64_is_off(key, x64_off):
    times = np.r_[np.arange(499) % 7, 60]  # all equal in float32
    centred = np.c_[np.ones(500), times, A]
    stamped = centred + 1.7e9 * np.eye(7)[1]
    assert_allclose(sj.leverage_scores(key, stamped), leverage(centred), atol=1e-6)
    assert 499 in sj.leverage_sample(key, 40, stamped).indices


def test_leverage_derivatives(key):
    small = jnp.asarray(rng.standard_normal((9, 3)))
    check_grads(jax.jit(lambda A: sj.leverage_scores(key, A)), (small,), order=1)


@pytest.mark.parametrize("p", [1.0, 3.0])
def test_lewis_weights_are_a_fixed_point_that_sums_to_the_rank(key, p):
    weights = np.asarray(sj.lewis_weights(key, np.c_[A, A[:, 0]], p))
    assert_allclose(weights.sum(), 5)
    live = A.any(1)
    assert not weights[~live].any()
    scaled = weights[live, None] ** (0.5 - 1 / p) * A[live]
    assert_allclose(weights[live], leverage(scaled), rtol=3e-3)


@pytest.mark.parametrize(
    "sampler",
    [
        lambda key: sj.uniform_sample(key, 30, 500),
        lambda key: sj.leverage_sample(key, 30, A),
        lambda key: sj.lewis_sample(key, 30, scipy.sparse.csr_array(A)),
        lambda key: sj.sensitivity_sample(key, 30, A, b, Tukey()),
        lambda key: sj.residual_sample(key, 30, A, np.eye(5, 2), L1()),
    ],
    ids=["uniform", "leverage", "lewis", "sensitivity", "residual"],
)
def test_samples_estimate_the_cost_without_bias(key, sampler):
    costs = Huber()(b)

    def estimate(key):
        S = sampler(key)
        return S.weights @ (S @ costs)

    estimates = jax.lax.map(estimate, jax.random.split(key, 2000))
    # Four standard errors: a false alarm for one seed in 15,000.
    assert abs(estimates.mean() - costs.sum()) < 4 * estimates.std() / 2000**0.5


def awkward_problem(dtype):
    """Rows 0 to 9 alone carry a feature each. Row 10 hides rows 11 to 110."""
    rng = np.random.default_rng(1)
    A = np.c_[np.eye(40_000, 11), rng.standard_normal((40_000, 9))]
    A[10, 10], A[11:111, 10] = 1e4, 1
    b = A[:, 11:].sum(1) + rng.standard_t(2, 40_000)
    return A.astype(dtype), b.astype(dtype), np.ones(40_000, dtype)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_sensitivity_sample(key, dtype):
    A, b, weights = awkward_problem(dtype)

    def sample(A, b, weights):
        return sj.sensitivity_sample(key, 600, A, b, Tukey(), weights=weights, intercept=True)

    S = sample(A, b, weights)
    assert S.weights.dtype == dtype
    assert set(range(11)) <= set(S.indices.tolist())
    assert ((S.indices > 10) & (S.indices < 111)).sum() >= 6  # uniform draws would give 1.5

    moved = sample(
        (A + 4096) * np.geomspace(2.0**-38, 2.0**38, 20).astype(dtype), b + 4096, weights
    )
    assert set(range(11)) <= set(moved.indices.tolist())
    assert_allclose(np.median(moved.weights), np.median(S.weights), rtol=0.02)

    weights[::2], weights[1::2], A[::2], b[::2] = 0, 3, np.nan, np.inf
    S = sample(A, b, weights)
    assert (S.indices % 2 == 1).all()
    assert_allclose(S.weights.sum(), 60_000, rtol=0.1)

    spoiled = np.r_[1, weights[1:]].astype(dtype)
    with pytest.raises(ValueError, match="NaN or infinity in A, b or weights"):
        sample(A, b, spoiled)
    if dtype == np.float32:
        traced = jax.jit(sample)
        for bad in (-weights, 0 * weights, spoiled):
            assert np.isnan(traced(A, b, bad).weights).all()


@pytest.mark.slow
def test_excess_cost_falls_with_the_sample_size(key):
    A, b, _ = awkward_problem(np.float64)
    A, loss = np.delete(A, 10, 1), Huber()

    def cost(rows, weights):
        small, x = A[rows], np.zeros(19)
        for _ in range(15):
            scaled = small.T * (weights / np.maximum(np.abs(b[rows] - small @ x), 1.345))
            x = np.linalg.solve(scaled @ small, scaled @ b[rows])
        sizes = np.abs(b - A @ x)
        return np.where(sizes < 1.345, sizes**2 / 2, 1.345 * (sizes - 1.345 / 2)).sum()

    best = cost(slice(None), 1.0)
    for m in (400, 6400):
        S = sj.sensitivity_sample(key, m, scipy.sparse.csr_array(A), b, loss)
        assert cost(np.asarray(S.indices), np.asarray(S.weights)) / best - 1 < 2 * 19 / m


def test_residual_sample_follows_the_distances(key):
    basis = np.array([[2.0, 4.0], [0, 0], [0, 0], [0, 0], [0, 0]])
    costs = np.asarray(Huber()(np.linalg.norm(A[:, 1:], axis=1)))
    S = sj.residual_sample(key, 100, A, basis, Huber())
    chances = 31 / 32 * costs / costs.sum() + 1 / 32 / 500
    assert_allclose(S.weights, 1 / (100 * chances[S.indices]), rtol=1e-4)
    assert_allclose(sj.residual_sample(key, 100, 0 * A, basis, Huber()).weights, 5, rtol=1e-4)


def test_uniform_rows_are_distinct(key):
    assert len(set(sj.uniform_sample(key, 90, 101).indices.tolist())) == 90
    assert sj.uniform_sample(key, 100, 2**31 - 1).indices.min() >= 0


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda key: sj.leverage_sample(key, 0, A), "m must"),
        (lambda key: sj.RowSample([0, 5], [1.0, 1.0], 5), "indices must"),
        (lambda key: sj.leverage_scores(key, np.full((500, 7), np.inf)), "NaN or infinity in A"),
        (lambda key: sj.lewis_weights(key, A, 4), "p must"),
        (lambda key: sj.sensitivity_sample(key, 5, A, b[1:], L1()), "b must"),
        (lambda key: sj.sensitivity_sample(key, 5, A, b, L1), "loss must"),
        (lambda key: sj.sensitivity_sample(key, 5, A, b, L1(), weights=b), "not negative"),
        (lambda key: sj.residual_sample(key, 5, A, np.eye(4), L1()), "basis must"),
    ],
)
def test_bad_arguments_are_named(key, call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call(key)
