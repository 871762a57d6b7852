"""Sparse matrices behind the operations that solvers use."""

import jax
import numpy as np

from sketchjax.tracing import pytree, static


@pytree
class Sparse:
    """An n×d matrix as its stored entries. Repeated positions add up."""

    values: jax.Array
    rows: jax.Array
    columns: jax.Array
    shape: tuple[int, int] = static()

    @property
    def dtype(self) -> np.dtype:
        return self.values.dtype

    def times(self, x: jax.Array) -> jax.Array:
        """A @ x, for x of shape (d,) or (d, t)."""
        return jax.ops.segment_sum((self.values * x[self.columns].T).T, self.rows, self.shape[0])

    def transposed_times(self, y: jax.Array) -> jax.Array:
        """A.T @ y, for y of shape (n,) or (n, t)."""
        return jax.ops.segment_sum((self.values * y[self.rows].T).T, self.columns, self.shape[1])

    def take(self, indices: jax.Array) -> jax.Array:
        """The rows at `indices`, as a dense array."""
        raise NotImplementedError
