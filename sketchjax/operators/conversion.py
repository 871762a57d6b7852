"""SciPy, BCOO and BCSR matrices, turned into `Sparse`."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from jax.experimental.sparse import BCOO, BCSR

from sketchjax.core.internals import is_traced
from sketchjax.core.transfer import on_device
from sketchjax.operators.sparse import Sparse


def is_sparse(value: Any) -> bool:
    """Whether `value` is one of the accepted sparse types."""
    return isinstance(value, BCOO | BCSR | Sparse) or scipy.sparse.issparse(value)


def as_sparse(value: Any, dtype: Any, *, by_row: bool = True) -> Sparse:
    """The stored entries of a two-dimensional `value`, with values of type `dtype`.

    With `by_row`, a SciPy matrix is put in row order, which makes `gram` faster.
    """
    if isinstance(value, Sparse):
        return value.with_values(on_device(value.values, dtype))
    if isinstance(value, BCOO | BCSR):
        return _from_jax(value, dtype)
    if value.format == "csc" and not by_row:
        return _from_scipy(value.T, dtype).T
    return _from_scipy(value if value.format == "coo" and not by_row else value.tocsr(), dtype)


def as_scipy(value: Any) -> Any:
    """Any accepted sparse matrix as a SciPy CSR matrix, on the host."""
    if isinstance(value, BCOO) and (value.n_batch or value.n_dense):
        value = as_sparse(value, value.dtype)
    if scipy.sparse.issparse(value):
        return value.tocsr()
    if isinstance(value, Sparse):
        values, rows, columns = jax.device_get((value.values, value.rows, value.columns))
    elif isinstance(value, BCOO):
        values, (rows, columns) = np.asarray(value.data), np.asarray(value.indices).T
    else:
        values, columns, ends = jax.device_get((value.data, value.indices, value.indptr))
        rows = np.searchsorted(ends[1:], np.arange(len(values)), side="right")
    # SciPy has no floats under 32 bits.
    if jnp.issubdtype(values.dtype, jnp.floating) and values.itemsize < 4:
        values = values.astype(np.float32)
    stored = (rows >= 0) & (rows < value.shape[0]) & (columns >= 0) & (columns < value.shape[1])
    return scipy.sparse.csr_array((values[stored], (rows[stored], columns[stored])), value.shape)


def densified(value: Any) -> Any:
    """A vector or a matrix as a dense one, which is on the host unless it is traced."""
    if not is_sparse(value):
        return value
    if is_traced(value):
        return value.todense()
    return as_scipy(value).toarray() if len(value.shape) == 2 else np.asarray(value.todense())


def _index_dtype(shape: tuple[int, ...]) -> np.dtype:
    if max(shape) >= 2**31 and not jax.enable_x64.value:
        raise ValueError(f"a sparse matrix of shape {shape} needs JAX's x64 mode for its indices")
    return np.dtype(np.int32 if max(shape) < 2**31 else np.int64)


def _from_scipy(matrix: Any, dtype: Any) -> Sparse:
    index = _index_dtype(matrix.shape)
    if matrix.format == "coo":
        rows, columns = matrix.row, matrix.col
    else:
        # Counting the rows that start at each entry is four times faster than np.repeat.
        starts = np.zeros(matrix.nnz + 1, index)
        np.add.at(starts, matrix.indptr[1:-1], index.type(1))
        rows, columns = np.cumsum(starts, out=starts), matrix.indices
    parts = zip((matrix.data, rows, columns), (dtype, index, index), strict=True)
    values, rows, columns = (on_device(part[: matrix.nnz], kind) for part, kind in parts)
    return Sparse(values, rows, columns, matrix.shape, by_row=matrix.format == "csr")


@functools.partial(jax.jit, static_argnums=1)
def _from_jax(matrix: BCOO | BCSR, dtype: Any) -> Sparse:
    (n, d), index = matrix.shape, _index_dtype(matrix.shape)
    if isinstance(matrix, BCSR):
        starts = jnp.zeros(matrix.nse, index).at[matrix.indptr[1:]].add(1, mode="drop")
        rows, columns, by_row = jnp.cumsum(starts, dtype=index), matrix.indices, True
    else:
        if matrix.n_batch or matrix.n_dense:
            matrix = matrix.update_layout(n_batch=0, n_dense=0)
        (rows, columns), by_row = matrix.indices.T, matrix.indices_sorted
    rows, columns = rows.astype(index), columns.astype(index)
    stored = (rows >= 0) & (rows < n) & (columns >= 0) & (columns < d)
    # Padding becomes zeros. Spread over all rows, it does not make one long row for `gram`.
    spread = jnp.arange(len(rows), dtype=index) % max(n, 1)
    rows = jnp.where((rows >= 0) & (rows < n), rows, spread)
    values = jnp.where(stored, matrix.data, 0).astype(dtype)
    return Sparse(values, rows, jnp.where(stored, columns, 0), (n, d), by_row)
