import dataclasses
import math

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.special

from sketchjax.losses import L0, L1, L1L2, L2, Cauchy, Fair, Huber, Loss, Lp, Quantile, Tukey

R = np.array([-40.0, -3.0, -1.1, -0.2, -0.01, 0.05, 0.7, 2.0, 6.0])
TABLE = [
    (L2(), R**2 / 2),
    (L1(), abs(R)),
    (Lp(1.5), abs(R) ** 1.5),
    (Quantile(0.2), R * (0.2 - (R < 0))),
    (Huber(), scipy.special.huber(1.345, R)),
    (L1L2(), scipy.special.pseudo_huber(math.sqrt(2), R)),
    (Fair(2.0), 4 * (abs(R) / 2 - np.log1p(abs(R) / 2))),
    (Tukey(), 4.685**2 / 6 * (1 - np.maximum(1 - (R / 4.685) ** 2, 0) ** 3)),
    (Cauchy(), 2.3849**2 / 2 * np.log1p((R / 2.3849) ** 2)),
    (L0(), np.ones_like(R)),
]
LOSSES = [loss for loss, _ in TABLE] + [Quantile(0.2, smooth=0.5)]


@pytest.mark.parametrize(("loss", "expected"), TABLE, ids=repr)
@pytest.mark.parametrize(("dtype", "rtol"), [(np.float64, 1e-10), (np.float32, 1e-5)])
def test_values_match_the_formula(loss, expected, dtype, rtol):
    values = jax.jit(loss.__call__)(R.astype(dtype))
    assert values.dtype == dtype
    np.testing.assert_allclose(values, expected, rtol=rtol)


@pytest.mark.parametrize("loss", LOSSES, ids=repr)
def test_derivatives_match_finite_differences(loss):
    @jax.jit
    def parts(r):
        return loss(r), loss.psi(r), loss.curvature(r), loss.weight(r)

    above, below, (_, psi, curvature, weight) = parts(R + 1e-6), parts(R - 1e-6), parts(R)
    np.testing.assert_allclose(psi, (above[0] - below[0]) / 2e-6, atol=1e-6)
    np.testing.assert_allclose(curvature, (above[1] - below[1]) / 2e-6, atol=1e-6)
    np.testing.assert_allclose(weight * R, psi, atol=1e-14)


@pytest.mark.parametrize("loss", LOSSES, ids=repr)
def test_finite_at_zero_with_gradients(loss):
    def total(loss, r):
        return loss(r) + loss.psi(r) + loss.weight(r), loss(0)

    found = jax.jit(jax.value_and_grad(total, (0, 1), has_aux=True))(loss, np.float32(0))
    assert np.isfinite(jax.device_get(jax.tree.leaves(found))).all() and float(found[0][1]) == 0


def test_huber_is_that_of_optax():
    np.testing.assert_allclose(
        jax.jit(Huber(0.8))(R), jax.jit(optax.losses.huber_loss)(R, delta=0.8)
    )


@pytest.mark.parametrize("loss", [L1L2(), Fair(), Cauchy(), Tukey(), Huber()], ids=repr)
def test_float32_is_accurate_at_both_extremes(loss):
    values = jax.jit(loss.__call__)(np.float32([1e-6, 1e25]))
    np.testing.assert_allclose(values[0], 5e-13, rtol=1e-5)
    assert 0 < values[1] < np.inf


def test_parameters_are_leaves():
    chex.clear_trace_counter()
    evaluate = jax.jit(chex.assert_max_traces(lambda loss: loss(3.0), 1))
    assert [evaluate(Huber(c)) for c in (1.0, 2.0)] == [2.5, 4.0]
    assert jax.vmap(lambda loss: loss(3.0))(Huber(jnp.array([1.0, 2.0]))).tolist() == [2.5, 4.0]
    assert jax.grad(lambda loss: loss(3.0))(Huber(1.0)).c == 2.0


@pytest.mark.lenient
def test_a_users_loss_needs_only_a_call():
    @dataclasses.dataclass(frozen=True)
    class Expectile(Loss):
        tau: float
        label: str = "expectile"
        convex = True

        def __call__(self, r):
            return jnp.abs(self.tau - (r < 0)) * r**2

    loss = Expectile(0.8)
    assert jax.tree.leaves(loss) == [0.8]
    np.testing.assert_allclose(
        jax.jit(Expectile.weight)(loss, np.array([-2.0, 0, 3])), [0.4, 1.6, 1.6]
    )
    assert not loss.symmetric and Expectile(0.5).symmetric


@pytest.mark.parametrize(
    "make", [lambda: Huber(0), lambda: Tukey(np.nan), lambda: Lp(-1), lambda: Quantile(1.0)]
)
def test_bad_parameters_raise(make):
    with pytest.raises(ValueError, match="must"):
        make()


def test_a_subclass_with_a_new_formula_gets_new_derivatives():
    class Tilted(Huber):
        def __call__(self, r):
            return super().__call__(r) + r / 2

    assert Tilted(1.0).psi(3.0) == 1.5 and not Tilted().symmetric


def test_infinite_residuals_give_the_limits():
    losses = [L1L2(2.0), Fair(2.0), Huber(2.0), Cauchy(2.0), Tukey(2.0)]
    ends = jax.jit(lambda r: [(loss(r), loss.psi(r)) for loss in losses])
    for dtype in np.float32, np.float64:
        values, slopes = np.swapaxes(ends(np.array([-np.inf, np.inf], dtype)), 0, 1)
        np.testing.assert_allclose(values.T, [[np.inf] * 4 + [4 / 6]] * 2, rtol=1e-6)
        np.testing.assert_allclose(slopes, [[-2, 2]] * 3 + [[0, 0]] * 2, atol=1e-6)


def test_powers_have_their_curvature_at_zero():
    curvature = jax.jit(lambda loss: jax.grad(loss.psi)(0.0))
    assert [curvature(Lp(p)) for p in (2.0, 3.0)] == [2, 0]


def test_losses_are_equal_by_class_and_parameters():
    same = {Huber(2), Huber(2.0), Huber(np.float64(2)), Huber(jnp.asarray(2.0))}
    assert same == {Huber(2.0)} and L1() == L1() and Huber(np.ones(2)) == Huber(jnp.ones(2))
    assert Huber(2.0) not in (Huber(), Fair(2.0), Huber(np.full(1, 2.0)), 2.0, None)
    assert Quantile() != Quantile(smooth=1.0)

    def traced(c):
        assert len({Huber(c), Huber(c), Huber(c + 1), Huber()}) == 3

    jax.eval_shape(traced, 1.0)


@pytest.mark.parametrize("leaf", [True, "path", len], ids=repr)
def test_the_tree_structure_does_not_depend_on_the_leaves(leaf):
    for loss in (Huber(), Quantile(0.3, 0.1), Lp(3.0)):
        assert jax.tree.structure(jax.tree.map(lambda _: leaf, loss)) == jax.tree.structure(loss)
        assert jax.tree.map(float, loss) == loss and "_" not in repr(jax.tree.map(float, loss))
