"""Inputs on which a solver could report success and be wrong, with their right answers."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.ndimage
import scipy.optimize
import scipy.sparse
import scipy.special
from jax.experimental.sparse import BCOO
from sklearn.datasets import load_digits, load_sample_image

import sketchjax as sj
from sketchjax.estimators import RobustRegressor
from sketchjax.losses import L1, L2, Huber, Lp, Quantile, Tukey
from tests.references import check_cost, linear_program, parameters, with_ones

pytestmark = [pytest.mark.optimised, pytest.mark.usefixtures("x64_off")]
KEY = jax.random.key(0)
MAD = 0.6744897501960817


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def in_blocks(A, b):
    return [(A[i : i + 5000], b[i : i + 5000]) for i in range(0, len(b), 5000)]


WAYS_IN = {
    "dense": lambda A, b, loss, **options: sj.regress(KEY, A, b, loss, **options),
    "sparse": lambda A, b, loss, **o: sj.regress(KEY, scipy.sparse.csr_array(A), b, loss, **o),
    "stream": lambda A, b, loss, **o: sj.stream.regress(
        KEY, in_blocks(A, b), loss, sketch_size=1, **o
    ),
    "estimator": lambda A, b, loss, intercept, **o: RobustRegressor(loss, **o).fit(A, b).result_,
}
every_way_in = pytest.mark.parametrize("way", WAYS_IN)


@every_way_in
def test_a_column_that_is_constant_up_to_rounding_spoils_nothing(rng, way):
    X, shares = rng.normal(size=(12_000, 3)), rng.random((12_000, 4))
    b = X @ [1, 2, 3] + 5 + 0.1 * rng.normal(size=len(X))
    A = np.c_[X, (shares / shares.sum(1, keepdims=True)).sum(1)]
    fit = WAYS_IN[way](A, b, L2(), intercept=True)
    assert fit.rank == 4
    np.testing.assert_allclose(
        parameters(fit), [*np.linalg.lstsq(with_ones(X), b)[0], 0], atol=1e-12
    )


@every_way_in
def test_a_nearly_dead_column_under_a_ridge_spoils_nothing(rng, way):
    A = rng.normal(size=(12_000, 4))
    b = A.sum(1)
    A *= [1e-25, 1, 1e-9, 1]
    centred = A - A.mean(0)
    expected = np.linalg.solve(centred.T @ centred + 900 * np.eye(4), b @ centred)
    fit = WAYS_IN[way](A, b, L2(), ridge=900.0, intercept=True)
    np.testing.assert_allclose(fit.coef, expected, rtol=1e-9)


@pytest.mark.slow
def test_ridge_heads_on_radial_bases_of_real_digits(rng):
    X, y = load_digits(return_X_y=True)
    rows = rng.integers(0, len(X), (30, 2, 40))
    distances = ((X[rows[:, 0], None] - X[rows[:, 1]][:, None, :24]) ** 2).sum(-1)
    A, b = np.exp(-distances / 25).astype("f"), y[rows[:, 0]].astype("f")
    A[:, :, :8] = X[rows[:, 0], 18:26] / 16
    fits = jax.vmap(lambda A, b: sj.lstsq(KEY, A, b, ridge=1.0))(A, b)
    gram = A.mT.astype(float) @ A + np.eye(24)
    np.testing.assert_allclose(
        fits.coef, np.linalg.solve(gram, A.mT @ b[..., None])[..., 0], atol=2e-5
    )


@pytest.mark.parametrize("way", ["dense", "sparse", "stream"])
@pytest.mark.slow
def test_an_offset_is_not_taken_for_an_exact_fit(rng, way):
    A, t = rng.normal(size=(12_000, 2)), rng.integers(0, 30, 12_000)
    A[:, 0], b = t, np.float32(10 * t + 0.3 * rng.normal(size=len(t)))
    plain = sj.regress(KEY, A, np.float64(b), intercept=True)
    fit = WAYS_IN[way](np.float32(A + [1e6, 0]), b, Huber(), intercept=True)
    assert fit.status == sj.Status.CONVERGED and abs(plain.scale - 0.3) < 0.01
    np.testing.assert_allclose(fit.scale, plain.scale, rtol=1e-3)
    np.testing.assert_allclose(fit.coef, plain.coef, atol=1e-4)


@pytest.mark.parametrize("way", ["dense", "sparse", "stream"])
@pytest.mark.parametrize("columns", [1, 2], ids=["entry", "row"])
def test_one_huge_valid_row_pins_one_direction_and_no_other(rng, way, columns):
    A, noise = rng.normal(size=(12_000, 2)), 0.3 * rng.normal(size=12_000)
    A[0, :columns] *= 1e12
    b = A @ [1, 2] + 5 + noise
    # That row holds the coefficients to a line, along which the others choose.
    along = np.array([-A[0, 1], A[0, 0]]) / np.abs(A[0]).max()
    line = sj.regress(KEY, A[1:] @ along[:, None], noise[1:] + 5, intercept=True)
    fit = WAYS_IN[way](np.float32(A), np.float32(b), Huber(), intercept=True)
    assert fit.status == sj.Status.CONVERGED and fit.rank == 3
    np.testing.assert_allclose(fit.coef, [1, 2] + along * line.coef, atol=1e-4)
    np.testing.assert_allclose(fit.scale, line.scale, rtol=1e-3)


@pytest.mark.slow
def test_huge_rows_in_a_large_matrix_are_fitted_or_flagged(rng):
    A = rng.normal(size=(300_000, 3)).astype("f")
    A[7] *= 1e12
    b = np.float32(A @ np.float64([1, 2, 3]) + rng.normal(size=len(A)))
    np.testing.assert_allclose(sj.lstsq(KEY, A, b).coef, [1, 2, 3], atol=0.01)
    assert jax.jit(sj.lstsq)(KEY, A, b).status == sj.Status.UNEVEN_ROWS


@pytest.mark.parametrize("count", [2000, 50_000], ids=["rotatable", "large"])
@pytest.mark.slow
def test_a_polynomial_basis_is_not_taken_for_uneven_rows(rng, count):
    solve = jax.jit(lambda A, b: sj.lstsq(KEY, A, b, intercept=True))
    for draw, target in [
        (rng.uniform, np.sin),
        (rng.exponential, np.sin),
        (rng.lognormal, np.square),
    ]:
        for degree in (8, 12, 16):
            x, powers = draw(size=count), np.arange(1, 17)
            A = np.float32(x[:, None] ** powers * (powers <= degree))
            b = np.float32(target(x) + 0.1 * rng.normal(size=count))
            fit = jax.device_get(solve(A, b))
            residual = b - np.float64(A) @ fit.coef - fit.intercept
            assert fit.converged and np.mean(residual**2) < 0.11**2
            np.testing.assert_allclose(fit.objective, np.sum(residual**2) / 2, rtol=0.02)


@pytest.mark.parametrize("refine", [True, False])
def test_a_counter_that_varies_by_a_few_roundings_is_not_constant(rng, refine):
    for offset, step, values in [(1e7, 1, 10), (2e6, 1, 2), (1.7e9, 128, 15), (20240100, 2, 15)]:
        t = rng.integers(0, values, 12_000)
        A = np.float32(np.c_[offset + step * t, rng.normal(size=len(t))])
        b = np.float32(t + rng.normal(size=len(t)))
        fit = sj.lstsq(KEY, A, b, intercept=True, refine=refine)
        np.testing.assert_allclose(fit.coef[0] * step, 1, atol=0.1)


@pytest.mark.slow
def test_standard_errors_beside_a_huge_row(rng):
    A, noise = rng.normal(size=(200, 2)), 0.3 * rng.normal(size=200)
    along = np.array([-A[0, 1], A[0, 0]])
    line = with_ones(A[1:] @ along[:, None])
    variance = np.linalg.lstsq(line, noise[1:])[1][0] / 197
    expected = np.abs(along) * np.sqrt(variance * np.linalg.inv(line.T @ line)[1, 1])
    A[0] *= 1e8
    A, b = np.float32(A), np.float32(A @ [1, 2] + noise)
    summary = sj.summarize(sj.lstsq(KEY, A, b, intercept=True), A, b, kind="iid")
    np.testing.assert_allclose(summary.stderr, expected, rtol=1e-3)


@pytest.mark.parametrize("stored", ["padded", "halves"])
def test_how_a_sparse_matrix_is_stored_does_not_move_the_least_norm(stored):
    X = np.eye(3, dtype="f")[np.arange(60) % 3]
    A = BCOO.fromdense(X, nse=180)
    if stored == "halves":
        A = BCOO((np.full(180, 1 / 3, "f"), np.tile(A.indices[:60], (3, 1))), shape=X.shape)
    fit = jax.jit(lambda A: sj.lstsq(KEY, A, X @ np.float32([1, 2, 3]), intercept=True))(A)
    np.testing.assert_allclose(parameters(fit), [2, -1, 0, 1], atol=1e-5)


@pytest.mark.parametrize("loss", [L2(), Huber(), L1()], ids=repr)
@pytest.mark.slow
def test_the_gradient_of_a_wide_fit_with_a_repeated_row(loss):
    def first(A):
        return sj.regress(KEY, A, jnp.array([3.0, 1]), loss, ridge=1.0, scale=0.3).coef[0]

    A, move = np.float32([[1, 2, 3], [1, 2, 3]]), np.eye(2, 3, dtype="f") * np.float32([1, 0, 0])
    both = jax.jit(jax.value_and_grad(first))
    difference = (both(A + 1e-3 * move)[0] - both(A - 1e-3 * move)[0]) / 2e-3
    np.testing.assert_allclose(both(A)[1][0, 0], difference, rtol=5e-3)


@pytest.mark.slow
def test_the_gradient_of_a_ridge_fit_to_two_equal_rows():
    A, b = np.float32([[1, 2, 3], [1, 2, 3]]), np.float32([1, 0])
    ours = jax.grad(lambda A: sj.lstsq(KEY, A, b, ridge=1.0).coef[0])(A)
    dense = jax.grad(lambda A: jnp.linalg.solve(A.T @ A + jnp.eye(3), b @ A)[0])(A)
    np.testing.assert_allclose(ours, dense, atol=1e-5)
    assert abs(ours[0, 0] - 0.480) < 1e-3


@pytest.mark.slow
def test_second_derivatives_of_a_wide_fit_with_a_repeated_row(rng):
    A, b, move = (np.float32(rng.normal(size=shape)) for shape in [(4, 7), 4, (4, 7)])
    A[3] = A[0]

    def bend(solve):
        slope = jax.grad(lambda t: (solve(A + t * move) ** 3).sum())
        return jax.jit(lambda t: jax.jvp(slope, (t,), (1.0,))[1])(0.0)

    ours = bend(lambda A: sj.lstsq(KEY, A, b, ridge=0.5).coef)
    dual = bend(lambda A: A.T @ jnp.linalg.solve(A @ A.T + 0.5 * jnp.eye(4), b))
    np.testing.assert_allclose(ours, dual, rtol=1e-3)


@pytest.mark.parametrize(("n", "d"), [(100, 4), (12, 5)])
@pytest.mark.slow
def test_l1_fits_end_on_a_vertex_with_its_gradient(rng, n, d):
    A = rng.normal(size=(1000, n, d)).astype("f")
    b = np.float32(A.sum(2) + rng.standard_t(3, (1000, n)))

    def first(b, A):
        fit = sj.regress(KEY, A, b, L1())
        return fit.coef[0], fit

    gradients, fits = jax.device_get(jax.jit(jax.vmap(jax.grad(first, has_aux=True)))(b, A))
    assert fits.converged.all()
    np.testing.assert_allclose(np.einsum("pn,pnd->pd", gradients, A) - np.eye(d)[0], 0, atol=1e-3)
    # The dual values of the rows on the fit prove it optimal.
    residual = b - np.einsum("pnd,pd->pn", np.float64(A), fits.coef)
    on_fit = np.argsort(-np.abs(gradients), axis=1)[:, :d]
    assert np.abs(np.take_along_axis(residual, on_fit, 1)).max() < 1e-4
    np.put_along_axis(residual, on_fit, 0, 1)
    rows, pull = np.take_along_axis(A, on_fit[..., None], 1), A.mT @ np.sign(residual)[..., None]
    assert np.abs(np.linalg.solve(rows.mT, pull)).max() < 1 + 1e-3


@pytest.mark.slow
def test_the_scale_settles_on_every_patch_of_a_photograph():
    image = load_sample_image("china.jpg")[150:300, 100:300].mean(2) / 255
    shifted = scipy.ndimage.shift(image, (0.3, -0.2), mode="nearest")
    windows = [
        np.lib.stride_tricks.sliding_window_view(plane, (5, 5)).reshape(-1, 25).astype("f")
        for plane in (*np.gradient(image), np.ones_like(image), shifted - image)
    ]
    A, b = np.stack(windows[:3], 2), windows[3]
    fits = jax.device_get(jax.jit(jax.vmap(lambda A, b: sj.regress(KEY, A, b)))(A, b))
    assert fits.converged.all()
    residual = b - np.einsum("pnd,pd->pn", A, fits.coef)
    np.testing.assert_allclose(
        fits.scale, np.median(np.abs(residual), 1) / MAD, rtol=1e-2, atol=1e-7
    )


@pytest.mark.slow
def test_a_saturated_ridge_fit_takes_its_scale_from_the_targets(rng):
    A = rng.normal(size=(30, 32, 128)).astype("f")
    b = np.float32(A[..., :5].sum(2) + rng.standard_t(3, (30, 32)))

    def scale(b, A):
        fit = sj.regress(KEY, A, b, ridge=1e-4, intercept=True)
        return fit.scale, fit

    gradients, fits = jax.device_get(jax.jit(jax.vmap(jax.grad(scale, has_aux=True)))(b, A))
    assert (fits.status == sj.Status.CONVERGED).all()
    spread = np.median(np.abs(b - np.median(b, 1, keepdims=True)), 1) / MAD
    np.testing.assert_allclose(fits.scale, spread, rtol=1e-5)
    np.testing.assert_allclose((gradients * b).sum(1), spread, rtol=1e-4)


@pytest.mark.slow
def test_a_crowded_fit_takes_its_scale_from_the_rows_to_spare(rng):
    A = rng.normal(size=(100, 41, 28)).astype("f")
    b = np.float32(A.sum(2) + rng.normal(size=(100, 41)))
    fits = jax.device_get(jax.jit(jax.vmap(lambda A, b: sj.regress(KEY, A, b)))(A, b))
    assert (fits.status == sj.Status.CONVERGED).all() and 0.8 < np.median(fits.scale) < 1.3
    spare = np.sort(np.abs(b - np.einsum("pnd,pd->pn", A, fits.coef)), 1)[:, 28:]
    np.testing.assert_allclose(fits.scale, np.median(spare, 1) / MAD, rtol=1e-3)


@pytest.mark.slow
def test_tukey_keeps_an_exact_fit_of_most_rows():
    x, y = np.r_[-4:4, 12.0], np.array([0, 0, 0, 0, 0, 0, -5, 5, 1.0])
    for seed, (slope, level) in enumerate([(0, 0), (0, 0), (0.3, -7), (-1e3, 0.1)]):
        fit = sj.regress(
            jax.random.key(seed), x[:, None], y + slope * x + level, Tukey(), intercept=True
        )
        assert fit.status == sj.Status.EXACT_FIT
        np.testing.assert_allclose(parameters(fit), [level, slope], atol=1e-10)


@pytest.mark.parametrize("p", [25, 60, 1000])
def test_high_powers_neither_overflow_nor_stall(rng, p):
    A, noise = rng.normal(size=(500, 3)).astype("f"), rng.normal(size=500)
    exact = np.float64(A) @ [100, 200, 300]

    def log_norm(x):
        return scipy.special.logsumexp(p * np.log(np.abs(noise - A @ x))) / p

    best = scipy.optimize.minimize(log_norm, np.zeros(3), method="Nelder-Mead", tol=1e-9).x
    for size in (1e-4, 1e-2, 1e3):
        fit = sj.regress(KEY, A, np.float32(exact + size * noise), Lp(p))
        assert fit.converged
        np.testing.assert_allclose(fit.coef, [100, 200, 300] + size * best, atol=1e-4 + 1e-3 * size)


@pytest.mark.parametrize("huge", [1e10, 1e30, 1e37])
def test_an_extreme_quantile_follows_huge_targets(rng, huge):
    A = rng.normal(size=(500, 3)).astype("f")
    b = np.float32(np.where(np.arange(500) < 2, huge, A.sum(1) + rng.normal(size=500)))
    fit = sj.regress(KEY, A, b, Quantile(0.999), intercept=True)
    cost = check_cost((np.float64(b) - with_ones(A) @ parameters(fit)) / huge, 0.999)
    assert fit.converged
    np.testing.assert_allclose(
        cost, linear_program(with_ones(A), np.float64(b) / huge, 0.999), rtol=1e-4
    )
