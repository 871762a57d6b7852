"""Checks the arguments of a regression and turns them into a `RegressionProblem`."""

import inspect
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import scipy.sparse

from sketchjax.arguments.data import Matrix, as_matrix, check_matrix, numeric
from sketchjax.arguments.options import as_flag, as_number, as_scale
from sketchjax.arguments.padding import can_pad, padded, padded_matrix
from sketchjax.core.internals import is_eager, is_traced
from sketchjax.core.transfer import for_jit
from sketchjax.losses import Loss
from sketchjax.operators.conversion import densified, is_sparse
from sketchjax.operators.dense import Dense
from sketchjax.penalties import Ridge
from sketchjax.regression.fit import Fit, Start
from sketchjax.regression.loss_forms import checked_loss
from sketchjax.regression.problem import RegressionProblem

#: Solvers factor a square matrix as wide as the smaller side of A.
MAX_FACTOR_WIDTH = 16_384
#: A wide sparse matrix is solved in its row space, whose basis is dense.
MAX_WIDE_SPARSE_ENTRIES = 1 << 27
_EXACT_FLOAT32_INTEGERS = 1 << 24
# The lengths that the shortest data is padded to. A search pays for each row hundreds of times.
_FEWEST_ROWS, _FEWEST_SEARCHED_ROWS = 128, 32
# A wide fit takes time n²·d. Up to this width that is little for any n, so all share one length.
_WIDEST_PADDED = 64


def deciding_arrays(A: Any, b: Any) -> list[Any]:
    """The arrays whose dtypes set the precision. Large integers, like timestamps, need float64."""
    arrays = [A, b]
    for array in (A, b):
        if array.dtype.kind not in "iu" or not is_eager():
            continue
        values = array.tocsr().data if scipy.sparse.issparse(array) else array
        if isinstance(values, np.ndarray | jax.Array) and values.size:
            on_host = isinstance(values, np.ndarray) or can_pad(values)
            values = np.asarray(values if on_host else _extremes(values))
            if max(int(values.max()), -int(values.min())) > _EXACT_FLOAT32_INTEGERS:
                arrays.append(np.empty(0))
    return arrays


@jax.jit
def _extremes(values: jax.Array) -> jax.Array:
    return jnp.stack([values.min(), values.max()])


def make_problem(
    A: Any,
    b: Any,
    loss: Any,
    weights: Any,
    intercept: Any,
    ridge: Any,
    scale: Any,
    dtype: np.dtype,
    *,
    throw: bool = False,
    pad: bool = False,
) -> RegressionProblem:
    """The problem for all targets: b and `weights` may have a second axis.

    With `pad`, a small eager problem gets rows of weight 0, so that many lengths share a program.
    """
    intercept = as_flag(intercept, "intercept")
    weights = None if weights is None else numeric(weights, "weights")
    _check_shapes(A, b, weights, intercept)
    loss = checked_loss(loss, dtype)
    ridge = as_number(ridge, "ridge", dtype, throw)
    # Under jit a ridge of 0 stays a value. As a constant, it drops out of the program.
    penalty = None if not is_traced(ridge) and ridge == 0 else Ridge(ridge)
    scale = as_scale(scale, loss, dtype, throw)

    matrix = _padded_matrix(A, loss, dtype) if pad and can_pad(A, b, weights) else None
    if matrix is None:
        matrix = as_matrix(A, dtype=dtype, in_blocks=True)
        b, weights = (None if v is None else for_jit(densified(v), dtype) for v in (b, weights))
    else:
        weights = np.ones(A.shape[0], dtype) if weights is None else weights
        b, weights = (padded(values, matrix.shape[:1], dtype) for values in (b, weights))
    return RegressionProblem(loss, scale, matrix, b, weights, penalty, intercept)


def _check_shapes(A: Any, b: Any, weights: Any, intercept: bool) -> None:
    check_matrix(A, "A")
    count, width = A.shape
    if count == 0:
        raise ValueError("A has no rows, so there is nothing to fit")
    if width + intercept == 0:
        raise ValueError("A has no columns and intercept=False, so there is nothing to fit")
    if min(count, width) > MAX_FACTOR_WIDTH:
        raise ValueError(
            f"A is {count}×{width}, but its smaller side may be at most {MAX_FACTOR_WIDTH}"
        )
    if count < width and count * width > MAX_WIDE_SPARSE_ENTRIES and is_sparse(A):
        raise ValueError(f"a wide sparse A may have n·d up to 2²⁷, but A is {count}×{width}")
    if len(b.shape) not in (1, 2) or b.shape[0] != count or 0 in b.shape:
        raise ValueError(f"b must have shape ({count},) or ({count}, t) to match A, got {b.shape}")
    if weights is not None and weights.shape not in ((count,), b.shape):
        raise ValueError(
            f"weights must have shape ({count},) or b's {b.shape}, got {weights.shape}"
        )


def _padded_matrix(A: Any, loss: Loss, dtype: np.dtype) -> Matrix | None:
    """A wide matrix stays wide, since it is solved by another method."""
    count, width = A.shape
    if count >= width:
        fewest = _FEWEST_ROWS if loss.convex else _FEWEST_SEARCHED_ROWS
        return padded_matrix(A, dtype, fewest, tight=not loss.convex)
    rows: Any = padded(A, (width - 1,), dtype) if width <= _WIDEST_PADDED else None
    return None if rows is None else Dense(rows)


def can_try_again(problem: RegressionProblem) -> bool:
    """Whether the call can look at its result, and then work on a dense copy of A."""
    fits = math.prod(problem.matrix.shape) <= max(problem.matrix.stored, MAX_WIDE_SPARSE_ENTRIES)
    return fits and is_eager()


def ridge_of(problem: RegressionProblem) -> Any:
    """The ridge as a `Fit` records it."""
    return np.zeros((), problem.b.dtype) if problem.penalty is None else problem.penalty.strength


def start_from(fit: Fit, dtype: np.dtype) -> Start:
    """What a solver needs of an earlier fit, in this precision."""
    return Start(*(for_jit(value, dtype) for value in (fit.coef, fit.intercept, fit.scale)))


def as_solver(solver: Any) -> optax.GradientTransformation | None:
    """Anything with optax's `init` and `update`, in a form that is equal from call to call."""
    if solver is None or isinstance(solver, optax.GradientTransformation):
        return solver
    init, update = (getattr(solver, name, None) for name in ("init", "update"))
    if isinstance(solver, type) or not (callable(init) and callable(update)):
        raise TypeError(f"solver must be an optax optimiser such as optax.lbfgs(), got {solver!r}")
    if any(p.kind is p.VAR_KEYWORD for p in inspect.signature(update).parameters.values()):
        return optax.GradientTransformationExtraArgs(init, update)
    return optax.GradientTransformation(init, update)


def describe_bad_values(problem: RegressionProblem) -> str | None:
    """Names the first bad value in the data of a problem that is not traced."""
    b = np.asarray(problem.b).reshape(len(problem.b), -1)
    counted = np.ones_like(b, bool)
    if problem.weights is not None:
        weights = np.asarray(problem.weights).reshape(len(b), -1)
        if len(bad := np.argwhere(~((weights >= 0) & (weights < np.inf)))):
            found = f"row {bad[0, 0]} has {weights[*bad[0]]}"
            return f"weights must be finite and not negative, but {found}"
        counted &= weights > 0
    advice = "remove such rows or give them weight 0"
    if len(bad := np.argwhere(counted & ~np.isfinite(b))):
        return f"b holds NaN or infinity, first in row {bad[0, 0]}; {advice}"
    if len(bad := np.argwhere(counted.any(1) & ~np.asarray(_finite_rows(problem)))):
        return f"A holds NaN or infinity, first in row {bad[0, 0]}; {advice}"
    return None


@jax.jit
def _finite_rows(problem: RegressionProblem) -> jax.Array:
    return problem.replace(weights=None).design.finite_rows()
