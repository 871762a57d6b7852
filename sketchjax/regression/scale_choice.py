"""Which rule sets the scale of a regression."""

import jax
import jax.numpy as jnp
from jax import lax

from sketchjax.core.tracing import pytree, when
from sketchjax.linalg.quantiles import weighted_median
from sketchjax.linalg.rank import positive_or
from sketchjax.linalg.scale import (
    NORMAL_MAD,
    FixedScale,
    MedianScale,
    PowerScale,
    ScaleRule,
    SScale,
    Weights,
    median_scale,
)
from sketchjax.losses import traits_of
from sketchjax.regression.problem import RegressionProblem

# With fewer rows to spare than this share, the residuals say nothing about the noise.
_SPARE_ROWS = 0.1
# The point of |r|ᵖ is rounded over eps to this power, in typical residuals.
_POWER_ROUNDING = 0.65


def given_scale(problem: RegressionProblem, spread: jax.Array) -> ScaleRule:
    """The rule where no scale is estimated. `spread` is the mean size of the targets."""
    traits = traits_of(problem.loss)
    if traits.power is not None:
        width = jnp.where(traits.power < 2, problem.eps**_POWER_ROUNDING, 1)
        return PowerScale(width.astype(spread.dtype), power=traits.power)
    if traits.check is not None:
        return FixedScale(traits.check.width)
    if problem.loss.scale_free:
        return FixedScale(spread if traits.quadratic else jnp.ones_like(spread))
    assert problem.scale is not None
    return FixedScale(problem.scale)


def estimated_scale(posed: RegressionProblem, rank: jax.Array, freedom: jax.Array) -> ScaleRule:
    """The default rule, for a standardised problem whose fit uses `freedom` degrees of freedom."""
    count = posed.observations
    crowded = 2 * freedom > count
    rule: ScaleRule
    if posed.loss.convex:
        rule = MedianScale(share=median_share(count, rank, freedom))
    else:
        # Σ w·ρ(r/s) = (Σw − rank)/2, as a mean.
        used = jnp.where((2 * rank > count) & ~crowded, jnp.round(freedom), rank)
        rule = SScale(jnp.maximum(count - used, 0.5) / count / 2)
    if posed.penalty is None:
        return rule
    saturated = crowded & (rank > (1 - _SPARE_ROWS) * count) & posed.penalty.holds
    spread = when(saturated, lambda _: _spread_of_targets(posed), jnp.zeros_like(count))
    return _UnlessSaturated(rule, spread)


def median_share(count: jax.Array, rank: jax.Array, freedom: jax.Array) -> jax.Array:
    """Which quantile of |r| is typical, for `count` observations of which the fit uses `freedom`.

    A fit can pass through `rank` rows. If that is most of them, the median residual is zero
    whatever the noise, so the median of the others takes its place.
    """
    return jnp.where((2 * freedom > count) & (rank < count), (1 + rank / count) / 2, 0.5)


@pytree
class _UnlessSaturated(ScaleRule):
    """`rule` if `spread` is 0. Otherwise the fit is saturated, and that is its scale."""

    rule: ScaleRule
    spread: jax.Array

    def target(self, residual: jax.Array, weights: Weights, scale: jax.Array) -> jax.Array:
        return positive_or(self.spread, self.rule.target(residual, weights, scale))

    def opening(self, target: jax.Array, exact: jax.Array, wide: jax.Array) -> jax.Array:
        return self.rule.opening(target, exact, wide)

    def equation(self, residual: jax.Array, weights: Weights, scale: jax.Array) -> jax.Array:
        held = (scale - self.spread) / lax.stop_gradient(scale)
        return jnp.where(self.spread > 0, held, self.rule.equation(residual, weights, scale))


def _spread_of_targets(posed: RegressionProblem) -> jax.Array:
    """The scale of a fit with no slopes. Where most targets are equal, their mean deviation."""
    b, weights = posed.b, posed.weights
    guess = lax.stop_gradient(positive_or(posed.mean(jnp.abs(b)), 1))
    if posed.design.intercept:
        sides = jnp.stack([jnp.where(b > 0, b, 0), jnp.where(b < 0, -b, 0)])
        above, below = jax.vmap(lambda side: weighted_median(side, weights, guess))(sides)
        b -= above - below
    return positive_or(median_scale(b, weights, guess), posed.mean(jnp.abs(b)) / NORMAL_MAD)
