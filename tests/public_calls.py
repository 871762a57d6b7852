"""Every public call on one small float32 problem, each with a check against NumPy or SciPy."""

import contextlib
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np
import scipy.linalg
import scipy.optimize
import scipy.stats
from numpy.testing import assert_allclose

import sketchjax as sj
from sketchjax.losses import L1, Huber, Quantile
from tests.references import check_cost, linear_program

KEY = jax.random.key(0)
ROWS, COLUMNS = 64, 6
_rng = np.random.default_rng(0)
CLEAN = _rng.normal(size=(ROWS, 2)) @ _rng.normal(size=(2, COLUMNS))
#: Of rank 2 plus a little noise. The last column is the target of the regressions.
DATA = (CLEAN + 0.05 * _rng.normal(size=CLEAN.shape)).astype(np.float32)
A, B = DATA[:, :3].copy(), DATA[:, -1].copy()
A64, B64, DATA64 = (array.astype(float) for array in (A, B, DATA))
SINGULAR, RIGHT = np.linalg.svd(DATA64)[1:]
BEST = DATA64 @ RIGHT[:2].T @ RIGHT[:2]
COEF = np.linalg.lstsq(A64, B64)[0]
LEVERAGE = (np.linalg.qr(A64)[0] ** 2).sum(1)
FAMILIES = [sj.CountSketch, sj.SparseSign, sj.Gaussian, sj.SRHT, sj.Stable, sj.MSketch]


class Call(NamedTuple):
    """`run(data)` gives a tuple of arrays, which `check` takes."""

    run: Callable
    data: np.ndarray
    check: Callable


CALLS: dict[str, Call] = {}


def call(data, check):
    def register(run):
        CALLS[run.__name__] = Call(run, data, check)
        return run

    return register


@contextlib.contextmanager
def strictest_settings():
    with (
        jax.numpy_dtype_promotion("strict"),
        jax.numpy_rank_promotion("raise"),
        jax.transfer_guard("disallow"),
    ):
        yield


def close(found, expected, tolerance=1e-4):
    assert found.dtype == np.float32
    assert_allclose(found, expected, atol=tolerance * np.abs(expected).max())


def check_least_squares(coef, predictions, stderr, limits):
    residual = B64 - A64 @ COEF
    errors = np.sqrt(np.diag(np.linalg.inv(A64.T @ A64)) * (residual @ residual) / (ROWS - 3))
    close(coef, COEF)
    close(predictions, A64 @ COEF)
    close(stderr, errors, 1e-3)
    margin = scipy.stats.t.ppf(0.975, ROWS - 3) * errors
    close(limits, np.column_stack([COEF - margin, COEF + margin]), 1e-3)


@call(A, check_least_squares)
def lstsq(A):
    fit = sj.lstsq(KEY, A, B)
    summary = sj.summarize(fit, A, B, kind="iid")
    return fit.coef, fit.predict(A), summary.stderr, summary.conf_int()


def check_huber(coef, intercept, scale, converged):
    assert converged
    close(scale, np.median(np.abs(B64 - A64 @ coef - intercept)) / 0.67449, 1e-3)
    best = scipy.optimize.least_squares(
        lambda x: B64 - A64 @ x[:3] - x[3], np.zeros(4), loss="huber", f_scale=1.345 * scale,
        ftol=1e-14,
    )  # fmt: skip
    close(np.append(coef, intercept), best.x)


@call(A, check_huber)
def regress(A):
    fit = sj.regress(KEY, A, B, intercept=True, tol=1e-6, max_steps=100)
    return fit.coef, fit.intercept, fit.scale, fit.converged


def check_quantile(coef):
    assert_allclose(check_cost(B64 - A64 @ coef, 0.3), linear_program(A64, B64, 0.3), rtol=1e-4)


@call(A, check_quantile)
def quantile(A):
    return (sj.regress(KEY, A, B, Quantile(0.3)).coef,)


def check_svd(s, product, coordinates):
    close(s, SINGULAR[:2])
    close(product, BEST)
    close(np.abs(coordinates), np.abs(DATA64 @ RIGHT[:2].T))


@call(DATA, check_svd)
def svd(A):
    result = sj.svd(KEY, A, 2)
    return result.s, result.reconstruct(), result.transform(A)


def check_subspace(basis, distances, coordinates, outliers):
    close(distances, np.linalg.norm(DATA64 - DATA64 @ basis @ basis.T, axis=1), 1e-3)
    close(coordinates, DATA64 @ basis)
    assert distances.sum() <= np.linalg.norm(DATA64 - BEST, axis=1).sum()
    assert outliers.mean() < 0.1


@call(DATA, check_subspace)
def robust_subspace(A):
    result = sj.robust_subspace(KEY, A, 2)
    return result.basis, result.distance(A), result.transform(A), result.outliers(A)


def check_low_rank(product, objective, right, left, outliers):
    close(objective, np.abs(DATA64 - product).sum(), 1e-3)
    assert objective <= np.abs(DATA64 - BEST).sum()
    assert_allclose(left @ right, product, atol=0.05)
    assert outliers.mean() < 0.2


@call(DATA, check_low_rank)
def robust_low_rank(A):
    result = sj.robust_low_rank(KEY, A, 2, L1())
    fitted = result.reconstruct(), result.objective, result.right
    return *fitted, result.transform(A), result.outliers(A)


def check_columns(coef, indices, objective):
    close(objective, np.abs(DATA64 - DATA64[:, indices] @ coef).sum(), 1e-3)
    least = sum(2 * linear_program(DATA64[:, indices], column, 0.5) for column in DATA64.T)
    assert objective <= 1.01 * least


@call(DATA, check_columns)
def select_columns(A):
    result = sj.select_columns(KEY, A, 2, size=3)
    return result.coef, result.indices, result.objective


def check_coreset(span):
    close(span.T @ span, np.eye(4))
    assert np.linalg.norm(DATA64 - DATA64 @ span @ span.T) < 3 * np.linalg.norm(DATA64 - BEST)


@call(DATA, check_coreset)
def weak_coreset(A):
    return (sj.weak_coreset(KEY, A, 2, size=4),)


def check_scores(leverage, lewis):
    close(leverage, LEVERAGE)
    close(lewis, (np.linalg.qr(A64 / np.sqrt(lewis)[:, None])[0] ** 2).sum(1), 2e-3)


@call(A, check_scores)
def scores(A):
    return sj.leverage_scores(KEY, A), sj.lewis_weights(KEY, A)


def check_samples(*parts):
    for rows, indices, weights in zip(parts[::3], parts[1::3], parts[2::3], strict=True):
        close(rows, A64[indices], 0)
        assert_allclose(weights @ rows**2, (A64**2).sum(0), rtol=0.2)


@call(A, check_samples)
def samplers(A):
    samples = [
        sj.uniform_sample(KEY, 200, ROWS),
        sj.leverage_sample(KEY, 200, A),
        sj.lewis_sample(KEY, 200, A, 1.5),
        sj.sensitivity_sample(KEY, 200, A, B, Huber(), weights=np.ones(ROWS, np.float32)),
        sj.residual_sample(KEY, 200, A, np.eye(3, 1, dtype=np.float32), L1()),
    ]
    return tuple(part for S in samples for part in (S @ A, S.indices, S.weights))


def check_products(*parts):
    for product, block, matrix, weights in zip(*(parts[k::4] for k in range(4)), strict=True):
        close(product, matrix @ A64)
        close(block, matrix @ A64)
        assert weights.shape == (9,)


@call(A, check_products)
def sketches(A):
    made = [family(KEY, 9, ROWS) for family in FAMILIES]
    return tuple(part for S in made for part in (S @ A, S.apply(A, 0), S.todense(), S.weights))


def check_transposes(left, right, composed, matrix):
    close(left, matrix.T @ A64)
    close(right, A64.T @ matrix)
    close(composed, matrix[[3, 1]] @ matrix.T @ A64)


@call(A, check_transposes)
def transposes(A):
    S = sj.CountSketch(KEY, ROWS, 70)
    rows = sj.RowSample(np.array([3, 1]), np.ones(2), ROWS).scaled()
    return S.T @ A, S.__rmatmul__(A.T), (rows @ S) @ (S.T @ A), S.todense()


@call(A, lambda found: close(found, scipy.linalg.hadamard(ROWS) @ A64 / 8))
def fwht(A):
    return (sj.fwht(A, axis=0),)


def check_trees(sketched, restored, matrix):
    close(sketched, matrix @ A64.ravel())
    close(restored, (matrix.T @ matrix @ A64.ravel()).reshape(A.shape))


@call(A, check_trees)
def trees(A):
    sketched = sj.tree_sketch(KEY, {"A": A}, 9)
    matrix = sj.CountSketch(KEY, 9, A.size).todense()
    return sketched, sj.tree_unsketch(KEY, sketched, {"A": A})["A"], matrix
