"""The sums that define a fit, and how much each row matters to them.

A sample that has the stream's values of these sums at a point is optimal there if and only if the
stream is. Everything here handles one target.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from sketchjax.arguments.data import Matrix
from sketchjax.core.products import dot
from sketchjax.linalg.quantiles import middle_values
from sketchjax.operators.design import Design
from sketchjax.regression.loss_forms import is_linear_program, quantile_level
from sketchjax.regression.problem import positive_or
from sketchjax.regression.scale import NORMAL_MAD, S_LOSS, bisquare
from sketchjax.regression.task import Task, objective, pose
from sketchjax.stream.pilot import Frame

# Residuals within this share of the typical one lie on a linear program's fit.
_TIE = 1e-10
# Rows closer than this share of the sample's range are equally close.
_NEAREST = 0.005


class Point(NamedTuple):
    """`xs` holds the fit in standardised columns. A second row is the S-estimate that sets the
    scale, or for a linear program the fit of the loss rounded over `scale`."""

    xs: Any
    scale: Any


class Focus(NamedTuple):
    """Where a pass measures, and the sizes that guide its sampling."""

    point: Point
    level: jax.Array  # of rounding in a residual
    typical: jax.Array  # the median of the residuals above that level
    floor: jax.Array
    shares: jax.Array  # the factor on each of the `_claims`


class Sums(NamedTuple):
    vectors: jax.Array
    scalars: jax.Array


def has_median(task: Task) -> bool:
    return task.estimates_scale and task.loss.convex


def has_s_estimate(task: Task) -> bool:
    return task.estimates_scale and not task.loss.convex


def residuals(task: Task, design: Design, point: Point) -> jax.Array:
    """One column for each of `point.xs`, with zeros where the weight is zero."""
    fitted = jnp.stack([design.times(x) for x in point.xs], 1)
    return jnp.where(_weights(task)[:, None] > 0, task.b[:, None] - fitted, 0)


def cost(task: Task, residual: jax.Array, scale: jax.Array) -> jax.Array:
    """The objective without the ridge."""
    return objective(task.replace(ridge=None), residual, scale, scale)


def terms(task: Task, design: Design, r: jax.Array, focus: Focus) -> Sums:
    """For each row, its factors in sums of the rows of Z, and its terms in sums of numbers."""
    scale, none = focus.point.scale, r[:, :0].T
    loss = pose(task, design).loss
    psi = loss.psi(r[:, 0] / scale)
    if is_linear_program(task.loss):
        tied = tied_rows(r[:, 0], focus)
        tau = quantile_level(loss)
        dual = jnp.clip((r[:, 1] - r[:, 0]) / scale, tau - 1, tau)
        return Sums(jnp.stack([jnp.where(tied, dual, psi), tied.astype(r.dtype)]), none)
    if has_median(task):
        gap, level = _median_gap(r[:, 0], focus), 4 * focus.level
        sides = jnp.stack([gap < -level, gap > level, jnp.abs(gap) <= level])
        return Sums(psi[None], sides.astype(r.dtype))
    if has_s_estimate(task):
        v = r[:, 1] / scale
        return Sums(jnp.stack([psi, S_LOSS.psi(v)]), jnp.stack([jnp.ones_like(v), bisquare(v)]))
    return Sums(psi[None], none)


def add_up(design: Design, each: Sums, weights: jax.Array) -> Sums:
    vectors = jnp.stack([design.transposed_times(weights * factor) for factor in each.vectors])
    return Sums(vectors, dot(each.scalars, weights))


def _median_gap(r: jax.Array, focus: Focus) -> jax.Array:
    return jnp.abs(r) - NORMAL_MAD * focus.point.scale


def _weights(task: Task) -> jax.Array:
    assert task.weights is not None
    return task.weights


def tied_rows(r: jax.Array, focus: Focus) -> jax.Array:
    return jnp.abs(r) <= 16 * focus.level + _TIE * focus.typical


def _claims(
    task: Task, each: Sums, r: jax.Array, leverage: jax.Array, focus: Focus
) -> list[jax.Array]:
    """Reasons to keep a row. Its residual moves with x in proportion to √leverage."""
    norm, r = jnp.sqrt(leverage), r[:, 0]
    claims = [leverage, norm * jnp.abs(each.vectors[0])]
    if is_linear_program(task.loss):
        tied = tied_rows(r, focus)
        claims += [norm * ~tied / (jnp.abs(r) + focus.floor), norm * tied]
    else:
        claims += [norm / (jnp.abs(r) + focus.floor + focus.point.scale)]
    if has_median(task):
        claims += [norm / (jnp.abs(_median_gap(r, focus)) + focus.floor)]
    return [claim * _weights(task) for claim in claims]


@jax.jit
def focus_on(task: Task, frame: Frame, point: Point, share: Any, count: Any) -> Focus:
    """From a sample. Each claim gets an equal part of the next, which holds this `share`."""
    design = frame.design(task.matrix)
    problem, r = pose(task, design), residuals(task, design, point)
    level = problem.rounding.level(point.xs[0])
    size = jnp.abs(r[:, 0])
    inexact = problem.weigh(size > 16 * level)
    guess = positive_or(problem.mean(size), level)
    median = middle_values(size, inexact, guess, rtol=0.1)[0]
    typical = jnp.where(inexact.sum() > 0, jnp.maximum(median, level), level)
    focus = Focus(point, level, typical, jnp.maximum(_NEAREST * share * typical, level), level)
    claims = _claims(task, terms(task, design, r, focus), r, frame.leverage(task.matrix), focus)
    return focus._replace(shares=1 / positive_or(jnp.stack(claims).sum(1), problem.total / count))


@jax.jit
def measure(
    model: Task, frame: Frame, matrix: Matrix, b: jax.Array, w: jax.Array, focus: Focus
) -> tuple[jax.Array, jax.Array, tuple[Sums, jax.Array]]:
    """For a chunk with all its targets: the residuals, each row's importance, the sums and cost."""
    design, leverage = frame.design(matrix), frame.leverage(matrix)

    def one_target(b: jax.Array, w: jax.Array, focus: Focus) -> tuple[jax.Array, jax.Array, tuple]:
        task = model.replace(matrix=matrix, b=b, weights=w)
        r = residuals(task, design, focus.point)
        each = terms(task, design, r, focus)
        importance: Any = sum(
            map(jnp.multiply, focus.shares, _claims(task, each, r, leverage, focus))
        )
        return r, importance, (add_up(design, each, w), cost(task, r[:, 0], focus.point.scale))

    r, importance, sums = jax.vmap(one_target, (1, 1, 0), (1, 0, 0))(b, w, focus)
    return r, jnp.minimum(jnp.nan_to_num(importance), 1e100).sum(0), sums
