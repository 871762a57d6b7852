"""Checks the arguments of a regression and turns them into a `Task`."""

from typing import Any

import jax
import numpy as np
import scipy.sparse

from sketchjax.inputs import as_matrix, numeric
from sketchjax.linalg.adopted import from_host
from sketchjax.linalg.dense import Dense
from sketchjax.linalg.transfer import for_jit
from sketchjax.regression.loss_forms import checked_loss
from sketchjax.regression.task import Task
from sketchjax.tracing import is_eager, is_traced

#: Solvers factor a square matrix as wide as the smaller side of A.
MAX_FACTOR_WIDTH = 16_384
#: A wide sparse matrix is solved in its row space, whose basis is dense.
MAX_WIDE_SPARSE_ENTRIES = 1 << 27
_EXACT_FLOAT32_INTEGERS = 1 << 24


def deciding_arrays(A: Any, b: Any) -> list[Any]:
    """The arrays whose dtypes set the precision. Large integers, like timestamps, need float64."""
    arrays = [A, b]
    for array in (A, b):
        values = array.tocsr().data if scipy.sparse.issparse(array) else array
        known = isinstance(values, np.ndarray | jax.Array) and is_eager()
        whole = known and values.dtype.kind in "iu" and values.size
        if whole and max(int(values.max()), -int(values.min())) > _EXACT_FLOAT32_INTEGERS:
            arrays.append(np.empty(0))
    return arrays


def make_task(
    A: Any,
    b: Any,
    loss: Any,
    weights: Any,
    intercept: Any,
    ridge: Any,
    scale: Any,
    dtype: np.dtype,
) -> Task:
    """The task for all targets: b and `weights` may have a second axis."""
    plain = isinstance(A, np.ndarray) and A.ndim == 2
    matrix = from_host(A, dtype) if plain else as_matrix(A, dtype=dtype)
    count, width = matrix.shape
    if not isinstance(intercept, bool | np.bool_):
        raise TypeError(f"intercept must be True or False (static under jit), got {intercept!r}")
    if count == 0:
        raise ValueError("A has no rows, so there is nothing to fit")
    if width + intercept == 0:
        raise ValueError("A has no columns and intercept=False, so there is nothing to fit")
    if min(count, width) > MAX_FACTOR_WIDTH:
        raise ValueError(
            f"A is {count}×{width}, but its smaller side may be at most {MAX_FACTOR_WIDTH}"
        )
    if count < width and count * width > MAX_WIDE_SPARSE_ENTRIES and not isinstance(matrix, Dense):
        raise ValueError(f"a wide sparse A may have n·d up to 2²⁷, but A is {count}×{width}")

    b = for_jit(_dense(b), dtype)
    if b.ndim not in (1, 2) or len(b) != count or b.size == 0:
        raise ValueError(f"b must have shape ({count},) or ({count}, t) to match A, got {b.shape}")
    if weights is not None:
        weights = for_jit(_dense(numeric(weights, "weights")), dtype)
        if weights.shape not in ((count,), b.shape):
            raise ValueError(
                f"weights must have shape ({count},) or b's {b.shape}, got {weights.shape}"
            )

    loss = checked_loss(loss, dtype)
    ridge = scalar(ridge, "ridge", dtype)
    # Under jit a ridge of 0 stays a value. As a constant, it drops out of the program.
    ridge = None if not is_traced(ridge) and ridge == 0 else ridge
    scale = None if scale is None else scalar(scale, "scale", dtype)
    scale = None if loss.scale_free else scale
    return Task(matrix, b, weights, loss, ridge, scale, bool(intercept))


def _dense(value: Any) -> Any:
    return value if isinstance(value, np.ndarray | jax.Array) else np.asarray(value.todense())


def scalar(value: Any, name: str, dtype: Any) -> Any:
    """One number of type `dtype`, which stays on the host unless it is traced."""
    value = numeric(value, name)
    if value.shape:
        raise ValueError(
            f"{name} must be one number, but has shape {value.shape}; use vmap for many"
        )
    return value.astype(dtype) if is_traced(value) else np.asarray(value, dtype)


def describe_bad_values(task: Task) -> str | None:
    """Names the first bad value in a task that is not traced."""
    for name, value in (("ridge", task.ridge), ("scale", task.scale)):
        if value is not None and not 0 < value < np.inf:
            zero = " or 0" if name == "ridge" else ""
            return f"{name} must be positive{zero} and finite, got {value}"
    b = np.asarray(task.b).reshape(len(task.b), -1)
    counted = np.ones_like(b, bool)
    if task.weights is not None:
        weights = np.asarray(task.weights).reshape(len(b), -1)
        if len(bad := np.argwhere(~((weights >= 0) & (weights < np.inf)))):
            found = f"row {bad[0, 0]} has {weights[*bad[0]]}"
            return f"weights must be finite and not negative, but {found}"
        counted &= weights > 0
    advice = "remove such rows or give them weight 0"
    if len(bad := np.argwhere(counted & ~np.isfinite(b))):
        return f"b holds NaN or infinity, first in row {bad[0, 0]}; {advice}"
    if len(bad := np.argwhere(counted.any(1) & ~np.asarray(task.design().finite_rows()))):
        return f"A holds NaN or infinity, first in row {bad[0, 0]}; {advice}"
    return None
