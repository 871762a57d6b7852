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
    """The stored entries of `value`, with values of type `dtype`."""
    entries = value.tocoo()
    return Sparse(
        jnp.asarray(entries.data, dtype),
        jnp.asarray(entries.row),
        jnp.asarray(entries.col),
        entries.shape,
    )
