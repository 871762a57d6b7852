"""What a robust low-rank fit minimises: a loss, and the level at which it is applied.

One number, the level, stands for whatever the loss needs:

- for a loss with a cut-off, it is the scale s;
- for a loss with a kink at zero (L1, Quantile, Lp with p < 2), it is the width over which the kink
  is rounded, a small share of the typical residual;
- for the other powers it only keeps the numbers in range.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from sketchjax.arguments.options import all_positive, as_loss, as_max_steps, as_scale, as_tol
from sketchjax.arguments.probing import with_traits
from sketchjax.core.tracing import pytree, static
from sketchjax.losses import Loss, traits_of
from sketchjax.problem import Problem
from sketchjax.status import Status, gated

_MAX_STEPS = 2000
_FLOAT32_TOL, _FLOAT64_TOL = 1e-4, 1e-7
# A residual of this many roundings of a typical entry is the solver's own error. At an exact fit,
# derivatives allow the second factor more.
_SOLVER_ROUNDINGS, _ROUNDING_ERRORS = 8, 128
# Under this tolerance a fit has settled which residuals lie on a kink.
_SETTLING_TOL = 1e-6
# Two values of a loss differ if one is this many times the other.
_DISTINCT = 1.001


@pytree
class Request(Problem):
    """The caller's choices, checked."""

    tol: Any
    max_steps: Any

    @classmethod
    def checked(
        cls, loss: Any, scale: Any, tol: Any, max_steps: Any, dtype: Any, throw: bool
    ) -> "Request":
        loss = with_traits(as_loss(loss, dtype), dtype)
        return cls(
            loss,
            as_scale(scale, loss, dtype, throw),
            as_tol(tol, dtype, throw),
            as_max_steps(_MAX_STEPS if max_steps is None else max_steps),
        )

    def only_if(self, sound: jax.Array) -> "Request":
        """A failed problem takes no steps, so that it does not hold up its batch."""
        return gated(sound, self).replace(max_steps=jnp.where(sound, self.max_steps, 0))

    def invalid(self) -> tuple[jax.Array, Status]:
        return ~(self.in_range() & all_positive(self.tol)), Status.BAD_PARAMETER


@pytree
class Goal(Problem):
    """A loss in the solver's units. `scale` is None where it is estimated or not needed.

    `typical` is the usual size of the data, and `offset` that of what was subtracted from it.
    Residuals under `resolution` are rounding errors: several of the solver's, or the one that
    stored the data.
    """

    typical: jax.Array
    offset: jax.Array
    resolution: jax.Array
    tol: jax.Array
    max_steps: jax.Array
    rounding: float = static()

    @classmethod
    def of(
        cls,
        options: Request,
        unit: Any,
        typical: jax.Array,
        rounding: float,
        kinked_tol: float = 0.0,
        offset: jax.Array | float = 0.0,
    ) -> "Goal":
        """For data divided by `unit`. A kink is rounded over `rounding` times the spread."""
        loss, eps = options.loss, jnp.finfo(typical.dtype).eps
        scale: Any = options.scale
        if loss.scale_free:
            # A smoothed quantile loss is stated in the data's own units.
            check = traits_of(loss).check
            scale = None if check is None or check.width is None else 1
        tol = options.tol
        if tol is None:
            tol = _FLOAT32_TOL if typical.dtype == jnp.float32 else _FLOAT64_TOL
            tol = jnp.where(_is_kinked(loss, scale), max(tol, kinked_tol), tol)
        typical, offset = lax.stop_gradient((typical, offset))
        return cls(
            loss,
            None if scale is None else scale / unit,
            typical,
            jnp.asarray(offset, typical.dtype),
            eps * (_SOLVER_ROUNDINGS * typical + offset),
            lax.stop_gradient(jnp.asarray(tol, typical.dtype)),
            jnp.asarray(options.max_steps, jnp.int32),
            rounding,
        )

    @property
    def homogeneous(self) -> bool:
        return self.loss.scale_free and self.scale is None

    @property
    def kinked(self) -> Any:
        return _is_kinked(self.loss, self.scale)

    @property
    def may_be_steep(self) -> bool:
        traits = traits_of(self.loss)
        return not (traits.quadratic or traits.subquadratic) and traits.check is None

    @property
    def steep(self) -> Any:
        """Whether the loss grows faster than a square, so that reweighting would overshoot."""
        if not self.may_be_steep:
            return False
        probe = jnp.asarray(2, self.typical.dtype)
        return self.loss.curvature(probe) > _DISTINCT * self.loss.weight(probe)

    @property
    def robust(self) -> Any:
        """Whether large residuals get less weight than least squares gives them."""
        return self.kinked if self.homogeneous else ~jnp.asarray(self.steep)

    def level(self, spread: jax.Array, otherwise: jax.Array) -> jax.Array:
        """The level at a solution whose residuals have this `spread`."""
        if self.scale is not None:
            return jnp.maximum(self.scale, self.resolution)
        if self.homogeneous:
            spread = jnp.where(self.kinked, self.rounding * spread, otherwise)
        return jnp.maximum(spread, self.resolution)

    def _argument(self, r: jax.Array, level: jax.Array) -> jax.Array:
        u = r * (1 / level)
        if not self.homogeneous:
            return u
        width = jnp.where(self.kinked, 1, jnp.finfo(r.dtype).eps).astype(r.dtype)
        return jnp.where(jnp.abs(u) > width, u, jnp.where(u < 0, -width, width))

    def weight(self, r: jax.Array, level: jax.Array, warm: Any = False) -> jax.Array:
        """ψ(r)/r up to a constant. While `warm`, a loss that is not convex gives way to L1."""
        weight = self.loss.weight(self._argument(r, level))
        if self.loss.convex or warm is False:
            return weight
        return jnp.where(warm, level / jnp.maximum(jnp.abs(r), level), weight)

    def curvature(self, r: jax.Array, level: jax.Array, weight: jax.Array) -> jax.Array:
        """The curvature of the quadratic that stands in for the loss during one step."""
        # Only the class can vouch for a loss whose parameters are traced.
        symmetric = type(self.loss).symmetric is True
        if symmetric and not self.may_be_steep:
            return weight
        u = self._argument(r, level)
        # An asymmetric loss may be steeper on the other side of zero.
        other = weight if symmetric else self.loss.weight(-u)
        return jnp.maximum(jnp.maximum(weight, other), self.loss.curvature(u))

    def cost(self, r: jax.Array, level: jax.Array) -> jax.Array:
        """The loss up to a constant that depends on `level` alone."""
        return self.loss(r / level)

    def objective(self, r: jax.Array, level: jax.Array, unit: Any) -> jax.Array:
        """s²·M(r/s) in the caller's units."""
        if self.homogeneous:
            return self.loss(r * unit)
        scale = level if self.scale is None else self.scale
        return self.loss(r / scale) * (scale * unit) * (scale * unit)

    def for_derivatives(self, level: jax.Array) -> "Goal":
        """At an exact fit, every residual that is a rounding error must count as zero."""
        factor = jnp.where(level <= self.resolution, _ROUNDING_ERRORS, 1).astype(level.dtype)
        return self.replace(resolution=factor * self.resolution)

    def is_loose(self, level: jax.Array) -> jax.Array:
        """Whether a fit may have stopped before it settled which residuals lie on the kink."""
        return (self.tol > _SETTLING_TOL) & (level > self.resolution) & self.kinked

    def is_exact(self, level: jax.Array) -> jax.Array:
        """Whether the estimated scale has fallen to zero."""
        return (level <= self.resolution) & self.estimates_scale

    def scale_in(self, level: jax.Array, unit: Any) -> jax.Array:
        """The scale of a result, in the caller's units."""
        scale = (level if self.scale is None else self.scale) * unit
        return self.reported_scale(scale, self.is_exact(level))


def _is_kinked(loss: Loss, scale: Any) -> Any:
    traits = traits_of(loss)
    if not loss.scale_free or scale is not None or traits.quadratic:
        return False
    if traits.check is not None:
        return True
    return lax.stop_gradient(loss.weight(jnp.float32(1)) > _DISTINCT * loss.weight(jnp.float32(16)))


def rough_spread(residuals: jax.Array, weights: jax.Array | None, floor: jax.Array) -> jax.Array:
    """The geometric mean of |r| + floor along the last axis: robust enough to compare starts."""
    return jnp.exp(jnp.average(jnp.log(jnp.abs(residuals) + floor), -1, weights))
