"""`refine=False`: the solution of the sketched problem."""

import jax
import jax.numpy as jnp
from jax import lax

from sketchjax.core.implicit import known_value
from sketchjax.core.products import dot
from sketchjax.linalg.whitening import mean_blur_of, standardise
from sketchjax.losses import traits_of
from sketchjax.operators.dense import Dense
from sketchjax.operators.design import Design
from sketchjax.operators.typical import dominated
from sketchjax.regression.exact import fit_exactly
from sketchjax.regression.reduction import sketch_rows
from sketchjax.regression.search import Options
from sketchjax.regression.sketch_choice import takes_weights
from sketchjax.regression.task import (
    Estimate,
    Start,
    Task,
    filled,
    input_status,
    objective,
    pose,
    usable_rows,
)
from sketchjax.sketches import RowSample, Sketch, uniform_sample
from sketchjax.sketches.sampling.row_sample import draw
from sketchjax.sketches.sampling.samplers import sensitivities
from sketchjax.status import Status


def importance_sample(key: jax.Array, size: int, task: Task) -> RowSample:
    """A sensitivity sample whose weights, like those of any sketch, leave out the task's own."""
    task = lax.stop_gradient(task)
    unmask = not traits_of(task.loss).quadratic
    scores = sensitivities(key, task.matrix, task.b, task.weights, unmask, task.intercept)
    # Rounded to powers of two, the chances stay put when the data moves, as derivatives assume.
    return draw(key, size, jnp.exp2(jnp.round(jnp.log2(scores * len(scores)))))


def fit_sketch(key: jax.Array, task: Task, sketch: Sketch, options: Options) -> Estimate:
    """The optimum of the sketched problem, with its cost on all rows."""
    # Without weights, a bad entry of A shows in that cost, so no pass need look for one.
    status = input_status(task, scan_matrix=task.weights is not None)
    if task.weights is not None:
        if not takes_weights(sketch):
            binary = jnp.all((task.weights == 0) | (task.weights == 1))
            status = jnp.where(binary, status, jnp.maximum(status, int(Status.NEGATIVE_WEIGHTS)))
        task = task.replace(weights=jnp.where(status == 0, task.weights, 0))
    if sketch.sampled_rows is not None:
        small = fit_exactly(key, _sampled(task, sketch), options).flagged(status)
    else:
        small = _fit_mixed_rows(key, task, sketch, options, status == 0).flagged(status)

    fixed, found = lax.stop_gradient((task, small))
    residual = fixed.b - fixed.matrix.times(found.coef) - found.intercept
    residual = residual if task.weights is None else jnp.where(task.weights > 0, residual, 0)
    sound = jnp.isfinite(residual).all() | (small.status >= int(Status.NONFINITE))
    small = small.flagged(jnp.where(sound, small.status, int(Status.NONFINITE)))
    cost = known_value(_true_cost, _cost_of(fixed, residual, found), (task, small))
    return small._replace(objective=cost).flagged(small.status)


def _cost_of(task: Task, residual: jax.Array, estimate: Estimate) -> jax.Array:
    # At an exact fit the cost is the limit s → 0.
    exact = estimate.scale == 0
    scale = jnp.where(exact, 1, estimate.scale)
    return objective(task, jnp.where(exact, 0, residual), estimate.coef, scale)


def _true_cost(at: tuple[Task, Estimate]) -> jax.Array:
    usable = at[1].status < int(Status.NONFINITE)
    task, estimate = at[0].harmless(usable), filled(usable, at[1], 1)
    design = task.design().replace(live=usable_rows(task))
    x = design.from_coefficients(estimate.coef, estimate.intercept)
    return _cost_of(task, pose(task, design).residual(x), estimate)


def _sampled(task: Task, sample: Sketch) -> Task:
    """The sampled rows, as they are."""
    rows, weights = sample.sampled_rows, sample.weights.astype(task.b.dtype)
    assert rows is not None
    weights = weights if task.weights is None else weights * task.weights[rows]
    return task.replace(matrix=Dense(task.matrix.take(rows)), b=task.b[rows], weights=weights)


def _fit_mixed_rows(
    key: jax.Array, task: Task, sketch: Sketch, options: Options, valid: jax.Array
) -> Estimate:
    """For a sketch that adds rows up. A sample gives the columns' units and the scale."""
    count, unknowns = task.shape
    size = min(max(sketch.shape[0], 40 * unknowns), count)
    pilot = _sampled(task, _pilot_sample(key, size, task))
    found = standardise(*lax.stop_gradient((pilot.design(), pilot.weights)))[0]
    shift, gain = (jnp.where(jnp.isfinite(v), v, 1) for v in (found.shift, found.gain))
    design = task.design().replace(shift=shift, gain=gain)
    rows, targets, weights = sketch_rows(sketch, design, pose(task, design).b, task.weights)
    if task.intercept:
        rows, design = _centred(rows, design)
    ridge = (
        None if task.ridge is None else jnp.pad(task.ridge * gain * gain, (0, int(task.intercept)))
    )
    targets = jnp.where(valid, targets, jnp.nan)
    mixed = Task(rows, targets, weights, task.loss, ridge, task.scale, intercept=False)

    start = options.start
    if start is not None:
        x = design.from_coefficients(start.coef, start.intercept)
        options = options.replace(start=Start(x, jnp.zeros_like(start.intercept), start.scale))
    if task.estimates_scale:
        first = fit_exactly(key, pilot, Options(start=start, rotate=options.rotate))
        # Where most of the sample fits exactly, the limit s → 0 stands in as a tiny scale.
        size_of_fit = jnp.abs(design.from_coefficients(first.coef, first.intercept)).sum()
        tiny = jnp.finfo(gain.dtype).eps ** 0.75 * lax.stop_gradient(size_of_fit)
        scale = jnp.where(first.scale > 0, first.scale, jnp.where(tiny > 0, tiny, 1e-12))
        small = fit_exactly(key, mixed.replace(scale=scale), options)
        worse = jnp.maximum(first.status, small.status)
        small = small._replace(scale=first.scale, status=worse).flagged(worse)
    else:
        small = fit_exactly(key, mixed, options)
    coef, intercept = design.to_coefficients(small.coef)
    return small._replace(coef=coef, intercept=intercept)


def _centred(rows: Dense, design: Design) -> tuple[Dense, Design]:
    """The sketched columns, made orthogonal to the sketched ones as centred columns would be.

    The small problem takes the ones for just another column. So it would neither leave them out of
    the least norm, nor know that a column is constant up to its rounding.
    """
    columns, ones = lax.stop_gradient((rows.values[:, :-1], rows.values[:, -1]))
    sizes = jnp.abs(columns).max(0)
    constant = sizes <= mean_blur_of(design.shift * design.gain) * jnp.abs(ones).max()
    # A huge entry would carry the mean away.
    means = dot(ones, columns) / dot(ones, ones)
    means = jnp.where(
        constant | dominated(jnp.abs(columns) / sizes) | ~jnp.isfinite(means), 0, means
    )
    change = jnp.where(constant, columns, 0) + rows.values[:, -1:] * means
    shift = design.shift + means / design.gain
    return Dense(rows.values.at[:, :-1].add(-change)), design.replace(shift=shift)


def _pilot_sample(key: jax.Array, size: int, task: Task) -> RowSample:
    """The uniform sample that an oblivious pass keeps, among the rows that count."""
    if task.weights is None:
        return uniform_sample(key, size, task.shape[0])
    return draw(key, size, (task.weights > 0).astype(task.b.dtype))
