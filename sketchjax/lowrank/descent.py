"""Reweighted alternating least squares with momentum, for rows and for entries alike."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax import lax
from jax.flatten_util import ravel_pytree

from sketchjax.core.tracing import select, when
from sketchjax.lowrank.goal import Goal, rough_spread, spread_of
from sketchjax.status import Status, status_of

_CUTOFF = 100  # in levels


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


class Problem(Protocol):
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


def descend(
    problem: Problem, goal: Goal, start: Any, first_share: Any, rough: bool = False
) -> Solution:
    """Iterate from `start` to a stationary point, and the level to its fixed point.

    The level starts at `first_share` times the spread of the residuals, and follows them down.
    Whenever they stop falling the share halves, until the level is the goal's own. A wide level
    smooths away poor local optima, and reweighting is fastest when level and residuals are alike.
    `rough` replaces the median by a cheaper spread.
    """
    eps = jnp.finfo(goal.typical.dtype).eps

    def advance(state: _State) -> _State:
        last = state.solution
        r, weights, informative, cache = problem.residuals(state.trial)
        if rough:
            spread = guide = rough_spread(r, weights, goal.resolution)
        else:
            spread = guide = spread_of(r, weights, jnp.maximum(last.spread, goal.resolution))
        mass = jnp.ones_like(r) if weights is None else weights
        if informative is not None:
            # Where most of the data is zero, a zero fit must not pass for an exact one.
            guide = when(
                jnp.any(~informative & (mass > 0)),
                lambda _: spread_of(r, mass * informative, jnp.maximum(state.guide, spread)),
                spread,
            )
        first = last.steps == 0
        guide = jnp.where(first, guide, jnp.maximum(guide, 0.002 * state.guide))
        stalled = (guide > 0.8 * state.guide) | (guide <= goal.resolution)
        share = jnp.where(~first & stalled, state.share / 2, state.share)
        target = goal.level(spread, jnp.where(first, jnp.abs(r * (mass > 0)).max(), last.level))
        level = jnp.maximum(target, jnp.where(goal.robust, share * guide, 0))
        drift = jnp.abs(level - last.level)
        arrived = level == target
        # Halving small changes keeps the median from cycling.
        near = arrived & (drift < 0.1 * level) & (last.steps > 20)
        level = jnp.where(near, (level + last.level) / 2, level)
        warm = (first_share >= 1) & (share > 1 / 32)

        # While the residuals collapse towards an exact fit, gross errors are known for what they
        # are. Their influence then fades faster than the loss would let it, which saves steps.
        collapsing = (guide < 0.3 * state.guide) & (level > goal.resolution) & (share >= 1)
        cutoff = jnp.where(collapsing & ~first & goal.robust, _CUTOFF * level, jnp.inf)
        move = problem.improve(state.trial, cache, goal, level, warm, cutoff)
        influence = mass * goal.weight(r, level, warm) * jnp.abs(r)
        budget = (influence * jnp.minimum(jnp.abs(r), jnp.maximum(goal.typical, spread))).sum()
        noise = ((4 + last.steps / 4) * eps) ** 2 * move.size
        slack = jnp.where(goal.kinked, 0.05, 10 * goal.tol) * level + goal.resolution / 2
        settled = arrived & ((drift <= slack) | first & ~jnp.asarray(goal.estimates_scale))
        # An exact fit is worth finishing: its last few rows barely show in the cost.
        finishing = (level <= goal.resolution) & (move.gain < 0.9 * state.gain)
        converged = settled & (move.gain <= jnp.where(finishing, 0, goal.tol**2 * budget) + noise)
        if not goal.loss.convex:
            converged &= ~warm

        new, before, tried = (jax.tree.leaves(p)[0] for p in (move.point, last.point, state.trial))
        onwards = (jnp.vdot(new - tried, new - before, precision="highest") > 0) & (
            level > 0.4 * last.level
        )
        streak = jnp.where(onwards & ~first, state.streak + 1, 0)
        push = jnp.maximum(streak - 1, 0).astype(level.dtype) / (streak + 2).astype(level.dtype)
        trial = jax.tree.map(lambda a, b: a + push * (a - b), move.point, last.point)
        solution = Solution(move.point, level, spread, last.steps + 1, converged)
        after = _State(trial, state.trial, solution, guide, share, streak, move.cost, move.gain)
        if goal.may_be_steep:
            worse = goal.steep & (level == last.level) & ~(move.cost <= state.cost * (1 + 64 * eps))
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


def final_status(code: jax.Array, found: Solution, goal: Goal) -> jax.Array:
    """The status of a finished descent, unless `code` already names a failure."""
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
