"""The exact, differentiable fit of one problem of any shape."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from sketchjax.core.batching import in_groups
from sketchjax.regression.derivatives import differentiable
from sketchjax.regression.fit import Estimate, Start
from sketchjax.regression.problem import RegressionProblem
from sketchjax.regression.rotation import Rotation
from sketchjax.regression.row_space import fit_wide
from sketchjax.regression.search import (
    Effort,
    Found,
    Options,
    has_quick_search,
    quick_search,
    search,
)
from sketchjax.regression.starts.s_search import search_columns
from sketchjax.status import Status


def fit_exactly(key: jax.Array, problem: RegressionProblem, options: Options) -> Estimate:
    """The optimum of `problem`."""
    if problem.is_wide:
        return fit_wide(problem, options.start, functools.partial(_solve, key, options))
    return _solve(key, options, problem, options.start)[1](problem)


def _solve(
    key: jax.Array, options: Options, problem: RegressionProblem, start: Start | None
) -> tuple[jax.Array | None, Callable[[RegressionProblem], Estimate]]:
    """The `Solve` of a tall problem."""
    fixed = lax.stop_gradient((problem, options.replace(start=start)))
    if options.effort is Effort.QUICK:
        found = in_groups(quick_search, problem.shape, problem.b.dtype)(*fixed)[0]
    else:
        first = None if options.solved is None else _skip
        first = _attempt if has_quick_search(problem, options) else first
        count, width = problem.shape
        shape = count, width if problem.loss.convex else width + search_columns(count)
        found = in_groups(search, shape, problem.b.dtype, first)(key, *fixed)
    rotation, found = found.rotation, found._replace(rotation=None)

    def estimate_in(problem: RegressionProblem) -> Estimate:
        if rotation is None:
            return differentiable(problem, found)
        return rotation.undone(differentiable(rotation.of_problem(problem), found))

    return found.dual, estimate_in


def _attempt(
    blank: Found, key: jax.Array, problem: RegressionProblem, options: Options
) -> tuple[Found, jax.Array]:
    found, trusted = quick_search(problem, options)
    if blank.rotation is not None:
        found = found._replace(rotation=Rotation.identity(problem.matrix.todense()))
    return found, trusted


def _skip(
    blank: Found, key: jax.Array, problem: RegressionProblem, options: Options
) -> tuple[Found, Any]:
    """As a failure, a problem that is skipped adds nothing to any gradient."""
    return blank._replace(status=jnp.int32(Status.NO_DATA)), options.solved
