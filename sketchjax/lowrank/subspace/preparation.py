"""From a caller's matrix and options to weighted points in safe units."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from sketchjax.arguments.data import Matrix
from sketchjax.core.products import dot
from sketchjax.linalg.rank import unit_near
from sketchjax.losses import traits_of
from sketchjax.lowrank.goal import Goal, Request
from sketchjax.lowrank.subspace.points import Points, safe_sqrt
from sketchjax.operators.dense import Dense
from sketchjax.operators.design import Design
from sketchjax.sketches import uniform_sample
from sketchjax.sketches.sampling.row_sample import draw
from sketchjax.status import Status, status_of

# Whether a column varies is judged from about so many strips of rows.
_JUDGED_STRIPS = 8
# The medoid is that of so many rows, most of which are sure to be inliers.
_MEDOID_ROWS = 48


def checked_options(
    loss: Any, scale: Any, tol: Any, max_steps: Any, matrix: Matrix, throw: bool
) -> Request:
    options = Request.checked(loss, scale, tol, max_steps, matrix.dtype, throw)
    if traits_of(options.loss).counting:
        raise ValueError("L0 counts entries; use robust_low_rank, or Tukey() for outlying rows")
    return options


def screened(matrix: Matrix, options: Request) -> tuple[jax.Array, jax.Array]:
    """A unit in which squared lengths are in range, and the status of the input."""
    values = lax.stop_gradient(matrix.values)
    sizes = (jnp.abs(values) * 2.0**-12).sum(tuple(range(1, values.ndim)))
    mean = sizes.sum() / max(values.size, 1) * 2.0**12
    sound = jnp.isfinite(mean)
    if not options.loss.scale_free:
        # Beside a huge row, the others' squares would vanish and pass for an exact fit.
        floor = sizes.max(initial=0) * jnp.finfo(sizes.dtype).tiny ** 0.5
        sound &= 2 * (sizes >= floor).sum() >= (sizes > 0).sum()
    return unit_near(mean), status_of(options.invalid(), (~sound, Status.NONFINITE))


def explain(status_code: jax.Array, matrix: Matrix) -> str | None:
    """Why `screened` refused a finite matrix."""
    if int(status_code) != Status.NONFINITE or not np.isfinite(np.asarray(matrix.values)).all():
        return None
    return (
        f"the squares of A's rows are out of range for {matrix.dtype}; its largest entry is "
        f"{np.abs(matrix.values).max():.3g}. Remove fill values, or use float64"
    )


def medoid(key: jax.Array, view: Design) -> jax.Array:
    """A central row: of a few random ones, the nearest to the others."""
    indices = uniform_sample(key, min(view.shape[0], _MEDOID_ROWS), view.shape[0]).indices
    rows = view.matrix.take(indices)
    moved = lax.stop_gradient(rows - rows[0]) / view.unit
    gram = dot(moved, moved.T)
    squares = jnp.diagonal(gram) + jnp.diagonal(gram)[:, None] - 2 * gram
    return rows[jnp.argmin(safe_sqrt(squares).sum(1))]


def _varies(view: Design) -> jax.Array:
    """Which columns may carry rounding errors of the size of the centre. Constant ones do not."""
    stride = max(view.strips // _JUDGED_STRIPS, 1)
    return view.column_sizes(None, jnp.zeros_like(view.shift), stride)[2]


def prepared(view: Design, options: Request) -> tuple[Points, Goal, jax.Array]:
    """The rows, the goal in their units, and their lengths."""
    rows = Points.of(view)
    view, lengths = rows.view, safe_sqrt(lax.stop_gradient(rows).squared_lengths())
    logs = jnp.log(jnp.where(lengths > 0, lengths, 1))
    typical = jnp.exp(logs.sum() / jnp.maximum((lengths > 0).sum(), 1).astype(logs.dtype))
    offset = (
        0.0 if view.center is None else jnp.linalg.norm(view.center * _varies(view) / view.unit)
    )
    rounding, kinked_tol = (1e-3, 1e-3) if view.dtype == jnp.float32 else (1e-5, 0.0)
    return rows, Goal.of(options, view.unit, typical, rounding, kinked_tol, offset), lengths


def sampled(key: jax.Array, rows: Points, goal: Goal, lengths: jax.Array, count: int) -> Points:
    """`count` of the rows, half at random and half by the loss of their length."""
    weights = jnp.ones_like(lengths) if rows.weights is None else rows.weights
    if count >= len(lengths):
        return dataclasses.replace(rows, weights=weights)
    costs = weights * goal.cost(lengths + goal.resolution, goal.level(goal.typical, lengths.max()))
    sample = draw(key, count, costs / costs.mean() + weights / weights.mean())
    taken, beyond = sample.indices, jnp.broadcast_to(rows.beyond, lengths.shape)
    return Points(
        Dense(rows.view.take(taken)).centred(None), sample.weights * weights[taken], beyond[taken]
    )
