"""The exact, differentiable fit of one task of any shape."""

import functools
from collections.abc import Callable

import jax
from jax import lax

from sketchjax.core.batching import in_groups
from sketchjax.regression.derivatives import differentiable
from sketchjax.regression.row_space import fit_wide
from sketchjax.regression.search import Options, search
from sketchjax.regression.task import Estimate, Start, Task


def fit_exactly(key: jax.Array, task: Task, options: Options) -> Estimate:
    """The optimum of `task`."""
    count, width = task.matrix.shape
    if count < width and task.has_one_ridge:
        return fit_wide(task, options.start, functools.partial(_solve, key, options))
    return _solve(key, options, task, options.start)[1](task)


def _solve(
    key: jax.Array, options: Options, task: Task, start: Start | None
) -> tuple[jax.Array | None, Callable[[Task], Estimate]]:
    """The `Solve` of a tall task."""
    solve = in_groups(search, task.shape, task.b.dtype)
    found = solve(key, *lax.stop_gradient((task, options.replace(start=start))))
    rotation, found = found.rotation, found._replace(rotation=None)

    def estimate_in(task: Task) -> Estimate:
        if rotation is None:
            return differentiable(task, found)
        return rotation.undone(differentiable(rotation.of_task(task), found))

    return found.dual, estimate_in
