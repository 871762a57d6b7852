"""From data as users hold it to the arrays that solvers take."""

import operator
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np

from sketchjax.linalg.dense import Dense
from sketchjax.linalg.sparse import Sparse
from sketchjax.linalg.sparse_input import as_sparse, is_sparse
from sketchjax.linalg.transfer import on_device
from sketchjax.tracing import is_traced

Matrix = Dense | Sparse


def numeric(value: Any, name: str) -> Any:
    """`value` as a real NumPy, JAX or sparse array, in its own dtype and where it already is."""
    if not (isinstance(value, jax.Array) or is_sparse(value)):
        value = jnp.asarray(value) if is_traced(value) else _host_array(value, name)
    if jnp.issubdtype(value.dtype, jnp.complexfloating):
        raise TypeError(f"{name} is complex; only real data is supported")
    if value.dtype.kind == "m" or not (
        jnp.issubdtype(value.dtype, jnp.number) or value.dtype == bool
    ):
        raise TypeError(f"{name} must be numeric, but its dtype is {value.dtype}")
    return value


def _host_array(value: Any, name: str) -> np.ndarray:
    if value is None:
        raise TypeError(f"{name} must be an array, not None")
    if np.ma.is_masked(value):
        return np.ma.filled(value.astype(np.result_type(value.dtype, np.float32)), np.nan)
    if hasattr(value, "columns") and hasattr(value, "dtypes"):
        return _frame_array(value, name)
    try:
        array = np.asarray(value)
    except ValueError as error:
        raise ValueError(f"{name} is not a rectangular array: {error}") from None
    if array.dtype != object:
        return array
    # pandas' NA refuses to become a float.
    missing = np.asarray(value.isna()) if hasattr(value, "isna") else False
    return _from_objects(np.where(missing, np.nan, array), name)


def _frame_array(frame: Any, name: str) -> np.ndarray:
    """Column by column: a frame of mixed dtypes would otherwise box every number."""
    columns = frame.items() if hasattr(frame, "items") else ((c.name, c) for c in frame)
    arrays = []
    for label, column in columns:
        what = f"column {label!r} of {name}"
        if str(column.dtype).lower().startswith(("categor", "enum")):
            raise TypeError(f"{what} is categorical; encode it as dummy columns first")
        arrays.append(numeric(column, what))
    return np.stack(arrays).T if arrays else np.empty((len(frame), 0))


def _from_objects(array: np.ndarray, name: str) -> np.ndarray:
    if any(isinstance(item, str | bytes) for item in array.flat):
        raise TypeError(f"{name} must be numeric, but it holds text")
    try:
        return array.astype(np.float64)
    except (TypeError, ValueError) as error:
        raise TypeError(f"{name} must be numeric: {error}") from None


def compute_dtype(*arrays: Any) -> np.dtype:
    """float32 or float64, whichever holds the floating `arrays` under JAX's current x64 mode.

    With only integers and booleans, it is JAX's default float.
    """
    sizes = [a.dtype.itemsize for a in arrays if jnp.issubdtype(a.dtype, jnp.floating)]
    return jax.dtypes.canonicalize_dtype(np.float64 if max(sizes, default=8) > 4 else np.float32)


def as_matrix(value: Any, name: str = "A", dtype: np.dtype | None = None) -> Matrix:
    """Any accepted two-dimensional input as a `Dense` or a `Sparse`."""
    value = numeric(value.todense() if isinstance(value, Dense) else value, name)
    if len(value.shape) != 2:
        hint = f"; for one column, pass {name}[:, None]" if len(value.shape) == 1 else ""
        raise ValueError(f"{name} must be two-dimensional, but its shape is {value.shape}{hint}")
    dtype = compute_dtype(value) if dtype is None else dtype
    return as_sparse(value, dtype) if is_sparse(value) else Dense(on_device(value, dtype))


def column_names(value: Any) -> tuple[str, ...] | None:
    """The column labels of a data frame."""
    if is_sparse(value) or not hasattr(value, "columns"):
        return None
    return tuple(map(str, getattr(value, "column_names", value.columns)))


def as_size(value: Any, name: str, minimum: int = 1) -> int:
    """A size that fixes array shapes, checked."""
    if is_traced(value):
        raise TypeError(f"{name} fixes array shapes, so it must be static under jit and vmap")
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer, got {value!r}")
    if value < minimum:
        raise ValueError(f"{name} must be at least {minimum}, got {value}")
    return operator.index(value)


def as_key(key: Any) -> jax.Array:
    """One typed PRNG key, from a typed key or a raw `jax.random.PRNGKey`."""
    if isinstance(key, jax.Array | np.ndarray):
        if key.dtype == np.uint32 and key.ndim == 1:
            return jax.random.wrap_key_data(jnp.asarray(key))
        if jnp.issubdtype(key.dtype, jax.dtypes.prng_key):
            if key.ndim:
                raise ValueError(f"key must be a single key, got shape {key.shape}; use vmap")
            return cast(jax.Array, key)
    raise TypeError(f"key must be a PRNG key such as jax.random.key(0), got {type(key).__name__}")
