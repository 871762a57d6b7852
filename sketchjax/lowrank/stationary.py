"""Derivatives of a robust low-rank fit: the linear systems of the implicit function theorem."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.flatten_util import ravel_pytree

from sketchjax.core.implicit import attach_derivative
from sketchjax.linalg.conjugate_gradients import solve_symmetric
from sketchjax.linalg.scale import median_scale
from sketchjax.lowrank.alternating import Model
from sketchjax.lowrank.goal import Goal


def at_level(problem: Model, goal: Goal, point: Any, level: jax.Array) -> Any:
    """A constant stationary `point`, as a differentiable function of the other arguments."""
    goal = goal.for_derivatives(level)
    data = problem, goal, jnp.where(level > goal.resolution, level, goal.resolution)
    return attach_derivative(_gradient, _solve_hessian, point, data)


def with_level(problem: Model, goal: Goal, point: Any, level: jax.Array) -> tuple[Any, jax.Array]:
    """The same for a stationary point together with the level that its residuals set."""
    if goal.scale is not None:
        level = goal.level(level, level)
        return at_level(problem, goal, point, level), level
    goal = goal.for_derivatives(level)
    root = point, jnp.maximum(level, goal.resolution)
    point, moving = attach_derivative(_equations, _solve_bordered, root, (problem, goal))
    return point, jnp.where(level < goal.resolution, level, moving)


def _gradient(point: Any, data: tuple[Model, Goal, jax.Array]) -> Any:
    problem, goal, level = data
    return problem.tangent(lax.stop_gradient(point), problem.gradient(point, goal, level))


def _solve_hessian(point: Any, data: tuple[Model, Goal, jax.Array], change: Any) -> Any:
    """Reparametrisations are left out, so that the Hessian is regular at a strict optimum."""
    anchor, (problem, goal, level) = lax.stop_gradient((point, data))
    flat, unflatten = ravel_pytree(point)
    hessian = jax.linearize(lambda x: ravel_pytree(_gradient(unflatten(x), data))[0], flat)[1]
    approximate = problem.preconditioner(anchor, goal, level)

    def confined(change: Any) -> jax.Array:
        return ravel_pytree(problem.tangent(anchor, change))[0]

    change = solve_symmetric(
        lambda x: hessian(confined(unflatten(x))),
        confined(change),
        lambda x: confined(approximate(unflatten(x))),
    )
    return unflatten(confined(unflatten(change)))


def _target(point: Any, level: jax.Array, problem: Model, goal: Goal) -> jax.Array:
    r, weights, *_ = problem.residuals(point)
    return goal.level(median_scale(r, weights, goal.typical), lax.stop_gradient(level))


def _equations(root: tuple[Any, jax.Array], data: tuple[Model, Goal]) -> tuple[Any, jax.Array]:
    point, level = root
    return _gradient(point, (*data, level)), level - _target(point, level, *data)


def _solve_bordered(root: tuple[Any, jax.Array], data: tuple[Model, Goal], errors: Any) -> Any:
    """The level moves the point, and the point moves the level: eliminate that one unknown."""
    point, level = root
    coupling = jax.jvp(lambda t: _gradient(point, (*data, t)), (level,), (jnp.ones_like(level),))[1]
    motion, along = (_solve_hessian(point, (*data, level), f) for f in (errors[0], coupling))
    follow = jax.linearize(lambda point: _target(point, level, *data), point)[1]
    pivot = 1 + follow(along)
    shift = (errors[1] + follow(motion)) / jnp.where(jnp.abs(pivot) > 1e-3, pivot, 1)
    return jax.tree.map(lambda a, b: a - shift * b, motion, along), shift
