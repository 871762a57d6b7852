"""A few columns of a matrix that fit all the others under an entrywise loss."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from sketchjax.arguments.data import Matrix, as_key, as_size
from sketchjax.arguments.options import matrix_and_rank
from sketchjax.core.boundary import public
from sketchjax.core.programs import jit_on_any_mesh
from sketchjax.core.tracing import pytree
from sketchjax.losses import L1, Loss, traits_of
from sketchjax.lowrank import alternating
from sketchjax.lowrank.entrywise import column_search, preparation
from sketchjax.lowrank.entrywise.entries import Entries
from sketchjax.lowrank.entrywise.finish import objective, regressed
from sketchjax.lowrank.goal import Request
from sketchjax.lowrank.results import describe
from sketchjax.status import HasStatus, nan_if_failed, report

_DEFAULT_LOSS = L1()


@pytree
class Columns(HasStatus):
    """A ≈ A[:, indices] @ coef, with `indices` distinct and increasing."""

    indices: jax.Array
    coef: jax.Array
    objective: jax.Array
    scale: jax.Array
    status_code: jax.Array

    def __repr__(self) -> str:
        fields = {name: getattr(self, name) for name in ("indices", "objective", "scale")}
        return describe(self, self.coef.shape, **fields)


@public
def select_columns(
    key: jax.Array,
    A: Any,
    rank: int,
    loss: Loss = _DEFAULT_LOSS,
    *,
    size: int | None = None,
    scale: Any = None,
    tol: Any = None,
    max_steps: int | None = None,
    throw: bool = True,
) -> Columns:
    """O(rank·log d) columns of A that fit it nearly as well as its best approximation of `rank`.

    Each round draws 2·rank of the remaining columns twenty times, and regresses the others on each
    draw. It keeps the draw whose cheaper half costs least, and retires that half. At most 4·rank
    columns are left over, and they are kept too. `coef` then minimises s²·Σ M(residual/s).

    The method serves `Lp` for any p ≥ 1, general losses such as `Huber`, and `L0`. Its proved
    ratios are polynomial in rank and log d, with more draws and rounds than are run here.

    Args:
      size: how many columns, at least `rank`. Fewer than the default drops rounds.
      scale: s. None makes it median|residual|/0.67449, and columns are then compared by L1.
      tol, max_steps, throw: as in `robust_low_rank`.
    """
    key = as_key(key)
    with matrix_and_rank(A, rank) as (matrix, rank, to_caller):
        d = matrix.shape[1]
        size = column_search.default_size(d, rank) if size is None else as_size(size, "size", rank)
        if size > d:
            raise ValueError(f"size must be at most the {d} columns of A, got {size}")
        options = Request.checked(loss, scale, tol, max_steps, matrix.dtype, throw)
        result = _select_columns(key, matrix, options, rank, size)
        report(result.status_code, "select_columns", throw=throw)
        return to_caller(result)


@jit_on_any_mesh(3, 4)
def _select_columns(
    key: jax.Array, matrix: Matrix, options: Request, rank: int, size: int
) -> Columns:
    counting, (thin_key, key) = traits_of(options.loss).counting, jax.random.split(key)
    problem, goal, code = preparation.prepared(Entries(matrix).T, options)
    columns, fixed_goal = lax.stop_gradient((problem.entries, goal))
    columns = column_search.thinned(thin_key, columns, fixed_goal, rank, counting)
    indices = column_search.select(key, columns, fixed_goal, rank, size, counting)
    found = regressed(key, problem, problem.entries.take(indices).values, goal, counting)
    code = alternating.final_status(code, found, goal)
    # Chosen columns may depend on each other. Each still stands for itself.
    coef = found.point.left.at[indices].set(jnp.eye(size, dtype=matrix.dtype))
    total = objective(
        problem.entries, found.point._replace(left=coef), goal, found.level, counting, (False, True)
    )
    scale = goal.scale_in(found.level, problem.entries.unit)
    return Columns(indices, *nan_if_failed(code, (coef.T, total, scale)), code)
