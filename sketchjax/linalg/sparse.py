"""Sparse matrices behind the operations that solvers use."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from sketchjax.tracing import pytree, static


@pytree
class Sparse:
    """An n×d matrix as its stored entries. Every index is in range, and repeated positions add up.

    `by_row` promises that the entries of each row are next to each other.
    """

    values: jax.Array
    rows: jax.Array
    columns: jax.Array
    shape: tuple[int, int] = static()
    by_row: bool = static(default=False)

    @property
    def dtype(self) -> np.dtype:
        return self.values.dtype

    @property
    def T(self) -> "Sparse":
        return Sparse(self.values, self.columns, self.rows, (self.shape[1], self.shape[0]))

    def with_values(self, values: jax.Array) -> "Sparse":
        """The same pattern with other stored values."""
        return dataclasses.replace(self, values=values)

    def times(self, x: jax.Array) -> jax.Array:
        """A @ x, for x of shape (d,) or (d, t)."""
        if x.ndim == 2:
            return lax.map(jax.checkpoint(self.times), x.T).T
        return jax.ops.segment_sum(self.values * x[self.columns], self.rows, self.shape[0])

    def transposed_times(self, y: jax.Array) -> jax.Array:
        """A.T @ y, for y of shape (n,) or (n, t)."""
        return self.T.times(y)

    def take(self, indices: jax.Array) -> jax.Array:
        """The rows at `indices`, as a dense array."""
        count = indices.size
        slots = jnp.full(self.shape[0], count, jnp.int32)
        slots = slots.at[indices.ravel()].set(jnp.arange(count, dtype=jnp.int32))
        taken = jnp.zeros((count, self.shape[1]), self.dtype)
        return taken.at[slots[self.rows], self.columns].add(self.values, mode="drop")[
            slots[indices]
        ]

    def todense(self) -> jax.Array:
        return jnp.zeros(self.shape, self.dtype).at[self.rows, self.columns].add(self.values)

    def gram(self, weights: jax.Array | None = None) -> jax.Array:
        """A.T @ diag(weights) @ A, as a dense array."""
        scale = 1 if weights is None else weights
        columns = jnp.eye(self.shape[1], dtype=self.dtype)
        return lax.map(lambda x: self.transposed_times(scale * self.times(x)), columns)
