"""Products of a matrix with a panel of a few dozen columns."""

import jax
import jax.numpy as jnp
from jax import lax

from sketchjax.linalg.blocking import block_length
from sketchjax.linalg.dense import Dense, dot
from sketchjax.linalg.sparse import Sparse


def times(matrix: Dense | Sparse, panel: jax.Array) -> jax.Array:
    """matrix @ panel. A sparse matrix is read once, and moves whole rows of the panel."""
    if isinstance(matrix, Dense):
        return dot(matrix.values, panel)
    count = len(matrix.values)
    length = block_length(count, 2 * panel.shape[1], panel.dtype)
    whole = count // length * length
    entries = matrix.values, matrix.rows, matrix.columns

    @jax.checkpoint
    def add(total: jax.Array, part: tuple[jax.Array, ...]) -> tuple[jax.Array, None]:
        values, rows, columns = part
        terms = values[:, None] * panel.at[columns].get(mode="promise_in_bounds")
        return total.at[rows].add(terms, mode="promise_in_bounds"), None

    total = jnp.zeros((matrix.shape[0], panel.shape[1]), panel.dtype)
    if whole > length:
        total = lax.scan(add, total, tuple(a[:whole].reshape(-1, length) for a in entries))[0]
        entries = tuple(a[whole:] for a in entries)
    return add(total, entries)[0] if len(entries[0]) else total


def transposed_times(matrix: Dense | Sparse, panel: jax.Array) -> jax.Array:
    """matrix.T @ panel."""
    if isinstance(matrix, Sparse):
        return times(matrix.T, panel)
    # Transposing the panel first, for real, gives much the faster kernel on a CPU.
    return dot(lax.optimization_barrier(panel.T), matrix.values).T
