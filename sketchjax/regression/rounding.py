"""How large the rounding errors in a regression's residuals are."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from sketchjax.core.products import dot
from sketchjax.operators.design import Design
from sketchjax.operators.typical import ninther, typical_indices

# The intercept and the smallest target enter a residual through one rounding, not several.
_ONE_ROUNDING = 0.25
# A row is huge if its target is this many times the typical one.
_HUGE = 64
# What a product and a sum leave of a target that they should match.
_OWN_ROUNDINGS = 4


class Rounding(NamedTuple):
    """From a few typical rows, since a huge row's rounding does not reach the others."""

    sizes: jax.Array  # (9, k): what each |x| adds to the terms of those rows
    unit: jax.Array  # the least |b| that is not zero, or 1

    @classmethod
    def of(cls, design: Design, b: jax.Array, weights: jax.Array | None) -> "Rounding":
        design, b, weights = lax.stop_gradient((design, b, weights))
        info, rows = jnp.finfo(b.dtype), typical_indices(len(b), weights)
        counted = (b != 0) if weights is None else (b != 0) & (weights > 0)
        targets = jnp.where(counted, jnp.abs(b), 1)
        least = jnp.where(counted, targets, jnp.inf).min()
        usual = jnp.exp(jnp.log(targets).sum() / counted.sum(dtype=b.dtype))
        # Nine rows are too few to find the middle of sizes that span many decades.
        shrink = jnp.where(jnp.abs(b[rows]) > _HUGE * usual, _HUGE * usual / jnp.abs(b[rows]), 1)
        sizes = 2 * jnp.abs(design.take(rows)) * shrink[:, None]
        sizes = sizes.at[:, -1].set(_ONE_ROUNDING) if design.intercept else sizes
        sizes += 0 if design.cancelled is None else _ONE_ROUNDING * design.cancelled
        return cls(sizes, jnp.where(least < jnp.inf, jnp.maximum(least, info.tiny / info.eps), 1))

    def in_basis(self, basis: jax.Array) -> "Rounding":
        """For the columns of Z @ `basis`."""
        return self._replace(sizes=dot(self.sizes, jnp.abs(basis)))

    def level(self, x: jax.Array) -> jax.Array:
        """A typical row's residual from rounding at x. A scale this small means an exact fit."""
        terms = jnp.maximum(ninther(dot(self.sizes, jnp.abs(x))), _ONE_ROUNDING * self.unit)
        return jnp.finfo(x.dtype).eps * terms

    def flushed(self, residual: jax.Array, b: jax.Array, x: jax.Array) -> jax.Array:
        """`residual`, less the rounding errors of huge rows, which would swamp the other rows."""
        own = jnp.finfo(b.dtype).eps * jnp.abs(b)
        noise = (own > _HUGE * self.level(x)) & (jnp.abs(residual) <= _OWN_ROUNDINGS * own)
        return residual - lax.stop_gradient(jnp.where(noise, residual, 0))
