"""A linear program with more rows on its fit than a sample holds.

Such a fit is optimal if the tied rows have dual values that balance the other rows' signs. The loss
rounded over a tiny width gives every tied row one, as a function of its row alone. A pass can add
those up, and they converge as any smooth fit does.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from sketchjax.losses import Quantile, traits_of
from sketchjax.regression.problem import RegressionProblem
from sketchjax.stream.equations import Focus, Point, focus_on, residuals, tied_rows
from sketchjax.stream.pilot import Frame
from sketchjax.stream.sample_fit import Answer

# The dual values have settled when they move by less than this.
_SETTLED = 1e-3


def with_duals(
    problem: RegressionProblem,
    frame: Frame,
    answer: Answer,
    solve: Callable[[RegressionProblem, Point], Answer],
) -> Answer:
    """`answer`, with the rounded loss's fit and width as its second x and its scale."""
    x = answer.point.xs[0]
    point = Point(np.stack([x, x]), answer.point.scale)
    focus = jax.device_get(focus_on(problem, frame, point, np.float64(1), np.float64(1)))
    width = np.asarray(1e-6 * focus.typical + 1e4 * focus.level)
    if _tie_count(problem, frame, focus) > answer.rank:
        check = traits_of(problem.loss).check
        assert check is not None
        penalty = problem.penalty and problem.penalty.times(1 / check.height)
        rounded = problem.replace(loss=Quantile(np.asarray(check.tau), width), penalty=penalty)
        found = solve(rounded, Point(x[None], width)).point.xs[0]
        point = Point(np.stack([x, found if np.isfinite(found).all() else x]), width)
    return answer._replace(point=point._replace(scale=width))


@jax.jit
def _tie_count(problem: RegressionProblem, frame: Frame, focus: Focus) -> jax.Array:
    r = residuals(problem, frame.design(problem.matrix), focus.point)[:, 0]
    return (tied_rows(r, focus) & (jnp.asarray(problem.weights) > 0)).sum()


@jax.jit
def in_doubt(
    problem: RegressionProblem,
    frame: Frame,
    r: jax.Array,
    certain: jax.Array,
    focus: Focus,
    new: Point,
) -> jax.Array:
    """Whether the sample lacks some tied rows, and their dual values are still moving."""
    weights = tied_rows(r[:, 0], focus) * jnp.asarray(problem.weights)
    design = frame.design(problem.matrix)
    before, after = (
        jnp.clip(design.times(point.xs[1] - point.xs[0]) / point.scale, -1, 1)
        for point in (focus.point, new)
    )
    moving = (weights * (after - before) ** 2).sum() > _SETTLED**2 * weights.sum()
    return moving & ((weights > 0) & ~certain).any()
