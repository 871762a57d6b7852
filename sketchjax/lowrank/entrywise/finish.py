"""The differentiable end of an entrywise fit: its last regression, and its objective."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from sketchjax.core.internals import standard_promotion
from sketchjax.core.products import dot, transposed_dot
from sketchjax.linalg.scale import median_scale
from sketchjax.lowrank import alternating, stationary
from sketchjax.lowrank.entrywise import column_search, preparation
from sketchjax.lowrank.entrywise.entries import Entries
from sketchjax.lowrank.entrywise.factors import Factorisation, Factors, fit_rows
from sketchjax.lowrank.goal import Goal


def regressed(
    key: jax.Array, problem: Factorisation, chosen: jax.Array, goal: Goal, counting: bool
) -> alternating.Solution:
    """Each row of the problem as a differentiable mix of the rows of `chosen`."""
    fixed, fixed_goal = lax.stop_gradient((problem, goal))
    basis, back = column_search.orthogonalised(lax.stop_gradient(chosen))
    fixed = Factorisation(fixed.entries, fixed.sample, basis)
    if counting:
        point = Factors(
            None, column_search.fewest_mismatches(key, fixed.entries, basis, fixed_goal)
        )
        spread = median_scale(*fixed.residuals(point)[:2], goal.typical)
        found = alternating.Solution(
            point, goal.resolution, spread, jnp.int32(0), jnp.asarray(True)
        )
    else:
        start = fit_rows(fixed.entries, basis, *preparation.provisional(fixed_goal), 3)
        found = alternating.alternate(fixed, fixed_goal, Factors(None, start), 1)
        moving = Factorisation(problem.entries, problem.sample, transposed_dot(chosen, back))
        point, level = stationary.with_level(moving, goal, found.point, found.level)
        found = found._replace(level=level)
    return found._replace(point=Factors(chosen.T, dot(point.left, back.T)))


def objective(
    entries: Entries,
    point: Factors,
    goal: Goal,
    level: jax.Array,
    counting: bool,
    optimal: tuple[bool, bool] = (True, True),
) -> jax.Array:
    """The weighted loss of a product in the caller's units. `optimal` marks the fitted factors."""
    loose, unit = goal.is_loose(level), entries.unit
    # By the envelope theorem an optimal factor's motion adds nothing, and a loose one's is rough.
    right, left = (
        jnp.where(loose & held, lax.stop_gradient(factor), factor)
        for factor, held in zip(point, optimal, strict=True)
    )
    rounded = (loose | (level <= goal.resolution)) & goal.kinked & any(optimal)
    width = lax.stop_gradient(jnp.maximum(level, goal.for_derivatives(level).resolution))

    def cost(r: jax.Array, fit: jax.Array) -> jax.Array:
        if counting:
            return preparation.mismatches(goal)(r, fit)
        if goal.kinked is False:
            return goal.objective(r, level, unit)
        return _with_slope_of(goal, r, jnp.where(rounded, width, 0), unit)

    total = entries.row_costs(left, right, cost).sum() * entries.weight_unit
    return jnp.where(goal.is_exact(level), 0, total)


@jax.custom_jvp
def _with_slope_of(goal: Goal, r: jax.Array, width: jax.Array, unit: jax.Array) -> jax.Array:
    """A kinked loss, whose slope inside `width` is that of the rounded loss that was minimised."""
    return goal.loss(r * unit)


@_with_slope_of.defjvp
@standard_promotion()
def _rounded_slope_jvp(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    (goal, r, width, unit), inside = primals, jnp.abs(primals[1]) < primals[2]
    edge = jnp.where(inside, jnp.where(r < 0, -width, width), r)
    slope = goal.loss.psi(edge * unit) * jnp.where(inside, r / jnp.where(inside, edge, 1), 1)
    value, change = jax.jvp(lambda loss: loss(r * unit), (goal.loss,), (tangents[0].loss,))
    return value, change + slope * unit * tangents[1]
