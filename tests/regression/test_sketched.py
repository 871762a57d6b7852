"""The small problem: `refine=False`, named sketches and optax."""

import functools

import jax
import numpy as np
import optax
import pytest
import scipy.sparse

import sketchjax as sj
from sketchjax.losses import L1, L1L2, L2, Fair, Huber, Loss, Quantile, Tukey
from tests.references import contaminated, parameters

A, B = contaminated(20_000, 4)


def cost_ratio(rough, exact, A, b, weights=1.0):
    def cost(fit):
        return np.sum(weights * exact.loss((b - fit.predict(A)) / exact.scale))

    return cost(rough) / cost(exact)


@pytest.mark.parametrize("loss", [Huber(), L1L2(), Fair()], ids=repr)
@pytest.mark.slow
def test_one_msketch_serves_every_nice_loss(key, loss):
    A, b = contaminated(300_000, 12, outliers=0.05)
    sketch = sj.MSketch(key, 3000, len(b))
    rare = A.copy()
    rare[:, 0] = 1e3 * (np.arange(len(b)) % 100_000 == 77)
    for matrix, targets in [(A, b), (rare, b + 50 * rare[:, 0] - A[:, 0])]:
        rough = sj.regress(key, matrix, targets, loss, intercept=True, sketch=sketch, refine=False)
        exact = sj.regress(key, matrix, targets, loss, intercept=True)
        assert 1 < cost_ratio(rough, exact, matrix, targets) < 1.02
        np.testing.assert_allclose(rough.scale, exact.scale, rtol=0.1)


def test_one_pass_returns_the_small_problems_optimum(key):
    sketch = sj.MSketch(key, 600, len(B))
    rough = sj.regress(key, A, B, scale=1.0, sketch=sketch, refine=False)
    residual = sketch @ (B - A @ rough.coef)
    np.testing.assert_allclose(rough.objective, Huber()(B - A @ rough.coef).sum())
    assert np.abs((sketch.weights * Huber().psi(residual)) @ (sketch @ A)).max() < 1e-6


def test_sketch_and_solve_with_weights_and_a_ridge(key):
    sketch, weights = sj.SRHT(key, 300, len(B)), np.arange(len(B)) % 3
    rough = sj.lstsq(key, A, B, weights=weights, ridge=50.0, sketch=sketch, refine=False)
    rows, targets = sketch @ (A * np.sqrt(weights)[:, None]), sketch @ (B * np.sqrt(weights))
    expected = np.linalg.solve(rows.T @ rows + 50 * np.eye(4), targets @ rows)
    np.testing.assert_allclose(rough.coef, expected, rtol=1e-10)


@pytest.mark.parametrize(
    ("loss", "options"),
    [
        (L2(), {}),
        (L1(), {}),
        (Quantile(0.9), {}),
        (Tukey(), {}),
        (Huber(), {"weights": np.arange(len(B)) % 3, "ridge": 1.0}),
    ],
    ids=lambda value: type(value).__name__,
)
@pytest.mark.lenient
@pytest.mark.slow
def test_the_default_one_pass_fit_is_near_the_optimum(key, loss, options):
    rough = sj.regress(key, A, B, loss, intercept=True, refine=False, **options)
    exact = sj.regress(key, A, B, loss, intercept=True, **options)
    assert not rough.refined
    assert 1 < cost_ratio(rough, exact, A, B, options.get("weights", 1)) < 1.01


class Quartic(Loss):
    convex = True

    def __call__(self, r):
        return r**4


@pytest.mark.parametrize("loss", [L1(), Huber(), Quartic()], ids=repr)
@pytest.mark.optimised
@pytest.mark.slow
def test_one_pass_aims_at_the_exact_fit_under_skewed_noise(key, loss, x64_off):
    rng = np.random.default_rng(0)
    A = rng.standard_normal((60_000, 6)).astype("f")
    A[:, 5] = np.arange(len(A)) % 3000 == 7
    noises = [rng.exponential(1, len(A))]
    if not isinstance(loss, Quartic):
        shifted = rng.standard_normal(len(A)) + 1000 * (rng.random(len(A)) < 0.4)
        noises = [np.exp(1.5 * rng.standard_normal(len(A))), shifted][: 1 + loss.scale_free]
    for noise in noises:
        b = np.float32(A.sum(1) + 50 * A[:, 5] + noise)
        rough, exact = (
            sj.regress(key, A, b, loss, intercept=True, refine=f) for f in (False, True)
        )
        assert abs(rough.intercept - exact.intercept) < 0.15
        assert abs(rough.coef[5] - exact.coef[5]) < 1
        true_cost = rough.scale**2 * loss((b - rough.predict(A)) / rough.scale).sum()
        np.testing.assert_allclose(rough.objective, true_cost, rtol=1e-4)
        assert cost_ratio(rough, exact, A, b) < 1.01


@pytest.mark.parametrize("loss", [L2(), Huber()], ids=repr)
def test_one_pass_gives_constant_and_collinear_columns_the_least_norm(key, loss):
    shares = np.random.default_rng(0).dirichlet(np.ones(4), len(B))
    levels = np.eye(3)[np.arange(len(B)) % 3]
    matrix, b = np.column_stack([A, shares.sum(1), levels]), B + levels @ [10, 20, 30]
    rough = sj.regress(key, matrix, b, loss, intercept=True, refine=False)
    assert rough.rank == 7 and rough.coef[4] == 0
    np.testing.assert_allclose(rough.coef, [1, 2, 3, 4, 0, -10, 0, 10], atol=0.7)


@pytest.mark.parametrize("loss", [L2(), Huber()], ids=repr)
def test_one_pass_notices_a_bad_row_that_it_did_not_sample(key, loss):
    def total(A):
        options = {"sketch": sj.uniform_sample, "sketch_size": 50, "refine": False}
        fit = sj.regress(key, A, B, loss, **options)
        return fit.coef.sum() + fit.objective, fit.status

    spoilt = A.copy()
    spoilt[1, 1] = np.inf
    gradient, status = jax.grad(total, has_aux=True)(spoilt)
    assert status == sj.Status.NONFINITE and not gradient.any()


@pytest.mark.slow
def test_sparse_data_gets_the_same_one_pass_fit(key):
    thin = A * (np.abs(A) > 1)
    dense, sparse = (
        sj.regress(key, matrix, B, intercept=True, refine=False)
        for matrix in (thin, scipy.sparse.csr_array(thin))
    )
    np.testing.assert_allclose(parameters(sparse), parameters(dense), rtol=1e-8)


@pytest.mark.slow
def test_the_excess_cost_of_a_sample_falls_with_its_size(key):
    exact = sj.regress(key, A, B, scale=1.0, intercept=True)

    def excess(size):
        def one(key):
            options = {"sketch": sj.sensitivity_sample, "sketch_size": size, "refine": False}
            rough = sj.regress(key, A, B, scale=1.0, intercept=True, **options)
            return Huber()(B - rough.predict(A)).sum() / exact.objective - 1

        return jax.jit(jax.vmap(one))(jax.random.split(key, 16)).mean()

    assert excess(4000) < excess(250) / 6 < 0.05 / 6


@pytest.mark.parametrize(
    "solver", [optax.lbfgs(), optax.adam(0.05), optax.polyak_sgd()], ids=["lbfgs", "adam", "polyak"]
)
@pytest.mark.slow
def test_optax_solves_the_same_small_problem(key, solver):
    options = {"sketch": sj.uniform_sample(key, 500, len(B)), "refine": False, "intercept": True}
    expected = sj.regress(key, A, 1e6 * B, **options)
    found = sj.regress(key, A, 1e6 * B, solver=solver, **options)
    assert found.converged
    np.testing.assert_allclose(parameters(found), parameters(expected), rtol=1e-4)


@pytest.mark.parametrize(
    "options",
    [
        {"sketch": sj.SRHT},
        {"sketch": sj.leverage_sample},
        {"sketch": functools.partial(sj.lewis_sample, p=1.5)},
        {"sketch": functools.partial(sj.sensitivity_sample, intercept=True)},
        {"solver": optax.lbfgs()},
    ],
    ids=["SRHT", "leverage", "lewis", "sensitivity", "lbfgs"],
)
def test_refining_makes_the_sketch_irrelevant(key, options):
    expected = sj.regress(key, A, B, intercept=True)
    found = sj.regress(jax.random.key(9), A, B, intercept=True, sketch_size=200, **options)
    np.testing.assert_allclose(parameters(found), parameters(expected), rtol=1e-10)


@pytest.mark.parametrize(
    ("loss", "options", "message"),
    [
        (Quantile(0.9), {"sketch": sj.MSketch}, "median"),
        (Huber(), {"sketch": sj.CountSketch}, "sums of squares"),
        (Huber(), {"sketch": sj.Stable}, "suits only"),
        (L2(), {"sketch": lambda k, m, n: sj.CountSketch(k, m, m) @ sj.Stable(k, m, n)}, "suits"),
        (Huber(), {"sketch": sj.MSketch, "ridge": 1.0}, "ridge"),
        (Huber(), {"sketch": sj.MSketch, "weights": np.full(len(B), 2)}, "0 and 1"),
        (L2(), {"sketch": lambda k, m, n: sj.MSketch(k, m, n).scaled(), "ridge": 1.0}, "ridge"),
        (Huber(), {"sketch_size": 3}, "cannot determine"),
    ],
)
def test_a_pairing_that_would_fit_something_else_raises(key, loss, options, message):
    with pytest.raises(ValueError, match=message):
        sj.regress(key, A, B, loss, refine=False, **options)
