"""The standardised matrix for a small dense problem, formed once and transposed."""

import dataclasses
from typing import Any, Self

import jax
from jax import lax

from sketchjax.linalg.blocking import worth_transposing
from sketchjax.linalg.dense import dot
from sketchjax.linalg.dense_design import DenseDesign
from sketchjax.linalg.design import Design
from sketchjax.tracing import pytree


@pytree
class FormedDesign(DenseDesign):
    """With each column of Z contiguous, products with a narrow Z are about twice as fast."""

    transposed: jax.Array = dataclasses.field(kw_only=True)

    def replace(self, **changes: Any) -> Self:
        changed = super().replace(**changes)
        return dataclasses.replace(changed, transposed=_transposed(changed))

    def times(self, x: jax.Array) -> jax.Array:
        return dot(x.T, self.transposed).T

    def transposed_times(self, y: jax.Array) -> jax.Array:
        return super().transposed_times(y) if self.precise else dot(self.transposed, y)

    def gram(
        self, weights: jax.Array | None, basis: jax.Array | None = None, stride: Any = 1
    ) -> jax.Array:
        columns = self.transposed if basis is None else dot(basis.T, self.transposed)
        return dot(columns if weights is None else columns * weights, columns.T)


def formed(design: Design) -> Design:
    """`design` for a solver that multiplies by it many times."""
    if not (design.is_small and worth_transposing(design.shape, design.dtype)):
        return design
    return FormedDesign(**vars(design), transposed=_transposed(design))


def _transposed(design: Design) -> jax.Array:
    # Without the barrier, XLA folds the transpose into the products.
    return lax.optimization_barrier(design.block(design.matrix.todense(), design.live).whole().T)
