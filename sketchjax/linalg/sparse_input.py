"""SciPy, BCOO and BCSR matrices, turned into `Sparse`."""

from typing import Any

import jax.numpy as jnp
import scipy.sparse
from jax.experimental.sparse import BCOO, BCSR

from sketchjax.linalg.sparse import Sparse


def is_sparse(value: Any) -> bool:
    """Whether `value` is one of the accepted sparse types."""
    return isinstance(value, BCOO | BCSR | Sparse) or scipy.sparse.issparse(value)


def as_sparse(value: Any, dtype: Any) -> Sparse:
    """The stored entries of a two-dimensional `value`, with values of type `dtype`."""
    if isinstance(value, Sparse):
        return value.with_values(value.values.astype(dtype))
    if isinstance(value, BCSR):
        value = value.to_bcoo()
    if isinstance(value, BCOO):
        rows, columns = value.indices.T
        stored = (rows < value.shape[0]) & (columns < value.shape[1])
        values, rows, columns = (jnp.where(stored, a, 0) for a in (value.data, rows, columns))
        return Sparse(values.astype(dtype), rows, columns, value.shape)
    entries = value.tocsr().tocoo(copy=False)
    indices = jnp.asarray(entries.row), jnp.asarray(entries.col)
    return Sparse(jnp.asarray(entries.data, dtype), *indices, entries.shape, by_row=True)
