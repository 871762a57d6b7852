"""Low-rank approximation that corrupt entries cannot pull far: min Σ M(Aᵢⱼ − Bᵢⱼ)."""

import dataclasses
from types import SimpleNamespace
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from sketchjax.arguments.data import Matrix, as_key, check_entry_order, column_names
from sketchjax.arguments.options import as_flag, earlier_result, matrix_and_rank
from sketchjax.arguments.probing import Probed, as_given, findings_of
from sketchjax.core.boundary import public
from sketchjax.core.internals import is_traced
from sketchjax.core.products import dot, transposed_dot
from sketchjax.core.programs import jit_on_any_mesh
from sketchjax.core.tracing import pytree, select, static
from sketchjax.core.transfer import host_precision
from sketchjax.linalg.scale import median_scale
from sketchjax.losses import L1, Loss, traits_of
from sketchjax.lowrank import alternating, stationary
from sketchjax.lowrank.entrywise import column_search, preparation, stable
from sketchjax.lowrank.entrywise.entries import Block, Entries
from sketchjax.lowrank.entrywise.factors import Factorisation, Factors, balanced, fit_rows
from sketchjax.lowrank.entrywise.finish import objective, regressed
from sketchjax.lowrank.entrywise.multistart import best_local_optimum
from sketchjax.lowrank.goal import Goal, Request
from sketchjax.lowrank.results import Names, describe, multiplied_out, on_new_rows, transposed
from sketchjax.lowrank.triplets import small_svd, spanning, stable_signs
from sketchjax.status import HasStatus, Status, gated, nan_if_failed, report

_DEFAULT_LOSS = L1()
_METHODS = ("sketch", "columns", "enumerate")
_OUTLIER_SPREADS = 4
_TRANSFORM_STEPS = 400


@pytree
class _Rule:
    """What a fit remembers in order to treat new rows as it treated its own."""

    goal: Goal
    level: jax.Array
    unit: jax.Array

    def as_record(self) -> SimpleNamespace:
        """For a pickle, which names no private class."""
        loss = self.goal.loss
        goal = vars(self.goal) | {"loss": as_given(loss), "findings": findings_of(loss)}
        return SimpleNamespace(goal=SimpleNamespace(**goal), level=self.level, unit=self.unit)

    @classmethod
    def from_record(cls, record: Any) -> "_Rule":
        goal = dict(vars(record.goal))
        if findings := goal.pop("findings", None):
            goal["loss"] = Probed(goal["loss"], *findings)
        return cls(Goal(**goal), record.level, record.unit)


@pytree
class LowRank(HasStatus):
    """The approximation `left @ right`.

    The rows of `right` are orthonormal, and the columns of `left` are orthogonal and of decreasing
    length. An entry is an outlier if it is further from its fit than `threshold`.
    """

    left: jax.Array
    right: jax.Array
    objective: jax.Array
    scale: jax.Array
    threshold: jax.Array
    steps: jax.Array
    status_code: jax.Array
    _rule: _Rule
    names: Names = static(default=None)

    @public
    def reconstruct(self) -> jax.Array:
        """The approximation, as a dense n×d array."""
        with host_precision(self.right) as to_caller:
            return to_caller(multiplied_out(self.left, self.right))

    @public
    def transform(self, A: Any, weights: Any = None) -> jax.Array:
        """The left factor of new rows: each one's robust regression on the rows of `right`.

        A row that holds NaN or infinity at a positive weight gets NaN.
        """
        return self._on_entries(lambda new: _transform(new, self.right, self._rule), A, weights)

    @public
    def outliers(self, A: Any, weights: Any = None) -> jax.Array:
        """A dense mask of the entries that `transform` misses by more than `threshold`."""
        return self._on_entries(lambda new: _outliers(new, self), A, weights)

    def _on_entries(self, compute: Any, A: Any, weights: Any) -> jax.Array:
        def weighted(rows: Matrix) -> jax.Array:
            return compute(Entries(rows, preparation.as_weights(weights, rows), self._rule.unit))

        check_entry_order({"A": A, "weights": weights})
        return on_new_rows(weighted, A, self.right, self.names)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_rule": self._rule.as_record()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _rule=_Rule.from_record(state["_rule"]))

    def __repr__(self) -> str:
        shape = self.left.shape[:-1] + self.right.shape[-1:]
        fields = {name: getattr(self, name) for name in ("objective", "scale", "steps")}
        return describe(self, shape, rank=self.left.shape[-1], **fields)


@public
def robust_low_rank(
    key: jax.Array,
    A: Any,
    rank: int,
    loss: Loss = _DEFAULT_LOSS,
    *,
    weights: Any = None,
    method: str | None = None,
    scale: Any = None,
    refine: bool = True,
    init: LowRank | None = None,
    tol: Any = None,
    max_steps: int | None = None,
    throw: bool = True,
) -> LowRank:
    """The matrix B = left @ right of this `rank` that minimises s²·Σ wᵢⱼ·M((Aᵢⱼ − Bᵢⱼ)/s).

    A start is refined by robust regressions of the rows and the columns in turn, under a cut-off
    that shrinks with the residuals. The problem is NP-hard, and the answer is a local optimum. A
    kink at zero, as in `L1`, is rounded over a hundredth of the residuals' spread, which vanishes
    where most entries fit exactly. Every step takes time n·d·rank², also for sparse A, whose zeros
    are entries; no dense copy of it is made.

    Args:
      weights: of A's shape, dense or sparse. Zero marks a missing entry, which may hold NaN.
      method: the start. `"sketch"` uses p-stable sketches. `"columns"` uses `rank` columns of A,
        found by column selection. `"enumerate"` guesses a sketch of the left factor, for `L1` and
        `Lp` with p < 2; it takes rank 1 up to 1,665 entries and rank 2 up to 2,743. None refines
        SVDs of the clipped matrix, up to five of them, and keeps the best.
      scale: s. None makes it median|residual|/0.67449. L0, L1, L2, Lp and Quantile have none.
      refine: False returns the start, which with no `method` is the one that suits the loss.
      init: an earlier result to refine, in place of a start.
      tol: stop when a step would lower the cost by less than the share tol².
      throw: whether bad values raise, outside transformations.

    >>> A = jnp.outer(jnp.arange(1.0, 6.0), jnp.arange(4.0, 9.0)).at[1, 2].set(30.0)
    >>> round(float(robust_low_rank(jax.random.key(0), A, 1).reconstruct()[1, 2]), 3)
    12.0
    """
    key = as_key(key)
    check_entry_order({"A": A, "weights": weights})
    with matrix_and_rank(A, rank) as (matrix, rank, to_caller):
        entries = Entries(matrix, preparation.as_weights(weights, matrix))
        options = Request.checked(loss, scale, tol, max_steps, matrix.dtype, throw)
        refine, start = as_flag(refine, "refine"), None
        if init is None:
            method = _checked_method(method, options.loss, refine, matrix, rank)
        else:
            init = earlier_result(init, LowRank, "robust_low_rank")
            if method is not None or not refine:
                raise ValueError(
                    "init is a start for refinement; omit method, and keep refine=True"
                )
            if (init.left.shape, init.right.shape) != (
                (matrix.shape[0], rank),
                (rank, matrix.shape[1]),
            ):
                raise ValueError(
                    f"init has factors of shapes {init.left.shape} and {init.right.shape}, "
                    f"which do not suit rank {rank} and A of shape {matrix.shape}"
                )
            start = Factors(transposed(init.right), init.left)
        result = _robust_low_rank(key, entries, options, start, rank, method, refine)
        report(result.status_code, "robust_low_rank", throw=throw)
        return to_caller(dataclasses.replace(result, names=column_names(A)))


def _checked_method(method: Any, loss: Loss, refine: bool, matrix: Matrix, rank: int) -> str | None:
    if method is not None and not (isinstance(method, str) and method in _METHODS):
        raise ValueError(f"method must be None or one of {_METHODS}, got {method!r}")
    traits, p = traits_of(loss), None
    if traits.power is not None:
        p = 1.0 if is_traced(loss) else float(traits.power)
    elif traits.check is not None and traits.check.width is None and loss.symmetric:
        p = 1.0
    if method == "enumerate":
        if p is None or p >= 2:
            raise ValueError(f'method="enumerate" needs L1 or Lp with p < 2, got {loss!r}')
        stable.check_work(matrix.shape, rank)
    if method is None and (traits.counting or not refine):
        return "sketch" if p is not None and 1 <= p < 2 else "columns"
    return method


def _swapped(point: Factors, swap: bool) -> Factors:
    return Factors(point.left, point.right) if swap else point


def _named_start(
    key: jax.Array,
    entries: Entries,
    goal: Goal,
    rank: int,
    method: str,
    counting: bool,
    final: bool,
) -> alternating.Solution:
    """An algorithm's own answer. Unless it is `final`, its last regression need not be exact."""
    fixed, fixed_goal = lax.stop_gradient((entries, goal))
    if method == "sketch":
        cost = preparation.start_cost(fixed_goal, counting)
        point = stable.sketched_factors(key, entries, fixed_goal, cost, rank, final)
        return alternating.Solution(
            point, goal.typical, goal.typical, jnp.int32(0), jnp.asarray(True)
        )
    if method == "columns":
        thin_key, key = jax.random.split(key)
        columns = column_search.thinned(thin_key, fixed.T, fixed_goal, rank, counting)
        entries = entries.T
        chosen = entries.take(
            column_search.best_subset(key, columns, fixed_goal, rank, counting)
        ).values
    else:
        chosen = stable.enumerated_basis(key, entries, goal, rank).T
    if final or counting:
        sample = entries.sample(preparation.sample_size(goal.loss))
        found = regressed(key, Factorisation(entries, sample), chosen, goal, counting)
    else:
        basis = column_search.orthogonalised(chosen)[0]
        point = Factors(basis, fit_rows(entries, basis, *preparation.provisional(goal), 20))
        found = alternating.Solution(
            point, goal.typical, goal.typical, jnp.int32(0), jnp.asarray(True)
        )
    return found._replace(point=_swapped(found.point, method == "columns"))


@jit_on_any_mesh(4, 5, 6)
def _robust_low_rank(
    key: jax.Array,
    entries: Entries,
    options: Request,
    init: Factors | None,
    rank: int,
    method: str | None,
    refine: bool,
) -> LowRank:
    # Blocks run along the long side, so that the sums over blocks stay small.
    flip, counting = entries.shape[0] < entries.shape[1], traits_of(options.loss).counting
    problem, goal, code = preparation.prepared(entries.T if flip else entries, options)
    fixed, fixed_goal = lax.stop_gradient((problem, goal))
    unit = problem.entries.unit

    if method is not None:
        source, aim = (fixed, fixed_goal) if refine else (problem, goal)
        upright = source.entries.T if flip else source.entries
        found = _named_start(key, upright, aim, rank, method, counting, not refine)
        point = start = _swapped(found.point, flip)
    if not refine:
        spread = median_scale(*problem.residuals(point)[:2], goal.typical)
        found = found._replace(spread=spread, level=goal.level(spread, goal.typical))
        code, level = alternating.final_status(code, found, goal), found.level
    else:
        if init is not None:
            right, left = (jnp.nan_to_num(a).astype(entries.dtype) for a in lax.stop_gradient(init))
            start = _swapped(Factors(right, left / unit), flip)
        if init is None and (method is None or counting):
            found = best_local_optimum(key, fixed, fixed_goal, rank)
        else:
            found = alternating.alternate(
                fixed, fixed_goal, balanced(start), 1 if init is None else 0
            )
            found = found._replace(point=balanced(found.point))
        code = alternating.final_status(code, found, goal)
        problem, goal = gated(code < int(Status.NONFINITE), (problem, goal))
        point, level = stationary.with_level(problem, goal, found.point, found.level)
        if counting and init is None:
            costs = [objective(fixed.entries, p, goal, level, True) for p in (point, start)]
            point = select(costs[0] <= costs[1], point, start)

    solved_right = (method == "columns") != flip
    optimal = (
        (True, True)
        if refine
        else (False, False)
        if method == "sketch"
        else (solved_right, not solved_right)
    )
    total = objective(problem.entries, point, goal, level, counting, optimal)
    left, right = _principal(_swapped(point, flip), None if init is None else init.right)
    threshold = _OUTLIER_SPREADS * lax.stop_gradient(found.spread) * unit
    arrays = left * unit, right, total, goal.scale_in(level, unit), threshold
    rule = _Rule(goal, level, unit)  # type: ignore[arg-type]
    return LowRank(*nan_if_failed(code, arrays), found.steps, code, rule)


def _principal(point: Factors, like: jax.Array | None) -> tuple[jax.Array, jax.Array]:
    """`left` and `right` of the result: the SVD of the product, differentiably."""
    basis = spanning(point.right)[0]
    left = dot(point.left, transposed_dot(point.right, basis))
    rotation = small_svd(left).V
    rotation *= stable_signs(lax.stop_gradient(dot(basis, rotation)), like)
    return dot(left, rotation), dot(basis, rotation).T


@jit_on_any_mesh()
def _transform(entries: Entries, right: jax.Array, rule: _Rule) -> jax.Array:
    fixed, basis, (goal, level) = lax.stop_gradient((entries, right.T, (rule.goal, rule.level)))
    finite = fixed.fold(lambda block: (None, jnp.isfinite(block.values).all(1, keepdims=True)))[1]
    coef = jnp.where(finite, fit_rows(fixed, basis, goal, level, _TRANSFORM_STEPS), 0)
    # Bad rows, and failed fits, must add zero to every gradient.
    values = jnp.nan_to_num(entries.matrix.values, posinf=0, neginf=0)
    entries = dataclasses.replace(
        entries, matrix=dataclasses.replace(entries.matrix, values=values)
    )
    entries, right, rule = gated(jnp.isfinite(right).all(), (entries, right, rule))
    problem = Factorisation(entries, None, right.T)
    point = stationary.at_level(problem, rule.goal, Factors(None, coef), rule.level)
    return jnp.where(finite, point.left * rule.unit, jnp.nan)


@jit_on_any_mesh()
def _outliers(entries: Entries, fit: LowRank) -> jax.Array:
    entries, fit = lax.stop_gradient((entries, fit))
    rule = fit._rule

    def visit(block: Block, left: jax.Array) -> tuple[None, jax.Array]:
        product = dot(left / rule.unit, fit.right)
        margin = fit.threshold / rule.unit + preparation.equality_margin(product, rule.goal.typical)
        far = ~(jnp.abs(block.values - product) <= margin)
        return None, far if block.weights is None else far & (block.weights > 0)

    return entries.fold(visit, _transform(entries, fit.right, rule))[1]
