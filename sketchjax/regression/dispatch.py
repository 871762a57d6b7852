"""Which program solves a call's problems, and when an eager call goes on to a more general one."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from sketchjax.core.batching import FEWEST_ATTEMPTED
from sketchjax.core.internals import is_eager
from sketchjax.core.sharding import with_automatic_axes
from sketchjax.core.stacking import Shape, one_of, over_axes
from sketchjax.regression import one_pass
from sketchjax.regression.arguments import can_try_again, with_dense_matrix
from sketchjax.regression.batch import Batch
from sketchjax.regression.exact import fit_exactly
from sketchjax.regression.fit import Estimate, Start
from sketchjax.regression.problem import RegressionProblem
from sketchjax.regression.search import Effort, Options, has_quick_search
from sketchjax.regression.solvers.direct import fit_directly, suits_direct
from sketchjax.regression.solvers.newton import is_smooth_and_convex
from sketchjax.regression.starts.given import completed
from sketchjax.sketches import Sketch
from sketchjax.status import Status

# Every call reserves the memory of its fallback, which so takes the targets in this many parts.
_FALLBACK_PARTS = 5

#: `choose_sketch` for one problem.
SketchChoice = Callable[[RegressionProblem], tuple[Sketch | None, int | None]]


def solve(
    key: jax.Array,
    batch: Batch,
    problem: RegressionProblem,
    options: Options,
    choose: SketchChoice | None,
    refine: bool,
    blank: Estimate,
) -> Estimate:
    """An eager call compiles a program for unusual data only once the data turns out to be so."""
    efforts = [Effort.ANY_RANK, Effort.ROTATED] if can_try_again(problem) else [Effort.TRACED]
    if is_eager() and choose is None and _may_be_quick(batch, problem, options):
        efforts.insert(0, Effort.QUICK)

    def program(shape: Shape, problem: RegressionProblem, start: Any, _: Any) -> Estimate:
        if choose is None:
            return _solve(key, problem, options.replace(start=start), True, None, shape)

        # Outside the program, where the values that a sketch must suit can still be read.
        def sketched(single: RegressionProblem, start: Start | None) -> Estimate:
            sketch, size = choose(single)
            chosen = options.replace(sketch=sketch, start=start)
            return _solve(key, single, chosen, refine, size, ())

        return over_axes(sketched, shape, problem, start)

    estimate = batch.blank(blank)
    for effort in efforts:
        problem = with_dense_matrix(problem) if effort is Effort.ROTATED else problem
        options = options.replace(effort=effort)
        estimate = batch.map(
            program, problem, options.start, estimate, quick=effort is Effort.QUICK
        )
        if effort is efforts[-1]:
            break
        if not (left := np.asarray(estimate.status) == int(Status.UNEVEN_ROWS)).any():
            break
        batch = batch.only(left)
        options = options.replace(attempted=batch.groups is not None or left.size == 1)
    return estimate


def _may_be_quick(batch: Batch, problem: RegressionProblem, options: Options) -> bool:
    """In a large batch Newton's method leaves a few unfinished, which only groups can pick out."""
    if not batch.shape:
        few = math.prod(problem.b.shape[1:]) < FEWEST_ATTEMPTED
        return _is_direct(problem, options) or (few and has_quick_search(problem, options))
    if 0 in batch.shape:
        return False
    first = one_of(problem.replace(matrix=None, b=None, weights=None), (0,) * len(batch.shape))
    return first.quadratic or (batch.groups is not None and is_smooth_and_convex(first.loss))


def _is_direct(problem: RegressionProblem, options: Options) -> bool:
    choices = options.sketch, options.solver, options.tol, options.max_steps
    return suits_direct(problem) and all(choice is None for choice in choices)


@functools.partial(jax.jit, static_argnums=(3, 4, 5))
def _solve(
    key: jax.Array,
    problem: RegressionProblem,
    options: Options,
    refine: bool,
    sample_size: int | None,
    shape: Shape,
) -> Estimate:
    single = functools.partial(_solve_targets, refine=refine, sample_size=sample_size)
    return with_automatic_axes(functools.partial(over_axes, single, shape), key, problem, options)


def _solve_targets(
    key: jax.Array,
    problem: RegressionProblem,
    options: Options,
    refine: bool,
    sample_size: int | None,
) -> Estimate:
    direct = _is_direct(problem, options) and sample_size is None and not options.attempted
    if options.effort is Effort.QUICK and not (direct or has_quick_search(problem, options)):
        options = options.replace(effort=Effort.ANY_RANK)

    def one_target(single: RegressionProblem, own: tuple[Start | None, Any]) -> Estimate:
        sketch, start = options.sketch, own[0] and completed(own[0], single)
        chosen = options.replace(start=start, solved=own[1])
        if sample_size is not None:
            sketch = one_pass.importance_sample(key, sample_size, single)
        if refine or sketch is None:
            return fit_exactly(key, single, chosen.replace(sketch=sketch))
        return one_pass.fit_sketch(key, single, sketch, chosen.replace(sketch=None))

    def general(problem: RegressionProblem, solved: jax.Array | None) -> Estimate:
        grouped = solved is not None or has_quick_search(problem, options)
        parts = _FALLBACK_PARTS if solved is not None and problem.is_small else 1
        extra = options.start, solved
        return problem.for_each_target(one_target, extra, grouped=grouped, parts=parts)

    if direct:
        return fit_directly(problem, None if options.effort is Effort.QUICK else general)
    return general(problem, None)
