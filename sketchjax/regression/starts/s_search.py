"""A start for the S-estimate that outliers in A or in b cannot capture.

Many subsets are fitted and improved on a few rows, and the best few on more. Some are random sets
of k rows, as in Salibian-Barrera and Yohai's fast-S. With many columns such a set is rarely clean,
so the others are the half of the rows that lies nearest the median in some direction. The random
ones are screened first by one look at their residuals, as in Torr and Zisserman's MSAC. A second
generation is drawn from the rows of the best fit, as in Chum, Matas and Kittler's LO-RANSAC.

A dummy column can settle on outliers and reject its other rows. Reweighting cannot free it, since
rejected rows have no influence, so each such column also tries to fit a few of those.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from sketchjax.core.hashing import uniforms
from sketchjax.core.loops import sweep
from sketchjax.core.products import dot
from sketchjax.core.tracing import when
from sketchjax.core.tuning import block_length
from sketchjax.linalg.quantiles import middle_values
from sketchjax.linalg.rank import positive_or
from sketchjax.linalg.scale import S_LOSS, MedianScale, ScaleRule, bisquare
from sketchjax.losses import Huber
from sketchjax.regression.problem import RegressionProblem
from sketchjax.regression.reduction import row_norms
from sketchjax.regression.solvers.reweighting import Guess, damped_solve, rough_fit
from sketchjax.sketches.sampling.row_sample import draw

# Random sets are drawn until one is clean with this chance where half of the rows are outliers, but
# within these bounds, and within this much arithmetic.
_CONFIDENCE, _FEWEST_SETS, _MOST_SETS, _SET_FLOPS = 0.9999, 12, 500, 8e8
# So many of them are improved, and so many central halves.
_SURVIVORS, _HALVES = 24, 16
# The screen judges them at these shares of the convex fit's S-scale, which outliers may inflate.
_SCREEN_SCALES = (1, 1 / 4)
# The optima next to the best one are sought from sets of so many times k of its rows.
_NEIGHBOUR_SETS = 2
# Whitened entries are cut off here, so that their squares stay finite.
_HUGE = 1e12
# Trials see at least so many rows, and under twice as many unless the columns call for more.
_TRIAL_ROWS = 400
_FINALISTS = 3
_ROUNDS = 3
_LEVEL_TRIALS = 4
# Two fits are of different kinds if the mean bisquare of their difference is above this.
_DISTINCT = 0.35

# In a level of a few rows, the S-estimate's own narrow loss can prefer a tight minority.
_WIDENING = 3
# An odd number, so that the median is one of the values.
_MEDIAN_ROWS = 63


def search_columns(count: int) -> int:
    """The search's trials take about as much room as this many more columns of A."""
    return (_SURVIVORS + _HALVES) * 2 * min(count, _TRIAL_ROWS) // count


def s_start(
    key: jax.Array,
    problem: RegressionProblem,
    tamed: jax.Array | None,
    basis: jax.Array,
    rule: ScaleRule,
) -> Guess:
    """The x with the least S-scale that the search finds. `basis` whitens the `tamed` weights."""
    assert tamed is not None
    design, (count, width) = problem.design, problem.design.shape
    size = max(2000, 30 * width)
    own = problem.weigh(jnp.ones_like(tamed))
    if count > size:
        # Half by leverage, so that rare features are present.
        leverage = jnp.where(tamed > 0, tamed * row_norms(key, design, basis) ** 2, 0)
        drawn = draw(key, size, own + leverage)
        chosen, shares = drawn.indices, drawn.weights
    else:
        chosen, shares = jnp.arange(count), jnp.ones_like(tamed)
    rows, b, weights = design.take(chosen), problem.b[chosen], shares * own[chosen]
    sample = problem.on_rows(jnp.clip(dot(rows, basis), -_HUGE, _HUGE), b, weights).replace(
        penalty=None, known_rounding=problem.rounding.in_basis(basis)
    )
    stride = max(len(b) // max(_TRIAL_ROWS, 8 * width), 1)
    few = sample.on_rows(sample.design.matrix.values[::stride], b[::stride], weights[::stride])
    least = problem.rounding.unit * problem.eps

    def refine(
        data: RegressionProblem, y: jax.Array, scale: jax.Array, weights: jax.Array, steps: int
    ) -> tuple[jax.Array, jax.Array]:
        """The first and last steps solve for the scale, and the others only move towards it."""

        def step(state: tuple[jax.Array, ...], exact: jax.Array) -> tuple[Any, None]:
            y = _refit(data, state[0], state[2])
            residual, scale = data.residual(y), state[1]
            scale = lax.cond(exact, rule.target, rule.towards, residual, data.weights, scale)
            scale = jnp.maximum(scale, least)
            return (y, scale, data.weigh(S_LOSS.weight(residual / scale))), None

        ends = jnp.arange(steps) % (steps - 1) == 0
        return lax.scan(step, (y, scale, weights), ends)[0][:2]

    # A convex fit settles the directions that few rows reach.
    identity = jnp.eye(width, dtype=b.dtype)
    zero = Guess(jnp.zeros_like(basis[0]), positive_or(sample.mean(jnp.abs(b)), 1), identity[0, 0])
    convex = sample.replace(loss=Huber(), weights=shares * tamed[chosen])
    base, scale, _ = rough_fit(convex, identity, MedianScale(), zero)
    scale = jnp.maximum(rule.target(few.residual(base), few.weights, scale), least)
    subsets = jnp.concatenate(
        [
            few.weigh(S_LOSS.weight(few.residual(base) / scale))[None],
            _elemental_sets(key, few, base, scale),
            _central_halves(key, few, rows[::stride]),
        ]
    )

    def try_subsets(block: jax.Array, *_: object) -> tuple[tuple[jax.Array, jax.Array], None]:
        return jax.vmap(lambda chosen: refine(few, base, scale, chosen, 3))(block), None

    def generation(subsets: jax.Array, _: None) -> tuple[jax.Array, tuple[jax.Array, jax.Array]]:
        """Its successor is drawn from the rows that its best fit accepts."""
        group = block_length(len(subsets), len(few.b) * width, b.dtype)
        ys, scales = sweep(try_subsets, subsets, group)[0]
        scales = jnp.where(jnp.isnan(scales), jnp.inf, scales)
        near = jnp.abs(few.residual(ys[scales.argmin()])) <= _WIDENING * S_LOSS.c * scales.min()
        accepted = few.replace(weights=few.weigh(near))
        picks = _random_rows(key, "neighbours", accepted, (len(subsets), _NEIGHBOUR_SETS * width))
        return _as_weights(few, picks), (ys, scales)

    ys, scales = (a.reshape(-1, *a.shape[2:]) for a in lax.scan(generation, subsets, length=2)[1])
    best = _finalists(few, ys, scales)

    levels = rare_categories(key, rows, weights)
    priorities = uniforms(key, "levels", (_ROUNDS * _LEVEL_TRIALS, len(b)), b)

    def one_round(state: Any, priorities: jax.Array) -> tuple[Any, None]:
        def regain(vs: jax.Array) -> jax.Array:
            return lax.map(lambda v: refit_rare_categories(sample, levels, v, priorities), vs)

        def improve(y: jax.Array, scale: jax.Array, v: jax.Array) -> tuple[jax.Array, jax.Array]:
            weights = sample.weigh(S_LOSS.weight(v))
            return refine(sample, y, scale, weights, 4 if count > size else 8)

        ys, scales = state
        vs = jax.vmap(sample.residual)(ys) / scales[:, None]
        return jax.vmap(improve)(ys, scales, when(levels.any(), regain, vs)), None

    rounds = priorities.reshape(_ROUNDS, -1, len(b))
    ys, scales = lax.scan(one_round, (ys[best], scales[best]), rounds)[0]
    xs = dot(ys, basis.T)
    if count > size:
        # Rival fits can differ by less than the noise of the sample.
        scales = lax.map(
            lambda at: rule.target(problem.residual(at[0]), problem.weights, at[1]), (xs, scales)
        )
    winner = jnp.nanargmin(scales)
    return Guess(xs[winner], jnp.maximum(scales[winner], least), zero.step_size)


def _finalists(data: RegressionProblem, ys: jax.Array, scales: jax.Array) -> jax.Array:
    """The best trials, and the best of each other kind, since the best tend to be one fit."""
    fitted = data.design.times(ys.T).T

    def pick(open_scales: jax.Array, _: None) -> tuple[jax.Array, jax.Array]:
        best = jnp.argmin(open_scales)
        distance = jax.vmap(data.mean)(bisquare((fitted - fitted[best]) / scales[best]))
        return jnp.where(distance > _DISTINCT, open_scales, jnp.inf), best

    distinct = lax.scan(pick, scales, length=2 * _FINALISTS)[1]
    return jnp.concatenate([lax.top_k(-scales, _FINALISTS)[1], distinct[1:]])


def _refit(data: RegressionProblem, y: jax.Array, weights: jax.Array) -> jax.Array:
    """Weighted least squares. Directions that the weights leave open keep their fitted values."""
    gram = data.design.gram(weights)
    downhill = data.design.transposed_times(weights * data.residual(y))
    return y + damped_solve(gram, downhill, jnp.trace(gram) / len(y))


def _random_rows(key: jax.Array, use: str, data: RegressionProblem, shape: Any) -> jax.Array:
    assert data.weights is not None
    ends = jnp.cumsum(data.weights)
    places = (uniforms(key, use, shape, data.b) + 1) / 2 * ends[-1]
    return jnp.minimum(jnp.searchsorted(ends, places), len(ends) - 1)


def _elemental_sets(
    key: jax.Array, data: RegressionProblem, base: jax.Array, scale: jax.Array
) -> jax.Array:
    """One row of weights for each of the most promising sets of k rows."""
    count, width = data.design.shape
    wanted = math.log1p(-_CONFIDENCE) / math.log1p(-(0.5 ** min(width, _FEWEST_SETS)))
    sets = int(max(min(wanted, _MOST_SETS, _SET_FLOPS / (count * width**2)), _FEWEST_SETS))
    picks = _random_rows(key, "subsets", data, (sets, width))

    def costs(chosen: jax.Array) -> jax.Array:
        own = data.on_rows(data.design.matrix.take(chosen), data.b[chosen], None)
        fitted = data.design.times(_refit(own, base, jnp.ones_like(own.b)))
        squares = ((data.b - fitted) * (1 / (S_LOSS.c * scale))) ** 2
        return jnp.stack([data.mean(jnp.fmin(squares, s**2)) for s in _SCREEN_SCALES])

    if sets > _SURVIVORS:
        group = block_length(sets, count + 4 * width**2, base.dtype)
        each = sweep(lambda block, *_: (jax.vmap(costs)(block), None), picks, group)[0]
        best = lax.top_k(-each.T, _SURVIVORS // len(_SCREEN_SCALES))[1]
        picks = picks[best.ravel()]
    return _as_weights(data, picks)


def _as_weights(data: RegressionProblem, picks: jax.Array) -> jax.Array:
    return jax.vmap(lambda chosen: jnp.zeros_like(data.b).at[chosen].set(1))(picks)


def _central_halves(key: jax.Array, data: RegressionProblem, rows: jax.Array) -> jax.Array:
    """One row of weights for each half: two balls, and slabs across the directions of some rows."""
    assert data.weights is not None
    picks = _random_rows(key, "halves", data, (_HALVES - 2, 1))[:, 0]

    def median(values: jax.Array) -> jax.Array:
        return middle_values(values, data.weights, data.mean(values), rtol=0.01)[1]

    def centre(values: jax.Array) -> jax.Array:
        sides = jnp.maximum(jnp.stack([values, -values]), 0)
        return jnp.subtract(*jax.vmap(median)(sides))

    points = jnp.where(data.weights[:, None] > 0, jnp.column_stack([rows, data.b]), 0)
    points = jnp.nan_to_num(points - jax.vmap(centre, 1)(points))
    spread = jax.vmap(median, 1)(jnp.abs(points))
    points = jnp.clip(points / jnp.where(spread > 0, spread, jnp.inf), -1e9, 1e9)
    balls = jnp.stack([(points[:, :-1] ** 2).sum(1), (points**2).sum(1)])
    distances = jnp.concatenate([balls, jnp.abs(dot(points[picks], points.T))])
    return (distances <= jax.vmap(median)(distances)[:, None]) * data.weights


def rare_categories(key: jax.Array, rows: jax.Array, weights: jax.Array) -> jax.Array:
    """Each column less its usual value, if three rows in four have that value, and otherwise 0."""
    columns = rows - jnp.sort(rows[draw(key, _MEDIAN_ROWS, weights).indices], 0)[_MEDIAN_ROWS // 2]
    is_level = dot(weights, (columns != 0).astype(rows.dtype)) < weights.sum() / 4
    return jnp.where(is_level & (weights > 0)[:, None], columns, 0)


def refit_rare_categories(
    data: RegressionProblem, columns: jax.Array, v: jax.Array, priorities: jax.Array
) -> jax.Array:
    """The scaled residuals v after each of `rare_categories` has tried to fit a few rejected rows.

    Each row of `priorities`, in (−1, 1), ranks the rows for one trial.
    """
    weights, each = data.weigh(jnp.ones_like(v)), jnp.arange(columns.shape[1])
    rejected = (columns != 0) & (jnp.abs(v) > _WIDENING * S_LOSS.c)[:, None]

    def gain(moved: jax.Array) -> jax.Array:
        return dot(bisquare(v / _WIDENING) - bisquare(moved / _WIDENING), weights)

    def trial(priority: jax.Array) -> tuple[jax.Array, jax.Array]:
        row = jnp.argmax(jnp.where(rejected, priority[:, None], -1), axis=0)
        move = jnp.where(rejected[row, each], v[row] / columns[row, each], 0)
        return move, gain(v - (columns * move).T)

    moves, gains = lax.map(trial, priorities)
    moved = v - dot(columns, jnp.where(gains.max(0) > 0, moves[gains.argmax(0), each], 0))
    # Columns that share rows can spoil each other's gains.
    return jnp.where(gain(moved) > 0, moved, v)
