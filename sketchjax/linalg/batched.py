"""Many small positive semidefinite systems at once."""

import jax
import jax.numpy as jnp
from jax import lax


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
