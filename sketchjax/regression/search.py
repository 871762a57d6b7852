"""Finds the optimum of one task: whiten, start from a sketch, refine. None of it has gradients."""

import dataclasses
import functools
import math
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

from sketchjax.linalg.dense import dot, row_sums
from sketchjax.linalg.dense_design import DenseDesign
from sketchjax.linalg.formed_design import formed
from sketchjax.linalg.whitening import Whitening, in_basis, inverse_root, whiten
from sketchjax.regression.descent import Limits, Solution, descend
from sketchjax.regression.first_order import optimise
from sketchjax.regression.gross_rows import tamed_weights
from sketchjax.regression.loss_forms import (
    RoundedCheck,
    RoundedKinks,
    is_linear_program,
    kink_width,
    quantile_level,
    traits_of,
)
from sketchjax.regression.problem import Problem, positive_or
from sketchjax.regression.quantile import band_size, solve_exactly
from sketchjax.regression.reduction import sketched
from sketchjax.regression.rough_fit import Guess, rough_fit
from sketchjax.regression.s_search import s_start
from sketchjax.regression.scale import (
    S_LOSS,
    FixedScale,
    MedianScale,
    PowerScale,
    ScaleRule,
    SScale,
)
from sketchjax.regression.task import Task, input_status, objective, pose, row_count
from sketchjax.sketches import Sketch, uniform_sample
from sketchjax.status import Status
from sketchjax.tracing import pytree, select, static, when

_SAMPLE_ROWS_PER_COLUMN = 120
_SMALLEST_SAMPLE = 2000
_SAMPLE_CURVATURE_FLOOR = 1e-3
# Up to this many entries a step is so cheap that the default tolerance is tighter.
_SMALL_PROBLEM = 1 << 20
# Each stage rounds a kink over this share of the last width.
_SHARPENING = 0.2


class Start(NamedTuple):
    """An earlier fit."""

    coef: jax.Array
    intercept: jax.Array
    scale: jax.Array


@pytree
class Options:
    """How to solve. None leaves the choice to the library."""

    sketch: Sketch | None = None
    start: Start | None = None
    tol: jax.Array | None = None
    max_steps: jax.Array | None = None
    solver: optax.GradientTransformation | None = static(default=None)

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
    gain: jax.Array
    basis: jax.Array
    null: jax.Array  # orthonormal or zero columns: the directions that nothing determines
    x: jax.Array
    scale: jax.Array
    exact: jax.Array
    objective: jax.Array
    rank: jax.Array
    steps: jax.Array
    status: jax.Array
    residual: jax.Array | None = None  # kept where a pass over A is costly
    s_estimate: jax.Array | None = None  # the x that sets an MM-estimate's scale
    dual: jax.Array | None = None  # of a linear program
    active: jax.Array | None = None


def search(key: jax.Array, task: Task, options: Options) -> Found:
    """The optimum of `task`."""
    # Without weights, a bad entry of A spoils the result, so no pass need look for one.
    status = input_status(task, scan_matrix=task.weights is not None)
    if options.tol is not None:
        status = jnp.where(options.tol >= 0, status, int(Status.BAD_PARAMETER))
    valid = status == int(Status.CONVERGED)
    quadratic = traits_of(task.loss).quadratic
    # Sixteen digits take more passes than an exact Gram matrix costs. Seven do not.
    thorough = quadratic and task.b.dtype == jnp.float64
    tamed = tamed_weights(task)
    raw = formed(task.design())
    white = whiten(raw, tamed, thorough=thorough)
    design = raw.replace(shift=white.shift, gain=white.gain, precise=quadratic)
    problem = pose(task, design)
    spread = positive_or(problem.mean(jnp.abs(problem.b)), 1)
    basis = solver_basis(problem, white.basis, white.kept, spread)
    rank, null = white.kept.sum(dtype=jnp.int32), free_directions(problem, white)

    x, scale = jnp.zeros_like(basis[0]), spread
    if options.start is not None:
        given = design.from_coefficients(options.start.coef, options.start.intercept)
        # Whatever lies in the null space would stay there.
        given -= dot(null, dot(given, null))
        x = jnp.where(jnp.isfinite(given).all(), given, x)
        scale = scale if task.loss.scale_free else positive_or(options.start.scale, scale)

    # A start of NaN ends every loop at once.
    guess = Guess(jnp.where(valid, x, jnp.nan), scale, jnp.ones_like(scale))
    extras: dict[str, jax.Array] = {}
    if is_linear_program(task.loss):
        solution, extras = _solve_kinked(key, problem, basis, guess, options)
    elif task.loss.convex:
        rule = _convex_rule(task, spread)
        guess = _sketched_start(key, problem, basis, rule, guess, options) or guess
        solution = _finish(problem, basis, rule, guess, options)
    else:
        scale_rule = s_rule(task, rank)
        # A failed or missing earlier fit leaves no start that could be trusted.
        search_start = functools.partial(s_start, key, problem, tamed, basis, scale_rule)
        if options.start is None:
            guess = search_start()
        else:
            guess = when(~jnp.isfinite(options.start.coef).all(), lambda _: search_start(), guess)
        solution, extras = _solve_redescending(task, problem, basis, scale_rule, guess, options)

    evaluated = solution.x if solution.last_step is None else solution.x - solution.last_step
    coef = design.to_coefficients(evaluated)[0]
    cost = objective(task, solution.residual, coef, solution.scale)
    exact = solution.exact & task.estimates_scale
    outcome = jnp.where(exact, jnp.int32(Status.EXACT_FIT), jnp.int32(Status.CONVERGED))
    outcome = jnp.where(solution.converged, outcome, int(Status.MAX_STEPS))
    finite = jnp.isfinite(row_sums(solution.x)) & ~jnp.isnan(cost)
    status = jnp.where(valid, jnp.where(finite, outcome, int(Status.NONFINITE)), status)
    if design.blocks > 1 and task.weights is None:
        extras["residual"] = solution.residual
    return Found(
        white.shift, white.gain, basis, null, solution.x, solution.scale, exact, cost, rank,
        solution.steps, status, **extras,
    )  # fmt: skip


def free_directions(problem: Problem, white: Whitening) -> jax.Array:
    """Columns that span the directions in which neither the data nor a ridge holds x."""
    free = ~white.kept if problem.penalty is None else ~white.kept & ~(problem.penalty > 0).any()
    return white.basis * free


def solver_basis(
    problem: Problem, basis: jax.Array, kept: jax.Array, scale: jax.Array
) -> jax.Array:
    """Whitens the data and the penalty together. Without a penalty, the null space drops out."""
    stiffness = problem.stiffness(scale)
    if stiffness is None:
        return basis * kept
    basis *= kept | (stiffness > 0).any()
    return dot(basis, inverse_root(jnp.diag(kept.astype(basis.dtype)) + in_basis(stiffness, basis)))


def _convex_rule(task: Task, spread: jax.Array) -> ScaleRule:
    traits = traits_of(task.loss)
    if traits.power is not None:
        width = jnp.finfo(spread.dtype).eps ** 0.65
        return PowerScale(jnp.where(traits.power < 2, width, 1).astype(spread.dtype))
    if traits.check is not None:
        return FixedScale(traits.check.width)
    if task.loss.scale_free:
        return FixedScale(spread if traits.quadratic else jnp.ones_like(spread))
    return MedianScale() if task.scale is None else FixedScale(task.scale)


def s_rule(task: Task, rank: jax.Array) -> SScale:
    """Σ w·ρ(r/s) = (Σw − rank)/2, as a mean."""
    count = row_count(task.weights, len(task.b), task.b.dtype)
    return SScale(jnp.maximum(count - rank, 0.5) / count / 2)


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
        useful = isinstance(problem.design, DenseDesign) and not problem.quadratic
        if not useful or options.start is not None or count < 10 * size:
            return None
        sketch = uniform_sample(key, size, count)
    small = sketched(problem, sketch)
    if options.solver is not None:
        x, scale, *_ = optimise(options.solver, small, basis, rule, guess, Limits(1e-3, 2000))
        found = Guess(x, scale, guess.reach)
    elif problem.degree is None:
        found = rough_fit(small, basis, rule, guess)
    else:
        # Plain reweighting is slow or diverges for powers and quantiles.
        limits = Limits(3e-3, 30)
        x, scale, *_ = descend(small, basis, rule, guess, limits, floor=_SAMPLE_CURVATURE_FLOOR)
        found = Guess(x, scale, guess.reach)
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
    if traits_of(problem.loss).kinked:
        return _sharpen(problem, basis, rule, guess, limits)
    return descend(problem, basis, rule, guess, limits)


def _sharpen(
    problem: Problem, basis: jax.Array, rule: ScaleRule, guess: Guess, limits: Limits
) -> Solution:
    """Continuation: each solution starts the next, whose kinks are rounded over less."""
    assert isinstance(problem.loss, RoundedKinks)
    formula, narrowest = problem.loss.formula, kink_width(basis.dtype)
    stages = math.ceil(math.log(narrowest, _SHARPENING))
    widths = np.geomspace(1, narrowest, stages + 1, dtype=basis.dtype)

    def stage(last: Solution, width: jax.Array) -> tuple[Solution, None]:
        rounded = problem.replace(loss=RoundedKinks(formula, width))
        tol = jnp.maximum(limits.tol, problem.eps / width)
        start = Guess(last.x, last.scale, guess.reach)
        found = descend(rounded, basis, rule, start, Limits(tol, limits.max_steps))
        return found._replace(steps=last.steps + found.steps), None

    no = jnp.zeros((), bool)
    first = Solution(guess.x, guess.scale, problem.b, jnp.int32(0), no, no, guess.x)
    return lax.scan(stage, first, widths)[0]


def _solve_kinked(
    key: jax.Array,
    problem: Problem,
    basis: jax.Array,
    guess: Guess,
    options: Options,
) -> tuple[Solution, dict[str, jax.Array]]:
    count, width = problem.design.shape
    tau = quantile_level(problem.loss)
    rounded = problem.replace(loss=RoundedCheck(tau))
    # The rounding spans enough rows for a Hessian, and far fewer than the linear program keeps.
    band = band_size(problem.design)
    factor = min(max(20 * width / count, 0.1), 0.3) if band is None else band / count / 2
    rule: ScaleRule = MedianScale(factor)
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
    vertex = solve_exactly(key, problem, basis, tau, smooth, options.limits(problem.eps / 100, 200))
    steps = smooth.steps + vertex.steps
    residual = problem.residual(vertex.x)
    solution = Solution(vertex.x, smooth.scale, residual, steps, vertex.converged, smooth.exact)
    return solution, {"dual": vertex.dual, "active": vertex.active}


def _solve_redescending(
    task: Task, problem: Problem, basis: jax.Array, rule: SScale, guess: Guess, options: Options
) -> tuple[Solution, dict[str, jax.Array]]:
    """The MM-estimate: an S-estimate gives the start and the scale."""
    if task.scale is not None:
        return _finish(problem, basis, FixedScale(task.scale), guess, options), {}
    robust = _finish(problem.replace(loss=S_LOSS), basis, rule, guess, options.replace(solver=None))
    guess = Guess(robust.x, robust.scale, guess.reach)
    final = _finish(problem, basis, FixedScale(robust.scale), guess, options)
    solution = final._replace(
        steps=robust.steps + final.steps,
        converged=robust.converged & final.converged,
        exact=robust.exact,
    )
    return solution, {"s_estimate": robust.x}
