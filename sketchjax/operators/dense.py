"""Dense matrices behind the operations that solvers use."""

import jax
import jax.numpy as jnp
import numpy as np

from sketchjax.core.products import dot, transposed_dot
from sketchjax.core.tracing import pytree


@pytree
class Dense:
    """An n×d array. `Sparse` has the same methods."""

    values: jax.Array

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape

    @property
    def dtype(self) -> np.dtype:
        return self.values.dtype

    def times(self, x: jax.Array) -> jax.Array:
        """A @ x, for x of shape (d,) or (d, t)."""
        return dot(self.values, x)

    def transposed_times(self, y: jax.Array) -> jax.Array:
        """A.T @ y, for y of shape (n,) or (n, t)."""
        return transposed_dot(y, self.todense()).T

    def take(self, indices: jax.Array) -> jax.Array:
        """The rows at `indices`, as a dense array."""
        return self.values[indices]

    def keep_rows(self, kept: jax.Array) -> "Dense":
        """The same matrix with zeros in the other rows."""
        return Dense(jnp.where(kept[:, None], self.todense(), 0))

    def todense(self) -> jax.Array:
        return self.values

    def to_sweep(self) -> jax.Array:
        """An array of n rows, whose blocks `swept` turns into those of the matrix."""
        return self.values

    def swept(self, part: jax.Array, offset: jax.Array) -> jax.Array:
        return part
