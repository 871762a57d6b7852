"""Damped Newton, for a small dense problem with a smooth convex loss and nothing unusual about it.

Each step weights the rows by ψ′(v), blended with reweighted least squares' ψ(v)/v. As in Fan and
Yuan's variant of Levenberg and Marquardt's method, the share of the second is the size of the
gradient, so the steps are safe far away and converge quadratically nearby. There is no line search
and no other safeguard. Instead the answer says whether it can be trusted, and `descend` takes over
where it cannot.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from sketchjax.core.products import dot, summed
from sketchjax.core.tracing import share_of_batch
from sketchjax.linalg.cholesky import by_elimination, solve_small
from sketchjax.linalg.quantiles import nearly_median
from sketchjax.linalg.rank import is_in_range, positive_or
from sketchjax.linalg.scale import NORMAL_MAD
from sketchjax.linalg.whitening import is_well_conditioned, typical_row
from sketchjax.losses import Loss, traits_of
from sketchjax.operators.dense_design import formed
from sketchjax.regression.fit import Start
from sketchjax.regression.problem import RegressionProblem
from sketchjax.regression.solvers.descent import LAST_STEP_RATE, LONGEST_LAST_STEP, Limits

# With more unknowns, a Hessian costs more than the steps of conjugate gradients that it saves.
_MOST_UNKNOWNS = 32
# Nearly every problem that converges at all takes under half as many steps.
_MAX_STEPS = 24
# A batch stops once no more than this share of it is unfinished. Those cost less apart.
_STRAGGLERS = 1 / 64
# Steps allow for the scale's own move from this error on, unless that would return more than the
# second share of a step: such a fixed point may repel the plain iteration.
_COUPLED_ERROR, _MOST_COUPLING = 0.02, 0.5
# A gradient that keeps this share of its size has stalled.
_STALLED = 0.5
# The rounding in a residual must be under eps to this power, in units of the scale.
_RESIDUAL_DIGITS = 0.6
# A scale under this many roundings of the fitted values may belong to an exact fit.
_EXACT_ROUNDINGS = 256
# The rounding in the gradient of a well-conditioned problem.
_GRADIENT_ROUNDINGS = 4


class Trial(NamedTuple):
    """An answer in the columns (A − shift)·gain, which `basis` whitens."""

    shift: jax.Array  # (d,)
    gain: jax.Array  # (d,)
    basis: jax.Array  # (k, k)
    x: jax.Array  # (k,)
    scale: jax.Array
    objective: jax.Array
    steps: jax.Array
    trusted: jax.Array


class _Point(NamedTuple):
    x: jax.Array  # (k,), from the start
    v: jax.Array  # (n,): the residuals over the scale
    scale: jax.Array
    settled: jax.Array  # the scale is exactly the one that the residuals call for
    gap: jax.Array | None  # between the two |v| whose midpoint sets an estimated scale
    gradient: jax.Array  # (k,), downhill
    error: jax.Array  # the cosine that `tol` bounds
    rounding: jax.Array  # in v, over the size of ψ(v)


class _State(NamedTuple):
    point: _Point
    hessian: jax.Array  # (k, k), of the step that led there
    steps: jax.Array
    converged: jax.Array


def is_smooth_and_convex(loss: Loss) -> bool:
    return loss.convex and traits_of(loss).subquadratic


def suits_newton(problem: RegressionProblem) -> bool:
    (count, unknowns), smooth = problem.shape, is_smooth_and_convex(problem.loss)
    return smooth and problem.is_small and unknowns <= min(_MOST_UNKNOWNS, count // 2)


def newton(problem: RegressionProblem, start: Start | None, limits: Limits) -> Trial:
    """From `start` if it is finite, and otherwise from least squares."""
    eps, unknowns, weights = problem.eps, problem.shape[1], problem.weights
    status = problem.input_status(scan_matrix=weights is not None)
    design = problem.design
    shift = typical_row(design, weights)
    design = formed(design.replace(shift=shift, has_shift=design.intercept))
    posed = problem.standardised(design)
    loss, total, stiffness = posed.loss, posed.total, posed.stiffness(jnp.ones((), design.dtype))
    ridge = jnp.zeros(unknowns, design.dtype) if stiffness is None else stiffness

    gram, score = (
        design.gram(weights) / total,
        design.transposed_times(posed.weigh(posed.b)) / total,
    )
    sizes, identity = jnp.sqrt(jnp.diagonal(gram)), jnp.eye(unknowns, dtype=design.dtype)
    inverse = solve_small(gram, identity)
    inflation = jnp.diagonal(inverse) * sizes**2
    usual = (status == 0) & (limits.tol >= 0) & (2 * unknowns <= posed.observations)
    usual &= is_in_range(sizes**2 * total).all() & is_in_range(sizes**2).all()
    usual &= is_well_conditioned(inflation.max(), shift / sizes[: len(shift)])

    def at(x: jax.Array, scale: jax.Array, moved: jax.Array) -> _Point:
        residual = remainder - design.times(x)
        if problem.scale is None:
            low, high, settled = nearly_median(
                jnp.abs(residual), weights, scale * NORMAL_MAD, moved
            )
            scale = jnp.where(moved, (low + high) / (2 * NORMAL_MAD), scale)
            gap = (high - low) / scale
        else:
            scale, settled, gap = problem.scale, jnp.ones((), bool), None
        v = residual * (1 / scale)
        psi = loss.psi(v)
        gradient = design.transposed_times(posed.weigh(psi)) / total - ridge * (
            (origin + x) / scale
        )
        psi_size = jnp.sqrt(posed.mean(psi**2))
        error = jnp.sqrt(dot(gradient, dot(inverse, gradient))) / psi_size
        rounding = eps * dot(sizes, jnp.abs(x)) / scale / psi_size
        return _Point(x, v, scale, settled, gap, gradient, error, rounding)

    def step_from(point: _Point, hessian: jax.Array) -> jax.Array:
        return point.scale * solve_small(hessian, point.gradient[:, None])[:, 0]

    def iterate(state: _State) -> _State:
        last, done = state.point, state.converged
        secant, tangent = loss.weight(last.v), loss.curvature(last.v)
        damping = jnp.where(state.steps == 0, 1, jnp.minimum(last.error, 1))
        hessian = design.gram(posed.weigh(tangent + damping * (secant - tangent)))
        hessian = hessian / total + jnp.diag(ridge)
        if last.gap is not None:
            hessian -= _scale_coupling(posed, last, ridge * (origin + last.x), inverse)
        point = at(
            jnp.where(done, last.x, last.x + step_from(last, hessian)), last.scale, usual & ~done
        )
        converged = done | _termination(last, point, limits.tol, eps)
        return _State(point, hessian, state.steps + ~done, converged)

    def unfinished(state: _State) -> jax.Array:
        going = usual & ~state.converged & ~jnp.isnan(state.point.error)
        going &= state.steps < jnp.minimum(limits.max_steps, _MAX_STEPS)
        return share_of_batch(going) > _STRAGGLERS

    origin = dot(inverse, score)
    if stiffness is not None:
        origin = solve_small(gram + jnp.diag(ridge), score[:, None])[:, 0]
    if start is not None:
        given = design.from_coefficients(start.coef, start.intercept)
        origin = jnp.where(jnp.isfinite(given).all(), given, origin)
    # The steps fit what the start leaves, so that large fitted values are rounded only once.
    remainder = posed.b - design.times(origin)
    scale = posed.mean(jnp.abs(remainder))
    scale = scale if start is None else positive_or(start.scale, scale)
    first = _State(
        at(jnp.zeros_like(origin), scale, usual), gram, jnp.int32(0), jnp.zeros((), bool)
    )
    end, hessian, steps, converged = lax.while_loop(unfinished, iterate, first)

    # One more step needs no pass. If it is far longer than its gradient, the cost is flat there.
    step, width = step_from(end, hessian), len(shift)
    longest = (LONGEST_LAST_STEP * end.scale) ** 2 * dot(end.gradient, dot(inverse, end.gradient))
    trusted = usual & converged & end.settled & (dot(step, dot(gram, step)) <= longest)
    trusted &= (steps <= limits.max_steps) & (end.rounding < eps**_RESIDUAL_DIGITS)
    trusted &= end.scale > _EXACT_ROUNDINGS * eps * dot(sizes, jnp.abs(origin))
    cost = problem.objective(end.v * end.scale, (origin + end.x)[:width], end.scale)
    basis, x = by_elimination(gram / sizes / sizes[:, None]), (origin + (end.x + step)) * sizes
    return Trial(shift, 1 / sizes[:width], basis, x, end.scale, cost, steps, trusted)


def _scale_coupling(
    problem: RegressionProblem, point: _Point, penalty_slope: jax.Array, inverse: jax.Array
) -> jax.Array:
    """What the Jacobian loses because the scale follows the middle rows, a matrix of rank one.

    Without it the scale converges only linearly. Far away, the middle rows change at every step.
    """
    assert point.gap is not None
    design, v = problem.design, point.v
    reach = point.gap / 2 + _GRADIENT_ROUNDINGS * problem.eps
    middle = problem.weigh(jnp.where(jnp.abs(jnp.abs(v) - NORMAL_MAD) <= reach, jnp.sign(v), 0))
    by_x = design.transposed_times(middle) / (NORMAL_MAD * positive_or(summed(jnp.abs(middle)), 1))
    by_scale = design.transposed_times(problem.weigh(problem.loss.curvature(v) * v)) / problem.total
    by_scale -= penalty_slope / point.scale
    useful = (point.error < _COUPLED_ERROR) & (dot(by_x, dot(inverse, by_scale)) < _MOST_COUPLING)
    return jnp.where(useful, jnp.outer(by_scale, by_x), 0)


def _termination(last: _Point, point: _Point, tol: jax.Array | float, eps: float) -> jax.Array:
    """The next step will meet the tolerance, or the error has stalled at its rounding."""
    rate = jnp.clip(point.error / positive_or(last.error, 1), LAST_STEP_RATE, 1)
    noise = _GRADIENT_ROUNDINGS * eps
    stalled = (rate > _STALLED) & (point.error <= _GRADIENT_ROUNDINGS * (noise + point.rounding))
    return point.settled & ((point.error * rate <= jnp.maximum(tol, noise)) | stalled)
