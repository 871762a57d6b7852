"""What sets the scale s, and how an iteration moves towards it."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from sketchjax.core.products import summed
from sketchjax.core.tracing import pytree
from sketchjax.linalg.quantiles import middle_values, weighted_median
from sketchjax.linalg.rank import positive_or
from sketchjax.losses import Tukey

#: The median of |N(0, 1)|.
NORMAL_MAD = 0.6744897501960817
#: The bisquare whose S-scale has a breakdown point of one half and is 1 for N(0, 1).
S_LOSS = Tukey(1.54764)
# The solution follows the scale down, so the scale must not outrun it.
_LARGEST_DROP = 10
# Right after a drop the solution lags, and its target would undo the drop.
_LARGEST_RISE = 1.5
# A gradient this small, beside the relative gap, is too small to turn the gap's sign.
_SURE = 0.003
# The logarithm of the largest term of a sum of powers stays this close to 0.
_POWER_RANGE = 3
# Newton's method for the S-scale changes its logarithm by at most this much, and by at most this
# share of the bracket, across which it could cycle.
_LONGEST_LOG_STEP, _BRACKET_SHARE = 3, 0.7
_MAX_S_ROUNDS = 60
# Two secants agree if they differ by less than this share.
_STEADY = 0.25
# A step is poor if it leaves more than this share of the gap.
_POOR_GAIN = 0.5
# The bounds on a secant step, as a multiple of the gap.
_LEAST_STRETCH, _MOST_STRETCH = 0.05, 1e4

Weights = jax.Array | None


class ScaleRule:
    """The scale that a residual calls for."""

    @property
    def fixed(self) -> jax.Array | None:
        """The scale, if no residual changes it."""
        return None

    def target(self, residual: jax.Array, weights: Weights, scale: jax.Array) -> jax.Array:
        """The scale for `residual`. `scale` is a positive guess."""
        raise NotImplementedError

    def towards(self, residual: jax.Array, weights: Weights, scale: jax.Array) -> jax.Array:
        """One cheap step from `scale` towards the `target`."""
        return self.target(residual, weights, scale)

    def opening(self, target: jax.Array, exact: jax.Array, wide: jax.Array) -> jax.Array:
        """The scale to start from. At a start that is `exact`, the mean residual is `wide`."""
        return target

    @property
    def is_unit(self) -> jax.Array | bool:
        """Whether the fit does not depend on the scale, which may then jump to its target."""
        return False

    def equation(self, residual: jax.Array, weights: Weights, scale: jax.Array) -> jax.Array:
        """A differentiable number that is zero at the right scale."""
        raise NotImplementedError


@pytree
class FixedScale(ScaleRule):
    value: jax.Array

    @property
    def fixed(self) -> jax.Array:
        return self.value

    def target(self, residual: jax.Array, weights: Weights, scale: jax.Array) -> jax.Array:
        return self.value


@pytree
class MedianScale(ScaleRule):
    """`factor` times the weighted median of |r|, or its quantile at `share`."""

    factor: jax.Array | float = 1 / NORMAL_MAD
    share: jax.Array | float = 0.5

    def target(self, residual: jax.Array, weights: Weights, scale: jax.Array) -> jax.Array:
        guess = scale / self.factor
        low, high = middle_values(jnp.abs(residual), weights, guess, share=self.share)
        return self.factor * (low + high) / 2

    def opening(self, target: jax.Array, exact: jax.Array, wide: jax.Array) -> jax.Array:
        # A start that fits most rows need not be the limit s → 0.
        return jnp.where(exact, wide, target / jnp.minimum(self.factor, 1))

    def equation(self, residual: jax.Array, weights: Weights, scale: jax.Array) -> jax.Array:
        size = weighted_median(jnp.abs(residual), weights, scale / self.factor, self.share)
        return (scale - self.factor * size) / lax.stop_gradient(scale)


def median_scale(residual: jax.Array, weights: Weights, guess: jax.Array) -> jax.Array:
    """median(|r|)/0.67449, the standard deviation of normal residuals. It is differentiable."""
    flat = None if weights is None else weights.ravel()
    median = weighted_median(jnp.abs(residual).ravel(), flat, guess * NORMAL_MAD)
    return jnp.where(jnp.isfinite(median), median, 0) / NORMAL_MAD


@pytree
class PowerScale(MedianScale):
    """For |r|ᵖ: under p = 2 a width that rounds the kink, otherwise a unit that cannot overflow."""

    power: jax.Array | float = 2.0

    def target(self, residual: jax.Array, weights: Weights, scale: jax.Array) -> jax.Array:
        width = super().target(residual, weights, scale)
        largest = jnp.abs(residual if weights is None else residual * (weights > 0)).max()
        # A new unit would undo the preconditioner, so the old one stays while it serves.
        serves = jnp.abs(self.power * jnp.log(largest / scale)) < _POWER_RANGE
        return jnp.where(self.power < 2, width, jnp.where(serves, scale, largest))

    @property
    def is_unit(self) -> jax.Array:
        return jnp.asarray(self.power) >= 2


@pytree
class SScale(ScaleRule):
    """The s at which the bisquare of r/s, scaled to a maximum of 1, has the mean `share`."""

    share: jax.Array

    def target(self, residual: jax.Array, weights: Weights, scale: jax.Array) -> jax.Array:
        """Newton's method in log s, within a bracket."""
        shares, eps = _shares(residual, weights), float(jnp.finfo(scale.dtype).eps)

        def newton(state: Any) -> Any:
            scale, low, high, _, rounds = state
            v = residual / scale
            excess = summed(shares * bisquare(v)) - self.share
            slope = summed(shares * S_LOSS.psi(v) * jnp.clip(v, -2, 2)) * 6 / S_LOSS.c**2
            low, high = jnp.where(excess > 0, scale, low), jnp.where(excess > 0, high, scale)
            change = excess / positive_or(slope, eps)
            change = jnp.clip(change, -_LONGEST_LOG_STEP, _LONGEST_LOG_STEP)
            short = jnp.abs(change) <= _BRACKET_SHARE * jnp.log(high / low)
            moved = jnp.where(short, scale * jnp.exp(change), jnp.sqrt(low) * jnp.sqrt(high))
            moved = jnp.where(jnp.isnan(excess), jnp.nan, moved)
            return moved, low, high, jnp.abs(change), rounds + 1

        def unfinished(state: Any) -> jax.Array:
            # Where most residuals are zero there is no root, and the search heads for 0.
            return (state[3] > eps**0.5) & (state[0] > scale * eps) & (state[4] < _MAX_S_ROUNDS)

        zero = jnp.zeros_like(scale)
        return lax.while_loop(unfinished, newton, (scale, zero, zero + jnp.inf, zero + 1, zero))[0]

    def towards(self, residual: jax.Array, weights: Weights, scale: jax.Array) -> jax.Array:
        return scale * (1 - self.equation(residual, weights, scale) / self.share)

    def equation(self, residual: jax.Array, weights: Weights, scale: jax.Array) -> jax.Array:
        return self.share - summed(_shares(residual, weights) * bisquare(residual / scale))


def _shares(residual: jax.Array, weights: Weights) -> jax.Array | float:
    return 1 / len(residual) if weights is None else weights / weights.sum()


def bisquare(v: jax.Array) -> jax.Array:
    """The S-estimate's ρ, which rises from 0 to 1."""
    return S_LOSS(v) * (6 / S_LOSS.c**2)


class ScaleSearch(NamedTuple):
    """The last scale that was judged, how far its target lay from it, and the secant's step length.

    The fixed point lies between `low` and `high`.
    """

    scale: jax.Array
    gap: jax.Array
    stretch: jax.Array
    low: jax.Array
    high: jax.Array

    @classmethod
    def at(cls, scale: jax.Array, gap: jax.Array | float = 0.0) -> "ScaleSearch":
        zero = jnp.zeros_like(scale)
        return cls(scale, zero + gap, zero, zero, zero + jnp.inf)


def next_scale(
    last: ScaleSearch, scale: jax.Array, target: jax.Array, sure: jax.Array
) -> tuple[jax.Array, ScaleSearch]:
    """The next scale of the fixed-point iteration s = target(s).

    The plain iteration is linear and can be very slow or cycle. A secant step replaces it where two
    slopes in a row agree, or where it overshoots. If the fit at `scale` is solved so well that the
    sign of the gap is `sure`, that narrows a bracket, in which bisection replaces poor steps.
    """
    gap = target - scale
    moved = (scale != last.scale) & (gap != last.gap)
    stretch = jnp.where(moved, (scale - last.scale) / jnp.where(moved, last.gap - gap, 1), 1)
    steady = jnp.abs(stretch - last.stretch) < _STEADY * jnp.abs(stretch)
    overshot = jnp.sign(gap) * last.gap < 0
    overshot &= (jnp.abs(gap) > _POOR_GAIN * jnp.abs(last.gap)) & (stretch > 0) & (stretch < 1)
    # A negative stretch means that the fixed point nearby repels, so move on faster.
    secant = steady | overshot | (sure & (stretch > 0))
    factor = jnp.where(secant, jnp.clip(jnp.abs(stretch), _LEAST_STRETCH, _MOST_STRETCH), 1)
    following = jnp.clip(scale + factor * gap, scale / _LARGEST_DROP, scale * _LARGEST_RISE)

    low = jnp.where(sure & (gap > 0), scale, last.low)
    high = jnp.where(sure & (gap < 0), scale, last.high)
    closed = sure & (low > 0) & (high < jnp.inf)
    poor = (
        (following <= low) | (following >= high) | (jnp.abs(gap) > _POOR_GAIN * jnp.abs(last.gap))
    )
    following = jnp.where(closed & poor & (gap != 0), jnp.sqrt(low) * jnp.sqrt(high), following)
    # A bracket that has shrunk to nothing held a wrong sign.
    empty = high <= low * (1 + 4 * jnp.finfo(scale.dtype).eps)
    low, high = jnp.where(empty, 0, low), jnp.where(empty, jnp.inf, high)
    return following, ScaleSearch(scale, gap, stretch, low, high)


def is_sure(error: jax.Array, scale: jax.Array, target: jax.Array) -> jax.Array:
    """Whether a fit whose gradient is down to `error` tells on which side the fixed point lies."""
    return error * scale <= _SURE * jnp.abs(target - scale)
