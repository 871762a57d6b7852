"""From the sample's optimum to the stream's, one pass a step.

A pass adds up the equations of the fit at the current point, and draws a fresh sample that holds
every row of high leverage or next to a kink or the median. Its weights are calibrated to those
sums, and its optimum is the next point. So a point that stays put is the optimum of the stream.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from sketchjax.regression.loss_forms import is_linear_program
from sketchjax.regression.problem import RegressionProblem
from sketchjax.status import Status
from sketchjax.stream.calibration import calibrate
from sketchjax.stream.equations import Focus, Point, cost, focus_on, has_s_estimate, measure
from sketchjax.stream.pilot import Frame, Pilot, reweighted
from sketchjax.stream.reservoir import Reservoir
from sketchjax.stream.rows import (
    Rows,
    added,
    computed,
    count,
    padded,
    stacked,
    target_problems,
    to_device,
)
from sketchjax.stream.sample_fit import Answer
from sketchjax.stream.source import Source
from sketchjax.stream.ties import in_doubt, with_duals

# A fall in a linear program's cost under this share of the move is rounding on a flat face.
_FLAT = 1e-11
# Where the optimum is not unique the dual values may never settle.
_CONFIRMATIONS = 4


def refine_by_samples(
    rng: np.random.Generator,
    source: Source,
    models: list[RegressionProblem],
    pilot: Pilot,
    solve: Callable[[int, RegressionProblem, Point], Answer],
    answers: dict[int, Answer],
    tol: float,
    max_steps: int,
) -> tuple[dict[int, Answer], dict[int, int]]:
    """The answers by target, and the steps of those that have settled."""
    assert pilot.frame is not None
    frame, kinked = pilot.frame, is_linear_program(models[0].loss)
    limits = tol, float(np.finfo(source.dtype).eps) / np.finfo(np.float64).eps
    foci: dict[int, Focus] = {}
    settled: dict[int, int] = {}
    # Each claim's importance adds up to about 1, but some fall on too few rows to fill their part.
    filled = 0.6 if kinked else 0.9
    answers, standstills = dict(answers), dict.fromkeys(answers, 0)

    def prepare(j: int, problem: RegressionProblem) -> None:
        if kinked:
            answers[j] = with_duals(problem, frame, answers[j], functools.partial(solve, j))
        share = pilot.size / pilot.present[j] / len(answers)
        foci[j] = jax.device_get(
            focus_on(problem, frame, answers[j].point, share, pilot.present[j])
        )

    def advance(j: int, problem: RegressionProblem, r: Any, certain: Any, totals: Any) -> bool:
        """Step to the optimum of the calibrated sample, and say whether that ends it."""
        focus, (sums, exact_cost) = foci[j], jax.tree.map(lambda total: total[j], totals)
        problem = problem.replace(weights=calibrate(problem, frame, r, certain, focus, sums))
        answer = solve(
            j, problem, Point(focus.point.xs[0 if kinked else -1][None], focus.point.scale)
        )
        if has_s_estimate(problem) and has_changed_optimum(focus.point, answer):
            answer = continued(problem, focus.point, answer, functools.partial(solve, j))
        still, flat, before = _compare(problem, frame, r, focus, answer.point, *limits)
        answers[j] = answer._replace(cost=exact_cost + (answer.cost - np.asarray(before)))
        if answer.status >= Status.NONFINITE:
            return True
        if flat and not still:
            answers[j] = answer._replace(point=focus.point, cost=exact_cost)
        prepare(j, problem)
        standstills[j] = standstills[j] + 1 if still or flat else 0
        if kinked and 0 < standstills[j] < _CONFIRMATIONS:
            return not in_doubt(problem, frame, r, certain, focus, answers[j].point)
        return standstills[j] > 0

    def take_step(step: int) -> None:
        nonlocal frame, filled
        some = next(iter(foci.values()))
        idle = some._replace(shares=0 * some.shares)
        each = [foci.get(j, idle) for j in range(len(pilot.total))]
        claims = sum(np.count_nonzero(focus.shares) for focus in each)
        reservoir = Reservoir(rng, pilot.size, threshold=filled * claims / pilot.size)
        rows, totals = _survey(reservoir, source, models, frame, each)
        filled *= max(count(rows) / pilot.size, 0.5) ** 2
        problem_of = target_problems(models, rows, pilot.size)
        r, certain = (
            padded(part, problem_of(0).shape[0]) for part in (rows["r"], rows["chance"] == 1)
        )
        if step == 1:
            weights = sum(_robust_weights(problem_of(j), r[:, j], foci[j]) for j in foci)
            frame = reweighted(rng, frame, problem_of(0).matrix, weights)
        for j in list(foci):
            if advance(j, problem_of(j), r[:, j], certain, totals):
                settled[j] = step
                del foci[j]

    first_problem = target_problems(models, pilot.rows, pilot.size)
    for j in answers:
        prepare(j, first_problem(j))
    del first_problem
    for step in range(1, max_steps + 1):
        if foci:
            take_step(step)
    return answers, settled


def _robust_weights(problem: RegressionProblem, r: np.ndarray, focus: Focus) -> np.ndarray:
    """Under these, large rows with large residuals do not hide the leverage of the others."""
    weights = np.asarray(problem.weights)
    return weights / weights.sum() / (1 + np.abs(r[:, 0]) / focus.typical)


def _survey(
    reservoir: Reservoir,
    source: Source,
    models: list[RegressionProblem],
    frame: Frame,
    foci: list[Focus],
) -> tuple[Rows, Any]:
    """One pass: a sample with its residuals "r", and each target's sums and cost."""
    totals, (model, focus) = None, jax.device_put((stacked(models), stacked(foci)))

    def measured(chunk: Rows) -> Any:
        return measure(model, frame, *to_device(chunk, source.length, "b", "w"), focus)

    for chunk, (r, importance, sums) in computed(source.chunks(), measured):
        reservoir.offer(chunk | {"r": r[: count(chunk)]}, importance[: count(chunk)])
        totals = added(totals, sums)
    return reservoir.sample(), totals


@jax.jit
def _compare(
    problem: RegressionProblem,
    frame: Frame,
    r: jax.Array,
    focus: Focus,
    new: Point,
    tol: float,
    coarseness: float,
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Whether the step is too short to matter, whether it gains nothing, and the cost before it."""
    assert problem.weights is not None
    design, old, weights = frame.design(problem.matrix), focus.point, problem.weights
    moves = jnp.stack([design.times(x) for x in new.xs - old.xs[: len(new.xs)]])
    lengths = jnp.sqrt((weights * (moves / focus.typical) ** 2).sum(1) / weights.sum())
    unit = old.scale / focus.typical if problem.estimates_scale else 1
    allowed = jnp.maximum(tol * unit, coarseness * focus.level / focus.typical)
    still = lengths[0] <= allowed
    if problem.estimates_scale:
        still &= jnp.abs(new.scale - old.scale) <= allowed * focus.typical
    if len(lengths) > 1:
        # The S-scale is stationary in the S-estimate.
        still &= lengths[1] ** 2 <= allowed * jnp.maximum(unit, allowed)
    flat = jnp.zeros((), bool)
    if is_linear_program(problem.loss):
        # Clipping leaves the difference as it is, and keeps outliers from rounding it away.
        near = jnp.clip(r[:, 0], -jnp.abs(moves[0]), jnp.abs(moves[0]))
        before, after = (
            problem.objective(residual, design.to_coefficients(point.xs[0])[0], old.scale)
            for residual, point in ((near, old), (near - moves[0], new))
        )
        flat = jnp.abs(before - after) <= _FLAT * (weights * jnp.abs(moves[0])).sum()
        flat &= problem.penalty is None or jnp.allclose(old.xs[0, :-1], new.xs[0, :-1], tol, tol)
    return still, flat, cost(problem, r[:, 0], old.scale)


def has_changed_optimum(old: Point, new: Answer) -> bool:
    """Whether an M-step from much the same S-estimate has ended in another local optimum.

    An MM-estimate that kept jumping between them from sample to sample would never settle.
    """
    fit, start = np.linalg.norm(new.point.xs - old.xs, axis=1)
    return new.status == Status.CONVERGED and fit > 10 * start + 1e-3 * new.point.scale


def continued(
    problem: RegressionProblem,
    old: Point,
    new: Answer,
    solve: Callable[[RegressionProblem, Point], Answer],
) -> Answer:
    """`new`, with an M-step that starts from the last one, and so stays near its optimum."""
    (_, s_estimate), scale = new.point
    found = solve(problem.replace(scale=scale), Point(old.xs[:1], scale))
    return found._replace(point=Point(np.stack([found.point.xs[0], s_estimate]), scale))
