"""The `Design` of a dense matrix, which subtracts the shift before it multiplies."""

import dataclasses
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from sketchjax.core.implicit import known_value
from sketchjax.core.indexing import rows_at
from sketchjax.core.loops import Visit, sweep
from sketchjax.core.products import dot, thin_transposed_dot, transposed_dot
from sketchjax.core.tracing import pytree
from sketchjax.core.tuning import (
    block_length,
    equal_runs,
    fuses_reductions,
    has_cache_blocks,
    worth_transposing,
)
from sketchjax.operators.base import LinearOperator, SketchHooks
from sketchjax.operators.design import Design, scale_rows, side_by_side, sum_squares
from sketchjax.operators.rows import Rows

# With fewer rows, a block's product with a matrix runs at a fraction of the speed.
_SHORTEST_MATRIX_BLOCK = 256
# A pass with a stride has at least so many strips, unless they would have fewer entries than this.
_FEWEST_STRIPS = 64
_SMALLEST_STRIP = 1 << 20

#: (block of Z, block of further arrays, offset) -> (values for each row, terms to add up)
Work = Callable[[Rows, Any, jax.Array], tuple[Any, Any]]


@pytree
class DenseDesign(Design):
    """Each block is standardised as it enters the cache, which costs no extra time.

    Products with a matrix or a sketch take their derivatives from a whole copy of Z. That is
    faster, and does no harm where the gradient is as large as A.
    """

    def _length(self, at_least: int = 1) -> int:
        count, width = self.shape
        if self.sharded:
            return count
        # The k×k terms of a Gram matrix must not cost more to add up than to compute.
        wide = width // 2 if self.gain.ndim else 1
        return block_length(count, width, self.dtype, at_least=max(at_least, wide))

    def _length_for(self, operand: jax.Array) -> int:
        if operand.ndim == 2:
            return self._length(_SHORTEST_MATRIX_BLOCK)
        # A fused product with a vector has no temporary for blocks to bound.
        return self.shape[0] if fuses_reductions() else self._length()

    @property
    def cancelled(self) -> None:
        return None

    @property
    def strips(self) -> int:
        return -(-self.shape[0] // self._strip_length())

    def _strip_length(self) -> int:
        """An accelerator's blocks are too few to skip any."""
        count, width = self.shape
        if self.sharded:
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
            return work(self.standardised(self.matrix.swept(values, offset), live), rows, offset)

        live = self.live if self.live is not None and self.live.ndim else None
        return visit, (self.matrix.to_sweep(), live, rows)

    def _sum(self, work: Callable[[Rows, Any], Any], rows: Any, stride: Any = None) -> Any:
        visit, arrays = self._pass(lambda z, rows, _: (None, work(z, rows)), rows)
        return sweep(
            visit,
            arrays,
            self._strip_length() if stride is not None else self._length(),
            stride=stride,
        )[1]

    def times(self, x: jax.Array) -> jax.Array:
        if not self.has_shift:
            return super().times(x)
        if x.ndim == 1:
            return self._times(x)
        return known_value(
            _times_copy, DenseDesign._times(*lax.stop_gradient((self, x))), (self, x)
        )

    def _times(self, x: jax.Array) -> jax.Array:
        return sweep(*self._pass(lambda z, *_: (z.times(x), None)), self._length_for(x))[0]

    def transposed_times(self, y: jax.Array) -> jax.Array:
        if not self.has_shift:
            return super().transposed_times(y)
        if y.ndim == 1:
            combine = Rows.combine_exactly if self.precise else Rows.combine
            visit = self._pass(lambda z, y, _: (None, combine(z, y)), y)
            return sweep(*visit, self._length_for(y))[1]
        fixed, rows = lax.stop_gradient((self, y))
        visit = fixed._pass(lambda z, y, _: (None, thin_transposed_dot(y, z.whole())), rows)
        return known_value(
            _transposed_times_copy, sweep(*visit, self._length_for(y))[1].T, (self, y)
        )

    def gram_products(self, x: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        """Each block of rows serves both products while it is in the cache.

        On an accelerator, blocks only bound the copy that it makes unless the rows split evenly.
        """
        if self.sharded or (not has_cache_blocks() and equal_runs(self.shape[0], self.stored) > 1):
            return super().gram_products(x)

        def work(z: Rows, *_: Any) -> tuple[None, tuple[jax.Array, ...]]:
            Y = z.times(x)
            largest = jnp.maximum(Y.max(), -Y.min())
            return None, (transposed_dot(Y, Y), thin_transposed_dot(Y, z.whole()).T, largest)

        return sweep(*self._pass(work), self._length_for(x))[1]

    def squared_norms(self, *bases: jax.Array, beside: jax.Array | None = None) -> jax.Array:
        k, (basis, owners) = self.shape[1], side_by_side(bases)

        def work(z: Rows, beside: jax.Array | None, _: jax.Array) -> tuple[jax.Array, None]:
            return sum_squares(z.times(basis[:k]), beside, basis[k:], owners), None

        return sweep(*self._pass(work, beside), self._length_for(basis))[0]

    def round_trip(
        self, x: jax.Array, respond: Callable[[jax.Array, Any], jax.Array], rows: Any
    ) -> tuple[jax.Array, jax.Array]:
        def work(z: Rows, rows: Any, _: jax.Array) -> tuple[jax.Array, jax.Array]:
            product = z.times(x)
            return product, z.combine(respond(product, rows), self.precise)

        return sweep(*self._pass(work, rows), self._length_for(x))

    def gram(
        self, weights: jax.Array | None, basis: jax.Array | None = None, stride: Any = None
    ) -> jax.Array:
        return self._sum(lambda z, weights: z.gram(weights, basis), weights, stride)

    def gram_by_products(self, weights: jax.Array | None, basis: jax.Array) -> jax.Array:
        return self.gram(weights, basis)

    def column_sizes(
        self, weights: jax.Array | None, blur: jax.Array, stride: Any = None
    ) -> tuple[jax.Array, jax.Array, jax.Array]:
        def work(z: Rows, weights: jax.Array | None) -> tuple[jax.Array, ...]:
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
        return self._sum(lambda z, w: z._replace(columns=z.columns**2).combine(w), weights)

    def finite_rows(self) -> jax.Array:
        # A product reads A without a temporary. Its factors are tiny, so that no finite row
        # overflows, but not zero, which a compiler may drop.
        tiny = jnp.full(self.matrix.shape[1], 2.0**-100, self.dtype)
        return jnp.isfinite(self.matrix.times(tiny))

    def block(self, offset: Any, length: int) -> jax.Array:
        by_row = self.live is not None and self.live.ndim
        live = rows_at(self.live, offset, length) if by_row else None  # type: ignore[arg-type]
        return self.standardised(self.matrix.block(offset, length), live).whole()

    def sketched(self, sketch: SketchHooks, start: jax.Array | None = None) -> jax.Array:
        if not self.has_shift:
            return super().sketched(sketch, start)
        return (
            self.sketch_weighted(sketch, None)
            if start is None
            else sketch.apply_computed(self, start)
        )

    def sketch_weighted(self, sketch: SketchHooks, roots: jax.Array | None) -> jax.Array:
        return _computed_sketch(sketch, _Weighted(self, roots))

    def sketched_columns(self, sketch: SketchHooks) -> jax.Array:
        if not self.has_shift:
            return super().sketched_columns(sketch)
        return _computed_sketch(sketch, _Columns(self))

    def group_sums(self, weights: jax.Array, groups: jax.Array, count: int) -> jax.Array:
        def work(z: Rows, rows: Any, _: jax.Array) -> tuple[None, jax.Array]:
            return None, jax.ops.segment_sum(z.whole() * rows[0][:, None], rows[1], count)

        return sweep(*self._pass(work, (weights, groups)), self._length(count))[1]


def _copy_and_gain(design: DenseDesign) -> tuple[jax.Array, jax.Array | int]:
    """Z as their product. One gain for all columns stays out, which saves a pass over a tangent."""
    if design.gain.ndim:
        return design.todense(), 1
    return design.replace(gain=jnp.ones_like(design.gain)).todense(), design.gain


def _times_copy(at: tuple[DenseDesign, jax.Array]) -> jax.Array:
    copy, gain = _copy_and_gain(at[0])
    return dot(copy, at[1]) * gain


def _transposed_times_copy(at: tuple[DenseDesign, jax.Array]) -> jax.Array:
    copy, gain = _copy_and_gain(at[0])
    return thin_transposed_dot(at[1], copy).T * gain


@pytree
class _Computed(LinearOperator):
    """A matrix made from a design, which a sketch reads in blocks."""

    source: DenseDesign

    @property
    def dtype(self) -> np.dtype:
        return self.source.dtype


@pytree
class _Weighted(_Computed):
    """diag(roots) @ Z."""

    roots: jax.Array | None

    @property
    def shape(self) -> tuple[int, int]:
        return self.source.shape

    def block(self, offset: Any, length: int) -> jax.Array:
        roots = None if self.roots is None else rows_at(self.roots, offset, length)
        return scale_rows(self.source.block(offset, length), roots)

    def todense(self) -> jax.Array:
        return scale_rows(self.source.todense(), self.roots)


@pytree
class _Columns(_Computed):
    """Z.T, for one gain and no intercept."""

    @property
    def shape(self) -> tuple[int, int]:
        return self.source.shape[::-1]

    def block(self, offset: Any, length: int) -> jax.Array:
        design = self.source
        rows = design.shift, design.residue
        shift, residue = jax.tree.map(lambda row: rows_at(row, offset, length), rows)
        columns = rows_at(design.matrix.todense(), offset, length, 1)
        return design.replace(shift=shift, residue=residue).standardised(columns, None).columns.T

    def todense(self) -> jax.Array:
        return self.source.todense().T


def _computed_sketch(sketch: SketchHooks, matrix: _Computed) -> jax.Array:
    if matrix.source.sharded:
        return _sketch_of_copy((sketch, matrix))
    fixed_sketch, fixed = lax.stop_gradient((sketch, matrix))
    return known_value(_sketch_of_copy, fixed_sketch.apply_computed(fixed, None), (sketch, matrix))


def _sketch_of_copy(at: tuple[Any, _Computed]) -> jax.Array:
    return at[0] @ at[1].todense()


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
        self, weights: jax.Array | None, basis: jax.Array | None = None, stride: Any = None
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
    return lax.optimization_barrier(design.todense().T)
