"""The solver for every smooth loss: reweighted least squares, accelerated.

Each step goes down the exact gradient, preconditioned by a weighted Gram matrix and combined with
the last step as in conjugate gradients. The Gram matrix is reweighted only where that costs less
than the steps it saves. Its weights move from ψ(v)/v, which are safe, to ψ′(v), which give
Newton's method. The same loop solves the small problem and refines on the full data.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from sketchjax.linalg.dense import dot, row_sums, transposed_dot
from sketchjax.linalg.whitening import inverse_root
from sketchjax.losses import traits_of
from sketchjax.regression.line_search import line_search
from sketchjax.regression.optimality import LAST_STEP_GAIN, imbalance_of
from sketchjax.regression.problem import Problem, positive_or
from sketchjax.regression.rough_fit import Guess
from sketchjax.regression.scale import (
    Chase,
    FixedScale,
    ScaleRule,
    chase,
    is_sure,
)
from sketchjax.tracing import pytree, select, when

# After this many steps the scale waits for the fit at each of its values, which cannot cycle.
_EAGER_SCALE_STEPS = 20
# By then, restarts have dealt with a row of any size that float32 holds.
_LATE_STEPS = 40


@pytree
class Limits:
    """When to stop. `tol` bounds the cosine between ψ(v) and the columns of Z."""

    tol: jax.Array | float
    max_steps: jax.Array | int


class Solution(NamedTuple):
    x: jax.Array
    scale: jax.Array
    residual: jax.Array
    steps: jax.Array
    converged: jax.Array
    #: The scale has fallen to the level of rounding.
    exact: jax.Array
    #: For each column of Z, the gradient over what the tolerance and rounding allow.
    imbalance: jax.Array
    #: The step that took x beyond the point where `residual` was computed.
    last_step: jax.Array | None = None


class _Direction(NamedTuple):
    """The search direction and the gradient behind it, in the coordinates of basis @ turn."""

    turn: jax.Array
    heading: jax.Array
    gradient: jax.Array
    reach: jax.Array  # the step length expected along `heading`
    damping: jax.Array  # the share of ψ(v)/v in the weights
    age: jax.Array  # steps since `turn` was computed


class _State(NamedTuple):
    x: jax.Array
    residual: jax.Array
    scale: jax.Array
    chased: Chase
    gap: jax.Array  # from the last scale to its target
    pulled: jax.Array  # Zᵀ(weights·ψ(v))
    direction: _Direction
    restart: jax.Array  # the next pass recomputes the residual from b
    largest: jax.Array  # the largest ‖x‖ and typical term whose rounding is still in the residual
    error: jax.Array
    best: jax.Array
    stalls: jax.Array
    steps: jax.Array
    converged: jax.Array
    exact: jax.Array


def descend(
    problem: Problem,
    basis: jax.Array,
    rule: ScaleRule,
    guess: Guess,
    limits: Limits,
    *,
    floor: float | None = None,
) -> Solution:
    """Minimise from `guess`. `basis` whitens Z, and its zero columns stay out.

    `floor` is the least curvature in any direction, over the mean: a sample needs a large one,
    since it may miss directions altogether.
    """
    design, eps = problem.design, problem.eps
    # Rounding in Zᵀψ, seen through the basis.
    rounding = 0.25 if design.precise else 2
    noise = eps * (2 + rounding * jnp.sqrt(row_sums(row_sums(basis**2)) / design.shape[0]))
    if design.cancelled is not None:
        noise += eps * jnp.sqrt(dot(design.cancelled**2, row_sums(basis**2))) / 8
    quadratic = problem.quadratic
    # The first steps of a small problem are slow because they start far away, not for want of
    # weights. In a batch, one problem that reweighs makes its whole group pay.
    patience = 8 if design.blocks == 1 else 2
    # Only Newton's steps follow a kink, and one that ends on a new kink gains nothing.
    kinked = traits_of(problem.loss).kinked
    gain = 1 / LAST_STEP_GAIN if quadratic else 1 if kinked else 0.02

    def iterate(state: _State) -> _State:
        before = state.scale
        state, length = _advance(problem, basis, rule, state)
        held = state.scale == before
        x, scale, old = state.x, state.scale, state.direction
        level = problem.rounding.level(x)
        force = problem.force(state.residual, scale, level)
        slope = dot(problem.pull(state.pulled, x, scale), basis)
        error = jnp.sqrt(dot(slope, slope)) / positive_or(force, 1)
        rate = jnp.where(state.restart, 1, error / state.error)

        attainable = noise + (level / (16 * scale * force) if quadratic else 0)
        goal = jnp.maximum(limits.tol, attainable)
        stalls = jnp.where(error < 0.7 * state.best, 0, state.stalls + 1)
        # One more step comes without a pass, and gains about `rate`.
        reached = error * jnp.clip(rate, gain, 1) <= goal
        reached |= (stalls >= 3) & (error <= 300 * attainable)
        reached |= (stalls >= 20) & (error <= eps**0.5)
        settled = jnp.abs(state.gap) <= jnp.maximum(30 * goal * scale, level / 8)
        size = jnp.stack([row_sums(jnp.abs(x)), level / eps])
        largest = jnp.maximum(jnp.where(state.restart, 0, state.largest), size)
        margin = scale * jnp.minimum(force, 1) + problem.rounding.unit / 64
        restart = (largest > 16 * (size + margin)).any()
        if quadratic:
            # Any scale will do for squares, if it keeps them in range.
            restart |= force < eps**2
            scale = jnp.where(restart, jnp.maximum(scale * force, level), scale)
        converged = reached & settled & ~restart

        remaining = jnp.log(goal / error) / jnp.log(jnp.clip(rate, eps, 0.99))
        due = (remaining > 2 + 2 * design.gram_cost) & (old.age >= design.gram_cost // 4)
        # New weights end the conjugate directions, which alone can follow a nearly flat valley.
        due &= (stalls < 10) | (old.age >= 2)
        reweigh = ~converged & (kinked | (due & (state.steps >= patience) & ~state.restart))
        direction = _redirect(problem, basis, state, slope, length, reweigh, floor or eps**0.75)
        return state._replace(
            scale=scale,
            direction=direction,
            restart=restart,
            largest=largest,
            error=error,
            best=jnp.where(settled | held, jnp.minimum(state.best, error), jnp.inf),
            stalls=stalls,
            steps=state.steps + 1,
            converged=converged,
        )

    def unfinished(state: _State) -> jax.Array:
        return ~state.converged & (state.steps <= limits.max_steps) & ~jnp.isnan(state.error)

    x, scale, reach = guess
    zero, no, none = jnp.zeros((), x.dtype), jnp.zeros((), bool), jnp.zeros_like(x)
    scale = rule.value if isinstance(rule, FixedScale) else scale
    direction = _Direction(jnp.eye(len(x), dtype=x.dtype), none, none, reach, zero + 0.1, zero)
    start = _State(
        x, problem.b, scale, Chase.at(scale), zero, none, direction, ~no, jnp.zeros(2, x.dtype),
        error=zero + 1, best=zero + jnp.inf, stalls=zero, steps=jnp.int32(0), converged=no,
        exact=no,
    )  # fmt: skip
    end = lax.while_loop(unfinished, iterate, start)

    last = end.direction
    step = last.reach * dot(last.turn, last.gradient)
    gradient = problem.pull(end.pulled, end.x, end.scale)
    slope = dot(gradient, basis)
    safe = end.converged & (not kinked) & (dot(step, step) <= 1e4 * dot(slope, slope))
    step = jnp.where(safe, end.scale * dot(basis, step), 0)
    x = jnp.where(jnp.isnan(end.error), jnp.nan, end.x + step)
    imbalance = imbalance_of(problem, gradient, end.x, end.residual, end.scale, limits.tol)
    outcome = end.steps - 1, end.converged, end.exact, imbalance
    return Solution(x, end.scale, end.residual, *outcome, step)


def _advance(
    problem: Problem, basis: jax.Array, rule: ScaleRule, state: _State
) -> tuple[_State, jax.Array]:
    """Take the step, then update the residual, the scale and the gradient."""
    design, direction, scale = problem.design, state.direction, state.scale
    heading = dot(basis, dot(direction.turn, direction.heading))
    step = jnp.where(state.restart, state.x, scale * direction.reach * heading)
    residual = jnp.where(state.restart, problem.b, state.residual)

    free = not isinstance(rule, FixedScale)

    def after(residual: jax.Array, change: jax.Array) -> jax.Array:
        """On a restart `residual` is b, and rows that x fits to rounding are left with none."""
        # If restarts go on, a huge row's terms cancel, and its rounding exceeds that of its target.
        target = jnp.where(state.restart, residual, 0) * jnp.maximum(state.steps - _LATE_STEPS, 1)
        return problem.rounding.flushed(residual - change, target, state.x)

    def respond(change: jax.Array, rows: tuple[jax.Array, jax.Array | None]) -> jax.Array:
        v = after(rows[0], change) / scale
        psi = problem.loss.psi(v)
        psi = jnp.stack([psi, problem.loss.curvature(v) * v]) if free else psi
        return psi if rows[1] is None else rows[1] * psi

    # Where reading A is the cost, the pass that gives Z @ step also gives the gradient at the end
    # of the step, and its derivative in the scale.
    one_pass = design.blocks > 1
    if one_pass:
        change, ahead = design.round_trip(step, respond, (residual, problem.weights))
    else:
        change = design.times(step)
    # An interpolated gradient could call a step downhill that is not.
    initial = None if one_pass else dot(problem.pull(state.pulled, state.x, scale), step / scale)
    length = line_search(problem, state.x, residual, step, change, scale, state.restart, initial)
    x = jnp.where(state.restart, state.x, state.x + length * step)
    moved = state._replace(x=x, residual=after(residual, length * change))
    moved = _rescale(problem, rule, moved) if free else moved

    def exact(_: jax.Array) -> jax.Array:
        return design.transposed_times(
            problem.weigh(problem.loss.psi(moved.residual / moved.scale))
        )

    if not one_pass:
        return moved._replace(pulled=exact(x)), length
    ahead, by_scale = ahead if free else (ahead, 0)
    shrink = scale / moved.scale - 1
    between = ahead + (1 - length) * (state.pulled - ahead) + shrink * by_scale
    # Interpolation is exact for a quadratic cost, and errs by the square of the step otherwise.
    bend = 0 if problem.quadratic else jnp.abs(length - 1) * state.error
    close = state.restart | ((length > 0.3) & (length < 3) & (bend < 0.05))
    close &= (jnp.abs(shrink) < 0.1) & jnp.isfinite(between[0])
    return moved._replace(pulled=when(~close, exact, between)), length


def _rescale(problem: Problem, rule: ScaleRule, state: _State) -> _State:
    level = problem.rounding.level(state.x)
    found = rule.target(problem, state.residual, state.scale)
    target, careful = jnp.maximum(found, level), state.steps > _EAGER_SCALE_STEPS
    sure = careful & (is_sure(state.error, state.scale, target) | (state.stalls >= 3))
    following, chased = chase(state.chased, state.scale, target, sure)
    following, chased = select(careful & ~sure, (state.scale, state.chased), (following, chased))
    following = jnp.where(rule.is_unit(problem), target, following)
    opening = rule.opening(found, found <= level, problem.mean(jnp.abs(state.residual)))
    first = state.steps == 0
    scale = jnp.maximum(jnp.where(first, opening, following), level)
    gap = target - jnp.where(first, scale, state.scale)
    chased = select(first, Chase.at(scale, gap), chased)
    return state._replace(scale=scale, chased=chased, gap=gap, exact=found <= 2 * level)


def _redirect(
    problem: Problem,
    basis: jax.Array,
    state: _State,
    slope: jax.Array,
    length: jax.Array,
    reweigh: jax.Array,
    floor: float,
) -> _Direction:
    """The next direction, from new weights if `reweigh`."""
    old = state.direction
    # As in Levenberg and Marquardt's method, a reweighted step that fell short raises the damping.
    tested = (old.age == 0) & ~state.restart
    factor = jnp.where(length > 0.6, 0.1, jnp.where(length > 0.2, 1, 10))
    damping = jnp.clip(jnp.where(tested, old.damping * factor, old.damping), problem.eps**0.5, 1)

    def refactor(_: jax.Array) -> jax.Array:
        v = state.residual / state.scale
        safe, sharp = jnp.abs(problem.loss.weight(v)), problem.loss.curvature(v)
        weights = jnp.where(jnp.isfinite(sharp), sharp + damping * (safe - sharp), safe)
        if traits_of(problem.loss).kinked:
            # Nothing else would hold a row on a kink away from 0.
            weights = jnp.maximum(weights, sharp)
        current = dot(basis, old.turn)
        gram = problem.design.gram(problem.weigh(weights), current)
        least = floor * positive_or(problem.mean(safe), 1) * transposed_dot(old.turn, old.turn)
        return dot(old.turn, inverse_root(problem.penalised(gram, current, state.scale) + least))

    turn = when(reweigh, refactor, old.turn)
    indefinite = jnp.isnan(turn[-1, -1])
    turn, renewed = jnp.where(indefinite, old.turn, turn), reweigh & ~indefinite

    gradient = dot(slope, turn)
    square = dot(gradient, gradient)
    momentum = (square - dot(gradient, old.gradient)) / dot(old.gradient, old.gradient)
    heading = gradient + jnp.maximum(momentum, 0) * old.heading
    conjugate = ~renewed & ~state.restart & (dot(heading, gradient) > 0.5 * square)
    reach = jnp.where(renewed, 1, old.reach * positive_or(length, 1))
    # After one very long step, the next trial must not overflow.
    reach = jnp.minimum(reach, jnp.finfo(reach.dtype).max * problem.eps / state.scale)
    return _Direction(
        turn,
        jnp.where(conjugate & (momentum < 2), heading, gradient),
        gradient,
        reach,
        jnp.where(indefinite, jnp.minimum(jnp.maximum(10 * damping, 0.3), 1), damping),
        jnp.where(renewed, 0, old.age + 1),
    )
