"""Conjugate gradients for the linear systems behind low-rank derivatives."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

Linear = Callable[[jax.Array], jax.Array]

_MAX_STEPS = 500


def solve_symmetric(
    operator: Linear, rhs: jax.Array, precondition: Linear = jnp.asarray
) -> jax.Array:
    """Solve `operator(x) = rhs` for a vector, or for each column of a matrix. Differentiable.

    The preconditioned operator should have eigenvalues of at most about one. A solve ends at a
    direction without curvature, where the solution has no derivative, and so stays finite.
    """
    eps = jnp.finfo(rhs.dtype).eps

    def iterate(operator: Linear, rhs: jax.Array) -> jax.Array:
        size = jnp.abs(rhs).max(0)
        residual = rhs / jnp.where(size > 0, size, 1)
        direction = precondition(residual)
        first = (residual * direction).sum(0)

        def step(state: tuple) -> tuple:
            x, residual, direction, energy, active, count = state
            image = operator(direction)
            curvature = (direction * image).sum(0)
            active &= curvature > 100 * eps * energy
            length = jnp.where(active, energy / curvature, 0)
            x, residual = x + length * direction, residual - length * image
            descent = precondition(residual)
            remaining = (residual * descent).sum(0)
            direction = descent + jnp.where(active, remaining / energy, 0) * direction
            active &= remaining > eps**1.5 * first
            return x, residual, direction, remaining, active, count + 1

        start = jnp.zeros_like(rhs), residual, direction, first, first > 0, jnp.int32(0)
        return size * lax.while_loop(lambda s: s[4].any() & (s[5] < _MAX_STEPS), step, start)[0]

    return lax.custom_linear_solve(operator, rhs, iterate, symmetric=True)
