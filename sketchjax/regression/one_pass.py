"""`refine=False`: the solution of the sketched problem."""

import jax
import jax.numpy as jnp
from jax import lax

from sketchjax.linalg.dense import Dense
from sketchjax.linalg.design import Design
from sketchjax.linalg.whitening import raw_design, standardise
from sketchjax.regression.exact import fit_exactly
from sketchjax.regression.reduction import sketch_rows
from sketchjax.regression.search import Options, Start
from sketchjax.regression.sketch_choice import inflates_cost
from sketchjax.regression.task import Estimate, Task, input_status, pose
from sketchjax.sketches import (
    RowSample,
    Sketch,
    sensitivity_sample,
    uniform_sample,
)
from sketchjax.sketches.row_sample import draw
from sketchjax.status import Status


def importance_sample(key: jax.Array, size: int, task: Task) -> RowSample:
    """A sensitivity sample whose weights, like those of any sketch, leave out the task's own."""
    task = lax.stop_gradient(task)
    sample = sensitivity_sample(
        key, size, task.matrix, task.b, task.loss, weights=task.weights, intercept=task.intercept
    )
    if task.weights is None:
        return sample
    own = task.weights[sample.indices]
    return RowSample(sample.indices, jnp.where(own > 0, sample.weights / own, 0), task.shape[0])


def fit_sketch(key: jax.Array, task: Task, sketch: Sketch, options: Options) -> Estimate:
    """The optimum of the sketched problem."""
    count, unknowns = task.shape
    sampled = isinstance(sketch, RowSample)
    # An oblivious sketch carries any bad value into the small problem, so it reads A only once.
    status = input_status(task, scan_matrix=sampled or task.weights is not None)
    if task.weights is not None:
        if inflates_cost(sketch):
            binary = jnp.all((task.weights == 0) | (task.weights == 1))
            status = jnp.where(binary, status, jnp.maximum(status, int(Status.NEGATIVE_WEIGHTS)))
        task = task.replace(weights=jnp.where(status == 0, task.weights, 0))
    size = min(max(sketch.shape[0], 40 * unknowns), count)
    pilot = sketch if isinstance(sketch, RowSample) else _pilot_sample(key, size, task)
    design = _standardised_on(lax.stop_gradient(task), pilot, task.design())
    b = pose(task, design).b

    def small_task(sketch: Sketch, scale: jax.Array | None) -> Task:
        rows, targets, weights = sketch_rows(sketch, design, b, task.weights)
        ridge = task.ridge
        if ridge is not None:
            ridge = jnp.pad(ridge * design.gain * design.gain, (0, int(task.intercept)))
        targets = jnp.where(status == 0, targets, jnp.nan)
        return Task(rows, targets, weights, task.loss, ridge, scale, intercept=False)

    if options.start is not None:
        coef, intercept, scale = options.start
        x = design.from_coefficients(coef, intercept)
        options = options.replace(start=Start(x, jnp.zeros_like(intercept), scale))
    if sampled or not task.estimates_scale:
        small = fit_exactly(key, small_task(sketch, task.scale), options)
    else:
        first = fit_exactly(key, small_task(pilot, None), Options(start=options.start))
        # Where most of the sample fits exactly, the limit s → 0 stands in as a tiny scale.
        tiny = jnp.finfo(b.dtype).eps ** 0.75 * lax.stop_gradient(jnp.abs(first.coef).sum())
        scale = jnp.where(first.scale > 0, first.scale, jnp.where(tiny > 0, tiny, 1e-12))
        small = fit_exactly(key, small_task(sketch, scale), options)
        worse = jnp.maximum(first.status, small.status)
        small = small._replace(scale=first.scale, status=worse).flagged(worse)
    coef, intercept = design.to_coefficients(small.coef)
    return small._replace(coef=coef, intercept=intercept).flagged(status)


def _pilot_sample(key: jax.Array, size: int, task: Task) -> RowSample:
    """The uniform sample that an oblivious pass keeps, among the rows that count."""
    if task.weights is None:
        return uniform_sample(key, size, task.shape[0])
    return draw(key, size, (task.weights > 0).astype(task.b.dtype))


def _standardised_on(task: Task, sample: RowSample, design: Design) -> Design:
    """`design` with the shift and gain of the sampled rows."""
    weights = jnp.ones(sample.shape[0], task.b.dtype)
    weights = weights if task.weights is None else task.weights[sample.indices]
    rows = raw_design(Dense(task.matrix.take(sample.indices)), weights > 0, task.intercept)
    found = standardise(rows, weights)[0]
    shift = jnp.where(jnp.isfinite(found.shift), found.shift, 0)
    return design.replace(shift=shift, gain=jnp.where(jnp.isfinite(found.gain), found.gain, 1))
