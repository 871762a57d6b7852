"""A few columns of a matrix that fit all the others under an entrywise loss."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from sketchjax.inputs import Matrix, as_key, as_size
from sketchjax.linalg.dense import dot, transposed_dot
from sketchjax.losses import L0, L1, Loss
from sketchjax.lowrank import arguments, column_search, descent, entry_setup, stationary
from sketchjax.lowrank.entries import Entries
from sketchjax.lowrank.factors import Factorisation, Factors, fit_rows
from sketchjax.lowrank.goal import Goal, Options, spread_of
from sketchjax.status import HasStatus, report
from sketchjax.tracing import pytree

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
        return arguments.describe(self, self.coef.shape, **fields)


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
    key, (matrix, rank) = as_key(key), arguments.matrix_and_rank(A, rank)
    d = matrix.shape[1]
    size = column_search.default_size(d, rank) if size is None else as_size(size, "size", rank)
    if size > d:
        raise ValueError(f"size must be at most the {d} columns of A, got {size}")
    options = Options.checked(loss, scale, tol, max_steps, matrix.dtype)
    result = _select_columns(key, matrix, options, rank, size)
    report(result.status_code, "select_columns", throw=throw)
    return result


def regressed(
    key: jax.Array, problem: Factorisation, chosen: jax.Array, goal: Goal, counting: bool
) -> descent.Solution:
    """Each row of the problem as a differentiable mix of the rows of `chosen`."""
    fixed, fixed_goal = lax.stop_gradient((problem, goal))
    basis, back = column_search.orthogonalised(lax.stop_gradient(chosen))
    fixed = Factorisation(fixed.entries, fixed.sample, basis)
    if counting:
        point = Factors(
            None, column_search.fewest_mismatches(key, fixed.entries, basis, fixed_goal)
        )
        spread = spread_of(*fixed.residuals(point)[:2], goal.typical)
        found = descent.Solution(point, goal.resolution, spread, jnp.int32(0), jnp.asarray(True))
    else:
        start = fit_rows(fixed.entries, basis, *entry_setup.provisional(fixed_goal), 3)
        found = descent.descend(fixed, fixed_goal, Factors(None, start), 1)
        moving = Factorisation(problem.entries, problem.sample, transposed_dot(chosen, back))
        point, level = stationary.with_level(moving, goal, found.point, found.level)
        found = found._replace(level=level)
    return found._replace(point=Factors(chosen.T, dot(point.left, back.T)))


def objective(
    entries: Entries,
    point: Factors,
    goal: Goal,
    level: jax.Array,
    counting: bool,
    optimal: tuple[bool, bool] = (True, True),
) -> jax.Array:
    """The weighted loss of a product in the caller's units. `optimal` marks the fitted factors."""
    loose, unit = goal.is_loose(level), entries.unit
    # By the envelope theorem an optimal factor's motion adds nothing, and a loose one's is rough.
    right, left = (
        jnp.where(loose & held, lax.stop_gradient(factor), factor)
        for factor, held in zip(point, optimal, strict=True)
    )
    rounded = (loose | (level <= goal.resolution)) & goal.kinked & any(optimal)
    width = lax.stop_gradient(jnp.maximum(level, goal.for_derivatives(level).resolution))

    def cost(r: jax.Array, fit: jax.Array) -> jax.Array:
        if counting:
            return entry_setup.mismatches(goal)(r, fit)
        if goal.kinked is False:
            return goal.objective(r, level, unit)
        return _with_slope_of(goal, r, jnp.where(rounded, width, 0), unit)

    total = entries.row_costs(left, right, cost).sum() * entries.weight_unit
    return jnp.where(goal.is_exact(level), 0, total)


@jax.custom_jvp
def _with_slope_of(goal: Goal, r: jax.Array, width: jax.Array, unit: jax.Array) -> jax.Array:
    """A kinked loss, whose slope inside `width` is that of the rounded loss that was minimised."""
    return goal.loss(r * unit)


@_with_slope_of.defjvp
def _rounded_slope_jvp(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    (goal, r, width, unit), inside = primals, jnp.abs(primals[1]) < primals[2]
    edge = jnp.where(inside, jnp.where(r < 0, -width, width), r)
    slope = goal.loss.psi(edge * unit) * jnp.where(inside, r / jnp.where(inside, edge, 1), 1)
    value, change = jax.jvp(lambda loss: loss(r * unit), (goal.loss,), (tangents[0].loss,))
    return value, change + slope * unit * tangents[1]


@functools.partial(jax.jit, static_argnums=(3, 4))
def _select_columns(
    key: jax.Array, matrix: Matrix, options: Options, rank: int, size: int
) -> Columns:
    counting, (thin_key, key) = isinstance(options.loss, L0), jax.random.split(key)
    problem, goal, code = entry_setup.prepared(Entries(matrix).T, options)
    columns, fixed_goal = lax.stop_gradient((problem.entries, goal))
    columns = column_search.thinned(thin_key, columns, fixed_goal, rank, counting)
    indices = column_search.select(key, columns, fixed_goal, rank, size, counting)
    found = regressed(key, problem, problem.entries.take(indices).values, goal, counting)
    code = descent.final_status(code, found, goal)
    # Chosen columns may depend on each other. Each still stands for itself.
    coef = found.point.left.at[indices].set(jnp.eye(size, dtype=matrix.dtype))
    total = objective(
        problem.entries, found.point._replace(left=coef), goal, found.level, counting, (False, True)
    )
    scale = goal.reported_scale(found.level, problem.entries.unit)
    return Columns(indices, *arguments.nan_if_failed(code, (coef.T, total, scale)), code)
