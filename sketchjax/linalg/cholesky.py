"""Cholesky factors and eliminations, for one matrix or for many small ones at once."""

import jax
import jax.numpy as jnp
from jax import lax

from sketchjax.core.tuning import avoids_lapack


def inverse_factor(gram: jax.Array) -> jax.Array:
    """The upper triangular W with W.T @ gram @ W = I. Its last entry is NaN if there is none."""
    if avoids_lapack(len(gram)):
        return by_elimination(gram)
    lower = lax.linalg.cholesky(gram, symmetrize_input=False)
    identity = jnp.eye(len(gram), dtype=gram.dtype)
    return lax.linalg.triangular_solve(lower, identity, left_side=True, lower=True).T


def by_elimination(gram: jax.Array, floor: float | None = None) -> jax.Array:
    """`inverse_factor` without LAPACK. A column is zero where its pivot is under `floor`."""
    width = len(gram)
    below = jnp.arange(width)[:, None]

    def eliminate(j: jax.Array, table: jax.Array) -> jax.Array:
        pivot = table[j, j]
        row = table[j] * lax.rsqrt(pivot)
        row = row if floor is None else jnp.where(pivot > floor, row, 0)
        return jnp.where(below == j, row, table - jnp.where(below > j, row[:width, None], 0) * row)

    table = jnp.concatenate([gram, jnp.eye(width, dtype=gram.dtype)], 1)
    return lax.fori_loop(0, width, eliminate, table)[:, width:].T


def solve_many(gram: jax.Array, rhs: jax.Array) -> jax.Array:
    """Solve systems of shape (k, k, ...) for right-hand sides of shape (k, t, ...).

    The batch lies along the last axes, so each of the k elimination steps is one vector operation,
    where LAPACK would make a call for each system. The diagonal is raised by a few roundings, so
    singular systems give finite answers, and an unknown with a zero diagonal gets zero.
    """
    k = len(gram)
    identity = jnp.eye(k, dtype=gram.dtype).reshape(k, k, *[1] * (gram.ndim - 2))
    damping = 4 * k * jnp.finfo(gram.dtype).eps * identity * gram
    floor = damping.sum(1) / 2

    def eliminate(j: jax.Array, table: jax.Array) -> jax.Array:
        column = lax.dynamic_index_in_dim(table, j, 1)
        pivot = column[j]
        row = table[j] * jnp.where(pivot > floor[j], 1 / pivot, 0)
        return jnp.where(identity[j][:, None] > 0, row, table - column * row)

    return lax.fori_loop(0, k, eliminate, jnp.concatenate([gram + damping, rhs], 1))[:, k:]
