"""From the first pass's sample to an estimate for each target."""

import functools
from typing import Any

import jax
import numpy as np
import scipy.sparse

from sketchjax.losses import traits_of
from sketchjax.regression.fit import Estimate, Start
from sketchjax.regression.loss_forms import is_linear_program
from sketchjax.regression.problem import RegressionProblem
from sketchjax.regression.starts.given import completed
from sketchjax.status import Status
from sketchjax.stream.arguments import standardised
from sketchjax.stream.equations import Point, has_median
from sketchjax.stream.least_squares import refine_least_squares
from sketchjax.stream.pilot import Pilot
from sketchjax.stream.refinement import refine_by_samples
from sketchjax.stream.rows import DOUBLE, target_problems
from sketchjax.stream.sample_fit import Answer, fit_sample, independent_columns
from sketchjax.stream.source import Source

_TYPICAL_ROWS = 63

_completed = jax.jit(completed)


def fit_stream(
    key: jax.Array,
    rng: np.random.Generator,
    source: Source,
    models: list[RegressionProblem],
    pilot: Pilot,
    targets: list[int],
    starts: list[Start] | None,
    tol: Any,
    max_steps: int | None,
) -> dict[int, Estimate]:
    """The estimates by target. With no `max_steps`, they are those of the first sample."""
    frame, model = pilot.frame, models[0]
    assert frame is not None
    columns = independent_columns(model, frame)

    def solve(target: int, problem: RegressionProblem, start: Point) -> Answer:
        return jax.device_get(
            fit_sample(key, problem, frame, columns, pilot.observations[target], start)
        )

    if max_steps and traits_of(model.loss).quadratic:
        answers, settled = refine_least_squares(source, model, pilot, targets, max_steps)
    else:
        answers = _first_answers(models, pilot, solve, targets, starts, bool(max_steps))
        settled = dict.fromkeys(targets, 0)
        if max_steps is not None:
            usual = (
                1e-11 if is_linear_program(model.loss) else 2e-7 if source.dtype == DOUBLE else 1e-5
            )
            limits = float(usual if tol is None else tol), max_steps
            answers, settled = refine_by_samples(
                rng, source, models, pilot, solve, answers, *limits
            )
    finish = functools.partial(_estimate, source, model, pilot)
    return {j: finish(answers[j], settled.get(j, max_steps), j in settled) for j in targets}


def _first_answers(
    models: list[RegressionProblem],
    pilot: Pilot,
    solve: Any,
    targets: list[int],
    starts: list[Start] | None,
    refined: bool,
) -> dict[int, Answer]:
    assert pilot.frame is not None
    problem_of, answers = target_problems(models, pilot.rows, pilot.size), {}
    for j in targets:
        model, x, scale = models[j], np.full(len(pilot.frame.probes), np.nan), np.float64(0)
        if starts is not None:
            start = jax.device_get(_completed(starts[j], problem_of(j)))
            x, scale = standardised(start, pilot.frame.white, model.intercept), start.scale[()]
        given, usable = Point(x[None], scale), np.isfinite(x).all()
        # The solver ignores a start of NaN, so one program serves all its steps.
        answers[j] = solve(j, problem_of(j), given)
        if refined and usable and model.loss.convex:
            scale = scale if has_median(model) and scale > 0 else answers[j].point.scale
            answers[j] = answers[j]._replace(point=Point(given.xs, scale))
    return answers


def _typical_sizes(pilot: Pilot) -> np.ndarray:
    """Twice the median size in each standardised column, which no huge row can set."""
    assert pilot.frame is not None
    rows, white = pilot.rows["A"], jax.device_get(pilot.frame.white)
    weights = pilot.rows["w"].sum(1)
    middles = (np.arange(_TYPICAL_ROWS) + 0.5) * (weights.sum() / _TYPICAL_ROWS)
    rows = rows[np.searchsorted(np.cumsum(weights), middles)]
    rows = rows.toarray() if scipy.sparse.issparse(rows) else rows
    return 2 * np.median(np.abs(rows - white.shift), axis=0) * white.gain


def _estimate(
    source: Source,
    model: RegressionProblem,
    pilot: Pilot,
    answer: Answer,
    steps: Any,
    settled: bool,
) -> Estimate:
    """An answer in the caller's units."""
    assert pilot.frame is not None
    if answer.status >= Status.NONFINITE:
        return Estimate.failed((source.width,), DOUBLE, int(answer.status))
    white, x, status = jax.device_get(pilot.frame.white), answer.point.xs[0], int(answer.status)
    if model.penalty is None and not white.kept.all():
        null, spread = white.basis[:, ~white.kept], pilot.spread * white.gain
        spread = np.where(spread > 1e-6, spread, 1)
        scaled = null[: source.width] * spread[:, None]
        x = x - null @ np.linalg.lstsq(scaled, x[: source.width] * spread)[0]
    coef = x[: source.width] * white.gain
    intercept = x[-1] - white.shift @ coef if model.intercept else 0.0
    size = (
        np.abs(x[: source.width] * _typical_sizes(pilot)).sum() + model.intercept * abs(x[-1]) / 4
    )
    if model.estimates_scale and answer.point.scale <= 2 * np.finfo(source.dtype).eps * size:
        status = status or Status.EXACT_FIT
    scale = 1.0 if model.loss.scale_free else answer.point.scale * (status != Status.EXACT_FIT)
    cost = answer.cost + (0 if model.penalty is None else model.penalty(coef))
    fields = (
        coef,
        intercept,
        scale,
        cost,
        answer.rank,
        steps,
        status if settled else Status.MAX_STEPS,
    )
    return Estimate(*jax.tree.map(np.asarray, fields))
