"""A loss is fitted by its formula, whatever class it comes from."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize

import sketchjax as sj
from sketchjax.losses import L1, L2, Huber, Loss, Lp, Quantile
from tests.references import central_difference, contaminated, minimise, parameters, with_ones

KEY = jax.random.key(0)
A, B = contaminated(200, 3)


class Absolute(Loss):
    convex = True

    def __call__(self, r):
        return jnp.abs(r)


class Pinball(Loss):
    convex = True

    def __init__(self, tau):
        self.tau = tau

    def __call__(self, r):
        return 3 * jnp.maximum(self.tau * r, (self.tau - 1) * r)


class Insensitive(Loss):
    convex = True

    def __init__(self, margin):
        self.margin = margin

    def __call__(self, r):
        return jnp.maximum(jnp.abs(r) - self.margin, 0)


@pytest.mark.parametrize("parent", [L1, L2, Quantile, lambda: Lp(1.5)])
def test_a_subclass_is_fitted_by_its_own_formula(parent):
    class Tilted(type(parent())):
        def __call__(self, r):
            return jnp.logaddexp(r, -2 * r)

    loss = Tilted(*jax.tree.leaves(parent()))
    fit = sj.regress(KEY, A, B, loss, intercept=True, scale=1.0)
    assert fit.loss == loss and not loss.scale_free
    residual = B - fit.predict(A)
    assert np.abs((3 / (1 + np.exp(-3 * residual)) - 2) @ with_ones(A)).max() < 1e-8


def test_a_formula_from_a_mixin_resets_what_the_parent_knew():
    class Square:
        def __call__(self, r):
            return r**2

    class Mixed(Square, L1):
        pass

    class Derived(Mixed):
        def psi(self, r):
            return 2 * r

    class Same(Derived):
        pass

    assert Mixed().psi(3.0) == 6 and Mixed().traits() is None and not Mixed.scale_free
    assert Same.psi is Derived.psi


@pytest.mark.optimised
@pytest.mark.slow
def test_a_users_absolute_value_is_l1(x64_off):
    A32, b = np.float32(A), np.float32(B)

    def results(loss):
        def first(b):
            fit = sj.regress(KEY, A32, b, loss, intercept=True, ridge=2.0)
            return fit.coef[0], fit

        gradient, fit = jax.grad(first, has_aux=True)(b)
        return parameters(fit), fit.objective, gradient, sj.summarize(fit, A32, b).stderr

    for own, known in zip(results(Absolute()), results(L1()), strict=True):
        np.testing.assert_allclose(own, known, rtol=1e-4, atol=1e-6)


@pytest.mark.slow
def test_a_users_pinball_loss_is_a_quantile_under_vmap():
    taus = np.array([0.1, 0.5, 0.8])
    own, known = (
        jax.vmap(lambda tau, make=make: sj.regress(KEY, A, B, make(tau), intercept=True))(taus)
        for make in (Pinball, Quantile)
    )
    np.testing.assert_allclose(own.coef, known.coef, rtol=1e-10)
    np.testing.assert_allclose(own.objective, 3 * known.objective, rtol=1e-10)


@pytest.mark.parametrize(("dtype", "atol"), [(np.float64, 1e-6), (np.float32, 1e-3)])
def test_kinks_away_from_zero_reach_the_linear_program(dtype, atol):
    Z, n = with_ones(A), len(B)
    rows = np.block([[Z, -np.eye(n)], [-Z, -np.eye(n)]])
    bounds = [(None, None)] * 4 + [(0, None)] * n
    cost = np.r_[np.zeros(4), np.ones(n)]
    best = scipy.optimize.linprog(cost, rows, np.r_[B, -B] + 0.4, bounds=bounds).x[:4]

    def first(b):
        fit = sj.regress(KEY, A.astype(dtype), b, Insensitive(0.4), intercept=True, scale=1.0)
        return fit.coef[0], fit

    gradient, fit = jax.grad(first, has_aux=True)(B.astype(dtype))
    assert fit.converged
    np.testing.assert_allclose(parameters(fit), best, atol=atol)
    np.testing.assert_allclose(np.asarray(gradient) @ A, [1, 0, 0], atol=1e-3)


@pytest.mark.slow
def test_a_kink_in_a_curved_loss_has_its_derivatives():
    class Mixed(Loss):
        convex = True

        def __init__(self, share):
            self.share = share

        def __call__(self, r):
            return self.share * jnp.abs(r) + Huber()(r)

    def fitted(b, share):
        return sj.regress(KEY, A, b, Mixed(share), intercept=True, scale=1.0).coef

    values, directions = (B, np.float64(4)), (np.cos(B), np.float64(1))
    both = jax.jit(lambda *values: jax.jvp(fitted, values, directions))
    expected = central_difference(lambda *v: both(*v)[0], values, directions, 1e-4)
    np.testing.assert_allclose(both(*values)[1], expected, rtol=1e-3)
    cost = jax.jit(lambda x: Mixed(4.0)(B - with_ones(A) @ x).sum())
    fit = sj.regress(KEY, A, B, Mixed(4.0), intercept=True, scale=1.0)
    assert fit.objective <= cost(minimise(cost, parameters(fit))) * (1 + 1e-9)


@pytest.mark.slow
def test_errors_of_a_kinked_loss_match_the_spread_of_its_fits():
    rng = np.random.default_rng(0)
    A = rng.standard_normal((500, 2))

    def one(b):
        fit = sj.regress(KEY, A, b, Insensitive(0.3))
        return fit.coef, sj.summarize(fit, A, b).stderr, fit.converged

    coef, stderr, converged = jax.jit(jax.vmap(one))(rng.standard_normal((300, 500)))
    assert converged.all()
    np.testing.assert_allclose(stderr.mean(0), coef.std(0), rtol=0.15)
