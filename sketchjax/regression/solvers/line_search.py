"""The step length along one direction, from the residual alone: it never reads A.

It seeks a zero of the slope by the secant method, kept within a bracket, and stops by the strong
Wolfe condition on the slope (Nocedal and Wright, Numerical Optimization, 3.1).
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from sketchjax.core.products import dot
from sketchjax.losses import traits_of
from sketchjax.regression.problem import RegressionProblem

# A step is good enough once the slope has fallen to this share.
_FLAT = 0.1
# For a small convex problem, one more trial costs nearly as much as one more step.
_FLAT_IF_SMALL = 0.3
# A step must end on the kink that stops it, or the next Hessian would not hold it there.
_FLAT_IF_KINKED = 1e-3
_MAX_TRIALS = 80
# Until the slope changes sign, trial i is at most this to the power i times as long as the last.
_GROWTH = 4.0
# A bracket that starts at 0 shrinks by this factor. One wider than `_GROWTH` is halved in log t.
_SHRINKING = 16
# After the first two trials, only one in so many is a secant.
_SECANT_PERIOD = 3
# A cost has risen, or a bracket has closed, at this many roundings.
_COST_ROUNDINGS, _BRACKET_ROUNDINGS = 16, 4


class _Search(NamedTuple):
    trial: jax.Array
    low: jax.Array
    low_slope: jax.Array
    high: jax.Array
    high_slope: jax.Array
    trials: jax.Array
    done: jax.Array


def line_search(
    problem: RegressionProblem,
    x: jax.Array,
    residual: jax.Array,
    step: jax.Array,
    change: jax.Array,
    scale: jax.Array,
    skip: jax.Array,
    initial: jax.Array | None = None,
) -> jax.Array:
    """The t that nearly minimises the cost at x + t·step, where `change` is Z @ step.

    It is 0 if the step does not lead downhill, and 1 if `skip`. `initial` is the rate of descent
    at t = 0, if that is known.
    """
    loss, stiffness = problem.loss, problem.stiffness(scale)
    small = problem.design.has_cheap_rows and not problem.design.is_large
    share = _FLAT_IF_SMALL if small and loss.convex else _FLAT
    share = _FLAT_IF_KINKED if traits_of(loss).kinked else share
    inverse = 1 / scale
    ridge_slope = ridge_bend = jnp.zeros_like(scale)
    if stiffness is not None:
        ridge_slope = dot(stiffness * (x * inverse), step * inverse)
        ridge_bend = dot(stiffness * (step * inverse), step * inverse)

    def descent_rate(t: jax.Array) -> jax.Array:
        psi = loss.psi((residual - t * change) * inverse)
        return problem.mean(psi * (change * inverse)) - ridge_slope - t * ridge_bend

    def rises(t: jax.Array) -> jax.Array:
        before, after = loss(residual * inverse), loss((residual - t * change) * inverse)
        growth = problem.mean(after - before * (1 + _COST_ROUNDINGS * problem.eps))
        return growth + t * (ridge_slope + t * ridge_bend / 2) > 0

    zero = jnp.zeros_like(scale)
    initial = descent_rate(zero) if initial is None else initial

    def probe(search: _Search) -> _Search:
        t = search.trial
        slope = descent_rate(t)
        slope = jnp.where(jnp.isfinite(slope), slope, -initial)
        if not loss.convex:
            slope = jnp.where(rises(t), -initial, slope)
        short = slope > 0
        low, high = jnp.where(short, t, search.low), jnp.where(short, search.high, t)
        low_slope = jnp.where(short, slope, search.low_slope)
        high_slope = jnp.where(short, search.high_slope, slope)

        fall = search.low_slope - slope
        onwards = jnp.where(fall > 0, t + (t - search.low) * slope / fall, jnp.inf)
        onwards = jnp.minimum(onwards, t * _GROWTH ** (search.trials + 1))
        secant = low + (high - low) * low_slope / (low_slope - high_slope)
        # Near kinks the slope is a staircase, on which only halving is sure to gain.
        halved = jnp.where(high > _GROWTH * low, jnp.sqrt(low * high), (low + high) / 2)
        halved = jnp.where(low > 0, halved, high / _SHRINKING)
        between = jnp.where(
            (search.trials < 2) | (search.trials % _SECANT_PERIOD == 0), secant, halved
        )
        trial = jnp.where(jnp.isfinite(high), between, onwards)

        flat = jnp.abs(slope) <= share * initial
        stuck = (high - low <= _BRACKET_ROUNDINGS * problem.eps * low) | (
            search.trials >= _MAX_TRIALS
        )
        # Where the first trial is flat the cost is nearly quadratic, and the secant is free.
        trial = jnp.where(flat & (search.trials > 0), t, jnp.where(stuck & ~flat, low, trial))
        return _Search(trial, low, low_slope, high, high_slope, search.trials + 1, flat | stuck)

    first = jnp.where(skip | (initial > 0), zero + 1, zero)
    start = _Search(first, zero, initial, zero + jnp.inf, zero, zero, skip | ~(initial > 0))
    return lax.while_loop(lambda search: ~search.done, probe, start).trial
