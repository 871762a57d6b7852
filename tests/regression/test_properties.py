"""Seeded families of awkward problems, each solved as one batch and compared with exact answers.

The references solve the normal equations of the rounded data in 400 digits.
"""

import decimal
import functools

import jax
import numpy as np
import pytest

import sketchjax as sj
from sketchjax.losses import L1, L2, Huber

pytestmark = pytest.mark.optimised
KEY = jax.random.key(0)
SHAPES = {"tall": (24, 4), "square": (5, 5), "wide": (4, 9)}
COUNT = 150
# Each shape and precision is a large program of its own.
_slow = functools.partial(pytest.param, marks=pytest.mark.slow)
every_shape = pytest.mark.parametrize("shape", ["tall", _slow("square"), _slow("wide")])
every_dtype = pytest.mark.parametrize("dtype", [np.float32, _slow(np.float64)])


def exact_solve(matrix, right):
    table = np.column_stack([matrix, right])
    for j in range(len(table)):
        table[j] /= table[j, j]
        others = np.arange(len(table)) != j
        table[others] -= np.outer(table[others, j], table[j])
    return table[:, len(table) :]


def exact_fit(A, b, weights, ridge, intercept):
    """The coefficients, and the gradients of the first in A, b and the weights.

    Without a ridge, a vanishing one on the scaled columns gives the least norm.
    """
    with decimal.localcontext(prec=400):
        A, b, w = (np.vectorize(decimal.Decimal)(np.float64(v)) for v in (A, b, weights))
        if intercept:
            A, b = A - w @ A / w.sum(), b - w @ b / w.sum()
        gram = A.T * w @ A
        vanishing = [(g or 1) * decimal.Decimal("1e-180") for g in gram.diagonal()]
        penalty = np.diag([decimal.Decimal(float(ridge)) or v for v in vanishing])
        first = np.eye(len(gram), 1, dtype=int).astype(object)
        coef, pull = exact_solve(gram + penalty, np.column_stack([A.T * w @ b, first])).T
        residual, moved = b - A @ coef, A @ pull
        by_A = np.outer(w * residual, pull) - np.outer(w * moved, coef)
        return [np.float64(v) for v in (coef, by_A, w * moved, residual * moved)]


@functools.cache
def batch_solver(intercept, loss=L2()):  # noqa: B008
    """One program for all families of a shape. A traced ridge of 0 is no ridge."""

    def first(A, b, weights, ridge):
        fit = sj.regress(KEY, A, b, loss, weights=weights, ridge=ridge, intercept=intercept)
        return fit.coef[0], fit

    return jax.jit(jax.vmap(jax.grad(first, (0, 1, 2), has_aux=True)))


def solved(dtype, intercept, A, b, weights=None, ridge=0.0, reference=None):
    """Our results and the exact ones. `reference` is the A that rounding has blurred."""
    weights = np.ones(b.shape) if weights is None else weights
    data = [np.asarray(v, dtype) for v in (A, b, weights, np.broadcast_to(ridge, len(b)))]
    with jax.enable_x64(dtype == np.float64), jax.numpy_dtype_promotion("strict"):
        gradients, fits = jax.device_get(batch_solver(intercept)(*data))
    assert not fits.status.any()
    data[0] = data[0] if reference is None else np.asarray(reference, dtype)
    exact = zip(
        *(exact_fit(*problem, intercept) for problem in zip(*data, strict=True)), strict=True
    )
    return fits, (fits.coef, *gradients), list(map(np.array, exact))


def assert_close(found, expected, dtype, units=1.0):
    """Each problem to half of the digits, and most to nearly all, in the given `units`."""
    found, expected = ((np.float64(v) * units).reshape(len(v), -1) for v in (found, expected))
    size = np.abs(expected).max(1)
    errors = np.abs(found - expected).max(1) / np.where(size > 0, size, 1)
    eps = np.finfo(dtype).eps
    assert errors.max() < 10 * eps**0.5 and np.median(errors) < 200 * eps


def normal_problems(shape, seed):
    rng = np.random.default_rng(seed)
    A = rng.standard_normal((COUNT, *SHAPES[shape]))
    return rng, A, A.sum(2) + 1 + rng.standard_normal(A.shape[:2])


def decades(rng, shape, half_width=30):
    return 10 ** rng.uniform(-half_width, half_width, shape)


@every_dtype
@every_shape
@pytest.mark.parametrize("ridge", [0.0, 1.0])
def test_column_sizes_over_sixty_decades(dtype, shape, ridge):
    rng, A, b = normal_problems(shape, 0)
    sizes = decades(rng, (COUNT, A.shape[2]))
    _, found, exact = solved(dtype, True, A * sizes[:, None], b, ridge=ridge)
    assert_close(found[0], exact[0], dtype, np.maximum(sizes, ridge))
    if not ridge:
        assert_close(found[2], exact[2], dtype)


@every_dtype
@every_shape
@pytest.mark.parametrize("ridge", [0.0, 1.0])
def test_row_sizes_over_sixty_decades(dtype, shape, ridge):
    rng, A, b = normal_problems(shape, 1)
    sizes = decades(rng, b.shape, 30 if dtype == np.float64 else 15)
    _, found, exact = solved(dtype, False, A * sizes[..., None], b * sizes, ridge=ridge)
    assert_close(found[0], exact[0], dtype)


@every_dtype
@pytest.mark.parametrize("kind", ["entry", "row", "rows", "weight"])
def test_a_few_huge_rows_leave_the_others_their_say(dtype, kind):
    rng, A, b = normal_problems("tall", 2)
    noise, weights, huge = b - A.sum(2), np.ones(b.shape), 10 ** rng.uniform(0, 30, (COUNT, 1, 1))
    if kind == "weight":
        weights[:, 2:4] = huge[:, 0]
    else:
        A[:, : 1 + (kind == "rows"), : 1 if kind == "entry" else None] *= huge
    _, found, exact = solved(dtype, True, A, A.sum(2) + noise, weights)
    assert_close(found[0], exact[0], dtype)


@every_dtype
@every_shape
@pytest.mark.parametrize("ridge", [0.0, 0.1])
def test_offsets(dtype, shape, ridge):
    rng, A, b = normal_problems(shape, 3)
    offsets = 10 ** rng.uniform(0, 3 if dtype == np.float32 else 11, (COUNT, 1, A.shape[2]))
    _, found, exact = solved(dtype, True, A + offsets, b + 20, ridge=ridge)
    assert_close(found[0], exact[0], dtype)
    assert_close(found[2], exact[2], dtype)


def degenerate(A, rng):
    """Each problem gets a column and a row that are zero, repeated or, for the column, constant."""
    A, kinds = A.copy(), rng.integers(0, 3, (2, COUNT, 1))
    A[:, -1] = np.choose(kinds[0], [0, A[:, 0], A[:, -1]])
    A[:, :, -1] = np.choose(kinds[1], [0, A[:, :, 1], rng.uniform(1, 9, (COUNT, 1))])
    return A


@every_dtype
@every_shape
@pytest.mark.parametrize("ridge", [0.0, 0.1])
@pytest.mark.parametrize("blurred", [False, True])
def test_constant_repeated_and_zero_columns_and_rows(dtype, shape, ridge, blurred):
    rng, A, b = normal_problems(shape, 4)
    A = degenerate(A, rng)
    blur = 1 + blurred * np.finfo(dtype).eps * rng.integers(-1, 2, A.shape)
    _, found, exact = solved(dtype, True, A * blur, b, ridge=ridge, reference=A)
    assert_close(found[0], exact[0], dtype)
    for gradient in (1, 2) if ridge else (2,):
        assert_close(found[gradient], exact[gradient], dtype)


@every_dtype
@every_shape
@pytest.mark.parametrize("intercept", [False, True])
def test_gradients_under_a_ridge_reach_rows_of_weight_zero(dtype, shape, intercept):
    rng, A, b = normal_problems(shape, 5)
    weights = rng.uniform(0.5, 2, b.shape) * (np.arange(b.shape[1]) != 1)
    _, found, exact = solved(
        dtype, intercept, degenerate(A, rng), b, weights, decades(rng, COUNT, 1)
    )
    for ours, reference in zip(found, exact, strict=True):
        assert_close(ours, reference, dtype)


@every_dtype
def test_probabilities_that_sum_to_one_are_collinear_and_not_uneven(dtype):
    rng, A, b = normal_problems("tall", 8)
    logits = dtype(25 * np.eye(4)[rng.choice(4, b.shape, p=[0.85, 0.05, 0.05, 0.05])] + A)
    logits[:, :4] = 25 * np.eye(4)
    A = np.exp(logits) / np.exp(logits).sum(2, keepdims=True)
    fits, found, exact = solved(dtype, True, A, b, reference=A.round())
    assert (fits.rank == 4).all()
    np.testing.assert_allclose(found[0], exact[0], atol=1e-4)


@every_dtype
def test_collinear_columns_split_by_the_ridge_at_any_size(dtype):
    rng, A, b = normal_problems("tall", 6)
    A[:, :, 1], A[:, :, 3] = 4 * A[:, :, 0], A[:, :, 2] / 2
    sizes = np.repeat(2.0 ** rng.integers(-90, 90, (COUNT, 2)), 2, axis=1)
    fits, found, exact = solved(dtype, True, A * sizes[:, None], b, ridge=1.0)
    assert (fits.rank == 3).all()
    assert_close(found[0], exact[0], dtype, np.maximum(sizes, 1))


@pytest.mark.parametrize("loss", [Huber(), L1()], ids=repr)
@pytest.mark.slow
def test_robust_fits_in_float32_match_float64_on_uneven_data(loss):
    rng = np.random.default_rng(7)
    A, sizes = rng.standard_normal((COUNT, 41, 3)), decades(rng, (COUNT, 1, 3), 10)
    A[:, 0] *= np.where(rng.random((COUNT, 3)) < 0.6, 10 ** rng.uniform(3, 20, (COUNT, 1)), 1)
    b = np.float32(A.sum(2) + 1 + rng.standard_t(3, A.shape[:2]))
    A = np.float32(A * sizes)
    solve = jax.jit(jax.vmap(lambda A, b: sj.regress(KEY, A, b, loss, intercept=True)))
    double = solve(np.float64(A), np.float64(b))
    with jax.enable_x64(False):
        single = jax.device_get(solve(A, b))
    assert (single.status == sj.Status.CONVERGED).all() and (double.status == 0).all()
    assert np.abs(double.coef * sizes[:, 0] - 1).max() < 1.5
    assert_close(single.coef, double.coef, np.float32, sizes[:, 0])
