"""The exact, differentiable fit of one problem of any shape."""

import functools
from collections.abc import Callable

import jax
from jax import lax

from sketchjax.core.batching import in_groups
from sketchjax.regression.derivatives import differentiable
from sketchjax.regression.fit import Estimate, Start
from sketchjax.regression.problem import RegressionProblem
from sketchjax.regression.row_space import fit_wide
from sketchjax.regression.search import Options, search


def fit_exactly(key: jax.Array, problem: RegressionProblem, options: Options) -> Estimate:
    """The optimum of `problem`."""
    count, width = problem.matrix.shape
    if count < width and problem.has_isotropic_penalty:
        return fit_wide(problem, options.start, functools.partial(_solve, key, options))
    return _solve(key, options, problem, options.start)[1](problem)


def _solve(
    key: jax.Array, options: Options, problem: RegressionProblem, start: Start | None
) -> tuple[jax.Array | None, Callable[[RegressionProblem], Estimate]]:
    """The `Solve` of a tall problem."""
    solve = in_groups(search, problem.shape, problem.b.dtype)
    found = solve(key, *lax.stop_gradient((problem, options.replace(start=start))))
    rotation, found = found.rotation, found._replace(rotation=None)

    def estimate_in(problem: RegressionProblem) -> Estimate:
        if rotation is None:
            return differentiable(problem, found)
        return rotation.undone(differentiable(rotation.of_problem(problem), found))

    return found.dual, estimate_in
