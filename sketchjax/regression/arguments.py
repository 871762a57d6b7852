"""Checks the arguments of a regression and turns them into a `RegressionProblem`."""

import inspect
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import scipy.sparse

from sketchjax.arguments.data import (
    MOST_DENSIFIED,
    Matrix,
    as_matrix,
    check_matrix,
    dense_rows,
    numeric,
)
from sketchjax.arguments.options import as_flag, as_number, as_scale
from sketchjax.arguments.padding import can_pad, padded, padded_matrix
from sketchjax.core.internals import is_eager, is_traced
from sketchjax.core.stacking import Shape, Stacked, broadcasts, is_stacked, shape_of, stacked
from sketchjax.core.transfer import for_jit, on_device
from sketchjax.losses import Loss
from sketchjax.operators.conversion import densified, is_sparse
from sketchjax.operators.dense import Dense
from sketchjax.penalties import Ridge
from sketchjax.regression.loss_forms import checked_losses
from sketchjax.regression.problem import RegressionProblem

#: Solvers factor a square matrix as wide as the smaller side of A.
MAX_FACTOR_WIDTH = 16_384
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
    groups: int | None = None,
) -> tuple[RegressionProblem, Shape]:
    """The problem for all targets, and the shape of its batch, which ends with any `groups`.

    The loss and the ridge may be `Stacked` already. With `pad`, a small eager problem gets rows of
    weight 0, so that many lengths share a program.
    """
    intercept, axes = as_flag(intercept, "intercept"), max(len(A.shape) - 2, 0)
    weights = None if weights is None else numeric(weights, "weights")
    shape, targets = _checked_shapes(A, b, weights, intercept)
    shape = shape if groups is None else (groups,)
    loss = checked_losses(loss, dtype, 0 if is_stacked(loss) else len(shape))
    if is_stacked(ridge):
        penalty: Any = Stacked(Ridge(for_jit(ridge.tree, dtype)), ridge.axes)
    else:
        ridge = as_number(ridge, "ridge", dtype, throw)
        # Under jit a ridge of 0 stays a value. As a constant, it drops out of the program.
        penalty = None if not is_traced(ridge) and not ridge else Ridge(ridge)
    shape = np.broadcast_shapes(shape, shape_of(loss, penalty))
    scale = _as_scales(scale, loss.tree if is_stacked(loss) else loss, shape, targets, dtype, throw)

    matrix: Any = None
    if axes or groups is not None:
        matrix = Dense(on_device(dense_rows(A), dtype))
    elif pad and can_pad(A, b, weights):
        matrix = _padded_matrix(A, loss.tree if is_stacked(loss) else loss, dtype)
        if matrix is not None:
            weights = np.ones(A.shape[0], dtype) if weights is None else weights
            b, weights = (padded(values, matrix.shape[:1], dtype) for values in (b, weights))
    if matrix is None:
        matrix = as_matrix(A, dtype=dtype, in_blocks=True)
    b, weights = (
        None if v is None else stacked(for_jit(densified(v), dtype), axes * (len(v.shape) > 1))
        for v in (b, weights)
    )
    problem = RegressionProblem(loss, scale, stacked(matrix, axes), b, weights, penalty, intercept)
    return problem, shape


def coefficient_shape(A: Any, b: Any) -> Shape:
    """(d,) or (d, t), for arrays whose shapes have been checked."""
    return A.shape[-1], *b.shape[len(A.shape) - 1 :]


def _checked_shapes(A: Any, b: Any, weights: Any, intercept: bool) -> tuple[Shape, Shape]:
    """The leading axes of the data, and the axis of its targets if it has one."""
    if len(A.shape) < 2:
        check_matrix(A, "A")
    *lead, count, width = A.shape
    if count == 0:
        raise ValueError("A has no rows, so there is nothing to fit")
    if width + intercept == 0:
        raise ValueError("A has no columns and intercept=False, so there is nothing to fit")
    if min(count, width) > MAX_FACTOR_WIDTH:
        raise ValueError(
            f"A is {count}×{width}, but its smaller side may be at most {MAX_FACTOR_WIDTH}"
        )
    # A wide matrix is solved in its row space, whose basis is dense.
    if count < width and count * width > MOST_DENSIFIED and is_sparse(A):
        raise ValueError(f"a wide sparse A may have n·d up to 2²⁷, but A is {count}×{width}")

    def matches(shape: Shape, *tails: Shape) -> bool:
        own = shape[: len(lead)]
        fits = shape[len(lead) :] in tails and broadcasts(own, tuple(lead), either=True)
        lead[:] = np.broadcast_shapes(own, tuple(lead)) if fits else lead
        return fits or shape == (count,)

    rows, targets = tuple(A.shape[:-1]), tuple(b.shape[len(lead) + 1 :][:1])
    if 0 in targets or not matches(b.shape, (count, *targets)):
        with_targets = f"({', '.join(map(str, rows))}, t)"
        raise ValueError(f"b must have shape {rows} or {with_targets} to match A, got {b.shape}")
    if weights is not None and not matches(weights.shape, (count,), (count, *targets)):
        raise ValueError(f"weights must have shape {rows} or b's {b.shape}, got {weights.shape}")
    return tuple(lead), targets


def _as_scales(
    scale: Any, loss: Loss, shape: Shape, targets: Shape, dtype: np.dtype, throw: bool
) -> Any:
    """One scale, or an array that broadcasts to the shape of the fit's. Those fail one by one."""
    if scale is None or not (scale := numeric(scale, "scale")).shape:
        return as_scale(scale, loss, dtype, throw)
    if not broadcasts(scale.shape, shape + targets):
        each = f", or one for each fit of {shape + targets}" if shape + targets else ""
        raise ValueError(f"scale must be one number{each}, but has shape {scale.shape}")
    if loss.scale_free:
        return None
    axes = scale.ndim - len(targets)
    scale = scale[..., 0] if targets and scale.shape[-1] == 1 else scale
    return stacked(for_jit(scale, dtype), axes)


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
    matrix = problem.matrix
    if is_stacked(matrix):
        return is_eager()
    return is_eager() and math.prod(matrix.shape) <= max(matrix.stored, MOST_DENSIFIED)


def with_dense_matrix(problem: RegressionProblem) -> RegressionProblem:
    if is_stacked(problem.matrix):
        return problem
    return problem.replace(matrix=Dense(problem.matrix.todense()))


def ridge_of(problem: RegressionProblem, dtype: np.dtype) -> Any:
    """The ridge as a `Fit` records it."""
    return np.zeros((), dtype) if problem.penalty is None else problem.penalty.strength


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
    if len(bad := np.argwhere(counted.any(1) & ~np.asarray(_finite_rows(problem.matrix)))):
        return f"A holds NaN or infinity, first in row {bad[0, 0]}; {advice}"
    return None


@jax.jit
def _finite_rows(matrix: Matrix) -> jax.Array:
    return matrix.design().finite_rows()
