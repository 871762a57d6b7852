"""Exact L1 and quantile regression: a smooth fit, then a linear program on the rows near it.

After Portnoy and Koenker, the other rows keep their signs and enter as one linear term. If no sign
has changed at the solution, it is the optimum of the whole problem.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from sketchjax.core.sharding import running_total
from sketchjax.core.tracing import select, when
from sketchjax.linalg.quantiles import middle_values
from sketchjax.linalg.rank import positive_or
from sketchjax.operators.design import Design
from sketchjax.regression.loss_forms import quantile_level
from sketchjax.regression.problem import RegressionProblem
from sketchjax.regression.reduction import row_norms
from sketchjax.regression.solvers.crossover import cross_over
from sketchjax.regression.solvers.descent import Limits, Solution
from sketchjax.regression.solvers.interior_point import Vertex, infeasibility, interior_point

# The band holds so many times √(nk) rows, which is about how many a smooth fit can misplace, and
# so many more for each unknown.
_BAND_FACTOR, _BAND_ROWS_PER_UNKNOWN = 2, 20
# It saves time only if there are this many times as many rows.
_BAND_SAVING = 6
# Its edge is placed to this share, and leaves that share of it spare.
_BAND_SLACK = 0.1
# After so many bands, or a band with so many steps, all rows are solved, at most so many times.
_BAND_ROUNDS, _BAND_STEPS, _FULL_ROUNDS = 4, 50, 3
# Each finer round gains half of the digits, and float32 spans ten times its digits.
_FINER_ROUNDS = 24
# The gap that an interior point can reach, over the typical residual.
_GAP_ROUNDINGS = 200


class _Round(NamedTuple):
    vertex: Vertex
    width: jax.Array  # to go on from `vertex` with, or 0 for a cold start
    cost: jax.Array  # the share of the rounds that is spent


def band_size(design: Design) -> int | None:
    """How many rows the linear program keeps, or None for all of them."""
    count, width = design.shape
    size = int(_BAND_FACTOR * (count * width) ** 0.5) + _BAND_ROWS_PER_UNKNOWN * width
    return size if design.has_cheap_rows and _BAND_SAVING * size < count else None


def solve_exactly(
    key: jax.Array,
    problem: RegressionProblem,
    basis: jax.Array,
    share: jax.Array,
    smooth: Solution,
    limits: Limits,
) -> Vertex:
    """The optimum, from the minimiser of `RoundedCheck`. The `share` quantile of |r| is typical."""
    tau, residual = quantile_level(problem.loss), problem.residual(smooth.x)
    level = problem.rounding.level(smooth.x)
    width = jnp.where(smooth.converged, smooth.scale, problem.mean(jnp.abs(residual)))
    width = jnp.maximum(width, level)

    def on_all_rows(earlier: Vertex) -> Vertex:
        def attempt(state: _Round) -> _Round:
            last, cold = state.vertex, state.width == 0
            # After a failure, go on from the cheapest point known, with no trust in its width.
            points = jnp.stack([last.x, smooth.x, jnp.zeros_like(last.x)])
            residuals = jax.vmap(problem.residual)(points)
            costs = jax.vmap(problem.mean)(problem.loss(residuals))
            best = jnp.where(cold, jnp.argmin(jnp.nan_to_num(costs, nan=jnp.inf)), 0)
            unit = positive_or(problem.mean(jnp.abs(residuals[best])), level)
            unit = jnp.where(cold, unit, state.width)
            found = interior_point(
                problem, basis, tau, points[best], residuals[best], unit, limits, cold=cold
            )
            # The gap is relative to the unit. If outliers have set that, a finer one follows.
            sizes = jnp.abs(problem.residual(found.x))
            typical = middle_values(sizes, problem.weights, unit, rtol=0.5, share=share)[1]
            allowed = jnp.maximum(limits.tol, _GAP_ROUNDINGS * problem.eps) * typical
            coarse = found.converged & (found.gap > allowed + problem.rounding.level(found.x))
            finer = jnp.where(coarse, jnp.maximum(typical, found.gap / problem.eps**0.5), 0)
            found = found._replace(
                steps=last.steps + found.steps, converged=found.converged & ~coarse
            )
            return _Round(
                found, finer, state.cost + jnp.where(coarse, 1 / _FINER_ROUNDS, 1 / _FULL_ROUNDS)
            )

        finite = jnp.isfinite(problem.mean(residual))
        warm = smooth.converged
        start = earlier._replace(x=jnp.where(warm, smooth.x, earlier.x))
        vertex = lax.while_loop(
            lambda state: ~state.vertex.converged & (state.cost < 0.99) & finite,
            attempt,
            _Round(select(earlier.converged, earlier, start), warm * width, jnp.zeros_like(width)),
        ).vertex
        # Ties can hide a missing row from a count, but a look at all the rows costs a pass.
        doubtful = vertex.active.sum() != (basis != 0).any(0).sum()
        before = infeasibility(vertex.gradient, basis)
        doubtful |= (before > 1) | problem.design.is_small

        def finish(vertex: Vertex) -> Vertex:
            crossed = cross_over(problem, basis, vertex, smooth.scale)
            return select(infeasibility(crossed.gradient, basis) <= 1, crossed, vertex)

        vertex = when(vertex.converged & doubtful, finish, vertex)
        return vertex._replace(
            converged=vertex.converged & (infeasibility(vertex.gradient, basis) <= 1)
        )

    none, no = jnp.zeros(len(residual), bool), jnp.zeros((), bool)
    first = Vertex(smooth.x, 0 * residual, none, jnp.int32(0), no, smooth.x, width, ~no)
    size = band_size(problem.design)
    if size is None:
        return on_all_rows(first)
    # A row's residual moves with x in proportion to its norm.
    nearness = 1 / positive_or(row_norms(key, problem.design, basis), problem.eps)
    if problem.weights is not None:
        nearness = jnp.where(problem.weights > 0, nearness, jnp.nan)
    brief = Limits(limits.tol, jnp.minimum(limits.max_steps, _BAND_STEPS))

    def attempt(state: tuple[Vertex, jax.Array, jax.Array]) -> tuple[Vertex, jax.Array, jax.Array]:
        last, residual, rounds = state
        distance = jnp.where(jnp.isnan(nearness), jnp.inf, jnp.abs(residual) * nearness)
        rows, inside = _nearest(distance, size, width)
        member = jnp.zeros(len(residual), bool).at[rows].max(inside)
        signs = jnp.where(residual < 0, tau - 1, tau)
        outside = problem.design.transposed_times(problem.weigh(jnp.where(member, 0, signs)))
        weights = inside * (1 if problem.weights is None else problem.weights[rows])
        band = problem.on_rows(
            problem.design.take(rows), problem.b[rows], weights.astype(residual.dtype)
        ).replace(known_total=problem.total)
        found = interior_point(band, basis, tau, last.x, residual[rows], width, brief, outside)

        moved = problem.residual(found.x)
        crossed = ~member & (moved * jnp.sign(signs) < -level)
        places = jnp.where(inside, rows, len(residual))
        vertex = found._replace(
            dual=signs.at[places].set(found.dual, mode="drop"),
            active=jnp.zeros_like(member).at[places].set(found.active, mode="drop"),
            steps=last.steps + found.steps,
            converged=found.converged & ~crossed.any() & smooth.converged,
        )
        return vertex, moved, jnp.where(found.converged, rounds + 1, _BAND_ROUNDS)

    vertex = lax.while_loop(
        lambda state: ~state[0].converged & (state[2] < _BAND_ROUNDS),
        attempt,
        (first, residual, jnp.int32(0)),
    )[0]
    return on_all_rows(vertex)


def _nearest(distance: jax.Array, size: int, guess: jax.Array) -> tuple[jax.Array, jax.Array]:
    """`size` row numbers that hold the rows of least distance, and which of them count."""
    share = (1 - _BAND_SLACK) * size / len(distance)
    bound = middle_values(distance, None, guess, rtol=_BAND_SLACK, share=share)[0]
    counts = running_total(((distance <= bound) & (distance < jnp.inf)).astype(jnp.int32))
    ranks = jnp.arange(1, size + 1, dtype=jnp.int32)
    return jnp.minimum(jnp.searchsorted(counts, ranks), len(distance) - 1), ranks <= counts[-1]
