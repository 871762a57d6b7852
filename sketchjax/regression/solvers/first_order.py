"""Solves the small problem with an optax optimiser."""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import lax

from sketchjax.core.products import dot
from sketchjax.linalg.rank import positive_or
from sketchjax.linalg.scale import MedianScale, ScaleRule, ScaleSearch, next_scale
from sketchjax.regression.optimality import imbalance_of
from sketchjax.regression.problem import RegressionProblem
from sketchjax.regression.solvers.descent import Limits, Solution
from sketchjax.regression.solvers.reweighting import Guess

# The scale is updated, and the optimiser restarted, when the gradient has fallen by this factor.
_ROUND_GAIN = 1e-2
# In typical residuals. No row's cost falls by more in a round than it has at this size.
_CAP = 10


def optimise(
    optimiser: optax.GradientTransformation,
    problem: RegressionProblem,
    basis: jax.Array,
    rule: ScaleRule,
    guess: Guess,
    limits: Limits,
) -> Solution:
    """As `descend`. The optimiser sees whitened parameters in units of the residual, so the same
    learning rate suits any data."""
    optimiser = optax.with_extra_args_support(optimiser)
    x, scale, _ = guess
    no = jnp.zeros((), bool)

    def one_round(state: tuple[Solution, ScaleSearch]) -> tuple[Solution, ScaleSearch]:
        last, scale_search = state
        level = problem.rounding.level(last.x)
        target = rule.target(last.residual, problem.weights, last.scale)
        scale, scale_search = next_scale(
            scale_search, last.scale, jnp.maximum(target, level), last.steps > 0
        )
        v = last.residual / scale
        psi_size = positive_or(problem.psi_size(last.residual, scale, level), 1)
        # The length of a reweighted least-squares step, were the gradient as large as it can be.
        step_size = psi_size / positive_or(problem.mean(jnp.abs(problem.loss.weight(v))), 1)
        stiffness = problem.stiffness(scale)

        # Polyak's rule needs the cost itself. Outliers are capped, or a change would round away.
        cap = _CAP * (1 + MedianScale().target(v, problem.weights, jnp.ones_like(scale)))
        base = problem.mean(problem.loss(jnp.clip(v, -cap, cap)))
        base += 0 if stiffness is None else (stiffness * (last.x / scale) ** 2).sum() / 2

        def cost(y: jax.Array) -> jax.Array:
            move = step_size * dot(basis, y)
            rise = problem.mean(problem.loss(v - problem.design.times(move)) - problem.loss(v))
            if stiffness is not None:
                rise += (stiffness * move * (last.x / scale + move / 2)).sum()
            return (base + rise) / (step_size * psi_size)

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
        settled = jnp.abs(scale_search.gap) <= jnp.maximum(10 * limits.tol * scale, level)
        converged = (error <= limits.tol) & settled
        goal = jnp.maximum(_ROUND_GAIN * error, limits.tol)
        y, *_, steps = lax.while_loop(
            lambda carry: (jnp.linalg.norm(carry[3]) > goal) & (carry[4] < limits.max_steps),
            step,
            (y, optimiser.init(y), value, gradient, last.steps),
        )
        x = last.x + scale * step_size * dot(basis, y)
        steps = jnp.maximum(steps, last.steps + ~converged)
        exact = target <= 2 * level
        return Solution(x, scale, problem.residual(x), steps, converged, exact, x), scale_search

    def unfinished(state: tuple[Solution, ScaleSearch]) -> jax.Array:
        now = state[0]
        return ~now.converged & (now.steps < limits.max_steps) & jnp.isfinite(now.x).all()

    residual = problem.residual(x)
    target, wide = rule.target(residual, problem.weights, scale), problem.mean(jnp.abs(residual))
    scale = positive_or(rule.opening(target, target == 0, wide), scale)
    first = Solution(x, scale, residual, jnp.int32(0), no, no, x)
    end = lax.while_loop(unfinished, one_round, (first, ScaleSearch.at(scale)))[0]
    gradient = problem.downhill(end.x, end.residual, end.scale)
    imbalance = imbalance_of(problem, gradient, end.x, end.residual, end.scale, limits.tol)
    return end._replace(imbalance=imbalance)
