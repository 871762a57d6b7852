"""What the low-rank results share: they take new rows, and print as one line."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from sketchjax.arguments.data import (
    Matrix,
    as_matrix,
    as_one_row,
    check_column_names,
    compute_dtype,
    first_row,
    numeric,
)
from sketchjax.core.boundary import public
from sketchjax.core.internals import is_traced
from sketchjax.core.products import dot
from sketchjax.core.transfer import host_precision
from sketchjax.status import gated

T = TypeVar("T")
#: The column labels of the data frame that was fitted.
Names = tuple[str, ...] | None


def new_rows(A: Any, width: int, dtype: np.dtype) -> Matrix:
    """Rows to pass through a fit of `width` columns."""
    matrix = as_matrix(A, dtype=dtype)
    if matrix.shape[1] != width:
        raise ValueError(f"A has {matrix.shape[1]} columns, but the fit has {width}")
    return matrix


def on_new_rows(compute: Callable[[Matrix], T], A: Any, axes: Any, names: Names) -> T:
    """`compute` of some rows or of one, in the precision of a fit with these rank×d `axes`."""
    if axes.ndim != 2:
        raise ValueError("this result holds a batch of fits; use it under jax.vmap")
    check_column_names(A, names)
    A = numeric(A, "A")
    if A.shape == axes.shape[1:]:
        return jax.tree.map(first_row, on_new_rows(compute, as_one_row(A), axes, None))
    with host_precision(axes) as to_caller:
        return to_caller(compute(new_rows(A, axes.shape[1], compute_dtype(axes))))


@jax.jit
def coordinates(matrix: Matrix, center: jax.Array, basis: jax.Array) -> jax.Array:
    """(matrix − center) @ basis. The NaN basis of a failed fit adds zero to every gradient."""
    matrix, center, basis = gated(jnp.isfinite(basis).all(), (matrix, center, basis))
    return matrix.centred(center).times(basis)


@jax.jit
def transposed(matrix: jax.Array) -> jax.Array:
    """`matrix.T`, in a program that is the library's to release."""
    return matrix.T


@jax.jit
def multiplied_out(
    left: jax.Array, right: jax.Array, s: Any = None, center: Any = None
) -> jax.Array:
    """(left * s) @ right + center, for one result or a batch."""
    product = dot(left if s is None else left * s[..., None, :], right)
    return product if center is None else product + center[..., None, :]


@public
def describe(result: Any, shape: tuple[int, ...], **fields: Any) -> str:
    """One readable line for a result, also when it is batched or traced."""
    parts = [" × ".join(map(str, shape))]
    with np.printoptions(precision=4, threshold=8, edgeitems=3):
        for name, value in fields.items():
            if isinstance(value, jax.Array | np.ndarray | np.generic) and not is_traced(value):
                value = np.asarray(value)
                value = f"{value:.6g}" if value.ndim == 0 else value
            parts.append(f"{name}={value}")
    return f"{type(result).__name__}({', '.join(parts)}, status: {result.status})"
