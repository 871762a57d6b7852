"""Weighted medians without sorting."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from sketchjax.core.tracing import select, share_of_batch

# The share of half-normal values per unit of log(value), at the median.
_NORMAL_DENSITY = 0.43
# Until both ends are found, a step goes this many times as far as a normal sample would need, and
# changes the logarithm by at most the second.
_OVERSHOOT, _LONGEST_STRIDE = 1.5, 20
# From this round on every other trial halves the bracket, so the second number is never reached.
_TRUSTED_ROUNDS, _MAX_ROUNDS = 8, 200
# This share of a batch would take more rounds than all the others.
_SLOWEST = 0.1


class _Bracket(NamedTuple):
    low: jax.Array
    high: jax.Array
    below: jax.Array  # the weight under `low`
    through: jax.Array  # the weight up to and including `high`
    trial: jax.Array
    rounds: jax.Array
    done: jax.Array


def middle_values(
    values: jax.Array,
    weights: jax.Array | None,
    guess: jax.Array,
    rtol: jax.Array | float = 0.0,
    share: jax.Array | float = 0.5,
) -> tuple[jax.Array, jax.Array]:
    """The two entries whose midpoint is the weighted median of non-negative `values`.

    They differ only where exactly half of the weight lies on each side, or by the share `rtol`.
    Each round counts the weight under a trial value, and a good `guess` needs about six rounds.
    Another `share` than one half gives that quantile.
    """
    found = _search(values, weights, guess, rtol, share, None)
    return found.low, found.high


def nearly_median(
    values: jax.Array, weights: jax.Array | None, guess: jax.Array, wanted: jax.Array
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """`middle_values` and True, or twice a better guess and False for the slowest of a batch.

    Where it is not `wanted`, the guess stands.
    """
    found = _search(values, weights, guess, 0.0, 0.5, wanted)
    return *select(found.done & wanted, found[:2], (found.trial, found.trial)), found.done


def _search(
    values: jax.Array,
    weights: jax.Array | None,
    guess: jax.Array,
    rtol: jax.Array | float,
    share: jax.Array | float,
    wanted: jax.Array | None,
) -> _Bracket:
    """Interpolation search on the weight under a trial value, with bisection as its safeguard."""
    dtype = values.dtype
    integer = jnp.int64 if dtype == jnp.float64 else jnp.int32
    zero, infinity = jnp.zeros((), dtype), jnp.full((), jnp.inf, dtype)
    total = jnp.asarray(values.size, dtype) if weights is None else weights.sum()
    half = total * share
    slack = 0 if weights is None else 2 * jnp.finfo(dtype).eps * total
    lightest = 1 if weights is None else jnp.where(weights > 0, weights, jnp.inf).min()

    def narrow(bracket: _Bracket) -> _Bracket:
        mass, under, over = _split(values, weights, bracket.trial)
        short, past = mass < half - slack, mass > half + slack
        low = jnp.where(short, over, jnp.where(past, bracket.low, under))
        high = jnp.where(past, under, jnp.where(short, bracket.high, over))
        # If even the lightest entry would tip the balance, the nearest one is the median.
        low = jnp.where(past & (mass - lightest < half - slack), high, low)
        high = jnp.where(short & (mass + lightest > half + slack), low, high)
        below = jnp.where(short, mass, bracket.below)
        through = jnp.where(past, mass, bracket.through)

        stride = (half - mass) / (_NORMAL_DENSITY * 2 * half) * _OVERSHOOT * 2.0**bracket.rounds
        outwards = jnp.where(short, low, high) * jnp.exp(
            jnp.clip(stride, -_LONGEST_STRIDE, _LONGEST_STRIDE)
        )
        between = low + (high - low) * (half - below - 0.5 * total / values.size) / (
            through - below
        )
        trial = jnp.where((below > 0) & (through < total), between, outwards)
        # Halving the bit patterns bounds the rounds on any data.
        low_bits, high_bits = (lax.bitcast_convert_type(end, integer) for end in (low, high))
        halved = lax.bitcast_convert_type(low_bits + (high_bits - low_bits) // 2, dtype)
        trusted = (bracket.rounds < _TRUSTED_ROUNDS) | (bracket.rounds % 2 == 1)
        trial = jnp.where(trusted & (trial < high), jnp.maximum(trial, low), halved)
        done = ~((short | past) & (low < high * (1 - rtol)))
        narrowed = _Bracket(low, high, below, through, trial, bracket.rounds + 1, done)
        return select(bracket.done, bracket, narrowed) if wanted is not None else narrowed

    def unfinished(bracket: _Bracket) -> jax.Array:
        going = ~bracket.done & (bracket.rounds < _MAX_ROUNDS)
        return going if wanted is None else share_of_batch(going) > left_over

    done = jnp.zeros((), bool) if wanted is None else ~wanted
    left_over = 0 if wanted is None else _SLOWEST * share_of_batch(wanted)
    start = _Bracket(zero, infinity, zero, total, guess.astype(dtype), zero, done)
    return lax.while_loop(unfinished, narrow, start)


def _split(
    values: jax.Array, weights: jax.Array | None, trial: jax.Array
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The weight up to `trial`, and the nearest entry on each side of it."""
    under, over = values <= trial, values > trial
    if weights is not None:
        under, over = under & (weights > 0), over & (weights > 0)
    mass = jnp.where(under, 1 if weights is None else weights, jnp.zeros_like(values))
    return mass.sum(), jnp.where(under, values, 0).max(), jnp.where(over, values, jnp.inf).min()


def weighted_median(
    values: jax.Array, weights: jax.Array | None, guess: jax.Array, share: jax.Array | float = 0.5
) -> jax.Array:
    """The weighted median of non-negative `values`, differentiable through the middle entries."""
    fixed, weights, guess, share = lax.stop_gradient((values, weights, guess, share))
    median = jnp.zeros((), values.dtype)
    for end in middle_values(fixed, weights, guess, share=share):
        mass = jnp.where(fixed == end, 1 if weights is None else weights, jnp.zeros_like(fixed))
        median += jnp.where(mass > 0, mass * values, 0).sum() / mass.sum() / 2
    return median


def signed_quantile(
    values: jax.Array, weights: jax.Array | None, count: jax.Array, level: float
) -> jax.Array:
    """The `level` quantile of `count` observations, interpolated as NumPy and R do by default."""
    ones = jnp.ones_like(values) if weights is None else weights
    negative = (ones * (values < 0)).sum() / ones.sum()
    guess = (ones * jnp.abs(values)).sum() / ones.sum()

    def at_rank(rank: jax.Array) -> jax.Array:
        share = (jnp.minimum(rank, count - 1) + 0.5) / count
        sign = jnp.where(share < negative, -1, 1)
        share = jnp.where(share < negative, 1 - share, share)
        low, high = middle_values(jnp.maximum(sign * values, 0), weights, guess, share=share)
        return sign * (low + high) / 2

    rank, part = jnp.divmod((count - 1) * level, 1)
    lower, upper = lax.map(at_rank, jnp.stack([rank, rank + 1]))
    return lower + part * (upper - lower)
