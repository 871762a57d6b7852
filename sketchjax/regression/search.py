"""Finds the optimum of one problem: whiten, start from a sketch, refine. It has no gradients."""

import enum
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from sketchjax.core.products import row_sums
from sketchjax.core.tracing import Replaceable, pytree, select, static, when
from sketchjax.core.tuning import block_length
from sketchjax.linalg.rank import blur_of, positive_or
from sketchjax.linalg.scale import S_LOSS, FixedScale, MedianScale, ScaleRule
from sketchjax.linalg.whitening import Whitening, whiten
from sketchjax.losses import traits_of
from sketchjax.operators.dense import Dense
from sketchjax.operators.dense_design import formed
from sketchjax.regression.coordinates import Coordinates, coordinates_for
from sketchjax.regression.fit import Start
from sketchjax.regression.loss_forms import RoundedCheck, is_linear_program, quantile_level
from sketchjax.regression.optimality import gross_error, hides_rank, is_stationary
from sketchjax.regression.problem import RegressionProblem
from sketchjax.regression.reduction import sketched
from sketchjax.regression.rotation import Rotation, can_rotate, with_even_rows
from sketchjax.regression.scale_choice import estimated_scale, given_scale, median_share
from sketchjax.regression.solvers.continuation import raise_power, sharpen_kinks, with_power_up_to
from sketchjax.regression.solvers.descent import Limits, Solution, descend
from sketchjax.regression.solvers.first_order import optimise
from sketchjax.regression.solvers.newton import newton, suits_newton
from sketchjax.regression.solvers.quantile import band_size, solve_exactly
from sketchjax.regression.solvers.reweighting import Guess, rough_fit
from sketchjax.regression.starts.gross_rows import tamed_weights
from sketchjax.regression.starts.s_search import s_start
from sketchjax.sketches import Sketch, uniform_sample
from sketchjax.status import Status

# A row sample has so many rows for each unknown, and at least the second number. It saves time only
# if the problem has so many times as many.
_SAMPLE_ROWS_PER_COLUMN, _SMALLEST_SAMPLE, _SAMPLE_SAVING = 120, 2000, 10
# A sample may miss directions altogether, so each gets this share of the mean curvature.
_SAMPLE_CURVATURE_FLOOR = 1e-3
# A start need be no better than its sample's own error. An optimiser's steps are many and cheap.
_SAMPLE_LIMITS, _OPTIMISER_SAMPLE_LIMITS = Limits(3e-3, 30), Limits(1e-3, 2000)
_MAX_STEPS, _MAX_OPTIMISER_STEPS, _MAX_PROGRAM_STEPS = 500, 20_000, 200
# The default tolerance for small and for large problems, and at least in roundings.
_SMALL_TOL, _LARGE_TOL, _TOL_ROUNDINGS = 1e-12, 2e-8, 8
# Up to this many entries a step is so cheap that the default tolerance is tighter.
_SMALL_PROBLEM = 1 << 20
# Two costs within this factor are a tie.
_TIE = 1.01
# A huge row is fitted as well as it can be if it is missed by this many roundings of its target.
_TARGET_ROUNDINGS = 256


class Effort(enum.Enum):
    """Which unusual problems a program is compiled for.

    An eager call runs the first three in turn, until one ends with no status of `UNEVEN_ROWS`.
    """

    QUICK = "Newton's method or one factorisation, and nothing unusual"
    ANY_RANK = "all but uneven rows, of which a suspicion is enough"
    ROTATED = "uneven rows too, in a dense matrix"
    TRACED = "as ROTATED if the matrix is small, and otherwise as UNROTATED"
    UNROTATED = "uneven rows are refused if they matter"

    def rotates(self, problem: RegressionProblem) -> bool:
        matrix, (count, width) = problem.matrix, problem.shape
        # An accelerator has room to copy more, as it has for larger blocks.
        room = problem.is_small or block_length(count, width, matrix.dtype) == count
        room &= matrix.has_cheap_rows and not matrix.sharded
        wanted = self is Effort.ROTATED or (self is Effort.TRACED and room)
        return wanted and can_rotate(problem)


@pytree
class Options(Replaceable):
    """How to solve. None leaves the choice to the library."""

    sketch: Sketch | None = None
    start: Start | None = None
    tol: jax.Array | None = None
    max_steps: jax.Array | None = None
    solver: optax.GradientTransformation | None = static(default=None)
    effort: Effort = static(default=Effort.UNROTATED)
    #: Set where another solver has the answer already, so that a batch may skip this problem.
    solved: jax.Array | None = None
    #: The quick methods have failed on every problem here.
    attempted: bool = static(default=False)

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


def search(key: jax.Array, problem: RegressionProblem, options: Options) -> Found:
    """The optimum of `problem`."""
    if options.effort.rotates(problem):
        return _search_evenly(key, problem, options)
    (found, _, residual), white = _search(key, problem, options)
    if not problem.loss.convex or problem.matrix.shape[1] < 2:
        # Such a loss rejects huge rows.
        return found
    # A suspicion is enough to call for a second fit, but not to refuse this one.
    evidence = (
        None if options.effort is Effort.ANY_RANK and can_rotate(problem) else (problem.b, residual)
    )
    hidden = hides_rank(problem.design, problem.weights, white, evidence)
    hidden &= found.status <= int(Status.NONFINITE)
    return found._replace(status=jnp.where(hidden, int(Status.UNEVEN_ROWS), found.status))


def has_quick_search(problem: RegressionProblem, options: Options) -> bool:
    plain = options.sketch is None and options.solver is None and not options.attempted
    return plain and suits_newton(problem)


def quick_search(problem: RegressionProblem, options: Options) -> tuple[Found, jax.Array]:
    """By Newton's method, and whether it can be trusted. Otherwise its status is `UNEVEN_ROWS`."""
    trial = newton(problem, options.start, options.limits(_default_tol(problem), _MAX_STEPS))
    rank, no = jnp.int32(problem.shape[1]), jnp.zeros((), bool)
    held = no if problem.penalty is None else problem.penalty.holds
    slopes = (jnp.arange(len(trial.x)) < len(trial.gain)).astype(trial.x.dtype)
    null, freedom = jnp.zeros_like(trial.basis), rank.astype(trial.x.dtype)
    frame = Coordinates(trial.gain, trial.basis, null, slopes, freedom, held)
    status = jnp.where(trial.trusted, jnp.int32(Status.CONVERGED), jnp.int32(Status.UNEVEN_ROWS))
    found = Found(
        trial.shift, frame, trial.scale, trial.x, trial.scale, no, trial.objective, rank,
        trial.steps, status, None,
    )  # fmt: skip
    return found, trial.trusted


def _default_tol(problem: RegressionProblem) -> float:
    count, width = problem.shape
    tol = _SMALL_TOL if count * width <= _SMALL_PROBLEM else _LARGE_TOL
    return 0.0 if problem.quadratic else max(tol, _TOL_ROUNDINGS * problem.eps)


def _search_evenly(key: jax.Array, problem: RegressionProblem, options: Options) -> Found:
    """`search` for a dense problem, in rotated columns if its rows are uneven and that helps."""

    def attempt(rotation: Rotation) -> tuple[_Attempt, jax.Array]:
        rotated = problem.replace(matrix=Dense(rotation.rows))
        started = options.replace(start=rotation.of_start(options.start))
        (found, coef, residual), white = _search(key, rotated, started)
        residual += rotation.lost_in_rounding(problem, coef)
        uneven = hides_rank(rotated.design, problem.weights, white)
        return _Attempt(found, rotation.in_columns(coef), residual), uneven

    def is_better(new: _Attempt, old: _Attempt) -> jax.Array:
        tried = old.found.rank > 0
        return when(tried, lambda _: _rotation_helps(problem, new, old), ~tried)

    rotation, best = with_even_rows(problem, attempt, is_better)
    return best.found._replace(rotation=rotation)


def _rotation_helps(problem: RegressionProblem, new: _Attempt, old: _Attempt) -> jax.Array:
    """Whether the rotated fit is the better one, by their costs in the caller's columns.

    Rounding makes any fit miss a huge row, so misses within a share of a target do not count.
    """
    scale, eps = jnp.fmax(new.found.scale, old.found.scale), jnp.finfo(problem.b.dtype).eps
    targets = jnp.abs(problem.b - problem.intercept * new.found.x[-1])
    shares = jnp.array([eps**0.5, _TARGET_ROUNDINGS * eps], scale.dtype)[:, None]
    allowed = shares * targets + blur_of(problem.b)

    def costs(fit: _Attempt) -> jax.Array:
        misses = jnp.where(jnp.abs(fit.residual) <= allowed, 0, fit.residual)
        return jax.vmap(lambda r: problem.objective(r, fit.coef, scale))(misses)

    (lenient, strict), before = costs(new), costs(old)
    # The rotated fit has more digits, so it wins a strict tie, unless it has failed to converge.
    sound = new.found.status <= jnp.maximum(old.found.status, int(Status.EXACT_FIT))
    return (_TIE * lenient <= before[0]) | (sound & ~(strict > _TIE * before[1]))


def _search(
    key: jax.Array, problem: RegressionProblem, options: Options
) -> tuple[_Attempt, Whitening]:
    """The optimum in the directions that the whitening keeps."""
    # Without weights, a bad entry of A spoils the result, so no pass need look for one.
    status = problem.input_status(scan_matrix=problem.weights is not None)
    if options.tol is not None:
        status = jnp.where(options.tol >= 0, status, int(Status.BAD_PARAMETER))
    valid = status == int(Status.CONVERGED)
    quadratic = traits_of(problem.loss).quadratic
    tamed = tamed_weights(problem)
    raw = formed(problem.design.precentred())
    # Sixteen digits take more passes than an exact Gram matrix costs. Seven do not.
    white = whiten(raw, tamed, thorough=quadratic and problem.b.dtype == jnp.float64)
    b = problem.b if raw.live is None else jnp.where(raw.live, problem.b, 0)
    shares = 1 / problem.total if problem.weights is None else problem.weights / problem.total
    spread = positive_or((jnp.abs(b) * shares).sum(), 1)
    frame = coordinates_for(problem, white, spread)
    design = raw.replace(shift=white.shift, gain=frame.gain, precise=quadratic)
    posed, basis, rank = problem.standardised(design), frame.basis, white.kept.sum(dtype=jnp.int32)
    estimated = estimated_scale(posed, rank, frame.freedom)

    x, scale = jnp.zeros_like(basis[0]), spread
    if options.start is not None:
        given = design.from_coefficients(options.start.coef, options.start.intercept)
        # Whatever lies in the null space would stay there.
        given = frame.least_norm(given)
        x = jnp.where(jnp.isfinite(given).all(), given, x)
        scale = scale if problem.loss.scale_free else positive_or(options.start.scale, scale)

    # A start of NaN ends every loop at once.
    guess = Guess(jnp.where(valid, x, jnp.nan), scale, jnp.ones_like(scale))
    extras: dict[str, jax.Array] = {}
    if is_linear_program(problem.loss):
        share = median_share(problem.observations, rank, frame.freedom)
        solution, extras = _solve_kinked(key, posed, basis, share, guess, options)
    elif problem.loss.convex:
        rule = estimated if problem.estimates_scale else given_scale(problem, spread)
        guess = _sketched_start(key, posed, basis, rule, guess, options) or guess
        solution = _finish(posed, basis, rule, guess, options)
    else:
        # A failed or missing earlier fit leaves no start that could be trusted.
        search_start = functools.partial(s_start, key, posed, tamed, basis, estimated)
        if options.start is None:
            guess = search_start()
        else:
            guess = when(~jnp.isfinite(options.start.coef).all(), lambda _: search_start(), guess)
        solution, extras = _solve_redescending(problem, posed, basis, estimated, guess, options)

    evaluated = solution.x if solution.last_step is None else solution.x - solution.last_step
    coef = design.to_coefficients(evaluated)[0]
    cost = problem.objective(solution.residual, coef, solution.scale)
    exact = solution.exact & problem.estimates_scale
    outcome = jnp.where(exact, jnp.int32(Status.EXACT_FIT), jnp.int32(Status.CONVERGED))
    optimal = solution.converged & is_stationary(solution.imbalance, white)
    outcome = jnp.where(optimal, outcome, int(Status.MAX_STEPS))
    finite = jnp.isfinite(row_sums(solution.x)) & ~jnp.isnan(cost)
    outcome = jnp.where(finite, outcome, int(Status.NONFINITE))
    status = jnp.where(valid, outcome, status)
    if design.is_large and problem.weights is None:
        extras["residual"] = solution.residual
    found = Found(
        white.shift, frame, spread, solution.x, solution.scale, exact, cost, rank,
        solution.steps, status, None, **extras,
    )  # fmt: skip
    return _Attempt(found, coef, solution.residual), white


def _sketched_start(
    key: jax.Array,
    problem: RegressionProblem,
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
        if not useful or options.start is not None or count < _SAMPLE_SAVING * size:
            return None
        sketch = uniform_sample(key, size, count)
    small = sketched(problem, sketch)
    if options.solver is not None:
        x, scale, *_ = optimise(options.solver, small, basis, rule, guess, _OPTIMISER_SAMPLE_LIMITS)
        found = Guess(x, scale, guess.step_size)
    elif problem.degree is None:
        found = rough_fit(small, basis, rule, guess)
    else:
        # Plain reweighting is slow or diverges for powers and quantiles.
        if traits_of(small.loss).power is not None:
            small, rule = with_power_up_to(2, small, rule)
        x, scale, *_ = descend(
            small, basis, rule, guess, _SAMPLE_LIMITS, floor=_SAMPLE_CURVATURE_FLOOR
        )
        found = Guess(x, scale, guess.step_size)
    return select(jnp.isfinite(row_sums(found.x)) & (found.scale > 0), found, guess)


def _finish(
    problem: RegressionProblem,
    basis: jax.Array,
    rule: ScaleRule,
    guess: Guess,
    options: Options,
) -> Solution:
    """The last stage on all rows. An optimiser with no sketch is here to solve this problem."""
    if options.solver is not None and options.sketch is None:
        limits = options.limits(problem.eps**0.4, _MAX_OPTIMISER_STEPS)
        return optimise(options.solver, problem, basis, rule, guess, limits)
    limits = options.limits(_default_tol(problem), _MAX_STEPS)
    traits = traits_of(problem.loss)
    solve = sharpen_kinks if traits.kinked else descend if traits.power is None else raise_power
    return solve(problem, basis, rule, guess, limits)


def _solve_kinked(
    key: jax.Array,
    problem: RegressionProblem,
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
    limits = options.limits(problem.eps / 100, _MAX_PROGRAM_STEPS)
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
    problem: RegressionProblem,
    posed: RegressionProblem,
    basis: jax.Array,
    rule: ScaleRule,
    guess: Guess,
    options: Options,
) -> tuple[Solution, dict[str, jax.Array]]:
    """The MM-estimate: an S-estimate gives the start and the scale."""
    if problem.scale is not None:
        return _finish(posed, basis, FixedScale(problem.scale), guess, options), {}
    robust = _finish(posed.replace(loss=S_LOSS), basis, rule, guess, options.replace(solver=None))
    guess = Guess(robust.x, robust.scale, guess.step_size)
    final = _finish(posed, basis, FixedScale(robust.scale), guess, options)
    solution = final._replace(
        steps=robust.steps + final.steps,
        converged=robust.converged & final.converged,
        exact=robust.exact,
    )
    return solution, {"s_estimate": robust.x}
