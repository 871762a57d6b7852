"""The in-memory solver on a sample, for one target, in the stream's standardised columns."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.linalg

from sketchjax.regression.fit import Start
from sketchjax.regression.loss_forms import is_linear_program
from sketchjax.regression.problem import RegressionProblem
from sketchjax.regression.search import Options, search
from sketchjax.stream.equations import Point, cost, has_s_estimate, residuals
from sketchjax.stream.pilot import Frame

_TOL = 1e-11


class Answer(NamedTuple):
    """`cost` leaves out the ridge."""

    point: Point
    cost: Any
    rank: Any
    status: Any


def independent_columns(model: RegressionProblem, frame: Frame) -> np.ndarray | None:
    """A mask of columns that span the rest, to the precision of the data, or None for all."""
    width, null = (
        len(frame.white.gain),
        np.asarray(frame.white.basis)[:, ~np.asarray(frame.white.kept)],
    )
    if model.penalty is not None or not null.size:
        return None
    mask = np.ones(width, bool)
    mask[scipy.linalg.qr(null[:width].T, mode="r", pivoting=True)[1][: null.shape[1]]] = False
    return mask


@jax.jit
def fit_sample(
    key: jax.Array,
    problem: RegressionProblem,
    frame: Frame,
    columns: Any,
    count: float,
    start: Point,
) -> Answer:
    """The optimum in `columns`, where the weights of `problem` stand for `count` observations."""
    assert problem.weights is not None
    design = frame.design(problem.matrix)
    small = (
        problem
        if columns is None
        else problem.replace(matrix=problem.matrix.scale_columns(columns))
    )
    if has_s_estimate(problem):
        # The S-scale reads the degrees of freedom from the weights.
        factor = count / problem.weights.sum()
        penalty = problem.penalty and problem.penalty.times(factor)
        small = small.replace(weights=problem.weights * factor, penalty=penalty)
    given = Start(*design.to_coefficients(start.xs[0]), start.scale)
    tol = None if is_linear_program(problem.loss) else jnp.asarray(_TOL)
    found = search(key, small, Options(start=given, tol=tol))

    # Measured from the frame's centre, so that a large offset cancels no digits.
    own = design.replace(shift=found.shift - design.shift, gain=found.coordinates.gain)
    centred = design.replace(shift=jnp.zeros_like(design.shift))
    xs = [found.x] if found.s_estimate is None else [found.x, found.s_estimate]
    xs = [centred.from_coefficients(*own.to_coefficients(x)) for x in xs]
    point = Point(jnp.stack(xs), found.scale)
    value = cost(problem, residuals(problem, design, point)[:, 0], point.scale)
    return Answer(point, value, jnp.minimum(found.rank, frame.white.kept.sum()), found.status)
