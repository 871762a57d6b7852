"""Small data is padded to a few shapes, since each shape compiles for far longer than it fits.

The folds of a cross-validation, and the subsets of a feature search, then share one program.
"""

from typing import Any

import numpy as np
import scipy.sparse

_FEWEST_ROWS = 256
_MOST_ENTRIES = 1 << 20
# Up to this size, doubling the rows costs less than the call itself.
_CHEAP_ENTRIES = 1 << 16
_WIDTHS = (16, 32)
# Beyond this many rows, spare columns would cost more than the call's own overhead.
_MOST_WIDENED_ROWS = 1024


def bucket(shape: tuple[int, int], *, tight: bool = False) -> tuple[int, int] | None:
    """The shape to pad to, or None for large or wide data. `tight` adds no columns and few rows."""
    count, width = shape
    power = 1 << (count - 1).bit_length()
    step = max(_FEWEST_ROWS, power // 8 if tight or power * width > _CHEAP_ENTRIES else power)
    rows = -(-count // step) * step
    if not tight and rows <= _MOST_WIDENED_ROWS:
        width = next((size for size in _WIDTHS if size >= width), width)
    return (rows, width) if width <= rows and rows * width <= _MOST_ENTRIES else None


def padded(array: Any, shape: tuple[int, ...]) -> np.ndarray:
    """A dense copy of `array`, with zeros added to its leading axes until they have `shape`."""
    array = array.toarray() if scipy.sparse.issparse(array) else array
    result = np.zeros(shape + array.shape[len(shape) :], array.dtype)
    result[tuple(map(slice, array.shape))] = array
    return result
