"""Plain reweighted least squares, for a start. It needs no line search, so it compiles quickly."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from sketchjax.core.products import dot
from sketchjax.linalg.cholesky import ELIMINATED_WIDTH, solve_small
from sketchjax.linalg.rank import positive_or
from sketchjax.linalg.scale import ScaleRule
from sketchjax.linalg.whitening import inverse_root
from sketchjax.regression.problem import RegressionProblem

_MAX_STEPS = 40
# A step of this share of the scale is well inside the error of any sample.
_SMALL_STEP = 0.01


class Guess(NamedTuple):
    """Where to start, and how many times longer than the whitened gradient a step should be."""

    x: jax.Array
    scale: jax.Array
    step_size: jax.Array


def damped_solve(hessian: jax.Array, downhill: jax.Array, typical: jax.Array) -> jax.Array:
    """A Newton step that stays put in directions of far less than the `typical` curvature."""
    slack = jnp.finfo(hessian.dtype).eps ** 0.6 * positive_or(typical, 1)
    hessian += slack * jnp.eye(len(hessian), dtype=hessian.dtype)
    if len(hessian) <= ELIMINATED_WIDTH:
        return solve_small(hessian, downhill[:, None])[:, 0]
    root = inverse_root(hessian)
    return dot(root, dot(downhill, root))


def rough_fit(problem: RegressionProblem, basis: jax.Array, rule: ScaleRule, start: Guess) -> Guess:
    """Nearly the minimiser, for a convex loss whose ψ(v)/v does not rise with |v|."""
    fixed = rule.fixed is not None

    def step(state: Any) -> Any:
        x, scale, _, steps, _ = state
        residual = problem.residual(x)
        target = rule.target(residual, problem.weights, scale)
        # Where most rows fit, any smaller scale will do.
        scale = target if fixed else positive_or(target, scale / 4)
        weights = problem.weigh(problem.loss.weight(residual / scale))
        hessian = problem.penalised(problem.design.gram(weights, basis), basis, scale)
        move = damped_solve(
            hessian, dot(problem.downhill(x, residual, scale), basis), hessian[0, 0]
        )
        return x + scale * dot(basis, move), scale, dot(move, move), steps + 1, residual

    x, scale, *_, residual = lax.while_loop(
        lambda state: (state[2] > _SMALL_STEP**2) & (state[3] < _MAX_STEPS),
        step,
        (start.x, start.scale, jnp.ones_like(start.scale), jnp.int32(0), problem.b),
    )
    curvature = problem.mean(problem.loss.curvature(residual / scale))
    return Guess(x, scale, 1 / positive_or(curvature, 1))
