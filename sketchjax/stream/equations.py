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
from sketchjax.linalg.rank import positive_or
from sketchjax.linalg.scale import NORMAL_MAD, S_LOSS, bisquare
from sketchjax.operators.design import Design
from sketchjax.regression.loss_forms import is_linear_program, quantile_level
from sketchjax.regression.problem import RegressionProblem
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


def has_median(problem: RegressionProblem) -> bool:
    return problem.estimates_scale and problem.loss.convex


def has_s_estimate(problem: RegressionProblem) -> bool:
    return problem.estimates_scale and not problem.loss.convex


def residuals(problem: RegressionProblem, design: Design, point: Point) -> jax.Array:
    """One column for each of `point.xs`, with zeros where the weight is zero."""
    fitted = jnp.stack([design.times(x) for x in point.xs], 1)
    return jnp.where(_weights(problem)[:, None] > 0, problem.b[:, None] - fitted, 0)


def cost(problem: RegressionProblem, residual: jax.Array, scale: jax.Array) -> jax.Array:
    """The objective without the ridge."""
    return problem.replace(penalty=None).objective(residual, scale, scale)


def terms(problem: RegressionProblem, design: Design, r: jax.Array, focus: Focus) -> Sums:
    """For each row, its factors in sums of the rows of Z, and its terms in sums of numbers."""
    scale, none = focus.point.scale, r[:, :0].T
    loss = problem.standardised(design).loss
    psi = loss.psi(r[:, 0] / scale)
    if is_linear_program(problem.loss):
        tied = tied_rows(r[:, 0], focus)
        tau = quantile_level(loss)
        dual = jnp.clip((r[:, 1] - r[:, 0]) / scale, tau - 1, tau)
        return Sums(jnp.stack([jnp.where(tied, dual, psi), tied.astype(r.dtype)]), none)
    if has_median(problem):
        gap, level = _median_gap(r[:, 0], focus), 4 * focus.level
        sides = jnp.stack([gap < -level, gap > level, jnp.abs(gap) <= level])
        return Sums(psi[None], sides.astype(r.dtype))
    if has_s_estimate(problem):
        v = r[:, 1] / scale
        return Sums(jnp.stack([psi, S_LOSS.psi(v)]), jnp.stack([jnp.ones_like(v), bisquare(v)]))
    return Sums(psi[None], none)


def add_up(design: Design, each: Sums, weights: jax.Array) -> Sums:
    vectors = jnp.stack([design.transposed_times(weights * factor) for factor in each.vectors])
    return Sums(vectors, dot(each.scalars, weights))


def _median_gap(r: jax.Array, focus: Focus) -> jax.Array:
    return jnp.abs(r) - NORMAL_MAD * focus.point.scale


def _weights(problem: RegressionProblem) -> jax.Array:
    assert problem.weights is not None
    return problem.weights


def tied_rows(r: jax.Array, focus: Focus) -> jax.Array:
    return jnp.abs(r) <= 16 * focus.level + _TIE * focus.typical


def _claims(
    problem: RegressionProblem, each: Sums, r: jax.Array, leverage: jax.Array, focus: Focus
) -> list[jax.Array]:
    """Reasons to keep a row. Its residual moves with x in proportion to √leverage."""
    norm, r = jnp.sqrt(leverage), r[:, 0]
    claims = [leverage, norm * jnp.abs(each.vectors[0])]
    if is_linear_program(problem.loss):
        tied = tied_rows(r, focus)
        claims += [norm * ~tied / (jnp.abs(r) + focus.floor), norm * tied]
    else:
        claims += [norm / (jnp.abs(r) + focus.floor + focus.point.scale)]
    if has_median(problem):
        claims += [norm / (jnp.abs(_median_gap(r, focus)) + focus.floor)]
    return [claim * _weights(problem) for claim in claims]


@jax.jit
def focus_on(
    problem: RegressionProblem, frame: Frame, point: Point, share: Any, count: Any
) -> Focus:
    """From a sample. Each claim gets an equal part of the next, which holds this `share`."""
    design = frame.design(problem.matrix)
    posed, r = problem.standardised(design), residuals(problem, design, point)
    level = posed.rounding.level(point.xs[0])
    size = jnp.abs(r[:, 0])
    inexact = posed.weigh(size > 16 * level)
    guess = positive_or(posed.mean(size), level)
    median = middle_values(size, inexact, guess, rtol=0.1)[0]
    typical = jnp.where(inexact.sum() > 0, jnp.maximum(median, level), level)
    focus = Focus(point, level, typical, jnp.maximum(_NEAREST * share * typical, level), level)
    claims = _claims(
        problem, terms(problem, design, r, focus), r, frame.leverage(problem.matrix), focus
    )
    return focus._replace(shares=1 / positive_or(jnp.stack(claims).sum(1), posed.total / count))


@jax.jit
def measure(
    models: RegressionProblem,
    frame: Frame,
    matrix: Matrix,
    b: jax.Array,
    w: jax.Array,
    focus: Focus,
) -> tuple[jax.Array, jax.Array, tuple[Sums, jax.Array]]:
    """For a chunk with all its targets: the residuals, each row's importance, the sums and cost."""
    design, leverage = frame.design(matrix), frame.leverage(matrix)

    def one_target(
        model: RegressionProblem, b: jax.Array, w: jax.Array, focus: Focus
    ) -> tuple[jax.Array, jax.Array, tuple]:
        problem = model.replace(matrix=matrix, b=b, weights=w)
        r = residuals(problem, design, focus.point)
        each = terms(problem, design, r, focus)
        importance: Any = sum(
            map(jnp.multiply, focus.shares, _claims(problem, each, r, leverage, focus))
        )
        return r, importance, (add_up(design, each, w), cost(problem, r[:, 0], focus.point.scale))

    r, importance, sums = jax.vmap(one_target, (0, 1, 1, 0), (1, 0, 0))(models, b, w, focus)
    return r, jnp.minimum(jnp.nan_to_num(importance), 1e100).sum(0), sums
