"""Finds the optimum of one task: whiten, start from a sketch, refine. None of it has gradients."""

import dataclasses
import functools
from typing import Any, Literal, NamedTuple, Self

import jax
import jax.numpy as jnp
import optax

from sketchjax.core.products import row_sums
from sketchjax.core.tracing import pytree, select, static, when
from sketchjax.linalg.whitening import Whitening, blur_of, whiten
from sketchjax.losses import traits_of
from sketchjax.operators.dense import Dense
from sketchjax.operators.dense_design import formed
from sketchjax.regression.coordinates import Coordinates
from sketchjax.regression.loss_forms import RoundedCheck, is_linear_program, quantile_level
from sketchjax.regression.optimality import gross_error, hides_rank, is_stationary
from sketchjax.regression.problem import Problem, positive_or
from sketchjax.regression.reduction import sketched
from sketchjax.regression.rotation import Rotation, can_rotate, with_even_rows
from sketchjax.regression.scale import (
    S_LOSS,
    FixedScale,
    MedianScale,
    PowerScale,
    ScaleRule,
    estimated_scale,
    median_share,
)
from sketchjax.regression.solvers.continuation import raise_power, sharpen_kinks, with_power_up_to
from sketchjax.regression.solvers.descent import Limits, Solution, descend
from sketchjax.regression.solvers.first_order import optimise
from sketchjax.regression.solvers.quantile import band_size, solve_exactly
from sketchjax.regression.solvers.reweighting import Guess, rough_fit
from sketchjax.regression.starts.gross_rows import tamed_weights
from sketchjax.regression.starts.s_search import s_start
from sketchjax.regression.task import (
    Start,
    Task,
    coordinates_for,
    input_status,
    objective,
    pose,
    row_count,
)
from sketchjax.sketches import Sketch, uniform_sample
from sketchjax.status import Status

_SAMPLE_ROWS_PER_COLUMN = 120
_SMALLEST_SAMPLE = 2000
_SAMPLE_CURVATURE_FLOOR = 1e-3
# Up to this many entries a step is so cheap that the default tolerance is tighter.
_SMALL_PROBLEM = 1 << 20
# Two costs within this factor are a tie.
_TIE = 1.01
# A huge row is fitted as well as it can be if it is missed by this many roundings of its target.
_TARGET_ROUNDINGS = 256


@pytree
class Options:
    """How to solve. None leaves the choice to the library."""

    sketch: Sketch | None = None
    start: Start | None = None
    tol: jax.Array | None = None
    max_steps: jax.Array | None = None
    solver: optax.GradientTransformation | None = static(default=None)
    #: When to rotate the columns, if the rows are uneven. "later" leaves it to a second call.
    rotate: Literal["never", "later", "if small", "now"] = static(default="never")

    def replace(self, **changes: Any) -> Self:
        return dataclasses.replace(self, **changes)

    def limits(self, tol: float, max_steps: int) -> Limits:
        """The caller's limits, or these defaults."""
        return Limits(
            tol if self.tol is None else self.tol,
            max_steps if self.max_steps is None else self.max_steps,
        )


class Found(NamedTuple):
    """The optimum in standardised columns, and what its derivative needs."""

    shift: jax.Array
    coordinates: Coordinates
    spread: jax.Array  # the scale that the coordinates were chosen for
    x: jax.Array
    scale: jax.Array
    exact: jax.Array
    objective: jax.Array
    rank: jax.Array
    steps: jax.Array
    status: jax.Array
    rotation: Rotation | None  # the columns are those that it gives
    residual: jax.Array | None = None  # kept where a pass over A is costly
    s_estimate: jax.Array | None = None  # the x that sets an MM-estimate's scale
    dual: jax.Array | None = None  # of a linear program
    active: jax.Array | None = None
    unique: jax.Array | None = None


class _Attempt(NamedTuple):
    """A fit, with what it takes to compare it with one in other columns."""

    found: Found
    coef: jax.Array
    residual: jax.Array


def search(key: jax.Array, task: Task, options: Options) -> Found:
    """The optimum of `task`."""
    wanted = options.rotate == "now" or (options.rotate == "if small" and task.design().is_small)
    if wanted and can_rotate(task):
        return _search_evenly(key, task, options)
    (found, _, residual), white = _search(key, task, options)
    if not task.loss.convex or task.matrix.shape[1] < 2:
        # Such a loss rejects huge rows.
        return found
    # A suspicion is enough to call for a second fit, but not to refuse this one.
    evidence = None if options.rotate == "later" and can_rotate(task) else (task.b, residual)
    hidden = hides_rank(task.design(), task.weights, white, evidence)
    hidden &= found.status <= int(Status.NONFINITE)
    return found._replace(status=jnp.where(hidden, int(Status.UNEVEN_ROWS), found.status))


def _search_evenly(key: jax.Array, task: Task, options: Options) -> Found:
    """`search` for a dense task, in rotated columns if its rows are uneven and that helps."""

    def attempt(rotation: Rotation) -> tuple[_Attempt, jax.Array]:
        rotated = task.replace(matrix=Dense(rotation.rows))
        started = options.replace(start=rotation.of_start(options.start))
        (found, coef, residual), white = _search(key, rotated, started)
        residual += rotation.lost_in_rounding(task, coef)
        uneven = hides_rank(rotated.design(), task.weights, white)
        return _Attempt(found, rotation.in_columns(coef), residual), uneven

    def is_better(new: _Attempt, old: _Attempt) -> jax.Array:
        tried = old.found.rank > 0
        return when(tried, lambda _: _rotation_helps(task, new, old), ~tried)

    rotation, best = with_even_rows(task, attempt, is_better)
    return best.found._replace(rotation=rotation)


def _rotation_helps(task: Task, new: _Attempt, old: _Attempt) -> jax.Array:
    """Whether the rotated fit is the better one, by their costs in the caller's columns.

    Rounding makes any fit miss a huge row, so misses within a share of a target do not count.
    """
    scale, eps = jnp.fmax(new.found.scale, old.found.scale), jnp.finfo(task.b.dtype).eps
    targets = jnp.abs(task.b - task.intercept * new.found.x[-1])
    shares = jnp.array([eps**0.5, _TARGET_ROUNDINGS * eps], scale.dtype)[:, None]
    allowed = shares * targets + blur_of(task.b)

    def costs(fit: _Attempt) -> jax.Array:
        misses = jnp.where(jnp.abs(fit.residual) <= allowed, 0, fit.residual)
        return jax.vmap(lambda r: objective(task, r, fit.coef, scale))(misses)

    (lenient, strict), before = costs(new), costs(old)
    # The rotated fit has more digits, so it wins a strict tie, unless it has failed to converge.
    sound = new.found.status <= jnp.maximum(old.found.status, int(Status.EXACT_FIT))
    return (_TIE * lenient <= before[0]) | (sound & ~(strict > _TIE * before[1]))


def _search(key: jax.Array, task: Task, options: Options) -> tuple[_Attempt, Whitening]:
    """The optimum in the directions that the whitening keeps."""
    # Without weights, a bad entry of A spoils the result, so no pass need look for one.
    status = input_status(task, scan_matrix=task.weights is not None)
    if options.tol is not None:
        status = jnp.where(options.tol >= 0, status, int(Status.BAD_PARAMETER))
    valid = status == int(Status.CONVERGED)
    quadratic = traits_of(task.loss).quadratic
    tamed = tamed_weights(task)
    raw = formed(task.design().precentred())
    # Sixteen digits take more passes than an exact Gram matrix costs. Seven do not.
    white = whiten(raw, tamed, thorough=quadratic and task.b.dtype == jnp.float64)
    b = task.b if raw.live is None else jnp.where(raw.live, task.b, 0)
    shares = 1 / task.total if task.weights is None else task.weights / task.total
    spread = positive_or((jnp.abs(b) * shares).sum(), 1)
    frame = coordinates_for(task, white, spread)
    design = raw.replace(shift=white.shift, gain=frame.gain, precise=quadratic)
    problem, basis, rank = pose(task, design), frame.basis, white.kept.sum(dtype=jnp.int32)
    estimated = scale_rule(task, problem, rank, frame.freedom)

    x, scale = jnp.zeros_like(basis[0]), spread
    if options.start is not None:
        given = design.from_coefficients(options.start.coef, options.start.intercept)
        # Whatever lies in the null space would stay there.
        given = frame.least_norm(given)
        x = jnp.where(jnp.isfinite(given).all(), given, x)
        scale = scale if task.loss.scale_free else positive_or(options.start.scale, scale)

    # A start of NaN ends every loop at once.
    guess = Guess(jnp.where(valid, x, jnp.nan), scale, jnp.ones_like(scale))
    extras: dict[str, jax.Array] = {}
    if is_linear_program(task.loss):
        share = median_share(row_count(task.weights, len(b), b.dtype), rank, frame.freedom)
        solution, extras = _solve_kinked(key, problem, basis, share, guess, options)
    elif task.loss.convex:
        rule = estimated if task.estimates_scale else _convex_rule(task, spread)
        guess = _sketched_start(key, problem, basis, rule, guess, options) or guess
        solution = _finish(problem, basis, rule, guess, options)
    else:
        # A failed or missing earlier fit leaves no start that could be trusted.
        search_start = functools.partial(s_start, key, problem, tamed, basis, estimated)
        if options.start is None:
            guess = search_start()
        else:
            guess = when(~jnp.isfinite(options.start.coef).all(), lambda _: search_start(), guess)
        solution, extras = _solve_redescending(task, problem, basis, estimated, guess, options)

    evaluated = solution.x if solution.last_step is None else solution.x - solution.last_step
    coef = design.to_coefficients(evaluated)[0]
    cost = objective(task, solution.residual, coef, solution.scale)
    exact = solution.exact & task.estimates_scale
    outcome = jnp.where(exact, jnp.int32(Status.EXACT_FIT), jnp.int32(Status.CONVERGED))
    optimal = solution.converged & is_stationary(solution.imbalance, white)
    outcome = jnp.where(optimal, outcome, int(Status.MAX_STEPS))
    finite = jnp.isfinite(row_sums(solution.x)) & ~jnp.isnan(cost)
    outcome = jnp.where(finite, outcome, int(Status.NONFINITE))
    status = jnp.where(valid, outcome, status)
    if design.blocks > 1 and task.weights is None:
        extras["residual"] = solution.residual
    found = Found(
        white.shift, frame, spread, solution.x, solution.scale, exact, cost, rank,
        solution.steps, status, None, **extras,
    )  # fmt: skip
    return _Attempt(found, coef, solution.residual), white


def _convex_rule(task: Task, spread: jax.Array) -> ScaleRule:
    traits = traits_of(task.loss)
    if traits.power is not None:
        width = jnp.finfo(spread.dtype).eps ** 0.65
        return PowerScale(jnp.where(traits.power < 2, width, 1).astype(spread.dtype))
    if traits.check is not None:
        return FixedScale(traits.check.width)
    if task.loss.scale_free:
        return FixedScale(spread if traits.quadratic else jnp.ones_like(spread))
    assert task.scale is not None
    return FixedScale(task.scale)


def scale_rule(task: Task, problem: Problem, rank: jax.Array, freedom: jax.Array) -> ScaleRule:
    """The rule for a scale that is estimated."""
    count = row_count(task.weights, len(task.b), task.b.dtype)
    return estimated_scale(problem, count, rank, freedom)


def _sketched_start(
    key: jax.Array,
    problem: Problem,
    basis: jax.Array,
    rule: ScaleRule,
    guess: Guess,
    options: Options,
) -> Guess | None:
    """A rough solution of the small problem, or None where that would save nothing."""
    sketch, (count, width) = options.sketch, problem.design.shape
    if sketch is None:
        size = max(_SAMPLE_ROWS_PER_COLUMN * width, _SMALLEST_SAMPLE)
        useful = problem.design.has_cheap_rows and not problem.quadratic
        if not useful or options.start is not None or count < 10 * size:
            return None
        sketch = uniform_sample(key, size, count)
    small = sketched(problem, sketch)
    if options.solver is not None:
        x, scale, *_ = optimise(options.solver, small, basis, rule, guess, Limits(1e-3, 2000))
        found = Guess(x, scale, guess.step_size)
    elif problem.degree is None:
        found = rough_fit(small, basis, rule, guess)
    else:
        # Plain reweighting is slow or diverges for powers and quantiles.
        limits = Limits(3e-3, 30)
        small = small if traits_of(small.loss).power is None else with_power_up_to(2, small)
        x, scale, *_ = descend(small, basis, rule, guess, limits, floor=_SAMPLE_CURVATURE_FLOOR)
        found = Guess(x, scale, guess.step_size)
    return select(jnp.isfinite(row_sums(found.x)) & (found.scale > 0), found, guess)


def _finish(
    problem: Problem,
    basis: jax.Array,
    rule: ScaleRule,
    guess: Guess,
    options: Options,
) -> Solution:
    """The last stage on all rows. An optimiser with no sketch is here to solve this problem."""
    eps, (count, width) = problem.eps, problem.design.shape
    if options.solver is not None and options.sketch is None:
        limits = options.limits(eps**0.4, 20_000)
        return optimise(options.solver, problem, basis, rule, guess, limits)
    tol = max(1e-12 if count * width <= _SMALL_PROBLEM else 2e-8, 8 * eps)
    limits = options.limits(0.0 if problem.quadratic else tol, 500)
    traits = traits_of(problem.loss)
    solve = sharpen_kinks if traits.kinked else descend if traits.power is None else raise_power
    return solve(problem, basis, rule, guess, limits)


def _solve_kinked(
    key: jax.Array,
    problem: Problem,
    basis: jax.Array,
    share: jax.Array,
    guess: Guess,
    options: Options,
) -> tuple[Solution, dict[str, jax.Array]]:
    count, width = problem.design.shape
    tau = quantile_level(problem.loss)
    rounded = problem.replace(loss=RoundedCheck(tau))
    # The rounding spans enough rows for a Hessian, and far fewer than the linear program keeps.
    band = band_size(problem.design)
    factor = min(max(20 * width / count, 0.1), 0.3) if band is None else band / count / 2
    rule: ScaleRule = MedianScale(factor, share)
    start = _sketched_start(key, rounded, basis, MedianScale(0.25), guess, options)
    if start is not None:
        guess = start._replace(scale=start.scale * (factor / 0.25))
        # A row sample has measured the residuals. Other sketches mix them.
        rule = FixedScale(guess.scale) if options.sketch is None else rule
    limits = Limits(0.1 / count**0.5, 50)
    if options.solver is not None and options.sketch is None:
        smooth = optimise(options.solver, rounded, basis, rule, guess, Limits(limits.tol, 5000))
    else:
        smooth = descend(rounded, basis, rule, guess, limits)
    # Where the smooth fit has overflowed, the linear program starts afresh.
    broken = ~jnp.isfinite(row_sums(smooth.x))
    smooth = smooth._replace(
        x=jnp.where(broken, 0 * guess.x, smooth.x),
        scale=jnp.where(broken, guess.scale, smooth.scale),
    )
    limits = options.limits(problem.eps / 100, 200)
    vertex = solve_exactly(key, problem, basis, share, smooth, limits)
    steps = smooth.steps + vertex.steps
    residual = problem.residual(vertex.x)
    outcome = (
        steps,
        vertex.converged,
        smooth.exact,
        jnp.abs(vertex.gradient) / gross_error(problem.eps),
    )
    solution = Solution(vertex.x, smooth.scale, residual, *outcome)
    return solution, {"dual": vertex.dual, "active": vertex.active, "unique": vertex.unique}


def _solve_redescending(
    task: Task, problem: Problem, basis: jax.Array, rule: ScaleRule, guess: Guess, options: Options
) -> tuple[Solution, dict[str, jax.Array]]:
    """The MM-estimate: an S-estimate gives the start and the scale."""
    if task.scale is not None:
        return _finish(problem, basis, FixedScale(task.scale), guess, options), {}
    robust = _finish(problem.replace(loss=S_LOSS), basis, rule, guess, options.replace(solver=None))
    guess = Guess(robust.x, robust.scale, guess.step_size)
    final = _finish(problem, basis, FixedScale(robust.scale), guess, options)
    solution = final._replace(
        steps=robust.steps + final.steps,
        converged=robust.converged & final.converged,
        exact=robust.exact,
    )
    return solution, {"s_estimate": robust.x}
