"""Keeps an MM-estimate from jumping between local optima from one sample to the next."""

from collections.abc import Callable

import numpy as np

from sketchjax.regression.task import Task
from sketchjax.status import Status
from sketchjax.stream.equations import Point
from sketchjax.stream.sample_fit import Answer


def has_changed_optimum(old: Point, new: Answer) -> bool:
    """Whether an M-step from much the same S-estimate has ended in another local optimum."""
    fit, start = np.linalg.norm(new.point.xs - old.xs, axis=1)
    return new.status == Status.CONVERGED and fit > 10 * start + 1e-3 * new.point.scale


def continued(
    task: Task, old: Point, new: Answer, solve: Callable[[Task, Point], Answer]
) -> Answer:
    """`new`, with an M-step that starts from the last one, and so stays near its optimum."""
    (_, s_estimate), scale = new.point
    found = solve(task.replace(scale=scale), Point(old.xs[:1], scale))
    return found._replace(point=Point(np.stack([found.point.xs[0], s_estimate]), scale))
