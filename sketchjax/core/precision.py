"""Keeps float64 host data in float64 while JAX's x64 mode is off."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from sketchjax.core.internals import is_eager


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
