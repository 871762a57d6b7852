"""Dense matrices behind the operations that solvers use."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from sketchjax.tracing import pytree


def dot(left: jax.Array, right: jax.Array) -> jax.Array:
    """`left @ right` at full precision: by default a GPU rounds float32 factors to TF32."""
    return jnp.matmul(left, right, precision=lax.Precision.HIGHEST)


def transposed_dot(left: jax.Array, right: jax.Array) -> jax.Array:
    """`left.T @ right` at full precision, with no transposed copy."""
    return jnp.tensordot(left, right, (0, 0), precision=lax.Precision.HIGHEST)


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
        return transposed_dot(y, self.values).T

    def take(self, indices: jax.Array) -> jax.Array:
        """The rows at `indices`, as a dense array."""
        return self.values[indices]
