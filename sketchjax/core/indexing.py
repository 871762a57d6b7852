"""Indexing without bounds checks, which is what stays fast inside a loop."""

from typing import Any

import jax
import numpy as np
from jax import lax

# Index checks keep XLA from vectorising.
_UNCHECKED: dict[str, Any] = {"mode": "promise_in_bounds", "wrap_negative_indices": False}


def pick(array: jax.Array, *indices: jax.Array) -> jax.Array:
    """`array[indices]`, for indices that are known to be in range."""
    return array.at[indices].get(**_UNCHECKED)


def add_at(total: jax.Array, indices: tuple[jax.Array, ...], values: jax.Array) -> jax.Array:
    """`total.at[indices].add(values)`, for indices that are known to be in range."""
    if len(indices) == total.ndim == 2 and total.size < 2**31:
        flat = indices[0] * total.shape[1] + indices[1]
        return add_at(total.ravel(), (flat,), values).reshape(total.shape)
    return total.at[indices].add(values, **_UNCHECKED)


def rows_at(array: jax.Array, offset: Any, length: int, axis: int = 0) -> jax.Array:
    """`length` rows from `offset`, which may be traced."""
    return lax.dynamic_slice_in_dim(array, offset, length, axis, allow_negative_indices=False)


def along_rows(vector: jax.Array, like: jax.Array) -> jax.Array:
    """`vector`, shaped to broadcast against the rows of `like`."""
    return vector.reshape(vector.shape + (1,) * (like.ndim - vector.ndim))


def position_dtype(n: int) -> type:
    """The unsigned type that counts n rows."""
    if n > 2**32 and not jax.enable_x64.value:
        raise ValueError(f"n = {n} is above 2³², which needs JAX's x64 mode")
    return np.uint32 if n <= 2**32 else np.uint64
