import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose
from scipy.optimize import minimize
from sklearn.datasets import load_digits

import sketchjax as sj
from sketchjax.losses import L0, L1, Huber, Lp, Tukey
from sketchjax.lowrank.subspace import relaxation

N, D, RANK = 1797, 64, 3


def planted(rng, strength=3.0, noise=0.0):
    """Rows in one subspace, but 15% of them in another and stronger one."""
    basis, other = (np.linalg.qr(rng.normal(size=(D, RANK)))[0] for _ in range(2))
    coordinates, outlying = rng.normal(size=(N, RANK)), rng.random(N) < 0.15
    A = np.where(outlying[:, None], strength * coordinates @ other.T, coordinates @ basis.T)
    return A + noise * rng.normal(size=A.shape), basis, outlying


def angle(truth, basis):
    basis = np.asarray(basis, float)
    return np.linalg.norm(truth - basis @ (basis.T @ truth), 2)


def distances(A, basis):
    basis = np.asarray(basis, float)
    return np.linalg.norm(A - A @ basis @ basis.T, axis=1)


@pytest.mark.parametrize("size", [1.0, 1e20, 1e-20])
def test_finds_the_planted_subspace_that_the_svd_misses(key, rng, size):
    A, basis, outlying = planted(rng, noise=1e-4)
    assert angle(basis, np.linalg.svd(A, full_matrices=False)[2][:RANK].T) > 0.5
    fit = jax.device_get(sj.robust_subspace(key, (size * A).astype(np.float32), RANK))
    assert fit.status == sj.Status.CONVERGED and angle(basis, fit.basis) < 1e-3
    assert_allclose(fit.objective / size, distances(A, basis).sum(), rtol=1e-3)
    flagged = np.asarray(fit.outliers(size * A))
    assert flagged[outlying].all() and flagged[~outlying].mean() < 0.005
    assert_allclose(fit.transform(size * A[:4]) / size, A[:4] @ fit.basis, atol=1e-5)


def test_low_rank_and_zero_come_back_exactly(key, with_spectrum):
    for values in ([3, 2, 1], [1, 1e-2, 1e-4], [1], [0]):
        A = with_spectrum(N, D, np.array(values)).astype(np.float32)
        fit = jax.device_get(sj.robust_subspace(key, A, RANK))
        assert fit.converged and not fit.outliers(A).any()
        assert_allclose(fit.basis.T @ fit.basis, np.eye(RANK), atol=1e-5)
        assert distances(A, fit.basis).max() <= 1e-5 * np.abs(A).max()


@pytest.mark.lenient
def test_digits_with_rows_of_noise(key, rng):
    clean = load_digits().data
    A = np.where(rng.random((N, 1)) < 0.05, 25 * rng.normal(size=(N, D)), clean).astype(np.float32)
    fit = sj.robust_subspace(key, A, RANK)
    principal = np.linalg.svd(A, full_matrices=False)[2][:RANK].T
    assert fit.objective < distances(A, principal).sum()
    assert np.array_equal(fit.outliers(A), (clean != A).any(1))


def test_tukey_resists_outliers_that_capture_l1(key, rng):
    A, basis, _ = planted(rng, strength=30, noise=1e-3)
    shift = 100 * rng.normal(size=D)
    fit = sj.robust_subspace(key, A + shift, RANK, Tukey(), center=True)
    assert angle(basis, fit.basis) < 1e-3 and np.linalg.norm(fit.center - shift) < 0.2
    assert_allclose(fit.scale, np.median(fit.distances) / 0.67449, rtol=1e-4)
    exact = sj.robust_subspace(key, planted(rng)[0], RANK, Tukey(), center=True)
    assert exact.status == sj.Status.EXACT_FIT and exact.scale == 0


def test_a_huge_constant_column_does_no_harm_and_a_fill_value_is_named(key, rng):
    A, basis, outlying = planted(rng, noise=1e-3)
    A[:, 0], basis[0] = 1e20, 0
    with jax.enable_x64(False):
        fit = sj.robust_subspace(key, A, RANK, Tukey(), center=True)
        assert angle(basis, fit.basis) < 1e-3 and fit.outliers(A)[outlying].all()
    A[5, 5] = 1e300
    with pytest.raises(ValueError, match=r"largest entry is 1e\+300"):
        sj.robust_subspace(key, A, RANK, Tukey(), center=True)


@pytest.mark.slow
def test_powers_in_a_batch_match_a_grid_search_and_the_svd(key, rng):
    """In three dimensions, a plane is fixed by its normal."""
    A = rng.standard_t(3, size=(60, 3)) * [3.0, 1.5, 1.0]
    rotation = np.linalg.qr(rng.normal(size=(3, 3)))[0]
    powers = np.array([1.0, 1.5, 2.0, 4.0])
    fits = jax.jit(jax.vmap(lambda A, p: sj.robust_subspace(key, A, 2, Lp(p))))
    fit, turned = (jax.device_get(fits(np.stack([B] * 4), powers)) for B in (A, A @ rotation))
    assert fit.converged.all()
    assert_allclose(
        rotation @ turned.basis @ turned.basis.mT @ rotation.T, fit.basis @ fit.basis.mT, atol=1e-4
    )
    assert_allclose(np.abs(np.linalg.svd(A)[2][:2] @ fit.basis[2]), np.eye(2), atol=1e-6)

    polar, azimuth = np.meshgrid(np.linspace(0, np.pi, 400), np.linspace(0, np.pi, 400))
    normals = [np.sin(polar) * np.cos(azimuth), np.sin(polar) * np.sin(azimuth), np.cos(polar)]
    sizes = np.abs(A @ np.reshape(normals, (3, -1)))
    for p, objective in zip(powers, fit.objective, strict=True):
        assert 0.99 < objective / (sizes**p).sum(0).min() < 1 + 1e-6


@pytest.mark.slow
def test_sparse_input_and_the_unrefined_answer(key, rng):
    patterns = rng.normal(size=(RANK, 200)) * (rng.random((RANK, 200)) < 0.1)
    A = rng.normal(size=(300, RANK)) @ patterns
    A[:30] = 2 * rng.normal(size=(30, 200)) * (rng.random((30, 200)) < 0.1)
    entries = scipy.sparse.coo_array(A.astype(np.float32))
    # Every entry is stored as two halves.
    positions = np.tile(np.stack(entries.coords, 1), (2, 1))
    halves = jax.experimental.sparse.BCOO((np.tile(entries.data / 2, 2), positions), shape=A.shape)
    fit = sj.robust_subspace(key, halves, RANK, refine=False)
    assert angle(np.linalg.qr(patterns.T)[0], fit.basis) < 1e-4
    assert_allclose(fit.distances, distances(A, fit.basis), rtol=1e-4, atol=1e-4)


def test_weak_coreset_holds_a_good_subspace(key, rng):
    A, basis, _ = planted(rng, noise=1e-3)
    A[0] = 1e5 * np.eye(D)[0]
    Q = np.asarray(sj.weak_coreset(key, A, RANK + 1, size=24))
    assert_allclose(Q.T @ Q, np.eye(24), atol=1e-10)
    best = np.linalg.qr(np.column_stack([basis, A[0]]))[0]
    inside = np.linalg.qr(Q @ (Q.T @ best))[0]
    assert distances(A, inside).sum() <= 1.05 * distances(A, best).sum()


@pytest.mark.lenient
def test_relaxation_is_solved_and_its_rounding_keeps_the_means(key, rng):
    A, p = rng.normal(size=(30, 2)) * [1.2, 1.0], 4.0

    def cost(X):
        return (np.einsum("ij,jk,ik->i", A, X, A) ** (p / 2)).sum()

    def in_disc(x):
        return np.eye(2) / 2 + np.sin(x[0]) / 2 * np.array(
            [[np.cos(x[1]), np.sin(x[1])], [np.sin(x[1]), -np.cos(x[1])]]
        )

    X = jax.jit(relaxation.relaxed_optimum, static_argnums=4)(A, np.ones(30), 0.0, p, 1)
    assert_allclose(cost(X), minimize(lambda x: cost(in_disc(x)), [0.3, 0.3]).fun, rtol=1e-3)
    X = np.diag([0.2, 0.8, 0.7, 0.3])
    bases = np.linalg.qr(jax.jit(relaxation.rounded, static_argnums=(2, 3))(key, X, 2, 4000))[0]
    assert_allclose(np.eye(4) - (bases @ bases.mT).mean(0), X, atol=0.03)


@pytest.mark.slow
def test_gradients_through_the_centre_the_scale_and_the_cutoff(
    key, rng, with_spectrum, derivatives
):
    A = with_spectrum(41, 5, np.array([9, 9, 1, 1, 1])) + 3 * (rng.random((41, 5)) < 0.03)
    zero = jnp.zeros(())
    axes = np.linalg.svd(A - A.mean(0))[2][:2].T
    init = sj.Subspace(axes, A.mean(0), *[zero] * 6)
    G, H = rng.normal(size=(41, 2)), rng.normal(size=(5, 5))

    def summaries(data):
        A, c = data
        fit = sj.robust_subspace(key, A, 2, Huber(c), center=True, init=init, tol=1e-12)
        projector = fit.basis @ fit.basis.T
        return jnp.array([(fit.transform(A) * G).sum(), (projector * H).sum(), fit.objective])

    slopes = derivatives(summaries)
    assert_allclose(*slopes((A, 1.0)), rtol=1e-5)
    for degenerate in (with_spectrum(41, 5, np.ones(2)), np.ones((41, 5)), np.zeros((41, 5))):
        assert np.isfinite(slopes((degenerate, 1.0))[0]).all()
    assert (slopes((A * np.nan, 1.0))[0] == 0).all()


def test_float32_gradient_of_the_objective_in_any_unit(key, rng):
    """By the envelope theorem, each row's gradient is the direction of its residual."""
    A = rng.normal(size=(30, 5)) * [9, 8, 1, 1, 1]
    init = sj.Subspace(np.eye(5, 2), np.zeros(5), *[None] * 6)

    def objective(A):
        fit = sj.robust_subspace(key, A, 2, init=init, tol=1e-5)
        return fit.objective, fit.basis

    gradient = jax.jit(jax.grad(objective, has_aux=True))
    for unit in (1, 1e20, 1e-20):
        found, basis = jax.device_get(gradient((unit * A).astype(np.float32)))
        residuals = A - A @ basis @ basis.T
        assert_allclose(found, residuals / distances(A, basis)[:, None], atol=1e-3)


def test_bad_input_and_limits(key):
    A = load_digits().data.astype(np.float32)
    for error, match, arguments, options in [
        (ValueError, "rank must be at most 64", (65,), {}),
        (TypeError, "write L1", (2, L1), {}),
        (ValueError, "L0 counts entries", (2, L0()), {}),
        (ValueError, "scale must be positive", (2, Huber()), {"scale": 0}),
        (TypeError, "init must be an earlier result", (2,), {"init": A}),
    ]:
        with pytest.raises(error, match=match):
            sj.robust_subspace(key, A, *arguments, **options)
    with pytest.raises(ValueError, match="size must be at least 3"):
        sj.weak_coreset(key, A, 3, size=2)
    with pytest.warns(sj.ConvergenceWarning):
        fit = sj.robust_subspace(key, A, RANK, max_steps=1)
    assert repr(fit).startswith("Subspace(1797 × 64, rank=3, objective=")
    with pytest.raises(ValueError, match="A has 3 columns, but the fit has 64"):
        fit.transform(A[:, :3])
    with pytest.raises(ValueError, match="NaN or infinity"):
        sj.robust_subspace(key, np.where(A == 16, np.nan, A), RANK)
