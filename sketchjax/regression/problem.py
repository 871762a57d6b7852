"""One regression in standardised columns, as the solvers see it."""

import dataclasses
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import lax

from sketchjax.core.products import dot, row_sums
from sketchjax.core.tracing import pytree
from sketchjax.linalg.whitening import in_basis, raw_design
from sketchjax.losses import Loss, traits_of
from sketchjax.operators.dense import Dense
from sketchjax.operators.dense_design import formed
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
        usual = jnp.exp(row_sums(jnp.log(targets)) / row_sums(counted.astype(b.dtype)))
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


@pytree
class Problem:
    """Minimise s^degree · mean(M(r/s)) + ½·Σ penalty·x², with r = b − Z @ x.

    Solvers work with v = r/s, so no unit of b can overflow. `weights` of None mean ones, `total`
    is their sum, and b is finite on rows of weight zero.
    """

    design: Design
    b: jax.Array
    weights: jax.Array | None
    total: jax.Array
    loss: Loss
    penalty: jax.Array | None
    degree: jax.Array | None  # None means 2
    rounding: Rounding

    def replace(self, **changes: Any) -> Self:
        return dataclasses.replace(self, **changes)

    def on_rows(self, rows: Dense, b: jax.Array, weights: jax.Array | None) -> Self:
        """The same loss and penalty on other rows, which are standardised already."""
        total = jnp.asarray(len(b), b.dtype) if weights is None else weights.sum()
        design = formed(raw_design(rows, None, False))
        return self.replace(design=design, b=b, weights=weights, total=total)

    @property
    def eps(self) -> float:
        return float(jnp.finfo(self.b.dtype).eps)

    @property
    def quadratic(self) -> bool:
        return traits_of(self.loss).quadratic

    def weigh(self, values: jax.Array) -> jax.Array:
        return values if self.weights is None else self.weights * values

    def mean(self, values: jax.Array) -> jax.Array:
        """The weighted mean of one value per row."""
        return self.weigh(values * (1 / self.total)).sum()

    def residual(self, x: jax.Array) -> jax.Array:
        """b − Z @ x. A huge row that x fits as well as rounding lets it has none."""
        return self.rounding.flushed(self.b - self.design.times(x), self.b, x)

    def stiffness(self, scale: jax.Array) -> jax.Array | None:
        """The penalty's Hessian beside that of mean(M(v))."""
        if self.penalty is None or self.degree is None:
            return self.penalty
        return self.penalty * jnp.minimum(scale ** (2 - self.degree), jnp.finfo(scale.dtype).max)

    def downhill_from(self, score: jax.Array, x: jax.Array, scale: jax.Array) -> jax.Array:
        """The downhill gradient in x/s, from `score` = Zᵀ(weights·ψ(v))."""
        stiffness = self.stiffness(scale)
        return score / self.total - (0 if stiffness is None else stiffness * (x / scale))

    def downhill(self, x: jax.Array, residual: jax.Array, scale: jax.Array) -> jax.Array:
        """Minus the gradient in x/s, over s^degree."""
        psi = self.weigh(self.loss.psi(residual / scale))
        return self.downhill_from(self.design.transposed_times(psi), x, scale)

    def psi_size(self, residual: jax.Array, scale: jax.Array, level: jax.Array) -> jax.Array:
        """The root mean square of ψ, with residuals at no less than the `level` of rounding."""
        psi = self.loss.psi(residual / scale)
        return jnp.sqrt(self.mean(psi**2) + self.loss.psi(level / scale) ** 2)

    def penalised(self, gram: jax.Array, basis: jax.Array, scale: jax.Array) -> jax.Array:
        """The Hessian in `basis`, from the weighted Gram matrix in that basis."""
        stiffness = self.stiffness(scale)
        return gram / self.total + (0 if stiffness is None else in_basis(stiffness, basis))


def positive_or(value: jax.Array, default: jax.Array | float) -> jax.Array:
    return jnp.where(value > 0, value, default)
