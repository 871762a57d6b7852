"""Reweighted alternating least squares, for rows and for entries alike.

Steps carry Nesterov's momentum, with O'Donoghue and Candès's restart when it stops pointing
downhill. The loss is graduated: its level starts wide, and follows the residuals down.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax import lax
from jax.flatten_util import ravel_pytree

from sketchjax.core.tracing import select, when
from sketchjax.linalg.scale import median_scale
from sketchjax.lowrank.goal import Goal, rough_spread
from sketchjax.status import Status, status_of

# The level.
# The guide is the spread that the level follows. It falls by at most this factor in a step.
_LARGEST_FALL = 0.002
# A guide that keeps this share has stalled. One that keeps under the second is collapsing.
_STALLED, _COLLAPSING = 0.8, 0.3
# While it collapses, the influence of a residual fades beyond this many levels.
_CUTOFF = 100
# A loss that is not convex gives way to L1 until the level is this share of the spread.
_WARM_SHARE = 1 / 32
# After so many steps, a change of the level by under this share is halved, or it could cycle.
_DAMPED_STEPS, _SMALL_DRIFT = 20, 0.1
# Momentum starts again if the level falls below this share, since the cost is then another.
_SAME_COST = 0.4

# Stopping.
# The level has settled once it drifts by this many tolerances, or by this share if it only rounds
# a kink.
_DRIFT_TOLERANCES, _KINK_DRIFT = 10, 0.05
# A step is rounding once it is this many roundings long, and one more for every so many steps.
_STEP_ROUNDINGS = 4
# An exact fit goes on while each step is under this share of the last.
_STILL_GAINING = 0.9
# A cost that rises by more than this many roundings has overshot.
_COST_ROUNDINGS = 64


class Residuals(NamedTuple):
    """The residuals that set the scale. `weights` make their sums stand for the whole."""

    values: jax.Array
    weights: jax.Array | None
    informative: jax.Array | None = None  # where the data is not zero
    cache: Any = None


class Move(NamedTuple):
    point: Any
    gain: jax.Array  # the squared length of the step, in the weighted metric
    size: jax.Array  # the gain that rounding errors alone would give, over eps²
    cost: jax.Array  # before the step; only steep losses need it


class Model(Protocol):
    """Data, and a model with a `point` for its parameters. The first leaf is the row space."""

    def residuals(self, point: Any) -> Residuals: ...

    def improve(
        self, point: Any, cache: Any, goal: Goal, level: jax.Array, warm: Any, cutoff: jax.Array
    ) -> Move:
        """One step. `warm` is as in `Goal.weight`, and weights may fade beyond `cutoff`."""

    def retract(self, point: Any) -> Any:
        """The same model in the form that `improve` expects."""

    def gradient(self, point: Any, goal: Goal, level: jax.Array) -> Any: ...

    def tangent(self, point: Any, change: Any) -> Any:
        """`change` without the part that only reparametrises the model."""

    def preconditioner(self, point: Any, goal: Goal, level: jax.Array) -> Callable[[Any], Any]: ...


class Solution(NamedTuple):
    point: Any
    level: jax.Array
    spread: jax.Array
    steps: jax.Array
    converged: jax.Array


class _State(NamedTuple):
    trial: Any
    accepted: Any  # the last trial that did not raise the cost
    solution: Solution
    guide: jax.Array
    share: jax.Array
    streak: jax.Array
    cost: jax.Array
    gain: jax.Array


class _Level(NamedTuple):
    """The level of one step."""

    value: jax.Array
    spread: jax.Array  # of all residuals
    guide: jax.Array  # of those where the data is not zero
    share: jax.Array  # of the guide, under which the level does not fall yet
    drift: jax.Array  # from the last level
    arrived: jax.Array  # it is the goal's own
    warm: Any
    cutoff: jax.Array


def alternate(
    problem: Model, goal: Goal, start: Any, first_share: Any, rough: bool = False
) -> Solution:
    """Iterate from `start` to a stationary point, and the level to its fixed point.

    The level starts at `first_share` times the spread of the residuals, and follows them down.
    Whenever they stop falling the share halves, until the level is the goal's own. A wide level
    smooths away poor local optima, and reweighting is fastest when level and residuals are alike.
    `rough` replaces the median by a cheaper spread.
    """
    eps = jnp.finfo(goal.typical.dtype).eps

    def advance(state: _State) -> _State:
        last, residuals = state.solution, problem.residuals(state.trial)
        level = _next_level(goal, state, residuals, first_share, rough)
        move = problem.improve(
            state.trial, residuals.cache, goal, level.value, level.warm, level.cutoff
        )
        converged = _termination(goal, state, residuals, level, move)
        solution = Solution(move.point, level.value, level.spread, last.steps + 1, converged)
        trial, streak = _extrapolated(state, solution)
        after = _State(
            trial, state.trial, solution, level.guide, level.share, streak, move.cost, move.gain
        )
        if goal.may_be_steep:
            rose = ~(move.cost <= state.cost * (1 + _COST_ROUNDINGS * eps))
            worse = goal.steep & (level.value == last.level) & rose
            after = select(worse, _backtracked(state), after)
        return after._replace(trial=problem.retract(after.trial))

    def unfinished(state: _State) -> jax.Array:
        return (
            ~jnp.isnan(state.gain)
            & ~state.solution.converged
            & (state.solution.steps < goal.max_steps)
        )

    size, zero = goal.typical, jnp.int32(0)
    blank = Solution(start, jnp.zeros_like(size), size, zero, jnp.asarray(False))
    share = jnp.asarray(first_share, size.dtype)
    state = _State(start, start, blank, size, share, zero, size * jnp.inf, size * jnp.inf)
    found = lax.while_loop(unfinished, advance, state).solution
    return found._replace(point=problem.retract(found.point))


def _next_level(
    goal: Goal, state: _State, residuals: Residuals, first_share: Any, rough: bool
) -> _Level:
    (r, weights, informative, _), last = residuals, state.solution
    if rough:
        spread = guide = rough_spread(r, weights, goal.resolution)
    else:
        spread = guide = median_scale(r, weights, jnp.maximum(last.spread, goal.resolution))
    mass = jnp.ones_like(r) if weights is None else weights
    if informative is not None:
        # Where most of the data is zero, a zero fit must not pass for an exact one.
        guide = when(
            jnp.any(~informative & (mass > 0)),
            lambda _: median_scale(r, mass * informative, jnp.maximum(state.guide, spread)),
            spread,
        )
    first = last.steps == 0
    guide = jnp.where(first, guide, jnp.maximum(guide, _LARGEST_FALL * state.guide))
    stalled = (guide > _STALLED * state.guide) | (guide <= goal.resolution)
    share = jnp.where(~first & stalled, state.share / 2, state.share)
    target = goal.level(spread, jnp.where(first, jnp.abs(r * (mass > 0)).max(), last.level))
    level = jnp.maximum(target, jnp.where(goal.robust, share * guide, 0))
    drift, arrived = jnp.abs(level - last.level), level == target
    near = arrived & (drift < _SMALL_DRIFT * level) & (last.steps > _DAMPED_STEPS)
    level = jnp.where(near, (level + last.level) / 2, level)
    warm = (first_share >= 1) & (share > _WARM_SHARE)

    # While the residuals collapse towards an exact fit, gross errors are known for what they are.
    # Their influence then fades faster than the loss would let it, which saves steps.
    collapsing = (guide < _COLLAPSING * state.guide) & (level > goal.resolution) & (share >= 1)
    cutoff = jnp.where(collapsing & ~first & goal.robust, _CUTOFF * level, jnp.inf)
    return _Level(level, spread, guide, share, drift, arrived, warm, cutoff)


def _termination(
    goal: Goal, state: _State, residuals: Residuals, level: _Level, move: Move
) -> jax.Array:
    """The stopping rule: the level has settled, and the step gains under tol² of the cost.

    In that cost an outlier counts only as much as a typical entry, or it would hide the others.
    """
    r, steps, eps = residuals.values, state.solution.steps, jnp.finfo(move.gain.dtype).eps
    mass = 1 if residuals.weights is None else residuals.weights
    influence = mass * goal.weight(r, level.value, level.warm) * jnp.abs(r)
    cost = (influence * jnp.minimum(jnp.abs(r), jnp.maximum(goal.typical, level.spread))).sum()
    noise = ((_STEP_ROUNDINGS + steps / _STEP_ROUNDINGS) * eps) ** 2 * move.size
    slack = jnp.where(goal.kinked, _KINK_DRIFT, _DRIFT_TOLERANCES * goal.tol) * level.value
    given = (steps == 0) & (not goal.estimates_scale)
    settled = level.arrived & ((level.drift <= slack + goal.resolution / 2) | given)
    # An exact fit is worth finishing: its last few rows barely show in the cost.
    finishing = (level.value <= goal.resolution) & (move.gain < _STILL_GAINING * state.gain)
    converged = settled & (move.gain <= jnp.where(finishing, 0, goal.tol**2 * cost) + noise)
    return converged if goal.loss.convex else converged & ~level.warm


def _extrapolated(state: _State, new: Solution) -> tuple[Any, jax.Array]:
    """The next trial, and for how many steps the momentum has pointed downhill."""
    last = state.solution
    now, before, tried = (jax.tree.leaves(p)[0] for p in (new.point, last.point, state.trial))
    onwards = jnp.vdot(now - tried, now - before, precision="highest") > 0
    onwards &= (new.level > _SAME_COST * last.level) & (last.steps > 0)
    streak, dtype = jnp.where(onwards, state.streak + 1, 0), new.level.dtype
    momentum = jnp.maximum(streak - 1, 0).astype(dtype) / (streak + 2).astype(dtype)
    return jax.tree.map(lambda a, b: a + momentum * (a - b), new.point, last.point), streak


def final_status(code: jax.Array, found: Solution, goal: Goal) -> jax.Array:
    """The status of a finished solve, unless `code` already names a failure."""
    finite = jnp.isfinite(ravel_pytree(found.point)[0]).all()
    return status_of(
        (code != 0, code),
        (~finite, Status.NONFINITE),
        (~found.converged, Status.MAX_STEPS),
        (goal.is_exact(found.level), Status.EXACT_FIT),
    )


def _backtracked(state: _State) -> _State:
    trial = jax.tree.map(lambda a, b: (a + b) / 2, state.trial, state.accepted)
    solution = state.solution._replace(point=state.accepted, steps=state.solution.steps + 1)
    return state._replace(trial=trial, solution=solution, streak=jnp.int32(0))
