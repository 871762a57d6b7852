"""What every robust fit shares: a loss M, and the scale s at which it is applied."""

import jax
import jax.numpy as jnp

from sketchjax.core.tracing import Replaceable, pytree
from sketchjax.losses import Loss


@pytree
class Problem(Replaceable):
    """Minimise Σ weights·s²·M(r/s). A `scale` of None is estimated, unless the loss needs none.

    A subclass says what the residuals r are.
    """

    loss: Loss
    scale: jax.Array | None

    @property
    def estimates_scale(self) -> bool:
        return self.scale is None and not self.loss.scale_free

    def in_range(self) -> jax.Array:
        """Whether the parameters are valid. Traced values cannot raise."""
        valid = jnp.all(jnp.asarray(self.loss.in_range()))
        return valid if self.scale is None else valid & (self.scale > 0) & (self.scale < jnp.inf)

    def reported_scale(self, scale: jax.Array, exact: jax.Array) -> jax.Array:
        """The scale of a result: 1 for a loss that has none, and 0 at an `exact` fit."""
        return jnp.ones_like(scale) if self.loss.scale_free else jnp.where(exact, 0, scale)
