"""Solves the small problem with an optax optimiser."""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import lax

from sketchjax.linalg.dense import dot
from sketchjax.regression.descent import Limits, Solution
from sketchjax.regression.problem import Problem, positive_or
from sketchjax.regression.rough_fit import Guess
from sketchjax.regression.scale import Chase, ScaleRule, chase, rounding_level, smallest_target

# The scale is updated, and the optimiser restarted, when the gradient has fallen by this factor.
_ROUND_GAIN = 1e-2


def optimise(
    optimiser: optax.GradientTransformation,
    problem: Problem,
    basis: jax.Array,
    rule: ScaleRule,
    guess: Guess,
    limits: Limits,
) -> Solution:
    """As `descend`. The optimiser sees whitened parameters in units of the residual, so the same
    learning rate suits any data."""
    optimiser = optax.with_extra_args_support(optimiser)
    x, scale, _ = guess
    unit, zero = smallest_target(problem), jnp.zeros((), x.dtype)

    def one_round(state: tuple[Solution, Chase]) -> tuple[Solution, Chase]:
        last, chased = state
        level = rounding_level(problem, last.x, unit)
        target = rule.target(problem, last.residual, last.scale)
        scale, chased = chase(chased, last.scale, jnp.maximum(target, level))
        v = last.residual / scale
        force = jnp.sqrt(
            problem.mean(problem.loss.psi(v) ** 2) + problem.loss.psi(level / scale) ** 2
        )
        force = positive_or(force, 1)
        # The length of a reweighted least-squares step, were the gradient as large as it can be.
        reach = force / positive_or(problem.mean(jnp.abs(problem.loss.weight(v))), 1)
        stiffness = problem.stiffness(scale)

        def cost(y: jax.Array) -> jax.Array:
            move = reach * dot(basis, y)
            rise = problem.mean(problem.loss(v - problem.design.times(move)) - problem.loss(v))
            if stiffness is not None:
                rise += (stiffness * move * (last.x / scale + move / 2)).sum()
            return rise / (reach * force)

        def step(carry: tuple[Any, ...]) -> tuple[Any, ...]:
            y, memory, value, gradient, steps = carry
            updates, memory = optimiser.update(
                gradient, memory, y, value=value, grad=gradient, value_fn=cost
            )
            y = optax.apply_updates(y, updates)
            return y, memory, *jax.value_and_grad(cost)(y), steps + 1

        y = jnp.zeros_like(last.x)
        value, gradient = jax.value_and_grad(cost)(y)
        error = jnp.linalg.norm(gradient)
        settled = jnp.abs(chased.gap) <= jnp.maximum(10 * limits.tol * scale, level)
        converged = (error <= limits.tol) & settled
        goal = jnp.maximum(_ROUND_GAIN * error, limits.tol)
        y, *_, steps = lax.while_loop(
            lambda carry: (jnp.linalg.norm(carry[3]) > goal) & (carry[4] < limits.max_steps),
            step,
            (y, optimiser.init(y), value, gradient, last.steps),
        )
        x = last.x + scale * reach * dot(basis, y)
        steps = jnp.maximum(steps, last.steps + ~converged)
        return Solution(
            x, scale, problem.residual(x), steps, converged, target <= 2 * level
        ), chased

    def unfinished(state: tuple[Solution, Chase]) -> jax.Array:
        now = state[0]
        return ~now.converged & (now.steps < limits.max_steps) & jnp.isfinite(now.x).all()

    residual, no = problem.residual(x), jnp.zeros((), bool)
    scale = positive_or(rule.opening(rule.target(problem, residual, scale)), scale)
    first = Solution(x, scale, residual, jnp.int32(0), no, no)
    return lax.while_loop(unfinished, one_round, (first, Chase(scale, zero, zero)))[0]
