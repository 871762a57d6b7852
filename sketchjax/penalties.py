"""Penalties on the coefficients."""

from typing import Any

import jax
import jax.numpy as jnp

from sketchjax.core.tracing import pytree


@pytree
class Ridge:
    """½·factor·Σ strength·coef², with one strength or one for each coefficient.

    Only a standardised problem has a `factor`, which keeps its strengths in range.
    """

    strength: jax.Array
    factor: jax.Array | None = None

    def __call__(self, coef: jax.Array) -> jax.Array:
        return (self.over(1) * coef * coef).sum() / 2

    def over(self, total: jax.Array | float) -> jax.Array:
        """Its Hessian beside the mean of a loss, over rows of this `total` weight."""
        return (
            self.strength / total if self.factor is None else self.strength * (self.factor / total)
        )

    @property
    def isotropic(self) -> bool:
        """Whether a rotation of the coefficients leaves it as it is."""
        return self.strength.ndim == 0

    @property
    def holds(self) -> jax.Array:
        """Whether it is not zero."""
        return (self.strength > 0).any()

    def in_range(self) -> jax.Array:
        return jnp.all((self.strength >= 0) & (self.strength < jnp.inf))

    def times(self, factor: jax.Array | float) -> "Ridge":
        return Ridge(self.strength * factor, self.factor)

    def in_columns(self, gain: jax.Array, intercept: bool, factor: Any = None) -> "Ridge":
        """The same penalty on x = coef/gain. An intercept comes last, and is free."""
        strength = self.over(1 if factor is None else factor) * gain * gain
        strength = jnp.minimum(strength, jnp.finfo(gain.dtype).max)
        return Ridge(jnp.pad(strength, (0, int(intercept))), factor)
