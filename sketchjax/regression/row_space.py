"""A wide problem. Its least-norm or ridge solution lies in the row space, where it is square."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.scipy.linalg import solve_triangular

from sketchjax.core.hashing import uniforms
from sketchjax.core.implicit import known_value
from sketchjax.core.products import dot, transposed_dot
from sketchjax.core.tracing import filled
from sketchjax.linalg.rank import RANK_ROUNDINGS, data_rounding, is_resolved
from sketchjax.linalg.whitening import inverse_root, standardise
from sketchjax.operators.dense import Dense
from sketchjax.regression.fit import Estimate, Start
from sketchjax.regression.problem import RegressionProblem
from sketchjax.status import Status

# Two rows that differ by this many roundings are the same row.
_REPEAT_ROUNDINGS = 4

#: Solves a problem from a start. It returns a linear program's dual values, and a function that
#: gives the estimate its derivatives in a problem of the same value.
Solve = Callable[
    [RegressionProblem, Start | None],
    tuple[jax.Array | None, Callable[[RegressionProblem], Estimate]],
]


class _RowSpace(NamedTuple):
    """The constant factors of the n×d `rows`. Past the rank, columns are zero."""

    rows: jax.Array
    span: jax.Array  # (d, n), orthonormal
    mix: jax.Array  # (n, n), with rows.T @ mix = span
    repeats: jax.Array  # (n, n), the part of each row's motion that the span does not follow
    dead: jax.Array  # (n, 1), the rows of weight zero


class _Reduced(NamedTuple):
    """The n×d `rows` = (A − shift)·gain, and their row space."""

    rows: jax.Array
    shift: jax.Array
    gain: jax.Array
    space: _RowSpace


def wide_rank(problem: RegressionProblem) -> jax.Array:
    """The rank that `fit_wide` finds."""
    span = _reduced(problem, jnp.ones((), bool)).space.span
    return (span != 0).any(0).sum(dtype=jnp.int32) + problem.intercept


def _reduced(problem: RegressionProblem, usable: jax.Array) -> _Reduced:
    count, width = problem.matrix.shape
    weights = jnp.ones_like(problem.b) if problem.weights is None else problem.weights
    weights = jnp.where(usable, weights, 1)
    live = usable & (weights > 0)
    rough, _, varies = standardise(*lax.stop_gradient((problem.design.replace(live=live), weights)))
    design = rough.replace(matrix=problem.matrix, live=usable & problem.usable_rows())
    rows = design.take(jnp.arange(count))[:, :width]
    rows -= lax.stop_gradient(jnp.where(live[:, None] & ~varies, rows, 0))

    # Measured from one of the rows, they span what they do from their mean. The smallest spoils no
    # digits of the others.
    origin = rows[jnp.argmin(jnp.where(live, jnp.abs(rows).max(1), jnp.inf))] * problem.intercept
    rows, shift = rows - origin, rough.shift + origin / rough.gain
    # The scale of each column moves with the data, and the least norm with it.
    shares = weights / weights.sum()
    counted = jnp.where(live[:, None], rows, 0)
    variance = dot(shares, (counted - problem.intercept * dot(shares, counted)) ** 2)
    deviation = jnp.sqrt(jnp.where(variance > 0, variance, 1))
    unit = 1 / deviation
    if problem.penalty is not None:
        unit = jnp.where(problem.penalty.holds, 1 / rough.gain, unit)
    rows, gain = rows * unit, rough.gain * unit
    rounding = data_rounding(shift, varies * rough.gain / deviation)
    space = _row_space(*lax.stop_gradient((rows, live, deviation * unit, rounding)))
    return _Reduced(rows, shift, gain, space)


def fit_wide(problem: RegressionProblem, start: Start | None, solve: Solve) -> Estimate:
    """The optimum of a problem with more columns than rows."""
    status = lax.stop_gradient(problem).input_status(scan_matrix=True)
    rows, shift, gain, space = _reduced(problem, status < int(Status.NONFINITE))
    count, width = rows.shape
    span = known_value(_moving_span, space.span, (rows, space))
    square = problem.replace(matrix=Dense(dot(rows, span)))
    if start is not None:
        coef, intercept, scale = start
        start = Start(dot(coef / gain, span), intercept + dot(shift, coef), scale)
    dual, estimate_in = solve(square, start)
    found = estimate_in(square)
    # The zeros come from the fit because vmap needs a value to be batched wherever its tangent is.
    outside = jnp.zeros(width, rows.dtype) + 0 * found.status
    if problem.penalty is not None:
        at = square, found, dual, rows, span, space
        # That move changes the fitted values only to second order.
        moved = known_value(_fitted_outside, outside[:count], at)
        found = estimate_in(square.replace(b=square.b - moved))
        outside = known_value(_outside_span, outside, (square, found, *at[2:]))
    coef = gain * (dot(span, jnp.nan_to_num(found.coef)) + outside)
    return found._replace(coef=coef, intercept=found.intercept - dot(shift, coef)).flagged(status)


def _row_space(
    rows: jax.Array, live: jax.Array, lengths: jax.Array, rounding: jax.Array
) -> _RowSpace:
    """The rank is judged with columns divided by their `lengths`, and rows of one size."""
    count, eps = len(rows), jnp.finfo(rows.dtype).eps
    counted = jnp.where(live[:, None], rows, 0)
    blur = _REPEAT_ROUNDINGS * jnp.linalg.norm(rounding)
    sizes = jnp.abs(counted / lengths).max(1)
    sizes = jnp.where(sizes > 0, jnp.maximum(sizes, blur / eps**0.5), jnp.inf)[:, None]
    left, singular, _ = jnp.linalg.svd(counted / lengths / sizes, full_matrices=False)
    noise = jnp.linalg.norm(blur * left / sizes, axis=0)
    kept = lax.cummin(is_resolved(singular, noise, data=True).astype(jnp.int32)) > 0

    # Householder's method keeps the digits of small rows if the rows fall in size and no pivot is
    # small by accident (Cox and Higham). A random rotation sees to the latter.
    spare = jnp.diag(~kept).astype(rows.dtype)
    generic = uniforms(jax.random.key(0), "turn", (count, count), rows) * (kept & kept[:, None])
    mix = dot(left / sizes * jnp.where(kept, 1 / singular, 0), jnp.linalg.qr(generic + spare)[0])
    order = jnp.argsort(-lengths * (counted != 0).any(0))
    span, triangle = jnp.linalg.qr(transposed_dot(counted, mix)[order])
    span = jnp.zeros_like(span).at[order].set(span * kept)
    mix = solve_triangular(triangle + spare, mix.T, trans="T").T

    repeats = dot(left * ~kept, left.T)
    sizes = jnp.where(sizes < jnp.inf, sizes, 1)
    repeats = jnp.where(jnp.abs(repeats) > RANK_ROUNDINGS * eps, repeats * sizes / sizes.T, 0)
    return _RowSpace(rows, span, mix, repeats * (live & live[:, None]), ~live[:, None])


def _beyond(span: jax.Array, vectors: jax.Array) -> jax.Array:
    """The part outside the span. The second round clears what the first rounded."""
    for _ in range(2):
        vectors -= dot(span, transposed_dot(span, vectors))
    return vectors


def _moving_span(at: tuple[jax.Array, _RowSpace]) -> jax.Array:
    """An orthonormal basis of rows.T @ mix, which does not turn within itself."""
    rows, space = at[0], lax.stop_gradient(at[1])
    moved = transposed_dot(rows - space.rows, space.mix)
    identity = jnp.eye(len(rows), dtype=rows.dtype)
    within = identity + transposed_dot(space.span, moved)
    tilt = dot(_beyond(space.span, moved), jnp.linalg.inv(within))
    return dot(space.span + tilt, inverse_root(identity + transposed_dot(tilt, tilt)))


def _stray_rows(rows: jax.Array, space: _RowSpace) -> jax.Array:
    """Whatever of each row may lie outside the moving span."""
    space = lax.stop_gradient(space)
    return jnp.where(space.dead, rows, dot(space.repeats, rows - space.rows))


def _outside_span(at: Any) -> jax.Array:
    """The coefficients outside the span, which are zero but have derivatives.

    At the optimum, ridge·coef = Aᵀψ. A row that repeats others, or has no weight, adds a
    direction to the row space as soon as it moves or gains weight.
    """
    square, found, dual, rows, span, space = at
    usable = found.status < int(Status.NONFINITE)
    square, (coef, intercept, scale, dual) = (
        square.harmless(usable),
        filled(usable, (*found[:3], dual), 1),
    )
    residual = jnp.where(square.usable_rows(), square.b, 0) - square.matrix.times(coef) - intercept
    held = usable & square.penalty.holds
    slopes = jnp.where(held, square.loss_slopes(residual, scale, dual), 0)
    duals = slopes / jnp.where(held, square.penalty.strength, 1)
    return _beyond(span, dot(duals, _stray_rows(rows, space)))


def _fitted_outside(at: Any) -> jax.Array:
    *_, rows, _, space = at
    return dot(_stray_rows(rows, space), _outside_span(at))
