"""What sets the scale s, and how an iteration moves towards it."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from sketchjax.core.tracing import pytree, when
from sketchjax.linalg.quantiles import middle_values, weighted_median
from sketchjax.losses import Tukey
from sketchjax.regression.problem import Problem, positive_or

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
# With fewer rows to spare than this share, the residuals say nothing about the noise.
_SPARE_ROWS = 0.1
# The logarithm of the largest term of a sum of powers stays this close to 0.
_POWER_RANGE = 3


class ScaleRule:
    """The scale that a residual calls for."""

    @property
    def fixed(self) -> jax.Array | None:
        """The scale, if no residual changes it."""
        return None

    def target(self, problem: Problem, residual: jax.Array, scale: jax.Array) -> jax.Array:
        """The scale for `residual`. `scale` is a positive guess."""
        raise NotImplementedError

    def opening(self, target: jax.Array, exact: jax.Array, wide: jax.Array) -> jax.Array:
        """The scale to start from. At a start that is `exact`, the mean residual is `wide`."""
        return target

    def is_unit(self, problem: Problem) -> jax.Array | bool:
        """Whether the fit does not depend on the scale, which may then jump to its target."""
        return False

    def equation(self, problem: Problem, residual: jax.Array, scale: jax.Array) -> jax.Array:
        """A differentiable number that is zero at the right scale."""
        raise NotImplementedError


@pytree
class FixedScale(ScaleRule):
    value: jax.Array

    @property
    def fixed(self) -> jax.Array:
        return self.value

    def target(self, problem: Problem, residual: jax.Array, scale: jax.Array) -> jax.Array:
        return self.value


@pytree
class MedianScale(ScaleRule):
    """`factor` times the weighted median of |r|, or its quantile at `share`."""

    factor: jax.Array | float = 1 / NORMAL_MAD
    share: jax.Array | float = 0.5

    def target(self, problem: Problem, residual: jax.Array, scale: jax.Array) -> jax.Array:
        guess = scale / self.factor
        low, high = middle_values(jnp.abs(residual), problem.weights, guess, share=self.share)
        return self.factor * (low + high) / 2

    def opening(self, target: jax.Array, exact: jax.Array, wide: jax.Array) -> jax.Array:
        # A start that fits most rows need not be the limit s → 0.
        return jnp.where(exact, wide, target / jnp.minimum(self.factor, 1))

    def equation(self, problem: Problem, residual: jax.Array, scale: jax.Array) -> jax.Array:
        size = weighted_median(jnp.abs(residual), problem.weights, scale / self.factor, self.share)
        return (scale - self.factor * size) / lax.stop_gradient(scale)


@pytree
class UnlessSaturated(ScaleRule):
    """`rule`, unless the fit is `saturated`. The scale is then the `spread` of the targets."""

    rule: ScaleRule
    saturated: jax.Array
    spread: jax.Array

    @classmethod
    def of(cls, rule: ScaleRule, problem: Problem, saturated: jax.Array) -> "UnlessSaturated":
        none = jnp.zeros((), problem.b.dtype)
        spread = when(saturated, lambda _: _spread_of_targets(problem), none)
        return cls(rule, spread > 0, spread)

    def target(self, problem: Problem, residual: jax.Array, scale: jax.Array) -> jax.Array:
        return jnp.where(self.saturated, self.spread, self.rule.target(problem, residual, scale))

    def opening(self, target: jax.Array, exact: jax.Array, wide: jax.Array) -> jax.Array:
        return self.rule.opening(target, exact, wide)

    def equation(self, problem: Problem, residual: jax.Array, scale: jax.Array) -> jax.Array:
        held = (scale - self.spread) / lax.stop_gradient(scale)
        return jnp.where(self.saturated, held, self.rule.equation(problem, residual, scale))


def _spread_of_targets(problem: Problem) -> jax.Array:
    """The scale of a fit with no slopes. Where most targets are equal, their mean deviation."""
    b, weights = problem.b, problem.weights
    guess = lax.stop_gradient(positive_or(problem.mean(jnp.abs(b)), 1))
    if problem.design.intercept:
        sides = jnp.stack([jnp.where(b > 0, b, 0), jnp.where(b < 0, -b, 0)])
        above, below = jax.vmap(lambda side: weighted_median(side, weights, guess))(sides)
        b -= above - below
    return (
        positive_or(weighted_median(jnp.abs(b), weights, guess), problem.mean(jnp.abs(b)))
        / NORMAL_MAD
    )


def median_share(count: jax.Array, rank: jax.Array, freedom: jax.Array) -> jax.Array:
    """Which quantile of |r| is typical, for `count` observations of which the fit uses `freedom`.

    A fit can pass through `rank` rows. If that is most of them, the median residual is zero
    whatever the noise, so the median of the others takes its place.
    """
    return jnp.where((2 * freedom > count) & (rank < count), (1 + rank / count) / 2, 0.5)


def estimated_scale(
    problem: Problem, count: jax.Array, rank: jax.Array, freedom: jax.Array
) -> ScaleRule:
    """The default rule. The arguments are those of `median_share`."""
    crowded = 2 * freedom > count
    rule: ScaleRule
    if problem.loss.convex:
        rule = MedianScale(share=median_share(count, rank, freedom))
    else:
        # Σ w·ρ(r/s) = (Σw − rank)/2, as a mean.
        used = jnp.where((2 * rank > count) & ~crowded, jnp.round(freedom), rank)
        rule = SScale(jnp.maximum(count - used, 0.5) / count / 2)
    if problem.penalty is None:
        return rule
    saturated = crowded & (rank > (1 - _SPARE_ROWS) * count) & (problem.penalty > 0).any()
    return UnlessSaturated.of(rule, problem, saturated)


@pytree
class PowerScale(MedianScale):
    """For |r|ᵖ: under p = 2 a width that rounds the kink, otherwise a unit that cannot overflow."""

    def target(self, problem: Problem, residual: jax.Array, scale: jax.Array) -> jax.Array:
        assert problem.degree is not None
        width = super().target(problem, residual, scale)
        largest = jnp.where(problem.weigh(residual) != 0, jnp.abs(residual), 0).max()
        # A new unit would undo the preconditioner, so the old one stays while it serves.
        serves = jnp.abs(problem.degree * jnp.log(largest / scale)) < _POWER_RANGE
        return jnp.where(problem.degree < 2, width, jnp.where(serves, scale, largest))

    def is_unit(self, problem: Problem) -> jax.Array:
        return jnp.asarray(problem.degree) >= 2


@pytree
class SScale(ScaleRule):
    """The s at which the bisquare of r/s, scaled to a maximum of 1, has the mean `share`."""

    share: jax.Array

    def target(self, problem: Problem, residual: jax.Array, scale: jax.Array) -> jax.Array:
        def newton(state: Any) -> Any:
            scale, low, high, _, rounds = state
            v = residual / scale
            excess = problem.mean(bisquare(v)) - self.share
            slope = problem.mean(S_LOSS.psi(v) * jnp.clip(v, -2, 2)) * 6 / S_LOSS.c**2
            low, high = jnp.where(excess > 0, scale, low), jnp.where(excess > 0, high, scale)
            change = jnp.clip(excess / positive_or(slope, problem.eps), -3, 3)
            # A step across most of the bracket could cycle.
            short = jnp.abs(change) <= 0.7 * jnp.log(high / low)
            moved = jnp.where(short, scale * jnp.exp(change), jnp.sqrt(low) * jnp.sqrt(high))
            moved = jnp.where(jnp.isnan(excess), jnp.nan, moved)
            return moved, low, high, jnp.abs(change), rounds + 1

        # Where most residuals are zero there is no root, and the search heads for 0.
        zero, least = jnp.zeros_like(scale), scale * problem.eps
        return lax.while_loop(
            lambda state: (state[3] > problem.eps**0.5) & (state[0] > least) & (state[4] < 60),
            newton,
            (scale, zero, zero + jnp.inf, zero + 1, zero),
        )[0]

    def equation(self, problem: Problem, residual: jax.Array, scale: jax.Array) -> jax.Array:
        return self.share - problem.mean(bisquare(residual / scale))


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
    steady = jnp.abs(stretch - last.stretch) < 0.25 * jnp.abs(stretch)
    overshot = jnp.sign(gap) * last.gap < 0
    overshot &= (jnp.abs(gap) > 0.5 * jnp.abs(last.gap)) & (stretch > 0) & (stretch < 1)
    # A negative stretch means that the fixed point nearby repels, so move on faster.
    secant = steady | overshot | (sure & (stretch > 0))
    factor = jnp.where(secant, jnp.clip(jnp.abs(stretch), 0.05, 1e4), 1)
    following = jnp.clip(scale + factor * gap, scale / _LARGEST_DROP, scale * _LARGEST_RISE)

    low = jnp.where(sure & (gap > 0), scale, last.low)
    high = jnp.where(sure & (gap < 0), scale, last.high)
    closed = sure & (low > 0) & (high < jnp.inf)
    poor = (following <= low) | (following >= high) | (jnp.abs(gap) > 0.5 * jnp.abs(last.gap))
    following = jnp.where(closed & poor & (gap != 0), jnp.sqrt(low) * jnp.sqrt(high), following)
    # A bracket that has shrunk to nothing held a wrong sign.
    empty = high <= low * (1 + 4 * jnp.finfo(scale.dtype).eps)
    low, high = jnp.where(empty, 0, low), jnp.where(empty, jnp.inf, high)
    return following, ScaleSearch(scale, gap, stretch, low, high)


def is_sure(error: jax.Array, scale: jax.Array, target: jax.Array) -> jax.Array:
    """Whether a fit whose gradient is down to `error` tells on which side the fixed point lies."""
    return error * scale <= _SURE * jnp.abs(target - scale)
