"""Subspaces that outlying rows cannot pull far: min Σ M(distance of row i)."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from sketchjax.arguments.data import Matrix, as_key, column_names
from sketchjax.arguments.options import as_flag, earlier_result, matrix_and_rank
from sketchjax.core.boundary import public
from sketchjax.core.products import dot, transposed_dot
from sketchjax.core.programs import jit_on_any_mesh
from sketchjax.core.tracing import pytree, static, when
from sketchjax.linalg.orthonormal import orthonormal
from sketchjax.linalg.quantiles import weighted_median
from sketchjax.linalg.rank import unit_near
from sketchjax.losses import L1, Loss, traits_of
from sketchjax.lowrank import alternating, stationary
from sketchjax.lowrank.goal import Goal, Request
from sketchjax.lowrank.results import Names, coordinates, describe, on_new_rows
from sketchjax.lowrank.subspace import preparation, search
from sketchjax.lowrank.subspace.coreset import coreset_rows, default_size, moving_span
from sketchjax.lowrank.subspace.points import Flat, Points, safe_sqrt
from sketchjax.lowrank.triplets import small_svd, spanning, stable_signs
from sketchjax.status import HasStatus, Status, gated, nan_if_failed, report

_DEFAULT_LOSS = L1()
_OUTLIER_DEVIATIONS = 3.5 / 0.6745


@pytree
class Subspace(HasStatus):
    """The affine subspace `center + span(basis)`, and the `distances` of the fitted rows to it.

    `basis` is d×rank and orthonormal, along the principal axes of the rows that are not outliers.
    A row is an outlier if its distance is above `threshold`.
    """

    basis: jax.Array
    center: jax.Array
    distances: jax.Array
    objective: jax.Array
    scale: jax.Array
    threshold: jax.Array
    steps: jax.Array
    status_code: jax.Array
    names: Names = static(default=None)

    @public
    def transform(self, A: Any) -> jax.Array:
        """The coordinates (A − center) @ basis of new rows."""
        return self._on_rows(coordinates, A)

    @public
    def distance(self, A: Any) -> jax.Array:
        """The distance of each new row to the subspace."""
        return self._on_rows(_distances, A, self.threshold)[0]

    @public
    def outliers(self, A: Any) -> jax.Array:
        """Which rows of A are further from the subspace than `threshold`, or hold NaN."""
        return self._on_rows(_distances, A, self.threshold)[1]

    def _on_rows(self, compute: Any, A: Any, *rest: jax.Array) -> Any:
        axes = jax.ShapeDtypeStruct(self.basis.shape[::-1], self.basis.dtype)
        return on_new_rows(
            lambda rows: compute(rows, self.center, self.basis, *rest), A, axes, self.names
        )

    def __repr__(self) -> str:
        shape = self.distances.shape + self.center.shape[-1:]
        fields = {name: getattr(self, name) for name in ("objective", "scale", "steps")}
        return describe(self, shape, rank=self.basis.shape[-1], **fields)


@public
def robust_subspace(
    key: jax.Array,
    A: Any,
    rank: int,
    loss: Loss = _DEFAULT_LOSS,
    *,
    center: bool = False,
    scale: Any = None,
    refine: bool = True,
    init: Subspace | None = None,
    tol: Any = None,
    max_steps: int | None = None,
    throw: bool = True,
) -> Subspace:
    """The subspace V of dimension `rank` that minimises s²·Σ M(dist(aᵢ, V)/s) over the rows aᵢ.

    It follows Clarkson and Woodruff: find a `weak_coreset`, and optimise inside its span from many
    starts. For `Lp` with p > 2, the starts are random roundings of a convex relaxation. Reweighted
    steps on all of A then lead to a stationary point. Except for `L2` the problem is NP-hard, and
    the answer is a local optimum. With a convex loss, a long enough row rightly captures a
    direction: `Tukey` and `Cauchy` resist that.

    Args:
      center: fit an affine subspace. Its `center` is nearest to the mean of the rows that are not
        outliers.
      scale: s. None makes it median(distances)/0.67449. L1, L2 and Lp have none.
      refine: False stops at the optimum inside the coreset's span.
      init: an earlier result to refine, in place of the search.
      tol: stop when a step would lower the cost by less than the share tol².
      throw: whether NaN or infinity in A raises, outside transformations.

    >>> A = jnp.array([[1.0, 0.0], [2.0, 0.0], [-3.0, 0.0], [0.0, 4.0]])
    >>> fit = robust_subspace(jax.random.key(0), A, 1)
    >>> fit.outliers(A).tolist()
    [False, False, False, True]
    """
    key = as_key(key)
    with matrix_and_rank(A, rank) as (matrix, rank, to_caller):
        options = preparation.checked_options(loss, scale, tol, max_steps, matrix, throw)
        center, refine = as_flag(center, "center"), as_flag(refine, "refine")
        start = None
        if init is not None:
            init = earlier_result(init, Subspace, "robust_subspace")
            if init.basis.shape != (matrix.shape[1], rank):
                raise ValueError(
                    f"init.basis has shape {init.basis.shape}, not {(matrix.shape[1], rank)}"
                )
            if not refine:
                raise ValueError("init is a start for refinement, so it needs refine=True")
            start = init.basis, init.center
        result = _robust_subspace(key, matrix, options, start, rank, center, refine)
        code = result.status_code
        report(
            code,
            "robust_subspace",
            throw=throw,
            explain=lambda _: preparation.explain(code, matrix),
        )
        return to_caller(dataclasses.replace(result, names=column_names(A)))


def _coreset_span(
    key: jax.Array, points: Points, goal: Goal, rank: int, size: int, moving: bool
) -> jax.Array:
    """An orthonormal basis of the coreset, which is differentiable if it is `moving`."""
    coreset = coreset_rows(key, points, goal, rank, size)
    if size == points.view.shape[1]:
        return coreset
    if not moving:
        return orthonormal(coreset.T)
    span, live = moving_span(coreset)
    return span * (live | (jnp.arange(size) < rank))


def _lifted(span: jax.Array | None, flat: Flat) -> Flat:
    return flat if span is None else jax.tree.map(lambda part: dot(span, part), flat)


@jit_on_any_mesh(4, 5, 6)
def _robust_subspace(
    key: jax.Array,
    matrix: Matrix,
    options: Request,
    init: tuple[jax.Array, jax.Array] | None,
    rank: int,
    center: bool,
    refine: bool,
) -> Subspace:
    n, d = matrix.shape
    pivot_key, sample_key, coreset_key, search_key = jax.random.split(key, 4)
    unit, code = preparation.screened(matrix, options)
    matrix, options = gated(code == 0, matrix), options.only_if(code == 0)
    pivot = preparation.medoid(pivot_key, matrix.centred(None, unit)) if center else None
    rows, goal, lengths = preparation.prepared(matrix.centred(pivot, unit), options)
    fixed, fixed_goal = lax.stop_gradient((rows, goal))
    size = default_size(rank, d)
    # A coreset that keeps half of the dimensions costs more than it saves.
    size = d if refine and d <= 2 * size else size
    count = search.sample_size(rank, size)

    problem, span = rows, None
    squares = traits_of(options.loss).quadratic
    if init is not None:
        basis, offset = (jnp.nan_to_num(a).astype(matrix.dtype) for a in lax.stop_gradient(init))
        moved = None if fixed.view.center is None else (offset - fixed.view.center) / unit
        start = Flat(orthonormal(basis), moved)
    elif not (refine and squares):
        points = fixed if refine else rows
        # Refinement reads every row, so its coreset can come from a sample.
        early = refine and count < n and count * d <= matrix.stored
        if early:
            points = preparation.sampled(sample_key, points, fixed_goal, lengths, count)
        if size < d or not early:
            span = _coreset_span(coreset_key, points, goal, rank, size, moving=not refine)
            points = search.in_span(points, span)
        sample = lax.stop_gradient(points)
        if not early:
            sample = preparation.sampled(sample_key, sample, fixed_goal, lengths, count)
        start = search.search(search_key, sample, fixed_goal, rank, center)
        if refine:
            start, span = _lifted(span, start), None
        else:
            problem = points

    # Least squares has a global optimum, which steps from a sample's subspace can miss.
    principal = functools.partial(search.by_svd, search_key, problem, fixed_goal, rank, center)
    if squares:
        start = principal(None if init is None else start)
    elif goal.homogeneous and goal.may_be_steep:
        start = when(~(goal.robust | goal.steep), principal, start)

    found = alternating.alternate(lax.stop_gradient(problem), fixed_goal, start, 0)
    code = alternating.final_status(code, found, goal)
    problem, rows, goal, span = gated(code < int(Status.NONFINITE), (problem, rows, goal, span))
    flat, level = stationary.with_level(problem, goal, found.point, found.level)
    flat = _lifted(span, flat)
    flat = Flat(spanning(flat.basis)[0], flat.offset)
    result = _described(rows, goal, flat, level, None if init is None else init[0])
    return Subspace(*nan_if_failed(code, result), found.steps, code)


def _described(
    rows: Points, goal: Goal, flat: Flat, level: jax.Array, like: jax.Array | None
) -> tuple[jax.Array, jax.Array, jax.Array, jax.Array, jax.Array, jax.Array]:
    """The arrays of a `Subspace`, in the caller's units."""
    unit, (Y, squares) = rows.view.unit, rows.project(flat)
    distances = safe_sqrt(squares)
    threshold = _threshold(lax.stop_gradient(distances), goal)
    kept = jnp.where(goal.robust, distances <= threshold, True)[:, None].astype(Y.dtype)
    center = jnp.zeros(len(flat.basis), Y.dtype)
    if flat.offset is not None and rows.view.center is not None:
        mean = (Y * kept).sum(0) / kept.sum()
        Y, center = Y - mean, rows.view.center + (flat.offset + dot(flat.basis, mean)) * unit
    basis = dot(flat.basis, small_svd(transposed_dot(Y * kept, Y)).V)
    basis *= stable_signs(lax.stop_gradient(basis), like)
    objective = jnp.where(goal.is_exact(level), 0, goal.objective(distances, level, unit).sum())
    scale = goal.scale_in(level, unit)
    return basis, center, distances * unit, objective, scale, threshold * unit


def _threshold(distances: jax.Array, goal: Goal) -> jax.Array:
    """The power 2/3 of a distance is nearly normal (Wilson and Hilferty)."""
    roots = distances ** (2 / 3)
    median = weighted_median(roots, None, roots.mean())
    deviation = weighted_median(jnp.abs(roots - median), None, median / 8)
    # Rounding in the solver grows with the fit's conditioning. That of a stored offset does not.
    rounding = jnp.finfo(distances.dtype).eps * (512 * goal.typical + 4 * goal.offset)
    return (median + _OUTLIER_DEVIATIONS * deviation) ** 1.5 + rounding


@jit_on_any_mesh()
def _distances(
    matrix: Matrix, center: jax.Array, basis: jax.Array, threshold: jax.Array
) -> tuple[jax.Array, jax.Array]:
    unit = unit_near(threshold)
    Y, squares = Points.of(matrix.centred(center, unit)).project(Flat(basis, None))
    distances = safe_sqrt(squares) * unit
    # New rows may be longer than the fit's, or in a lower precision.
    size = jnp.abs(Y).sum(1) * unit
    return distances, ~(distances <= jnp.maximum(threshold, 16 * jnp.finfo(Y.dtype).eps * size))
