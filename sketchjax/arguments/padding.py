"""Small data is padded to a few shapes, since each shape compiles for far longer than it runs.

The padded shape depends on the data's shape alone, so results never depend on earlier calls.
Padding is done on the host: on the device it would compile for every shape itself.
"""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.experimental.sparse import BCOO, BCSR

from sketchjax.arguments.data import Matrix, as_matrix
from sketchjax.core.internals import is_eager, is_traced
from sketchjax.core.transfer import LARGE_BYTES, aligned_empty
from sketchjax.core.tuning import reads_host_memory
from sketchjax.operators.conversion import as_scipy, densified, is_sparse
from sketchjax.operators.dense import Dense
from sketchjax.operators.sparse import Sparse

# Beyond these sizes a fit is long enough for a tenth more rows, and a copy, to be felt.
_MOST_ENTRIES = 1 << 20
_MOST_SPARSE_ENTRIES = 1 << 18
# Work on this many numbers costs about as much as the call itself, so such data may be doubled.
_CHEAP_ENTRIES = 1 << 15
# The vectors of a solver cost each row as much as this many columns do.
_ROW_OVERHEAD = 8
# Larger data gets one of eight lengths between two powers of two, but none closer than this.
_SHORTEST_STEP = 256
_STEPS_IN_POWER = 16
_FEWEST_SPARSE_ENTRIES = 4096
_FEWEST_NEW_ROWS = 1024
# Spare entries alternate between two spare rows, so that they make no long row for `gram`.
_SPARE_ROWS = 2
_WIDTHS = (16, 32)
# Beyond this many rows, spare columns would cost more than the call's own overhead.
_MOST_WIDENED_ROWS = 1024


def padded_length(count: int, width: int, fewest: int, *, tight: bool = False) -> int:
    """The length to pad `count` rows to: at least `fewest`, if rows of this `width` are cheap.

    `tight` doubles no more than 256 rows.
    """
    cheap = 1 << max(_CHEAP_ENTRIES // (width + _ROW_OVERHEAD), 1).bit_length() - 1
    power = max(1 << (count - 1).bit_length(), min(fewest, cheap))
    doubled = power <= _SHORTEST_STEP or (power <= cheap and not tight)
    step = power if doubled else max(power // _STEPS_IN_POWER, _SHORTEST_STEP)
    return -(-count // step) * step


def bucket(shape: tuple[int, int], *, tight: bool = False) -> tuple[int, int] | None:
    """The shape for an estimator to pad to, or None for large or wide data.

    Spare columns let the subsets of a feature search share a program. `tight` adds none.
    """
    count, width = shape
    if not tight and count <= _MOST_WIDENED_ROWS:
        width = next((size for size in _WIDTHS if size >= width), width)
    rows = padded_length(max(count, _SHORTEST_STEP), width, _SHORTEST_STEP, tight=tight)
    return (rows, width) if width <= rows and rows * width <= _MOST_ENTRIES else None


def can_pad(A: Any, *others: Any) -> bool:
    """Whether this is an eager call on arrays that are small, and not tied to some devices."""

    def is_small(value: Any) -> bool:
        if isinstance(value, Sparse) or is_traced(value):
            return False
        if not is_sparse(value):
            return value.size <= _MOST_ENTRIES
        stored = value.nse if isinstance(value, BCOO | BCSR) else value.nnz
        return max(stored, value.shape[0]) <= _MOST_SPARSE_ENTRIES

    arrays = [value for value in (A, *others) if value is not None]
    if not (is_eager() and A.shape[0] and all(map(is_small, arrays))):
        return False
    placed = (leaf for leaf in jax.tree.leaves(arrays) if isinstance(leaf, jax.Array))
    return not any(leaf.committed for leaf in placed) or jax.device_count() == 1


def padded(array: Any, shape: tuple[int, ...], dtype: Any = None) -> np.ndarray:
    """A dense copy of `array`, with zeros added to its leading axes until they have `shape`."""
    array = np.asarray(densified(array))
    shape += array.shape[len(shape) :]
    dtype = np.dtype(array.dtype if dtype is None else dtype)
    result = (np.empty if array.nbytes < LARGE_BYTES else aligned_empty)(shape, dtype)
    result[tuple(map(slice, array.shape))] = array
    for axis, length in enumerate(array.shape):
        result[(slice(None),) * axis + (slice(length, None),)] = 0
    return result


def padded_matrix(A: Any, dtype: np.dtype, fewest: int, *, tight: bool = False) -> Matrix:
    """A with rows of zeros up to a `padded_length`, and if it is sparse with stored zeros too."""
    count, width = A.shape
    if not is_sparse(A):
        rows = padded_length(count, width, fewest, tight=tight)
        return Dense(padded(A, (rows,), dtype))  # type: ignore[arg-type]
    A = as_scipy(A)
    rows = padded_length(count + _SPARE_ROWS, _ROW_OVERHEAD, fewest, tight=tight)
    # Rows and entries vary on their own, so the entries take half as many steps.
    power = max(1 << (A.nnz - 1).bit_length(), _FEWEST_SPARSE_ENTRIES)
    step = power if power <= _CHEAP_ENTRIES else 2 * power // _STEPS_IN_POWER
    entries = max(-(-A.nnz // step), 1) * step
    return padded_sparse(A, rows - _SPARE_ROWS, entries, dtype)


def padded_sparse(A: Any, length: int, entries: int, dtype: np.dtype) -> Sparse:
    """A CSR matrix with this many stored `entries`, in `length` rows and two spare ones."""
    index = np.dtype(np.int32)
    own = np.repeat(np.arange(A.shape[0], dtype=index), np.diff(A.indptr))
    spare = length + np.arange(entries - A.nnz, dtype=index) % _SPARE_ROWS
    values: Any = padded(A.data[: A.nnz], (entries,), dtype)
    columns: Any = padded(A.indices[: A.nnz], (entries,), index)
    rows: Any = np.concatenate([own, spare])
    return Sparse(values, rows, columns, (length + _SPARE_ROWS, A.shape[1]), by_row=True)


def row_by_row(compute: Callable[..., Any], A: Any, dtype: np.dtype, *rest: Any) -> Any:
    """`compute(matrix, *rest)`, where each row of A alone decides that row of every result.

    Unpadding waits for the results. So an array on an accelerator, whose work is queued, is not
    padded.
    """
    queued = not reads_host_memory() and isinstance(A, jax.Array | BCOO | BCSR)
    if queued or not can_pad(A, *rest):
        return compute(as_matrix(A, dtype=dtype), *rest)
    results = compute(padded_matrix(A, dtype, _FEWEST_NEW_ROWS), *rest)
    return jax.tree.map(lambda rows: jax.device_put(np.asarray(rows)[: A.shape[0]]), results)
