"""The direct solver and Newton's method, and what a batch does with the problems they leave."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import sketchjax as sj
from tests.references import contaminated

pytestmark = pytest.mark.lenient

KEY = jax.random.key(0)


def solved(A, Y, weights, ridge):
    """Weighted ridge with a free intercept, by the normal equations."""
    Z = jnp.column_stack([A, jnp.ones(len(A))])
    penalty = jnp.diag(jnp.append(jnp.full(A.shape[1], ridge), 0))
    return jnp.linalg.solve(Z.T * weights @ Z + penalty, Z.T * weights @ Y)


def fitted(A, Y, weights, ridge):
    fit = sj.lstsq(KEY, A, Y, weights=weights, ridge=ridge, intercept=True)
    return jnp.vstack([fit.coef, fit.intercept])


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(12, 3), (5, 20)], ids=["tall", "wide"])
def test_a_head_has_two_derivatives_on_the_plain_and_the_refined_path(shape):
    rng = np.random.default_rng(0)
    A, Y, weights = rng.normal(size=shape), rng.normal(size=(shape[0], 2)), np.arange(shape[0]) / 3

    def derivatives(head):
        def slopes(*values):
            return jax.grad(lambda *v: jnp.sin(head(*v)).sum(), (0, 1, 2, 3))(*values)

        return jax.jit(lambda values, change: jax.jvp(slopes, values, change))

    ours, reference = derivatives(fitted), derivatives(solved)
    change = A[::-1], Y[::-1], weights, 0.3
    # A strong common direction calls for refinement.
    common = 30 * np.outer(rng.normal(size=shape[0]), np.ones(shape[1]))
    for values in [(A, Y, weights, 0.5), (A + common, Y, weights, 0.5)]:
        results = (jax.tree.leaves(f(values, change)) for f in (ours, reference))
        for own, right in zip(*results, strict=True):
            np.testing.assert_allclose(own, right, rtol=1e-6, atol=1e-8)


@pytest.mark.optimised
def test_each_problem_of_a_float32_batch_is_as_accurate_as_qr(x64_off):
    rng = np.random.default_rng(0)
    conditions = np.geomspace(1, 3000, 48)
    turn = np.linalg.qr(rng.normal(size=(4, 4)))[0]
    As = rng.normal(size=(48, 60, 4)) * np.geomspace(1, 1 / conditions, 4).T[:, None] @ turn
    As[5, :, 3] = As[5, :, 2]
    As, bs = As.astype("float32"), (As @ np.ones(4)).astype("float32")
    bs[7, 0] = np.nan
    fits = jax.device_get(jax.jit(lambda A, b: sj.lstsq(KEY, A, b))(As, bs))
    assert fits.status[7] == sj.Status.NONFINITE and fits.converged.sum() == 47
    assert fits.rank[5] == 3 and (np.delete(fits.rank, [5, 7]) == 4).all()
    for i in np.flatnonzero(fits.converged):
        exact = np.linalg.lstsq(As[i].astype(float), bs[i].astype(float), rcond=1e-6)[0]
        np.testing.assert_allclose(fits.coef[i], exact, atol=1e-6 * conditions[i])


def test_many_targets_with_gaps_match_one_at_a_time():
    rng = np.random.default_rng(0)
    A, Y = rng.normal(size=(12, 3)), rng.normal(size=(12, 70))
    present = rng.random(Y.shape) < 0.45
    present[0], present[2:, 0] = True, False
    fit = sj.lstsq(KEY, A, np.where(present, Y, np.nan), weights=present)
    assert fit.rank.tolist() == np.minimum(present.sum(0), 3).tolist() and fit.rank.min() < 3
    for j, rows in enumerate(present.T):
        expected = A[rows] @ np.linalg.lstsq(A[rows], Y[rows, j])[0]
        np.testing.assert_allclose(A[rows] @ fit.coef[:, j], expected, atol=1e-10)


@pytest.mark.optimised
def test_every_problem_of_a_large_batch_meets_its_own_equations(x64_off):
    pairs = [contaminated(24, 3, seed, outliers=0.2)[:2] for seed in range(600)]
    As, bs = (np.array(part, "float32") for part in zip(*pairs, strict=True))
    As[3, :, 1], bs[4], bs[9, 2] = As[3, :, 0], As[4, :, 0], np.inf
    fits = jax.device_get(sj.regress(KEY, As, bs, throw=False))
    assert fits.rank[3] == 2 and fits.status[4] == sj.Status.EXACT_FIT
    assert fits.status[9] == sj.Status.NONFINITE
    usual = np.delete(np.arange(600), [4, 9])
    assert (fits.status[usual] == sj.Status.CONVERGED).all()
    As, scales = As[usual].astype(float), fits.scale[usual]
    r = bs[usual] - np.einsum("pnd,pd->pn", As, fits.coef[usual])
    np.testing.assert_allclose(np.median(np.abs(r), 1) / 0.67448975, scales, rtol=3e-4)
    psi = np.clip(r / scales[:, None], -1.345, 1.345)
    np.testing.assert_allclose(np.einsum("pn,pnd->pd", psi, As) / 24, 0, atol=1e-4)
