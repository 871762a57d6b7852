"""From data as users hold it to the arrays that solvers take."""

import functools
import itertools
import math
import operator
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np

from sketchjax.core.internals import is_traced
from sketchjax.core.transfer import on_device
from sketchjax.operators.adopted import from_host
from sketchjax.operators.base import LinearOperator
from sketchjax.operators.conversion import as_sparse, densified, is_sparse
from sketchjax.operators.dense import Dense
from sketchjax.operators.sparse import Sparse

Matrix = Dense | Sparse

#: A sparse matrix is never made dense beyond this many entries.
MOST_DENSIFIED = 1 << 27


def numeric(value: Any, name: str) -> Any:
    """`value` as a real NumPy, JAX or sparse array, in its own dtype and where it already is."""
    if not (isinstance(value, jax.Array | LinearOperator) or is_sparse(value)):
        value = jnp.asarray(value) if is_traced(value) else _host_array(value, name)
    if jnp.issubdtype(value.dtype, jnp.complexfloating):
        raise TypeError(f"{name} is complex; only real data is supported")
    if value.dtype.kind == "m" or not (
        jnp.issubdtype(value.dtype, jnp.number) or value.dtype == bool
    ):
        raise TypeError(f"{name} must be numeric, but its dtype is {value.dtype}")
    return value


def _host_array(value: Any, name: str) -> np.ndarray:
    if type(value) is np.ndarray and value.dtype != object:
        return value
    if value is None:
        raise TypeError(f"{name} must be an array, not None")
    if column_names(value) is not None:
        return _frame_array(value, name)
    if _is_categorical(value):
        raise TypeError(f"{name} is categorical; encode it as dummy columns first")
    try:
        array = np.ma.asarray(value) if has_mask(value) else np.asarray(value)
    except ValueError as error:
        raise ValueError(f"{name} is not a rectangular array: {error}") from None
    if np.ma.is_masked(array) and array.dtype.kind in "biufO":
        array = np.ma.filled(array if array.dtype.kind in "fO" else array.astype(float), np.nan)
    array = np.asarray(array)
    return _from_objects(array, name) if array.dtype == object else array


def has_mask(value: Any) -> bool:
    """Whether `value` is a NumPy masked array, or a list of rows that are."""
    parts = value if isinstance(value, list | tuple) else [value]
    return any(issubclass(kind, np.ma.MaskedArray) for kind in set(map(type, parts)))


def _is_categorical(column: Any) -> bool:
    """By the names that pandas, polars and Arrow give to such types."""
    kind = getattr(column, "dtype", getattr(column, "type", None))
    if kind is None or isinstance(kind, np.dtype):
        return False
    return str(kind).lower().startswith(("categor", "enum", "dictionary"))


def _frame_array(frame: Any, name: str) -> np.ndarray:
    """Column by column: a frame of mixed dtypes would otherwise box every number."""
    if hasattr(type(frame), "column_names"):
        columns: Any = zip(frame.column_names, frame.columns, strict=True)
    else:
        columns = frame.items() if hasattr(frame, "items") else ((c.name, c) for c in frame)
    arrays = [numeric(column, f"column {label!r} of {name}") for label, column in columns]
    return np.stack(arrays).T if arrays else np.empty((len(frame), 0))


def _from_objects(array: np.ndarray, name: str) -> np.ndarray:
    if any(isinstance(item, str | bytes) for item in array.flat):
        raise TypeError(f"{name} must be numeric, but it holds text")
    try:
        return np.where(missing_objects(array), np.nan, array).astype(np.float64)
    except (TypeError, ValueError) as error:
        raise TypeError(f"{name} must be numeric: {error}") from None


def missing_objects(array: np.ndarray) -> np.ndarray:
    """Where an array of objects holds None or pandas' NA, which refuses to become a float."""
    missing = (item is None or type(item).__name__ == "NAType" for item in array.flat)
    return np.fromiter(missing, bool, array.size).reshape(array.shape)


def check_row_order(arguments: dict[str, Any], where: str = "") -> None:
    """Raise if two pandas objects have the same row labels in different orders.

    Rows are paired by position, which is then surely a mistake. Unrelated labels say nothing.
    """
    _check_order({name: row_labels(v) for name, v in arguments.items()}, "row", where)


def check_entry_order(arguments: dict[str, Any], where: str = "") -> None:
    """The same for the rows and the columns of frames that are paired entry by entry."""
    check_row_order(arguments, where)
    _check_order({name: _labels(v, "columns") for name, v in arguments.items()}, "column", where)


def row_labels(value: Any) -> Any:
    """The index of a pandas object, or None."""
    return _labels(value, "index")


def _labels(value: Any, axis: str) -> Any:
    labels = getattr(value, axis, None)
    return labels if hasattr(labels, "get_indexer") else None


def _check_order(indexes: dict[str, Any], noun: str, where: str) -> None:
    labelled = [(name, index) for name, index in indexes.items() if index is not None]
    for (name, index), (other_name, other) in itertools.combinations(labelled, 2):
        if (len(index), index.nlevels) != (len(other), other.nlevels) or index.equals(other):
            continue
        if index.isin(other).all() and other.isin(index).all():
            raise ValueError(
                f"{name} and {other_name}{where} have the same {noun} labels in different orders; "
                f"align them with reindex, or pass .to_numpy() to pair {noun}s by position"
            )


def compute_dtype(*arrays: Any) -> np.dtype:
    """float32 or float64, whichever holds the floating `arrays` under JAX's current x64 mode.

    With only integers and booleans, it is JAX's default float.
    """
    sizes = [a.dtype.itemsize for a in arrays if jnp.issubdtype(a.dtype, jnp.floating)]
    return jax.dtypes.canonicalize_dtype(np.float64 if max(sizes, default=8) > 4 else np.float32)


def as_matrix(
    value: Any, name: str = "A", dtype: np.dtype | None = None, *, in_blocks: bool = False
) -> Matrix:
    """Any accepted two-dimensional input as a `Dense` or a `Sparse`.

    A solver that reads it only through its methods, and `in_blocks`, spares a copy from the host.
    """
    value = numeric(value, name)
    check_matrix(value, name)
    dtype = compute_dtype(value) if dtype is None else dtype
    if is_sparse(value):
        return as_sparse(value, dtype)
    if isinstance(value, Dense):
        return value
    on_host = in_blocks and isinstance(value, np.ndarray)
    return from_host(value, dtype) if on_host else Dense(on_device(value, dtype))


def dense_rows(A: Any) -> Any:
    """A for a batch, whose problems are dense."""
    if is_sparse(A) and (len(A.shape) > 2 or math.prod(A.shape) > MOST_DENSIFIED):
        limit = "two axes and n·d up to 2²⁷"
        raise ValueError(f"a sparse A for many fits may have {limit}, but its shape is {A.shape}")
    return densified(A)


def check_matrix(value: Any, name: str) -> None:
    """Raise unless a `numeric` value has two axes."""
    if len(value.shape) != 2:
        hint = f"; for one column, pass {name}[:, None]" if len(value.shape) == 1 else ""
        raise ValueError(f"{name} must be two-dimensional, but its shape is {value.shape}{hint}")


def as_one_row(vector: Any) -> Any:
    """A `numeric` vector as a matrix."""
    return _indexed(vector, None) if isinstance(vector, jax.Array) else vector[None]


def first_row(results: Any, axis: int = 0) -> Any:
    """The results for `as_one_row`, whose rows lie along `axis`."""
    return _indexed(results, 0, axis) if isinstance(results, jax.Array) else results.take(0, axis)


@functools.partial(jax.jit, static_argnums=(1, 2))
def _indexed(array: jax.Array, index: int | None, axis: int = 0) -> jax.Array:
    """Unlike that of bare indexing, this program is the library's to release."""
    return array[(slice(None),) * axis + (index,)]


def column_names(value: Any) -> tuple[str, ...] | None:
    """The column labels of a data frame."""
    # Of the class, since a pandas object's own labels are attributes too.
    if is_sparse(value) or not hasattr(type(value), "columns"):
        return None
    arrow = hasattr(type(value), "column_names")
    return tuple(map(str, value.column_names if arrow else value.columns))


def check_column_names(A: Any, names: tuple[str, ...] | None) -> None:
    """Raise if a frame, or a pandas Series as one row, has other labels than a fit's `names`."""
    if names is None:
        return
    given, index = column_names(A), row_labels(A)
    if given is None and index is not None and len(index) == len(names):
        given = tuple(map(str, index))
        if index.dtype.kind in "iu" and set(given) != set(names):
            return  # The index only numbers the entries.
    if given is not None and given != names:
        for own, fitted in zip(given, names, strict=False):
            if own != fitted:
                raise ValueError(
                    f"A has the column {own!r} where the fit has {fitted!r}; "
                    "pass the columns that the fit was made on, in their order"
                )
        raise ValueError(f"A has {len(given)} columns, but the fit has {len(names)}")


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
            return jax.random.wrap_key_data(on_device(key, key.dtype))
        if jnp.issubdtype(key.dtype, jax.dtypes.prng_key):
            if key.ndim:
                raise ValueError(f"key must be a single key, got shape {key.shape}; use vmap")
            return cast(jax.Array, key)
    raise TypeError(f"key must be a PRNG key such as jax.random.key(0), got {type(key).__name__}")
