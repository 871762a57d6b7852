"""The small problem: `refine=False`, named sketches and optax."""

import jax
import numpy as np
import optax
import pytest
import scipy.sparse

import sketchjax as sj
from sketchjax.losses import L1, L1L2, L2, Fair, Huber, Quantile, Tukey
from tests.references import contaminated, parameters

A, B = contaminated(20_000, 4)


def cost_ratio(rough, exact, A, b, weights=1.0):
    def cost(fit):
        return np.sum(weights * exact.loss((b - fit.predict(A)) / exact.scale))

    return cost(rough) / cost(exact)


@pytest.mark.parametrize("loss", [Huber(), L1L2(), Fair()], ids=repr)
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
    np.testing.assert_allclose(rough.objective, sketch.weights @ Huber()(residual))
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
def test_the_default_one_pass_fit_is_near_the_optimum(key, loss, options):
    rough = sj.regress(key, A, B, loss, intercept=True, refine=False, **options)
    exact = sj.regress(key, A, B, loss, intercept=True, **options)
    assert not rough.refined
    assert 1 < cost_ratio(rough, exact, A, B, options.get("weights", 1)) < 1.01


def test_sparse_data_gets_the_same_one_pass_fit(key):
    thin = A * (np.abs(A) > 1)
    dense, sparse = (
        sj.regress(key, matrix, B, intercept=True, refine=False)
        for matrix in (thin, scipy.sparse.csr_array(thin))
    )
    np.testing.assert_allclose(parameters(sparse), parameters(dense), rtol=1e-8)


def test_the_excess_cost_of_a_sample_falls_with_its_size(key):
    exact = sj.regress(key, A, B, scale=1.0, intercept=True)

    def excess(size):
        def one(key):
            options = {"sketch": sj.sensitivity_sample, "sketch_size": size, "refine": False}
            rough = sj.regress(key, A, B, scale=1.0, intercept=True, **options)
            return Huber()(B - rough.predict(A)).sum() / exact.objective - 1

        return jax.jit(jax.vmap(one))(jax.random.split(key, 16)).mean()

    assert excess(4000) < excess(250) / 6 < 0.05 / 6


@pytest.mark.parametrize("solver", [optax.lbfgs(), optax.adam(0.05)], ids=["lbfgs", "adam"])
def test_optax_solves_the_same_small_problem(key, solver):
    options = {"sketch": sj.uniform_sample(key, 500, len(B)), "refine": False, "intercept": True}
    expected = sj.regress(key, A, 1e6 * B, **options)
    found = sj.regress(key, A, 1e6 * B, solver=solver, **options)
    assert found.converged
    np.testing.assert_allclose(parameters(found), parameters(expected), rtol=1e-4)


@pytest.mark.parametrize(
    "options",
    [{"sketch": sj.SRHT}, {"sketch": sj.leverage_sample}, {"solver": optax.lbfgs()}],
    ids=["SRHT", "leverage", "lbfgs"],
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
        (Huber(), {"sketch_size": 3}, "cannot determine"),
    ],
)
def test_a_pairing_that_would_fit_something_else_raises(key, loss, options, message):
    with pytest.raises(ValueError, match=message):
        sj.regress(key, A, B, loss, refine=False, **options)
