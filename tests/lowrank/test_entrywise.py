import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
import scipy.sparse
from numpy.testing import assert_allclose
from scipy.optimize import linprog
from sklearn.datasets import load_digits

import sketchjax as sj
from benchmarks.suites.lowrank import huber_blocks
from sketchjax.losses import L0, L2, Huber, Lp, Quantile, Tukey

N, D, RANK = 700, 120, 10


def corrupted(rng, n=N, d=D, rank=RANK, size=30.0):
    clean = rng.normal(size=(n, rank)) @ rng.normal(size=(rank, d))
    errors = (
        (rng.random((n, d)) < 0.1) * rng.choice([-size, size], (n, d)) * rng.uniform(0.1, 1, (n, d))
    )
    return clean + errors, clean


def relative_error(fit, clean):
    return np.linalg.norm(np.asarray(fit.reconstruct(), float) - clean) / np.linalg.norm(clean)


def l1_regression_cost(basis, target):
    """By the dual linear program."""
    return -linprog(-target, A_eq=basis.T, b_eq=np.zeros(basis.shape[1]), bounds=(-1, 1)).fun


@pytest.mark.parametrize(("size", "unit"), [(3, 1), (1e6, 1), (30, 1e20), (30, 1e-20)])
def test_recovers_rank_ten_from_gross_errors(key, rng, size, unit):
    A, clean = corrupted(rng, size=size)
    fit = jax.device_get(sj.robust_low_rank(key, (unit * A).astype(np.float32), RANK))
    assert fit.status == sj.Status.CONVERGED and relative_error(fit, unit * clean) < 1e-5
    assert_allclose(fit.objective / unit, np.abs(A - clean).sum(), rtol=1e-4)
    assert_allclose(fit.right @ fit.right.T, np.eye(RANK), atol=1e-5)

    new = rng.normal(size=(20, N)) @ clean / N**0.5
    spoiled = rng.random(new.shape) < 0.1
    left = np.asarray(fit.transform(unit * (new + size * spoiled)))
    assert_allclose(left @ fit.right / unit, new, atol=1e-3)
    assert np.array_equal(fit.outliers(unit * (new + size * spoiled)), spoiled)


def test_low_rank_and_zero_come_back_exactly(key, with_spectrum):
    for values in (np.ones(RANK), 0.5 ** np.arange(RANK), np.ones(2), np.zeros(1)):
        A = with_spectrum(N, D, values).astype(np.float32)
        fit = sj.robust_low_rank(key, A, RANK)
        assert fit.converged and np.abs(fit.reconstruct() - A).max() <= 1e-5 * np.abs(A).max()


@pytest.mark.parametrize(
    ("method", "loss"), [("sketch", Lp(1.5)), ("columns", Lp(3.0)), ("enumerate", Lp(0.5))]
)
@pytest.mark.slow
def test_each_algorithm_alone_is_exact_at_low_rank(key, with_spectrum, method, loss):
    shape = (5, 4) if method == "enumerate" else (30, 50)
    for values in ([2, 1], [1e20, 1e19], [1e-20], [0]):
        A = with_spectrum(*shape, np.array(values)).astype(np.float32)
        fit = sj.robust_low_rank(key, A, 2, loss, method=method, refine=False)
        assert np.abs(fit.reconstruct() - A).max() <= 1e-4 * np.abs(A).max()


@pytest.mark.slow
def test_small_problems_against_linear_programs(key, rng):
    """At rank d − 1, the optimum regresses one column on the others."""
    A = rng.standard_t(2, size=(15, 3))
    best = min(l1_regression_cost(np.delete(A, j, 1), A[:, j]) for j in range(3))
    assert best <= sj.robust_low_rank(key, A, 2, method="enumerate").objective <= 1.01 * best

    A = corrupted(rng, 15, 7, 2)[0]
    subsets = itertools.combinations(range(7), 2)
    best = min(
        sum(l1_regression_cost(A[:, subset], column) for column in A.T) for subset in subsets
    )
    fit = sj.robust_low_rank(key, A, 2, method="columns", refine=False)
    assert_allclose(fit.objective, best, rtol=2e-3)


def test_l1_beats_the_svd_on_two_spikes_and_two_blocks(key):
    n = 30
    A = scipy.linalg.block_diag(n**2.1, n**1.6, np.ones((n, n)), np.ones((n, n)))
    U, s, Vt = np.linalg.svd(A)
    assert np.abs(A - U[:, :3] * s[:3] @ Vt[:3]).sum() >= n**2 * 0.999
    assert sj.robust_low_rank(key, A, 3).objective < 1.001 * n**1.6
    assert sj.robust_low_rank(key, A, 3, refine=False).objective < n**2 / 2


def test_huber_beats_the_svd_and_the_published_cost_on_blocks(key):
    A, loss = huber_blocks(200, 12), Huber(1.0)
    fit = sj.robust_low_rank(key, scipy.sparse.csr_array(A), 12, loss, scale=1.0)
    U, s, Vt = np.linalg.svd(A)
    assert_allclose(fit.objective, loss(A - fit.reconstruct()).sum())
    assert fit.objective < 1510 < loss(A - U[:, :12] * s[:12] @ Vt[:12]).sum()


def test_missing_entries_of_a_wide_matrix_in_several_blocks(key, rng, monkeypatch):
    monkeypatch.setattr("sketchjax.core.tuning._CPU_BLOCK_BYTES", 1 << 18)
    A, clean = corrupted(rng, 150, 601, 3)
    A += 0.01 * rng.normal(size=A.shape)
    seen = rng.random(A.shape) < 0.6
    A[~seen] = np.nan
    fit = sj.robust_low_rank(key, A, 3, Tukey(), weights=seen)
    assert relative_error(fit, clean) < 0.003
    assert_allclose(fit.scale, np.nanmedian(np.abs(A - fit.reconstruct())) / 0.67449, rtol=0.02)
    for weights, match in [
        (np.ones(A.shape), "NaN or inf"),
        (-1 * seen, "not negative"),
        (0 * seen, "nothing to fit"),
    ]:
        with pytest.raises(ValueError, match=match):
            sj.robust_low_rank(key, A, 3, Tukey(), weights=weights)


def test_digits_with_corrupted_pixels(key, rng):
    clean = load_digits().data[:300]
    A = np.where(rng.random(clean.shape) < 0.05, 64, clean).astype(np.float32)
    fit = sj.robust_low_rank(key, A, RANK, tol=0.01)
    U, s, Vt = np.linalg.svd(A, full_matrices=False)
    plain = np.linalg.norm(U[:, :RANK] * s[:RANK] @ Vt[:RANK] - clean) / np.linalg.norm(clean)
    assert fit.converged and relative_error(fit, clean) < 0.65 * plain
    assert np.asarray(fit.outliers(A))[clean != A].all()


def test_a_batch_of_powers_includes_the_svd(key, rng):
    A, powers = corrupted(rng, 30, 20, 2, size=5.0)[0], np.array([1.5, 2.0, 5.0])
    fits = jax.device_get(jax.vmap(lambda p: sj.robust_low_rank(key, A, 2, Lp(p)))(powers))
    U, s, Vt = np.linalg.svd(A, full_matrices=False)
    assert fits.converged.all()
    assert_allclose(fits.reconstruct()[1], U[:, :2] * s[:2] @ Vt[:2], atol=1e-5)
    for p, left, right in zip(powers, fits.left, fits.right, strict=True):
        slope = np.sign(A - left @ right) * np.abs(A - left @ right) ** (p - 1)
        assert np.abs(slope @ right.T).max() < 0.01 * np.abs(slope).max()


def test_quantile_leaves_its_share_below(key, rng):
    A = np.outer(rng.uniform(1, 2, 200), rng.uniform(1, 2, 100)) + 0.1 * rng.normal(size=(200, 100))
    fit = sj.robust_low_rank(key, A, 1, Quantile(0.8))
    assert abs((fit.reconstruct() > A).mean() - 0.8) < 0.01


@pytest.mark.lenient
def test_l0_counts_the_planted_mismatches(key, rng):
    clean = np.outer(rng.integers(1, 5, 30), rng.integers(1, 5, 20))
    spoiled = rng.random(clean.shape) < 0.15
    fit = sj.robust_low_rank(key, clean + spoiled * rng.integers(1, 9, clean.shape), 1, L0())
    assert fit.objective == spoiled.sum()
    assert_allclose(fit.reconstruct(), clean, atol=1e-8)


@pytest.mark.slow
def test_gradients_through_weights_and_the_scale(key, rng, with_spectrum, derivatives):
    A = with_spectrum(25, 13, np.array([20, 20])) + 0.1 * rng.standard_t(2, size=(25, 13))
    G = rng.normal(size=A.shape)

    def summaries(data):
        A, logits = data
        fit = sj.robust_low_rank(key, A, 2, Huber(), weights=jnp.exp(logits), tol=1e-12)
        new = fit.transform(A[:3]) @ fit.right
        return jnp.array([(fit.reconstruct() * G).sum(), (new * G[:3]).sum(), fit.objective])

    slopes, logits = derivatives(summaries), 0.3 * rng.normal(size=A.shape)
    assert_allclose(*slopes((A, logits)), rtol=1e-5)
    for degenerate in (with_spectrum(25, 13, np.ones(2)), np.ones((25, 13)), np.zeros((25, 13))):
        assert np.isfinite(slopes((degenerate, logits))[0]).all()
    assert (slopes((A * np.nan, logits))[0] == 0).all()


def test_warm_start_and_the_gradient_at_tied_singular_values(key, rng, with_spectrum, derivatives):
    A, G = with_spectrum(12, 8, np.array([3, 3, 1, 1])), rng.normal(size=(12, 8))
    U, s, Vt = np.linalg.svd(A)
    init = sj.LowRank(U[:, :2] * s[:2], Vt[:2], *[None] * 6)

    def summaries(A):
        fit = sj.robust_low_rank(key, A, 2, L2(), init=init, tol=1e-13)
        return jnp.array([(fit.reconstruct() * G).sum(), fit.objective])

    assert_allclose(*derivatives(summaries)(A, 2), rtol=1e-5)


def test_bad_input_and_limits(key, rng):
    A = rng.normal(size=(N, D)).astype(np.float32)
    for match, arguments, options in [
        ("rank must be at most 120", (121,), {}),
        ("method must be None or one of", (2,), {"method": "svd"}),
        ("above its cap", (1,), {"method": "enumerate"}),
        ("above its cap", (100,), {"method": "enumerate"}),
        ("needs L1 or Lp", (1, Huber()), {"method": "enumerate"}),
        ("weights has shape", (2,), {"weights": A[:3]}),
    ]:
        with pytest.raises(ValueError, match=match):
            sj.robust_low_rank(key, A, *arguments, **options)
    with pytest.warns(sj.ConvergenceWarning):
        fit = sj.robust_low_rank(key, A, RANK, max_steps=2)
    assert repr(fit).startswith("LowRank(700 × 120, rank=10, objective=")


@pytest.mark.parametrize("parent", [L0, L2])
def test_a_subclass_is_fitted_by_its_own_formula(key, rng, parent):
    class Absolute(parent):
        convex = True

        def __call__(self, r):
            return jnp.abs(r)

    A, clean = corrupted(rng, 60, 40, 2)
    fit = sj.robust_low_rank(key, A, 2, Absolute())
    assert fit.status == sj.Status.CONVERGED and relative_error(fit, clean) < 1e-6
    assert_allclose(fit.objective, np.abs(A - clean).sum(), rtol=1e-6)
