"""`refine=False`: the solution of the sketched problem."""

import jax
import jax.numpy as jnp
from jax import lax

from sketchjax.core.implicit import known_value
from sketchjax.core.products import dot
from sketchjax.core.tracing import filled
from sketchjax.linalg.rank import mean_blur_of
from sketchjax.linalg.whitening import standardise
from sketchjax.losses import traits_of
from sketchjax.operators.dense import Dense
from sketchjax.operators.design import Design
from sketchjax.operators.typical import dominated
from sketchjax.regression.exact import fit_exactly
from sketchjax.regression.fit import Estimate, Start
from sketchjax.regression.problem import RegressionProblem
from sketchjax.regression.reduction import sketch_rows
from sketchjax.regression.search import Options
from sketchjax.regression.sketch_choice import takes_weights
from sketchjax.sketches import RowSample, Sketch, uniform_sample
from sketchjax.sketches.sampling.row_sample import draw
from sketchjax.sketches.sampling.samplers import sensitivities
from sketchjax.status import Status


def importance_sample(key: jax.Array, size: int, problem: RegressionProblem) -> RowSample:
    """A sensitivity sample whose weights, like those of any sketch, leave out the problem's own."""
    problem = lax.stop_gradient(problem)
    unmask = not traits_of(problem.loss).quadratic
    scores = sensitivities(
        key, problem.matrix, problem.b, problem.weights, unmask, problem.intercept
    )
    # Rounded to powers of two, the chances stay put when the data moves, as derivatives assume.
    return draw(key, size, jnp.exp2(jnp.round(jnp.log2(scores * len(scores)))))


def fit_sketch(
    key: jax.Array, problem: RegressionProblem, sketch: Sketch, options: Options
) -> Estimate:
    """The optimum of the sketched problem, with its cost on all rows."""
    # Without weights, a bad entry of A shows in that cost, so no pass need look for one.
    status = problem.input_status(scan_matrix=problem.weights is not None)
    if problem.weights is not None:
        if not takes_weights(sketch):
            binary = jnp.all((problem.weights == 0) | (problem.weights == 1))
            status = jnp.where(binary, status, jnp.maximum(status, int(Status.NEGATIVE_WEIGHTS)))
        problem = problem.replace(weights=jnp.where(status == 0, problem.weights, 0))
    if sketch.sampled_rows is not None:
        small = fit_exactly(key, _sampled(problem, sketch), options).flagged(status)
    else:
        small = _fit_mixed_rows(key, problem, sketch, options, status == 0).flagged(status)

    fixed, found = lax.stop_gradient((problem, small))
    residual = fixed.b - fixed.matrix.times(found.coef) - found.intercept
    residual = residual if problem.weights is None else jnp.where(problem.weights > 0, residual, 0)
    sound = jnp.isfinite(residual).all() | (small.status >= int(Status.NONFINITE))
    small = small.flagged(jnp.where(sound, small.status, int(Status.NONFINITE)))
    cost = known_value(_true_cost, _cost_of(fixed, residual, found), (problem, small))
    return small._replace(objective=cost).flagged(small.status)


def _cost_of(problem: RegressionProblem, residual: jax.Array, estimate: Estimate) -> jax.Array:
    # At an exact fit the cost is the limit s → 0.
    exact = estimate.scale == 0
    scale = jnp.where(exact, 1, estimate.scale)
    return problem.objective(jnp.where(exact, 0, residual), estimate.coef, scale)


def _true_cost(at: tuple[RegressionProblem, Estimate]) -> jax.Array:
    usable = at[1].status < int(Status.NONFINITE)
    problem, estimate = at[0].harmless(usable), filled(usable, at[1], 1)
    design = problem.design.replace(live=problem.usable_rows())
    x = design.from_coefficients(estimate.coef, estimate.intercept)
    return _cost_of(problem, problem.standardised(design).residual(x), estimate)


def _sampled(problem: RegressionProblem, sample: Sketch) -> RegressionProblem:
    """The sampled rows, as they are."""
    rows, weights = sample.sampled_rows, sample.weights.astype(problem.b.dtype)
    assert rows is not None
    weights = weights if problem.weights is None else weights * problem.weights[rows]
    return problem.replace(
        matrix=Dense(problem.matrix.take(rows)), b=problem.b[rows], weights=weights
    )


def _fit_mixed_rows(
    key: jax.Array, problem: RegressionProblem, sketch: Sketch, options: Options, valid: jax.Array
) -> Estimate:
    """For a sketch that adds rows up. A sample gives the columns' units and the scale."""
    count, unknowns = problem.shape
    size = min(max(sketch.shape[0], 40 * unknowns), count)
    pilot = _sampled(problem, _pilot_sample(key, size, problem))
    found = standardise(*lax.stop_gradient((pilot.design, pilot.weights)))[0]
    shift, gain = (jnp.where(jnp.isfinite(v), v, 1) for v in (found.shift, found.gain))
    design = problem.design.replace(shift=shift, gain=gain)
    rows, targets, weights = sketch_rows(
        sketch, design, problem.standardised(design).b, problem.weights
    )
    if problem.intercept:
        rows, design = _centred(rows, design)
    mixed = problem.replace(
        matrix=Dense(rows),
        b=jnp.where(valid, targets, jnp.nan),
        weights=weights,
        penalty=problem.penalty and problem.penalty.in_columns(gain, problem.intercept),
        intercept=False,
    )

    start = options.start
    if start is not None:
        x = design.from_coefficients(start.coef, start.intercept)
        options = options.replace(start=Start(x, jnp.zeros_like(start.intercept), start.scale))
    if problem.estimates_scale:
        first = fit_exactly(key, pilot, Options(start=start, effort=options.effort))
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


def _centred(rows: jax.Array, design: Design) -> tuple[jax.Array, Design]:
    """The sketched columns, made orthogonal to the sketched ones as centred columns would be.

    The small problem takes the ones for just another column. So it would neither leave them out of
    the least norm, nor know that a column is constant up to its rounding.
    """
    columns, ones = lax.stop_gradient((rows[:, :-1], rows[:, -1]))
    sizes = jnp.abs(columns).max(0)
    constant = sizes <= mean_blur_of(design.shift * design.gain) * jnp.abs(ones).max()
    # A huge entry would carry the mean away.
    means = dot(ones, columns) / dot(ones, ones)
    means = jnp.where(
        constant | dominated(jnp.abs(columns) / sizes) | ~jnp.isfinite(means), 0, means
    )
    change = jnp.where(constant, columns, 0) + rows[:, -1:] * means
    shift = design.shift + means / design.gain
    return rows.at[:, :-1].add(-change), design.replace(shift=shift)


def _pilot_sample(key: jax.Array, size: int, problem: RegressionProblem) -> RowSample:
    """The uniform sample that an oblivious pass keeps, among the rows that count."""
    if problem.weights is None:
        return uniform_sample(key, size, problem.shape[0])
    return draw(key, size, (problem.weights > 0).astype(problem.b.dtype))
