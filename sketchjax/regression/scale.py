"""What sets the scale s, and how an iteration moves towards it."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from sketchjax.linalg.dense import dot
from sketchjax.linalg.selection import middle_values, weighted_median
from sketchjax.losses import Tukey
from sketchjax.regression.problem import Problem, positive_or
from sketchjax.tracing import pytree

#: The median of |N(0, 1)|.
NORMAL_MAD = 0.6744897501960817
#: The bisquare whose S-scale has a breakdown point of one half and is 1 for N(0, 1).
S_LOSS = Tukey(1.54764)
# The solution follows the scale down, so the scale must not outrun it.
_LARGEST_DROP = 10
# Right after a drop the solution lags, and its target would undo the drop.
_LARGEST_RISE = 1.5


class ScaleRule:
    """The scale that a residual calls for."""

    def target(self, problem: Problem, residual: jax.Array, scale: jax.Array) -> jax.Array:
        """The scale for `residual`. `scale` is a positive guess."""
        raise NotImplementedError

    def opening(self, target: jax.Array) -> jax.Array:
        """The scale to start an iteration from."""
        return target

    def equation(self, problem: Problem, residual: jax.Array, scale: jax.Array) -> jax.Array:
        """A differentiable number that is zero at the right scale."""
        raise NotImplementedError


@pytree
class FixedScale(ScaleRule):
    value: jax.Array

    def target(self, problem: Problem, residual: jax.Array, scale: jax.Array) -> jax.Array:
        return self.value


@pytree
class MedianScale(ScaleRule):
    """`factor` times the weighted median of |r|."""

    factor: jax.Array | float = 1 / NORMAL_MAD

    def target(self, problem: Problem, residual: jax.Array, scale: jax.Array) -> jax.Array:
        low, high = middle_values(jnp.abs(residual), problem.weights, scale / self.factor)
        return self.factor * (low + high) / 2

    def opening(self, target: jax.Array) -> jax.Array:
        return target / jnp.minimum(self.factor, 1)

    def equation(self, problem: Problem, residual: jax.Array, scale: jax.Array) -> jax.Array:
        median = weighted_median(jnp.abs(residual), problem.weights, scale / self.factor)
        return (scale - self.factor * median) / lax.stop_gradient(scale)


@pytree
class PowerScale(MedianScale):
    """For |r|ᵖ: under p = 2 a width that rounds the kink, otherwise a unit that cannot overflow."""

    def target(self, problem: Problem, residual: jax.Array, scale: jax.Array) -> jax.Array:
        assert problem.degree is not None
        width = super().target(problem, residual, scale)
        return jnp.where(problem.degree < 2, width, jnp.abs(residual).max() * self.factor)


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


class Chase(NamedTuple):
    """The last scale, how far its target lay from it, and the secant's step length there."""

    scale: jax.Array
    gap: jax.Array
    stretch: jax.Array


def chase(last: Chase, scale: jax.Array, target: jax.Array) -> tuple[jax.Array, Chase]:
    """The next scale of the fixed-point iteration s = target(s).

    The plain iteration is linear and can be very slow or cycle. A secant step replaces it where
    two slopes in a row agree, or where it overshoots.
    """
    gap = target - scale
    moved = (scale != last.scale) & (gap != last.gap)
    stretch = jnp.where(moved, (scale - last.scale) / jnp.where(moved, last.gap - gap, 1), 1)
    steady = jnp.abs(stretch - last.stretch) < 0.25 * jnp.abs(stretch)
    overshot = jnp.sign(gap) * last.gap < 0
    overshot &= (jnp.abs(gap) > 0.5 * jnp.abs(last.gap)) & (stretch > 0) & (stretch < 1)
    # A negative stretch means that the fixed point nearby repels, so move on faster.
    factor = jnp.where(steady | overshot, jnp.clip(jnp.abs(stretch), 0.05, 1e4), 1)
    following = jnp.clip(scale + factor * gap, scale / _LARGEST_DROP, scale * _LARGEST_RISE)
    return following, Chase(scale, gap, stretch)


def smallest_target(problem: Problem) -> jax.Array:
    """The least |b| that is not zero, or 1: a unit for b that no outlier can inflate."""
    smallest = jnp.where(problem.weigh(problem.b) != 0, jnp.abs(problem.b), jnp.inf).min()
    info = jnp.finfo(smallest.dtype)
    return jnp.where(jnp.isfinite(smallest), jnp.maximum(smallest, info.tiny / info.eps), 1)


def rounding_level(problem: Problem, x: jax.Array, unit: jax.Array) -> jax.Array:
    """The residual that rounding alone gives at x. A scale this small means an exact fit."""
    design = problem.design
    shifts = jnp.pad(jnp.abs(design.shift * design.gain), (0, int(design.intercept)))
    return problem.eps * (dot(jnp.abs(x), 1 + shifts / 4) + unit)
