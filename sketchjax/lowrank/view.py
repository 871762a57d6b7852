"""A matrix that is centred, rescaled or transposed without being copied."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

from sketchjax.inputs import Matrix
from sketchjax.linalg.dense import Dense, dot
from sketchjax.sketches import Sketch
from sketchjax.tracing import pytree, static


@pytree
class View:
    """(matrix − center)/unit, or its transpose if `flipped`."""

    matrix: Matrix
    center: jax.Array | None = None
    unit: jax.Array | float = 1.0
    flipped: bool = static(default=False)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.matrix.shape[::-1] if self.flipped else self.matrix.shape

    @property
    def dtype(self) -> np.dtype:
        return self.matrix.dtype

    @property
    def T(self) -> "View":
        return dataclasses.replace(self, flipped=not self.flipped)

    def times(self, x: jax.Array) -> jax.Array:
        """self @ x, for a matrix x."""
        if self.flipped:
            product = _transposed_times(self.matrix, x)
            shift = 0 if self.center is None else self.center[:, None] * x.sum(0)
        else:
            product = self.matrix.times(x)
            shift = 0 if self.center is None else dot(self.center, x)
        return (product - shift) / self.unit

    def transposed_times(self, y: jax.Array) -> jax.Array:
        """self.T @ y, for a matrix y."""
        return self.T.times(y)

    def take(self, indices: jax.Array) -> jax.Array:
        """The rows at `indices` of a view that is not flipped."""
        rows = self.matrix.take(indices)
        return (rows if self.center is None else rows - self.center) / self.unit

    def sketched(self, sketch: Sketch | None) -> jax.Array:
        """sketch @ self. No sketch stands for the identity, where that is as small."""
        if sketch is None:
            matrix = self.matrix
            rows = matrix.values if isinstance(matrix, Dense) else matrix.todense()
            rows = (rows if self.center is None else rows - self.center) / self.unit
            return rows.T if self.flipped else rows
        product = (self.matrix @ sketch.T).T if self.flipped else sketch @ self.matrix
        if self.center is None:
            return product / self.unit
        if self.flipped:
            return (product - (sketch @ self.center)[:, None]) / self.unit
        ones = sketch @ jnp.ones(self.shape[0], self.dtype)
        return (product - ones[:, None] * self.center) / self.unit


def _transposed_times(matrix: Matrix, y: jax.Array) -> jax.Array:
    if not isinstance(matrix, Dense):
        return matrix.transposed_times(y)
    # Transposing y first, for real, gives much the faster kernel on a CPU.
    return dot(jax.lax.optimization_barrier(y.T), matrix.values).T


def column_means(matrix: Matrix) -> jax.Array:
    """The mean row."""
    if not isinstance(matrix, Dense):
        return matrix.transposed_times(jnp.ones(matrix.shape[0], matrix.dtype)) / matrix.shape[0]
    # The second sum repairs the rounding of the first, which matters under a large offset.
    rough = jax.lax.stop_gradient(matrix.values.mean(0))
    return rough + (matrix.values - rough).mean(0)


def unit_near(size: jax.Array) -> jax.Array:
    """A power of two near `size`, so that dividing by it rounds nothing. It is 1 for 0 and NaN."""
    size = jax.lax.stop_gradient(size)
    exponent = jnp.frexp(jnp.where(jnp.isfinite(size) & (size > 0), size, 1))[1]
    limit = jnp.finfo(size.dtype).maxexp - 3
    return jnp.ldexp(jnp.ones_like(size), jnp.clip(exponent - 1, -limit, limit))
