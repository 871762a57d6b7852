"""`stream.regress`."""

import functools
from typing import Any

import chex
import jax
import numpy as np

from sketchjax import regression
from sketchjax.inputs import as_key, as_size
from sketchjax.losses import L2, Huber, Loss
from sketchjax.regression.arguments import describe_bad_values, scalar
from sketchjax.regression.fit import Fit
from sketchjax.regression.task import Estimate, Task, is_kinked
from sketchjax.status import Status, report
from sketchjax.stream.arguments import as_in_memory, check_layout, make_model, standardised
from sketchjax.stream.equations import Point, has_median
from sketchjax.stream.least_squares import refine_least_squares
from sketchjax.stream.pilot import Pilot, first_pass, sample_size
from sketchjax.stream.refinement import refine_by_samples
from sketchjax.stream.reservoir import generator
from sketchjax.stream.rows import DOUBLE, target_tasks
from sketchjax.stream.sample_fit import Answer, fit_sample, independent_columns
from sketchjax.stream.source import Source
from sketchjax.stream.sums import stacked

_HUBER = Huber()
_MAX_STEPS = 30


def regress(
    key: chex.PRNGKey,
    blocks: Any,
    loss: Loss = _HUBER,
    *,
    intercept: bool = False,
    ridge: chex.Numeric = 0.0,
    scale: chex.Numeric | None = None,
    sketch_size: int | None = None,
    refine: bool = True,
    init: Fit | None = None,
    tol: chex.Numeric | None = None,
    max_steps: int | None = None,
    throw: bool = True,
) -> Fit:
    """`sketchjax.regress` for rows that arrive in blocks, in memory that does not grow with them.

    The first pass keeps a sample by weight and leverage. Each later one adds up the equations of
    the fit and draws a new sample, whose weights are calibrated to those sums and whose optimum is
    the next fit. A stream of at most twice `sketch_size` rows is solved in memory after one pass.
    The call is not differentiable, and does not run under `jit`.

    >>> import jax, numpy as np, sketchjax as sj
    >>> def blocks():
    ...     for x in np.split(np.arange(20.0), [3, 12]):
    ...         yield x[:, None], np.where(x == 7, 1000, 2 * x + 1)
    >>> fit = sj.stream.regress(jax.random.key(0), blocks, intercept=True)
    >>> print(f"{fit.coef[0]:.6f} {fit.intercept:.6f}")
    2.000000 1.000000

    Args:
        key: The PRNG key. With `refine=True` and a convex loss, it changes only the speed.
        blocks: A re-iterable of (A, b) or (A, b, weights), or a function that returns a fresh
            iterator of them. A may have 1,024 columns (16,384 if sparse), and b 256.
        loss, intercept, ridge, scale, init, throw: As for `sketchjax.regress`.
        sketch_size: The rows of the sample, 65,536 by default. Refinement raises it to at least
            4,096, 64 for each unknown and 256 for each target.
        refine: False reads the blocks once, so that an iterator will do, and fits the sample.
        tol: The passes end with a step that moves the fitted values and the scale by less than
            this share of a typical residual. What is left is about √(unknowns/sketch_size) times
            that. The default is 2e-7 (1e-5 for float32 data, 1e-11 for L1 and Quantile).
        max_steps: The most passes after the first, 30 by default. `Fit.steps` counts them.
    """
    key = as_key(key)
    source = Source(blocks, "stream.regress", labelled=True, once=not refine, throw=throw)
    max_steps = _MAX_STEPS if max_steps is None else as_size(max_steps, "max_steps", 0)
    if tol is not None and not scalar(tol, "tol", DOUBLE) >= 0:
        raise ValueError(f"tol must not be negative, got {tol}")
    with jax.enable_x64(True):
        model = make_model(loss, intercept, ridge, scale)
        complaint = describe_bad_values(model)
        if complaint and throw:
            raise ValueError(complaint)
        source.open()
        _check_init(init, source)
        if complaint:
            source.faults[:] = Status.BAD_PARAMETER
        rng = generator(key)
        pilot = first_pass(
            rng, source, intercept, sample_size(source, intercept, sketch_size, refine)
        )
        faults = np.where((source.faults == 0) & (pilot.total == 0), Status.NO_DATA, source.faults)
        estimates = {j: _failed(source.width, status) for j, status in enumerate(faults)}
        targets = np.flatnonzero(faults == 0).tolist()
        if targets and pilot.frame is None:
            A, b, weights = as_in_memory(source, pilot)
            options = {"intercept": intercept, "ridge": ridge, "scale": scale, "init": init}
            fit = regression.regress(key, A, b, loss, weights=weights, throw=False, **options)
            fields = jax.device_get(jax.tree.leaves(fit)[: len(Estimate._fields)])
            for j in targets:
                estimates[j] = Estimate(*(v[..., j] if source.target_shape else v for v in fields))
        elif targets:
            passes = max_steps if refine else None
            estimates |= _fit_stream(key, rng, source, model, pilot, targets, init, tol, passes)
    estimate: Estimate = (
        stacked(list(estimates.values()), -1) if source.target_shape else estimates[0]
    )
    report(estimate.status, "stream.regress", throw=throw)
    fitted: tuple = (model.loss, np.asarray(ridge, DOUBLE), model.intercept, source.weighted)
    fitted += len(source.target_shape), source.names, bool(refine) or pilot.frame is None
    return source.deliver(Fit(*estimate, *fitted))


def _check_init(init: Any, source: Source) -> None:
    if init is None:
        return
    if not isinstance(init, Fit):
        raise TypeError(f"init must be an earlier Fit, got {type(init).__name__}")
    check_layout(init, source, "init")


def _failed(width: int, status: int) -> Estimate:
    return _as_estimate((np.full(width, np.nan), np.nan, np.nan, np.nan, 0, 0, int(status)))


def _as_estimate(fields: tuple) -> Estimate:
    return Estimate(*jax.tree.map(np.asarray, fields))


def _fit_stream(
    key: jax.Array,
    rng: np.random.Generator,
    source: Source,
    model: Task,
    pilot: Pilot,
    targets: list[int],
    init: Fit | None,
    tol: Any,
    max_steps: int | None,
) -> dict[int, Estimate]:
    """The estimates by target. With no `max_steps`, they are those of the first sample."""
    frame = pilot.frame
    assert frame is not None
    columns = independent_columns(model, frame)

    def solve(target: int, task: Task, start: Point) -> Answer:
        return jax.device_get(
            fit_sample(key, task, frame, columns, pilot.observations[target], start)
        )

    if max_steps and isinstance(model.loss, L2):
        answers, settled = refine_least_squares(source, model, pilot, targets, max_steps)
    else:
        answers = _first_answers(model, pilot, solve, targets, init, bool(max_steps))
        settled = dict.fromkeys(targets, 0)
        if max_steps is not None:
            usual = 1e-11 if is_kinked(model.loss) else 2e-7 if source.dtype == DOUBLE else 1e-5
            limits = float(usual if tol is None else tol), max_steps
            answers, settled = refine_by_samples(rng, source, model, pilot, solve, answers, *limits)
    finish = functools.partial(_estimate, source, model, pilot)
    return {j: finish(answers[j], settled.get(j, max_steps), j in settled) for j in targets}


def _first_answers(
    model: Task, pilot: Pilot, solve: Any, targets: list[int], init: Fit | None, refined: bool
) -> dict[int, Answer]:
    assert pilot.frame is not None
    task_of, answers = target_tasks(model, pilot.rows, pilot.size), {}
    xs, scales = np.full((len(pilot.total), len(pilot.frame.probes)), np.nan), 0 * pilot.total
    if init is not None:
        xs, scales = (
            standardised(init, pilot.frame.white, model.intercept),
            np.ravel(init.scale).astype(DOUBLE),
        )
    for j in targets:
        given, usable = Point(xs[j][None], scales[j]), np.isfinite(xs[j]).all()
        # The solver ignores a start of NaN, so one program serves all its steps.
        answers[j] = solve(j, task_of(j), given)
        if refined and usable and model.loss.convex:
            scale = scales[j] if has_median(model) and scales[j] > 0 else answers[j].point.scale
            answers[j] = answers[j]._replace(point=Point(given.xs, scale))
    return answers


def _estimate(
    source: Source, model: Task, pilot: Pilot, answer: Answer, steps: Any, settled: bool
) -> Estimate:
    """An answer in the caller's units."""
    assert pilot.frame is not None
    if answer.status >= Status.NONFINITE:
        return _failed(source.width, int(answer.status))
    white, x, status = jax.device_get(pilot.frame.white), answer.point.xs[0], int(answer.status)
    if model.ridge is None and not white.kept.all():
        null, spread = white.basis[:, ~white.kept], pilot.spread * white.gain
        spread = np.where(spread > 1e-6, spread, 1)
        scaled = null[: source.width] * spread[:, None]
        x = x - null @ np.linalg.lstsq(scaled, x[: source.width] * spread)[0]
    coef = x[: source.width] * white.gain
    intercept = x[-1] - white.shift @ coef if model.intercept else 0.0
    size = np.abs(x).sum() + np.abs(white.shift * coef).sum() / 4
    if model.estimates_scale and answer.point.scale <= 2 * np.finfo(source.dtype).eps * size:
        status = status or Status.EXACT_FIT
    scale = 1.0 if model.loss.scale_free else answer.point.scale * (status != Status.EXACT_FIT)
    cost = answer.cost + (0 if model.ridge is None else model.ridge * (coef @ coef) / 2)
    fields = (
        coef,
        intercept,
        scale,
        cost,
        answer.rank,
        steps,
        status if settled else Status.MAX_STEPS,
    )
    return _as_estimate(fields)
