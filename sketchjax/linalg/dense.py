"""Dense matrices behind the operations that solvers use."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from sketchjax.tracing import pytree

_SLOW_PRODUCT_SIZE = 512


def dot(left: jax.Array, right: jax.Array) -> jax.Array:
    """`left @ right` at full precision: by default a GPU rounds float32 factors to TF32."""
    return _at_full_precision(jnp.matmul, left, right)


def transposed_dot(left: jax.Array, right: jax.Array) -> jax.Array:
    """`left.T @ right` at full precision, with no transposed copy."""
    return _at_full_precision(functools.partial(jnp.tensordot, axes=(0, 0)), left, right)


def row_sums(values: jax.Array) -> jax.Array:
    """The sums along the last axis, as a product: XLA compiles one kernel, where `sum` takes up to
    three."""
    return dot(values, jnp.ones(values.shape[-1], values.dtype))


def _at_full_precision(product: Callable[..., jax.Array], left: Any, right: Any) -> jax.Array:
    # A CPU and float64 have full precision anyway, and asking for it makes XLA's matrix-vector
    # products on a CPU three times slower.
    if jnp.result_type(left, right) == np.float64:
        return product(left, right)
    highest = functools.partial(product, precision=lax.Precision.HIGHEST)
    if max(left.size, right.size) < _SLOW_PRODUCT_SIZE or min(left.ndim, right.ndim) > 1:
        return highest(left, right)
    return lax.platform_dependent(left, right, cpu=product, default=highest)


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
