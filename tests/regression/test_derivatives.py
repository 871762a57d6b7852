import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.sparse import BCOO

import sketchjax as sj
from sketchjax.core import tuning
from sketchjax.losses import L1L2, L2, Fair, Huber, Lp, Quantile, Tukey
from tests.references import SOLVER_LOSSES, central_difference, contaminated

KEY = jax.random.key(0)
A, B = contaminated(41, 3)
WEIGHTS = np.random.default_rng(1).uniform(0.8, 2, len(B))


def outputs(fit):
    return jnp.concatenate([fit.coef, jnp.stack([fit.intercept, fit.scale, fit.objective / 100])])


def assert_gradient_is_right(function, *values, rtol=2e-6):
    """Reverse mode against central differences, along one random direction for each argument."""
    rng = np.random.default_rng(2)
    probe = rng.standard_normal(jax.eval_shape(function, *values).shape)
    scalar = jax.value_and_grad(lambda *v: function(*v) @ probe, range(len(values)))
    both = jax.jit(scalar)
    for index, gradient in enumerate(both(*values)[1]):
        directions = [rng.standard_normal(np.shape(v)) * (i == index) for i, v in enumerate(values)]
        expected = central_difference(lambda *v: both(*v)[0], values, directions)
        np.testing.assert_allclose(np.sum(gradient * directions[index]), expected, rtol, atol=1e-6)


@pytest.mark.parametrize(
    ("make_loss", "parameter"),
    [
        (Huber, 1.2),
        (Fair, 1.4),
        (Lp, 1.5),
        (Quantile, 0.3),
        (lambda width: Quantile(0.3, width), 0.8),
        (Tukey, 4.0),
    ],
    ids=["Huber", "Fair", "Lp", "Quantile", "smooth", "Tukey"],
)
@pytest.mark.slow
def test_gradients_in_every_argument(make_loss, parameter):
    def function(A, b, weights, ridge, parameter):
        options = {"weights": weights, "ridge": ridge, "intercept": True}
        return outputs(sj.regress(KEY, A, b, make_loss(parameter), **options))

    assert_gradient_is_right(function, A, B, WEIGHTS, np.float64(3), np.float64(parameter))


@pytest.mark.parametrize("loss", [Huber(), Quantile(0.3), Tukey()], ids=repr)
def test_gradients_with_a_fixed_scale_and_no_ridge(loss):
    def function(A, b, scale):
        return outputs(sj.regress(KEY, A, b, loss, scale=scale))

    assert_gradient_is_right(function, A, B, np.float64(0.9))


@pytest.mark.parametrize("loss", [L1L2(), Tukey()], ids=repr)
@pytest.mark.slow
def test_second_derivatives_through_the_scale(loss):
    def gradient(A, b):
        return jax.grad(lambda b: outputs(sj.regress(KEY, A, b, loss, intercept=True)).sum())(b)

    along = jax.jit(lambda A, b: jax.jvp(gradient, (A, b), directions))
    directions = tuple(np.random.default_rng(3).standard_normal(v.shape) for v in (A, B))
    expected = central_difference(lambda *v: along(*v)[0], (A, B), directions, 1e-5)
    np.testing.assert_allclose(along(A, B)[1], expected, rtol=1e-5, atol=1e-7)


@pytest.mark.slow
def test_forward_mode_in_float32_matches_float64():
    @jax.jit
    def tangent(A, b):
        return jax.jvp(lambda A, b: outputs(sj.regress(KEY, A, b)), (A, b), (A**2, jnp.cos(b)))[1]

    single = tangent(np.float32(A), np.float32(B))
    assert single.dtype == np.float32
    np.testing.assert_allclose(single, tangent(A, B), rtol=1e-3, atol=1e-4)


def test_gradients_over_many_blocks():
    A, b = contaminated(70_001, 12)
    function = lambda A, b: sj.regress(KEY, A, b, Fair(), scale=1.0, tol=1e-13).coef  # noqa: E731
    assert_gradient_is_right(function, A, b)


@pytest.mark.slow
def test_second_derivatives_over_many_blocks(monkeypatch):
    for name in ("_CPU_BLOCK_BYTES", "_ACCELERATOR_BLOCK_BYTES"):
        monkeypatch.setattr(tuning, name, 3000)
    (A, b), change = contaminated(301, 3), contaminated(301, 3, seed=1)[0]
    slope = jax.grad(lambda t: (sj.lstsq(KEY, A + t * change, b).coef ** 2).sum())
    bend = jax.jit(lambda t: jax.jvp(slope, (t,), (1.0,))[1])(0.0)
    sizes = [(np.linalg.lstsq(A + t * change, b)[0] ** 2).sum() for t in (-1e-4, 0, 1e-4)]
    np.testing.assert_allclose(bend, np.diff(sizes, 2)[0] / 1e-8, rtol=1e-5)


@pytest.mark.optimised
@pytest.mark.slow
def test_gradient_in_b_needs_no_second_copy_of_a():
    shapes = [jax.ShapeDtypeStruct(shape, float) for shape in [(20_000_001,), (20_000_001, 50)]]
    gradient = jax.jit(jax.grad(lambda b, A: sj.regress(KEY, A, b, intercept=True).coef.sum()))
    memory = gradient.lower(*shapes).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 0.6 * memory.argument_size_in_bytes


@pytest.mark.parametrize("sketch", [None, sj.MSketch])
@pytest.mark.slow
def test_gradients_of_a_one_pass_fit(sketch):
    A, b = contaminated(3000, 3)
    options = {"sketch": sketch, "sketch_size": 300, "refine": False, "intercept": True}
    assert_gradient_is_right(lambda A, b: outputs(sj.regress(KEY, A, b, Fair(), **options)), A, b)


def test_gradients_in_stored_values():
    pattern = BCOO.fromdense(A * (np.abs(A) > 0.5))

    def function(values):
        matrix = BCOO((values, pattern.indices), shape=A.shape)
        return outputs(sj.regress(KEY, matrix, B, intercept=True))

    assert_gradient_is_right(function, np.asarray(pattern.data))


@pytest.mark.parametrize("ridge", [0.0, 0.5])
@pytest.mark.slow
def test_gradients_of_a_wide_fit(ridge):
    A, b = contaminated(5, 9)
    assert_gradient_is_right(
        lambda A, b: sj.lstsq(KEY, A, b, ridge=ridge, intercept=True).coef, A, b
    )


def test_gradients_while_columns_stay_collinear():
    def function(A, mix, weights):
        matrix = jnp.column_stack([A, A @ mix])
        return outputs(sj.regress(KEY, matrix, B, weights=weights, intercept=True))

    assert_gradient_is_right(function, A, np.array([0.5, -1, 2]), WEIGHTS)


def test_gradients_for_two_stacked_identities():
    stacked = np.vstack([np.eye(3), np.eye(3)])
    assert_gradient_is_right(lambda A, b: sj.lstsq(KEY, A, b).coef, stacked, B[:6])


@pytest.mark.parametrize("loss", SOLVER_LOSSES, ids=repr)
@pytest.mark.slow
def test_bad_and_degenerate_problems_spoil_no_others(loss):
    As, bs, weights = np.tile(A, (8, 1, 1)), np.tile(B, (8, 1)), np.ones((8, len(B)))
    As[1, 0, 0], bs[2, 0], weights[3, 0], weights[4] = np.nan, np.inf, -1, 0
    bs[5], As[6, :, 1], bs[7] = A @ np.ones(3), A[:, 0], 0

    def total(shared, As, bs, weights):
        def one(A, b, weights):
            return sj.regress(KEY, A + shared, b, loss, weights=weights)

        fits = jax.vmap(one)(As, bs, weights)
        return (fits.coef**2).sum() + fits.objective.sum(), fits

    gradients, fits = jax.jit(jax.grad(total, (0, 1, 2, 3), has_aux=True))(0 * A, As, bs, weights)
    S = sj.Status
    assert fits.status[:5].tolist() == [0, S.NONFINITE, S.NONFINITE, S.NEGATIVE_WEIGHTS, S.NO_DATA]
    assert fits.converged[5:].all() and np.isnan(fits.coef[1:5]).all()
    chex.assert_tree_all_finite(gradients)
    for gradient in gradients[1:]:
        assert not gradient[1:5].any()
    assert gradients[1][0].any()


def test_vmap_over_keys_and_loss_parameters():
    cutoffs = jnp.array([0.5, 1.345, 1e6])
    fit_one = lambda key, loss: sj.regress(key, A, B, loss).coef  # noqa: E731
    coefs = jax.vmap(fit_one)(jax.random.split(KEY, 3), Huber(cutoffs))
    np.testing.assert_allclose(coefs[1], fit_one(KEY, Huber()), rtol=1e-10)
    np.testing.assert_allclose(coefs[2], fit_one(KEY, L2()), rtol=1e-10)


def test_new_values_compile_nothing():
    chex.clear_trace_counter()

    @jax.jit
    @chex.assert_max_traces(n=1)
    def step(b, loss, fit):
        return sj.regress(KEY, A, b, loss, init=fit)

    fit = sj.regress(KEY, A, B)
    for c in (1.0, 2.0, 3.0):
        fit = step(B + c, Huber(c), fit)
    assert fit.converged
