"""Moves host arrays to the device."""

import math
from typing import Any

import jax
import numpy as np

ALIGNMENT = 64
_LARGE_COPY_BYTES = 1 << 20


def on_device(array: Any, dtype: np.dtype) -> jax.Array:
    """A NumPy or JAX array as a JAX array of type `dtype`."""
    if isinstance(array, jax.Array):
        return array if array.dtype == dtype else array.astype(dtype)
    if array.nbytes < _LARGE_COPY_BYTES:
        return jax.device_put(np.asarray(array, dtype, order="C"))
    return jax.device_put(_aligned(array, dtype))


def for_jit(array: Any, dtype: np.dtype) -> Any:
    """`on_device`, but a small NumPy array is left for a jitted call, which moves it sooner."""
    if isinstance(array, np.ndarray) and array.nbytes < _LARGE_COPY_BYTES:
        return np.asarray(array, dtype, order="C")
    return on_device(array, dtype)


def aligned_empty(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """An array that JAX adopts without a copy, on a CPU."""
    size = math.prod(shape) * dtype.itemsize
    buffer = np.empty(size + ALIGNMENT, np.uint8)
    return buffer[-buffer.ctypes.data % ALIGNMENT :][:size].view(dtype).reshape(shape)


def _aligned(array: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """JAX's own copy is several times slower than NumPy's."""
    if array.dtype == dtype and array.flags.c_contiguous and array.ctypes.data % ALIGNMENT == 0:
        return np.asarray(array)
    copy = aligned_empty(array.shape, np.dtype(dtype))
    np.copyto(copy, array, casting="unsafe")
    return copy
