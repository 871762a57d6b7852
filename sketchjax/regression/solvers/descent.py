"""The solver for every smooth loss: preconditioned nonlinear conjugate gradients.

Directions follow Polak and Ribière's rule (Nocedal and Wright, Numerical Optimization, 5.2). The
preconditioner is the Cholesky factor of a weighted Gram matrix, which is rebuilt only where that
costs less than the steps it saves. Its weights move from ψ(v)/v, as in reweighted least squares, to
ψ′(v), as in Newton's method. The same loop solves the small problem and refines on the full data.

Z is n×k, and v = r/s. Gradients are stored with their sign changed, so that they point downhill.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from sketchjax.core.products import dot, row_sums, transposed_dot
from sketchjax.core.tracing import pytree, select, when
from sketchjax.linalg.rank import positive_or
from sketchjax.linalg.scale import ScaleRule, ScaleSearch, is_sure, next_scale
from sketchjax.linalg.whitening import inverse_root
from sketchjax.losses import traits_of
from sketchjax.regression.optimality import LAST_STEP_GAIN, imbalance_of
from sketchjax.regression.problem import RegressionProblem
from sketchjax.regression.solvers.line_search import line_search
from sketchjax.regression.solvers.reweighting import Guess

# Stopping.
# A step that leaves more than this share of the least error so far has stalled.
_PROGRESS = 0.7
# So many stalls near the attainable error, or so many at half of the digits, end the search.
_FEW_STALLS, _MANY_STALLS = 3, 20
# The estimate of the attainable error can be too small by this factor.
_NEAR_ATTAINABLE = 300
# The last step is trusted to shrink the gradient to this share, unless the cost is quadratic.
LAST_STEP_RATE = 0.02
# A last step this many times as long as its gradient follows a flat direction, and is left out.
LONGEST_LAST_STEP = 100
# The fit moves far less than the scale does, so the scale's tolerance is this much looser.
_SCALE_SLACK = 30

# Rounding.
# The residual is recomputed once it holds the rounding of an x this many times the present one.
# Least squares promises the accuracy of QR, and so allows only the second.
_RESTART_RATIO, _QUADRATIC_RESTART_RATIO = 16, 4
# By this step, restarts have dealt with a row of any size that float32 holds.
_LATE_STEPS = 40

# The scale.
# After this many steps the scale waits for the fit at each of its values, which cannot cycle.
_EAGER_SCALE_STEPS = 20

# The preconditioner.
# The first steps are slow because they start far away, not for want of weights. A small problem
# waits longer, since in a batch one problem that refactors makes its whole group pay.
_SMALL_PATIENCE, _LARGE_PATIENCE = 8, 2
# After this many stalls the cost is a nearly flat valley, which only conjugate directions follow.
_VALLEY_STALLS = 10
# As in Levenberg and Marquardt's method, the damping falls tenfold after a step of at least the
# first length, and rises tenfold after one under the second.
_GOOD_LENGTH, _POOR_LENGTH, _DAMPING_FACTOR = 0.6, 0.2, 10
# The share of ψ(v)/v at the start, and at least after weights that were indefinite.
_FIRST_DAMPING, _INDEFINITE_DAMPING = 0.1, 0.3

# Conjugate directions start again if one keeps under this share of the gradient's slope, or if
# Polak and Ribière's β is over this bound. Either shows that the cost is far from quadratic.
_SUFFICIENT_DESCENT, _LARGEST_BETA = 0.5, 2

# An interpolated gradient stands in for a pass within these step lengths, while its estimated
# error and the relative change of the scale are under these bounds.
_SHORTEST_INTERPOLATED, _LONGEST_INTERPOLATED = 0.3, 3
_INTERPOLATION_ERROR, _INTERPOLATED_RESCALING = 0.05, 0.1


@pytree
class Limits:
    """When to stop. `tol` bounds the cosine between ψ(v) and the columns of Z."""

    tol: jax.Array | float
    max_steps: jax.Array | int


class Solution(NamedTuple):
    x: jax.Array  # (k,)
    scale: jax.Array
    residual: jax.Array  # (n,)
    steps: jax.Array
    converged: jax.Array
    #: The scale has fallen to the level of rounding.
    exact: jax.Array
    #: For each column of Z, the gradient over what the tolerance and rounding allow.
    imbalance: jax.Array
    #: The step that took x beyond the point where `residual` was computed.
    last_step: jax.Array | None = None


class _Search(NamedTuple):
    """The state of conjugate gradients, in the coordinates of basis @ preconditioner."""

    preconditioner: jax.Array  # (k, k)
    direction: jax.Array  # (k,)
    gradient: jax.Array  # (k,)
    step_size: jax.Array  # the one expected along `direction`
    damping: jax.Array  # the share of ψ(v)/v in the weights
    age: jax.Array  # steps since `preconditioner` was computed


class _Point(NamedTuple):
    """The iterate."""

    x: jax.Array  # (k,)
    residual: jax.Array  # (n,)
    score: jax.Array  # (k,): Zᵀ(weights·ψ(v))
    scale: jax.Array
    scale_search: ScaleSearch
    scale_gap: jax.Array  # from the last scale to its target
    exact: jax.Array


class _Progress(NamedTuple):
    """What the stopping rule keeps."""

    error: jax.Array  # the cosine that `tol` bounds
    least_error: jax.Array
    stalls: jax.Array
    largest: jax.Array  # (2,): the ‖x‖ and the typical term whose rounding is in the residual
    restart: jax.Array  # the next pass recomputes the residual from b
    converged: jax.Array
    steps: jax.Array


class _State(NamedTuple):
    point: _Point
    search: _Search
    progress: _Progress


def descend(
    problem: RegressionProblem,
    basis: jax.Array,
    rule: ScaleRule,
    guess: Guess,
    limits: Limits,
    *,
    floor: float | None = None,
) -> Solution:
    """Minimise from `guess`. The (k, k) `basis` whitens Z, and its zero columns stay out.

    `floor` is the least curvature in any direction, over the mean: a sample needs a large one,
    since it may miss directions altogether.
    """
    noise, floor = _gradient_noise(problem, basis), floor or problem.eps**0.75

    def iterate(state: _State) -> _State:
        point, length = _advance(problem, basis, rule, state)
        gradient = dot(problem.downhill_from(point.score, point.x, point.scale), basis)
        progress, remaining, scale = _termination(problem, limits, noise, state, point, gradient)
        refactor = ~progress.converged & _worth_refactoring(problem, state, progress, remaining)
        moved = state._replace(point=point)
        search = _next_search(problem, basis, moved, gradient, length, refactor, floor)
        return _State(point._replace(scale=scale), search, progress)

    def unfinished(state: _State) -> jax.Array:
        now = state.progress
        return ~now.converged & (now.steps <= limits.max_steps) & ~jnp.isnan(now.error)

    x, scale, step_size = guess
    zero, no, none = jnp.zeros((), x.dtype), jnp.zeros((), bool), jnp.zeros_like(x)
    scale = scale if rule.fixed is None else rule.fixed
    identity = jnp.eye(len(x), dtype=x.dtype)
    start = _State(
        _Point(x, problem.b, none, scale, ScaleSearch.at(scale), zero, no),
        _Search(identity, none, none, step_size, zero + _FIRST_DAMPING, zero),
        _Progress(zero + 1, zero + jnp.inf, zero, jnp.zeros(2, x.dtype), ~no, no, jnp.int32(0)),
    )
    return _with_last_step(problem, basis, limits, lax.while_loop(unfinished, iterate, start))


def _gradient_noise(problem: RegressionProblem, basis: jax.Array) -> jax.Array:
    """The rounding in Zᵀψ, seen through the basis. The factors are measured, not bounds."""
    design, eps = problem.design, problem.eps
    rounding = 0.25 if design.precise else 2
    noise = eps * (2 + rounding * jnp.sqrt(row_sums(row_sums(basis**2)) / design.shape[0]))
    if design.cancelled is not None:
        noise += eps * jnp.sqrt(dot(design.cancelled**2, row_sums(basis**2))) / 8
    return noise


def _termination(
    problem: RegressionProblem,
    limits: Limits,
    noise: jax.Array,
    before: _State,
    point: _Point,
    gradient: jax.Array,
) -> tuple[_Progress, jax.Array, jax.Array]:
    """The stopping rule. It also returns the steps still to go at this rate, and the next scale.

    A fit has converged when three things hold. Its gradient meets the tolerance, or has stalled at
    what rounding allows. Its scale has reached its target. And its residual, which is updated from
    step to step, holds no rounding errors from a much larger x.
    """
    last, (x, scale), eps = before.progress, (point.x, point.scale), problem.eps
    level = problem.rounding.level(x)
    psi_size = problem.psi_size(point.residual, scale, level)
    error = jnp.sqrt(dot(gradient, gradient)) / positive_or(psi_size, 1)
    rate = jnp.where(last.restart, 1, error / last.error)
    stalls = jnp.where(error < _PROGRESS * last.least_error, 0, last.stalls + 1)

    attainable = noise + (level / (16 * scale * psi_size) if problem.quadratic else 0)
    goal = jnp.maximum(limits.tol, attainable)
    # One more step comes without a pass, and gains about `rate`. One that ends on a kink may not.
    best_rate = 1 if traits_of(problem.loss).kinked else LAST_STEP_RATE
    best_rate = 1 / LAST_STEP_GAIN if problem.quadratic else best_rate
    stationary = error * jnp.clip(rate, best_rate, 1) <= goal
    stationary |= (stalls >= _FEW_STALLS) & (error <= _NEAR_ATTAINABLE * attainable)
    stationary |= (stalls >= _MANY_STALLS) & (error <= eps**0.5)

    settled = jnp.abs(point.scale_gap) <= jnp.maximum(_SCALE_SLACK * goal * scale, level / 8)

    size = jnp.stack([row_sums(jnp.abs(x)), level / eps])
    largest = jnp.maximum(jnp.where(last.restart, 0, last.largest), size)
    margin = scale * jnp.minimum(psi_size, 1) + problem.rounding.unit / 64
    ratio = _QUADRATIC_RESTART_RATIO if problem.quadratic else _RESTART_RATIO
    restart = (largest > ratio * (size + margin)).any()
    if problem.quadratic:
        # Any scale will do for squares, if it keeps them in range.
        restart |= psi_size < eps**2
        scale = jnp.where(restart, jnp.maximum(scale * psi_size, level), scale)

    # Errors at different scales cannot be compared.
    comparable = settled | (point.scale == before.point.scale)
    least = jnp.where(comparable, jnp.minimum(last.least_error, error), jnp.inf)
    converged = stationary & settled & ~restart
    remaining = jnp.log(goal / error) / jnp.log(jnp.clip(rate, eps, 0.99))
    progress = _Progress(error, least, stalls, largest, restart, converged, last.steps + 1)
    return progress, remaining, scale


def _worth_refactoring(
    problem: RegressionProblem, before: _State, progress: _Progress, remaining: jax.Array
) -> jax.Array | bool:
    """Whether new weights should save more than they cost, with `remaining` steps to go without."""
    if traits_of(problem.loss).kinked:
        # Only Newton's steps follow a kink.
        return True
    design, last, age = problem.design, before.progress, before.search.age
    due = (remaining > 2 + 2 * design.gram_cost) & (age >= design.gram_cost // 4)
    # New weights end the conjugate directions.
    due &= (progress.stalls < _VALLEY_STALLS) | (age >= 2)
    patience = _LARGE_PATIENCE if design.is_large else _SMALL_PATIENCE
    return due & (last.steps >= patience) & ~last.restart


def _with_last_step(
    problem: RegressionProblem, basis: jax.Array, limits: Limits, end: _State
) -> Solution:
    """The solution, one preconditioned gradient step beyond the last pass."""
    point, search, progress = end
    step = search.step_size * dot(search.preconditioner, search.gradient)
    gradient = problem.downhill_from(point.score, point.x, point.scale)
    whitened = dot(gradient, basis)
    safe = progress.converged & (not traits_of(problem.loss).kinked)
    safe &= dot(step, step) <= LONGEST_LAST_STEP**2 * dot(whitened, whitened)
    step = jnp.where(safe, point.scale * dot(basis, step), 0)
    x = jnp.where(jnp.isnan(progress.error), jnp.nan, point.x + step)
    imbalance = imbalance_of(problem, gradient, point.x, point.residual, point.scale, limits.tol)
    outcome = progress.steps - 1, progress.converged, point.exact, imbalance
    return Solution(x, point.scale, point.residual, *outcome, step)


def _advance(
    problem: RegressionProblem, basis: jax.Array, rule: ScaleRule, state: _State
) -> tuple[_Point, jax.Array]:
    """The next point, and the length of the step to it as a multiple of the expected one."""
    point, search, progress = state
    direction = dot(basis, dot(search.preconditioner, search.direction))
    step = jnp.where(progress.restart, point.x, point.scale * search.step_size * direction)
    take = _step_in_one_pass if problem.design.is_large else _step_in_two_passes
    return take(problem, rule, state, step)


def _step_in_two_passes(
    problem: RegressionProblem, rule: ScaleRule, state: _State, step: jax.Array
) -> tuple[_Point, jax.Array]:
    """One product gives the change of the residual, and a second the score where the step ends."""
    point = state.point
    slope = dot(problem.downhill_from(point.score, point.x, point.scale), step / point.scale)
    moved, length = _along(problem, rule, state, step, problem.design.times(step), slope)
    return moved._replace(score=_score(problem, moved)), length


def _step_in_one_pass(
    problem: RegressionProblem, rule: ScaleRule, state: _State, step: jax.Array
) -> tuple[_Point, jax.Array]:
    """The pass that gives Z @ step also gives the score at the step's expected end.

    The score at its true end, and at the next scale, is interpolated if that is near.
    """
    point, progress, rescales = state.point, state.progress, rule.fixed is None

    def respond(change: jax.Array, rows: tuple[jax.Array, jax.Array | None]) -> jax.Array:
        v = _less(problem, state, rows[0], change) / point.scale
        psi = problem.loss.psi(v)
        psi = jnp.stack([psi, problem.loss.curvature(v) * v]) if rescales else psi
        return psi if rows[1] is None else rows[1] * psi

    change, ahead = problem.design.round_trip(
        step, respond, (_base(problem, state), problem.weights)
    )
    # An interpolated score could call a step downhill that is not, so it gives no slope.
    moved, length = _along(problem, rule, state, step, change, None)
    ahead, by_scale = ahead if rescales else (ahead, 0)
    rescaling = point.scale / moved.scale - 1
    between = ahead + (1 - length) * (point.score - ahead) + rescaling * by_scale
    # Interpolation is exact for a quadratic cost, and errs by the square of the step otherwise.
    error = 0 if problem.quadratic else jnp.abs(length - 1) * progress.error
    usual = (length > _SHORTEST_INTERPOLATED) & (length < _LONGEST_INTERPOLATED)
    close = progress.restart | (usual & (error < _INTERPOLATION_ERROR))
    close &= (jnp.abs(rescaling) < _INTERPOLATED_RESCALING) & jnp.isfinite(between[0])
    return moved._replace(score=when(~close, lambda _: _score(problem, moved), between)), length


def _along(
    problem: RegressionProblem,
    rule: ScaleRule,
    state: _State,
    step: jax.Array,
    change: jax.Array,
    slope: jax.Array | None,
) -> tuple[_Point, jax.Array]:
    """The best point along `step`, where `change` is Z @ step. Its score is still the old one."""
    point, restart, residual = state.point, state.progress.restart, _base(problem, state)
    length = line_search(problem, point.x, residual, step, change, point.scale, restart, slope)
    x = jnp.where(restart, point.x, point.x + length * step)
    moved = point._replace(x=x, residual=_less(problem, state, residual, length * change))
    return moved if rule.fixed is not None else _rescale(
        problem, rule, moved, state.progress
    ), length


def _base(problem: RegressionProblem, state: _State) -> jax.Array:
    """The residual that a step changes. A restart steps from 0 to x, and so from b."""
    return jnp.where(state.progress.restart, problem.b, state.point.residual)


def _less(
    problem: RegressionProblem, state: _State, base: jax.Array, change: jax.Array
) -> jax.Array:
    """`base` − `change`. On a restart, rows that x fits to rounding are left with no residual."""
    progress = state.progress
    # If restarts go on, a huge row's terms cancel, and its rounding exceeds that of its target.
    target = jnp.where(progress.restart, base, 0) * jnp.maximum(progress.steps - _LATE_STEPS, 1)
    return problem.rounding.flushed(base - change, target, state.point.x)


def _score(problem: RegressionProblem, point: _Point) -> jax.Array:
    psi = problem.loss.psi(point.residual / point.scale)
    return problem.design.transposed_times(problem.weigh(psi))


def _rescale(
    problem: RegressionProblem, rule: ScaleRule, point: _Point, progress: _Progress
) -> _Point:
    """One step of the scale towards what the rule makes of the residual."""
    level = problem.rounding.level(point.x)
    found = rule.target(point.residual, problem.weights, point.scale)
    target, careful = jnp.maximum(found, level), progress.steps > _EAGER_SCALE_STEPS
    solved = is_sure(progress.error, point.scale, target) | (progress.stalls >= _FEW_STALLS)
    sure = careful & solved
    stepped = next_scale(point.scale_search, point.scale, target, sure)
    following, search = select(careful & ~sure, (point.scale, point.scale_search), stepped)
    following = jnp.where(rule.is_unit, target, following)
    opening = rule.opening(found, found <= level, problem.mean(jnp.abs(point.residual)))
    first = progress.steps == 0
    scale = jnp.maximum(jnp.where(first, opening, following), level)
    gap = target - jnp.where(first, scale, point.scale)
    search = select(first, ScaleSearch.at(scale, gap), search)
    return point._replace(scale=scale, scale_search=search, scale_gap=gap, exact=found <= 2 * level)


def _next_search(
    problem: RegressionProblem,
    basis: jax.Array,
    state: _State,
    gradient: jax.Array,
    length: jax.Array,
    refactor: jax.Array,
    floor: float,
) -> _Search:
    """The next direction, from the `gradient` in the basis, and from new weights if `refactor`."""
    point, old, restart = state.point, state.search, state.progress.restart
    factor = jnp.where(length > _POOR_LENGTH, 1, _DAMPING_FACTOR)
    factor = jnp.where(length > _GOOD_LENGTH, 1 / _DAMPING_FACTOR, factor)
    damping = jnp.where((old.age == 0) & ~restart, old.damping * factor, old.damping)
    damping = jnp.clip(damping, problem.eps**0.5, 1)

    def refactored(last: jax.Array) -> jax.Array:
        v = point.residual / point.scale
        secant, newton = jnp.abs(problem.loss.weight(v)), problem.loss.curvature(v)
        weights = jnp.where(jnp.isfinite(newton), newton + damping * (secant - newton), secant)
        if traits_of(problem.loss).kinked:
            # Nothing else would hold a row on a kink away from 0.
            weights = jnp.maximum(weights, newton)
        current = dot(basis, last)
        gram = problem.design.gram(problem.weigh(weights), current)
        least = floor * positive_or(problem.mean(secant), 1) * transposed_dot(last, last)
        return dot(last, inverse_root(problem.penalised(gram, current, point.scale) + least))

    preconditioner = when(refactor, refactored, old.preconditioner)
    indefinite = jnp.isnan(preconditioner[-1, -1])
    preconditioner = jnp.where(indefinite, old.preconditioner, preconditioner)
    renewed = refactor & ~indefinite
    raised = jnp.minimum(jnp.maximum(_DAMPING_FACTOR * damping, _INDEFINITE_DAMPING), 1)

    gradient = dot(gradient, preconditioner)
    square = dot(gradient, gradient)
    beta = (square - dot(gradient, old.gradient)) / dot(old.gradient, old.gradient)
    direction = gradient + jnp.maximum(beta, 0) * old.direction
    conjugate = ~renewed & ~restart & (dot(direction, gradient) > _SUFFICIENT_DESCENT * square)
    step_size = jnp.where(renewed, 1, old.step_size * positive_or(length, 1))
    # After one very long step, the next trial must not overflow.
    step_size = jnp.minimum(step_size, jnp.finfo(step_size.dtype).max * problem.eps / point.scale)
    return _Search(
        preconditioner,
        jnp.where(conjugate & (beta < _LARGEST_BETA), direction, gradient),
        gradient,
        step_size,
        jnp.where(indefinite, raised, damping),
        jnp.where(renewed, 0, old.age + 1),
    )
