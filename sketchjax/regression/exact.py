"""The exact, differentiable fit of one task of any shape."""

import functools
from collections.abc import Callable

import jax
from jax import lax

from sketchjax.linalg.batching import in_groups
from sketchjax.regression.derivatives import differentiable
from sketchjax.regression.rotation import rotation_for
from sketchjax.regression.row_space import fit_wide
from sketchjax.regression.search import Options, search
from sketchjax.regression.task import Estimate, Start, Task


def fit_exactly(key: jax.Array, task: Task, options: Options) -> Estimate:
    """The optimum of `task`."""
    count, width = task.matrix.shape
    if count < width and _has_one_ridge(task):
        return fit_wide(task, options.start, functools.partial(_solve, key, options))
    return _solve(key, options, task, options.start)[1](task)


def _has_one_ridge(task: Task) -> bool:
    """Whether a rotation of the columns leaves the penalty as it is."""
    return task.ridge is None or task.ridge.ndim == 0


def _solve(
    key: jax.Array, options: Options, task: Task, start: Start | None
) -> tuple[jax.Array | None, Callable[[Task], Estimate]]:
    """The `Solve` of a tall task."""
    solve = in_groups(search, task.shape, task.b.dtype)
    # A fit that rejects huge rows has no use for a rotation, which costs a copy of A.
    rotates = task.loss.convex and task.matrix.shape[1] > 1 and _has_one_ridge(task)
    if not (rotates and (options.rotate or (options.rotate is None and task.design().is_small))):
        found = solve(key, *lax.stop_gradient((task, options.replace(start=start))))
        return found.dual, lambda task: differentiable(task, found)
    rotation = rotation_for(task, always=bool(options.rotate))
    options = options.replace(start=rotation.of_start(start))
    found = solve(key, *lax.stop_gradient((rotation.of_task(task), options)))
    return found.dual, lambda task: rotation.undone(differentiable(rotation.of_task(task), found))
