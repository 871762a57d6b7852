"""The standardised matrix for dense data."""

import dataclasses
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import lax

from sketchjax.core.loops import Visit, sum_every, sweep
from sketchjax.core.products import dot
from sketchjax.core.tracing import pytree
from sketchjax.core.tuning import block_length, is_sharded, worth_transposing
from sketchjax.operators.dense import Dense
from sketchjax.operators.design import Apply, Design
from sketchjax.operators.design_block import Block

_FEWEST_STRIPS = 64
_SMALLEST_STRIP = 1 << 20

#: (block of Z, block of further arrays, offset) -> (values for each row, terms to add up)
Work = Callable[[Block, Any, jax.Array], tuple[Any, Any]]


@pytree
class DenseDesign(Design):
    """Each block is standardised as it enters the cache, which costs no extra time."""

    matrix: Dense

    def _length(self, at_least: int = 1) -> int:
        count, width = self.shape
        if is_sharded(self.matrix.values):
            return count
        return block_length(count, width, self.dtype, at_least=max(at_least, width // 2))

    @property
    def blocks(self) -> int:
        return -(-self.shape[0] // self._length())

    @property
    def is_small(self) -> bool:
        return self.blocks == 1 and not is_sharded(self.matrix.values)

    @property
    def has_cheap_rows(self) -> bool:
        return True

    @property
    def strips(self) -> int:
        return -(-self.shape[0] // self._strip_length(None))

    def _strip_length(self, stride: Any) -> int:
        """An accelerator's blocks are too few to skip any."""
        count, width = self.shape
        if (isinstance(stride, int) and stride == 1) or is_sharded(self.matrix.values):
            return self._length()
        return min(self._length(), max(-(-count // _FEWEST_STRIPS), _SMALLEST_STRIP // width))

    @property
    def gram_cost(self) -> float:
        return 2 + self.shape[1] / 16

    def _pass(self, work: Work, rows: Any = None) -> tuple[Visit, Any]:
        """The arguments of a sweep."""

        def visit(blocks: Any, offset: jax.Array, fresh: jax.Array | None) -> Any:
            values, live, rows = blocks
            if fresh is not None:
                live = fresh if live is None else live & fresh
            return work(self.block(self.matrix.swept(values, offset), live), rows, offset)

        live = self.live if self.live is not None and self.live.ndim else None
        return visit, (self.matrix.to_sweep(), live, rows)

    def _for_rows(self, work: Callable[[Block], jax.Array]) -> jax.Array:
        return sweep(*self._pass(lambda z, *_: (work(z), None)), self._length())[0]

    def _sum(self, work: Callable[[Block, Any], Any], rows: Any, stride: Any = 1) -> Any:
        visit, arrays = self._pass(lambda z, rows, _: (None, work(z, rows)), rows)
        return sum_every(stride, visit, arrays, self._strip_length(stride))

    def times(self, x: jax.Array) -> jax.Array:
        return self._for_rows(lambda z: z.times(x))

    def squared_norms(self, x: jax.Array) -> jax.Array:
        return self._for_rows(lambda z: (z.times(x) ** 2).sum(1))

    def transposed_times(self, y: jax.Array) -> jax.Array:
        if self.precise:
            return self._sum(Block.combine_exactly, y)
        return self._sum(lambda z, y: z.combine(y, False), y)

    def round_trip(
        self, x: jax.Array, respond: Callable[[jax.Array, Any], jax.Array], rows: Any
    ) -> tuple[jax.Array, jax.Array]:
        def work(z: Block, rows: Any, _: jax.Array) -> tuple[jax.Array, jax.Array]:
            product = z.times(x)
            return product, z.combine(respond(product, rows), self.precise)

        return sweep(*self._pass(work, rows), self._length())

    def gram(
        self, weights: jax.Array | None, basis: jax.Array | None = None, stride: Any = 1
    ) -> jax.Array:
        return self._sum(lambda z, weights: z.gram(weights, basis), weights, stride)

    def column_sizes(
        self, weights: jax.Array | None, blur: jax.Array, stride: Any = 1
    ) -> tuple[jax.Array, jax.Array, jax.Array]:
        def work(z: Block, weights: jax.Array | None) -> tuple[jax.Array, ...]:
            sizes = jnp.abs(z.columns)
            if weights is not None:
                sizes = jnp.where(weights[:, None] > 0, sizes, 0)
            weights = z.ones if weights is None else z.ones * weights
            roots, varies = jnp.sqrt(weights), ~(sizes.max(0) <= blur)
            sums = (roots[:, None] * sizes).sum(0)
            return weights.sum(), roots.sum(), sums, varies.astype(self.dtype)

        total, roots, sizes, varies = self._sum(work, weights, stride)
        return total, sizes / roots, varies > 0

    def column_squares(self, weights: jax.Array) -> jax.Array:
        return self._sum(lambda z, w: z._replace(columns=z.columns**2).combine(w, False), weights)

    def finite_rows(self) -> jax.Array:
        # A product reads A without a temporary. Its factors are tiny, so that no finite row
        # overflows, but not zero, which a compiler may drop.
        tiny = jnp.full(self.matrix.shape[1], 2.0**-100, self.dtype)
        return jnp.isfinite(self.matrix.times(tiny))

    def sketch(self, apply: Apply, rows: int, row_scale: jax.Array | None) -> jax.Array:
        def work(z: Block, scale: jax.Array | None, offset: jax.Array) -> tuple[None, jax.Array]:
            start = 0 if len(z.ones) == self.shape[0] else offset
            return None, apply(z.whole() if scale is None else z.whole() * scale[:, None], start)

        return sweep(*self._pass(work, row_scale), self._length(8 * rows))[1]

    def group_sums(self, weights: jax.Array, groups: jax.Array, count: int) -> jax.Array:
        def work(z: Block, rows: Any, _: jax.Array) -> tuple[None, jax.Array]:
            return None, jax.ops.segment_sum(z.whole() * rows[0][:, None], rows[1], count)

        return sweep(*self._pass(work, (weights, groups)), self._length(count))[1]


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
