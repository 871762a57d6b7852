"""Moves host arrays to the device, and keeps float64 ones in float64 while x64 is off.

JAX reads an aligned NumPy buffer in place, and only when the program runs. So it gets the caller's
own buffer only where that is large and the call is eager, which `boundary.public` then waits for.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from sketchjax.core.internals import is_eager

ALIGNMENT = 64
#: A copy of anything smaller costs less than a small fit.
LARGE_BYTES = 1 << 20


def on_device(array: Any, dtype: np.dtype) -> jax.Array:
    """A NumPy or JAX array as a JAX array of type `dtype`."""
    if isinstance(array, jax.Array):
        return array if array.dtype == dtype else _converted(array, np.dtype(dtype))
    in_place = array.nbytes >= LARGE_BYTES and array.dtype == dtype and _is_aligned(array)
    if in_place and is_eager():
        return jax.device_put(np.asarray(array))
    return jax.device_put(private_copy(array, dtype))


def for_jit(array: Any, dtype: np.dtype) -> Any:
    """`on_device`, but a small NumPy array is left for a jitted call, which moves it sooner."""
    if isinstance(array, np.ndarray | np.generic) and array.nbytes < LARGE_BYTES:
        return private_copy(array, dtype)
    return on_device(array, dtype)


def private_copy(array: Any, dtype: Any = None) -> np.ndarray:
    """A copy for JAX to read. A large one is aligned, or JAX would copy it again, and slowly."""
    if array.nbytes < LARGE_BYTES:
        return np.array(array, dtype, order="C")
    copy = aligned_empty(array.shape, np.dtype(array.dtype if dtype is None else dtype))
    np.copyto(copy, array, casting="unsafe")
    return copy


def aligned_empty(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """An array that JAX adopts without a copy, on a CPU."""
    size = math.prod(shape) * dtype.itemsize
    buffer = np.empty(size + ALIGNMENT, np.uint8)
    return buffer[-buffer.ctypes.data % ALIGNMENT :][:size].view(dtype).reshape(shape)


def _is_aligned(array: np.ndarray) -> bool:
    return array.flags.c_contiguous and array.ctypes.data % ALIGNMENT == 0


@functools.partial(jax.jit, static_argnums=1)
def _converted(array: jax.Array, dtype: np.dtype) -> jax.Array:
    """Unlike that of a bare `astype`, this program is the library's to release."""
    return array.astype(dtype)


@contextlib.contextmanager
def host_precision(*arrays: Any) -> Iterator[Callable[[Any], Any]]:
    """Turn x64 on for one call that would otherwise round float64 data.

    It yields the function that hands results to the caller: as NumPy arrays if x64 was turned on,
    since JAX would round them at their next use.
    """
    if jax.enable_x64.value or not _is_double(arrays) or not is_eager():
        yield lambda results: results
        return
    with jax.enable_x64(True):
        yield lambda results: jax.tree.map(_to_host, results)


def _is_double(arrays: tuple[Any, ...]) -> bool:
    dtypes = [np.dtype(array.dtype) for array in arrays]
    if all(dtype.kind in "biu" for dtype in dtypes):
        return not all(isinstance(array, jax.Array) for array in arrays)
    return any(dtype.kind == "f" and dtype.itemsize > 4 for dtype in dtypes)


def _to_host(leaf: Any) -> Any:
    """A float64 scalar is a Python float. Orbax cannot restore any other NumPy scalar."""
    if not isinstance(leaf, jax.Array):
        return leaf
    return np.array(leaf)[()] if leaf.dtype == np.float64 else np.array(leaf)
