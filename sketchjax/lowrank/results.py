"""What the low-rank results share: they take new rows, and print as one line."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from sketchjax.inputs import Matrix, as_matrix
from sketchjax.lowrank.failure import gated
from sketchjax.lowrank.view import View
from sketchjax.tracing import is_traced


def new_rows(A: Any, width: int, dtype: np.dtype) -> Matrix:
    """Rows to pass through a fit of `width` columns."""
    matrix = as_matrix(A, dtype=dtype)
    if matrix.shape[1] != width:
        raise ValueError(f"A has {matrix.shape[1]} columns, but the fit has {width}")
    return matrix


@jax.jit
def coordinates(matrix: Matrix, center: jax.Array, basis: jax.Array) -> jax.Array:
    """(matrix − center) @ basis. The NaN basis of a failed fit adds zero to every gradient."""
    matrix, center, basis = gated(jnp.isfinite(basis).all(), (matrix, center, basis))
    return View(matrix, center).times(basis)


def describe(result: Any, shape: tuple[int, ...], **fields: Any) -> str:
    """One readable line for a result, also when it is batched or traced."""
    parts = [" × ".join(map(str, shape))]
    with np.printoptions(precision=4, threshold=8, edgeitems=3):
        for name, value in fields.items():
            if isinstance(value, jax.Array) and not is_traced(value):
                value = np.asarray(value)
                value = f"{value:.6g}" if value.ndim == 0 else value
            parts.append(f"{name}={value}")
    return f"{type(result).__name__}({', '.join(parts)}, status: {result.status})"
