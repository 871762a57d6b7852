"""The inverse of a Gram matrix's Cholesky factor."""

import jax
import jax.numpy as jnp
from jax import lax

from sketchjax.linalg.blocking import avoids_lapack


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
