"""Penalties on the coefficients."""

import jax
import jax.numpy as jnp

from sketchjax.core.tracing import pytree


@pytree
class Ridge:
    """½·Σ strength·coef², with one strength or one for each coefficient."""

    strength: jax.Array

    def __call__(self, coef: jax.Array) -> jax.Array:
        return (self.strength * coef * coef).sum() / 2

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
        return Ridge(self.strength * factor)

    def in_columns(self, gain: jax.Array, intercept: bool) -> "Ridge":
        """The same penalty on x = coef/gain. An intercept comes last, and is free."""
        strength = jnp.minimum(self.strength * gain * gain, jnp.finfo(gain.dtype).max)
        return Ridge(jnp.pad(strength, (0, int(intercept))))
