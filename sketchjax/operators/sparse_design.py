"""The `Design` of a sparse matrix, which works on the stored entries."""

from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import lax

from sketchjax.core.indexing import pick
from sketchjax.core.products import dot, transposed_dot
from sketchjax.core.tracing import pytree, when
from sketchjax.operators.base import LinearOperator, SketchHooks
from sketchjax.operators.design import Design, scale_rows
from sketchjax.operators.typical import ninther, typical_indices


@pytree
class SparseDesign(Design):
    """A column with an entry in nearly every row could have a mean that dwarfs its spread.

    So `centred_copy` has an `origin` subtracted from such columns already.
    """

    origin: jax.Array | None = None
    centred_copy: Any = None

    @classmethod
    def of(cls, matrix: LinearOperator, live: jax.Array | None, intercept: bool) -> Self:
        return super().of(matrix, live, intercept).replace(has_shift=intercept)

    @property
    def _stored(self) -> Any:
        return self.matrix if self.centred_copy is None else self.centred_copy

    @property
    def offset(self) -> jax.Array:
        shift = self.shift if self.origin is None else self.shift - self.origin
        return (shift if self.residue is None else shift + self.residue) * self.gain

    def about(self, center: jax.Array | None) -> Self:
        design = super().about(center)
        if center is None:
            return design
        copy, origin = self.matrix.absorb(center)
        return design.replace(origin=origin, centred_copy=copy)

    def with_gain_applied(self) -> Self:
        design = super().with_gain_applied()
        if self.origin is None:
            return design
        copy = self.centred_copy.scale_columns(self.gain)
        return design.replace(origin=self.origin * self.gain, centred_copy=copy)

    def precentred(self) -> Self:
        """Only full columns are centred, which keeps the entries in their order for `gram`."""
        if not self.intercept or not self.matrix.values.size:
            return self
        matrix, live = lax.stop_gradient(self.matrix), self._mask(None)
        weights = None if self.live is None or not self.live.ndim else live
        typical = ninther(matrix.take(typical_indices(len(live), weights)))

        def full_columns(_: jax.Array) -> jax.Array:
            # Sums of the row numbers' squares tell a full column from one with repeated entries.
            def marks(rows: jax.Array, present: jax.Array) -> jax.Array:
                return jnp.stack([present, present * (rows.astype(jnp.uint32) + 1) ** 2], 1)

            found = marks(matrix.rows, (matrix.values != 0) & (live[matrix.rows] > 0))
            wanted = marks(jnp.arange(len(live)), live > 0).sum(0, dtype=jnp.uint32)
            return (jax.ops.segment_sum(found, matrix.columns, len(typical)) == wanted).all(1)

        full = when((typical != 0).any(), full_columns, jnp.zeros(len(typical), bool))
        origin = jnp.where(full & jnp.isfinite(typical), typical, 0)
        change = jnp.where(matrix.values != 0, origin[matrix.columns], 0)
        copy = self.matrix.with_values(self.matrix.values - change)
        return self.replace(origin=origin, centred_copy=copy)

    @property
    def gram_cost(self) -> float:
        count, width = self.shape
        stored = self.matrix.values.size
        # Entries beyond a full row's are padding, which pairs with nothing.
        return 2 + min(stored / count, width) / 2 + width**3 / (100 * (stored + count))

    def _scaled(self) -> Any:
        """A·gain, with dead rows and bad entries at zero."""
        matrix = self._stored
        if self.live is not None:
            live = self.live[matrix.rows] if self.live.ndim else True
            matrix = matrix.with_values(
                jnp.where(live & jnp.isfinite(matrix.values), matrix.values, 0)
            )
        return matrix.scale_columns(self.gain)

    def _factors(self) -> tuple[Any, jax.Array]:
        if self.live is None:
            return self._stored, self.gain
        return self._scaled(), jnp.ones_like(self.gain)

    def stored_squares(self) -> jax.Array:
        return self._scaled().squared_row_lengths()

    def column_means(self) -> jax.Array:
        if not self.has_shift:
            return super().column_means()
        matrix, count = self.matrix, self.shape[0]
        centred = matrix.values - jnp.where(matrix.values != 0, self.shift[matrix.columns], 0)
        sums = matrix.with_values(centred).transposed_times(jnp.ones((count, 1), self.dtype))[:, 0]
        absent = (count - matrix.nonzeros_by_column()).astype(self.dtype)
        return (sums - absent * self.shift) / count * self.gain

    def gram(
        self, weights: jax.Array | None, basis: jax.Array | None = None, stride: Any = None
    ) -> jax.Array:
        scaled, weights = self._scaled(), self._mask(weights)
        gram = scaled.gram(weights)
        if self.has_shift:
            sums = scaled.transposed_times(weights)
            gram = self._less_offset(
                self._less_offset(gram, sums).T, self._less_offset(sums, weights.sum())
            )
        if basis is None:
            basis = jnp.eye(len(gram), dtype=self.dtype)
        else:
            gram = transposed_dot(basis, dot(gram, basis))
        repaired = SparseDesign._repair(*lax.stop_gradient((self, gram, weights, basis)))
        return repaired + (gram - lax.stop_gradient(gram))

    def _repair(self, gram: jax.Array, weights: jax.Array, basis: jax.Array) -> jax.Array:
        """Recompute by products the few columns of `gram` that cancellation has spoilt."""
        size = jnp.append(1 + jnp.abs(self.offset), jnp.ones(1, self.dtype))
        growth = ((basis * size[: len(basis), None]) ** 2).sum(0)
        spoilt = growth * jnp.finfo(self.dtype).eps ** 0.5 > 1
        order = jnp.argsort(jnp.where(spoilt, growth, jnp.inf))

        def recompute(position: jax.Array, gram: jax.Array) -> jax.Array:
            j = order[position]
            column = dot(self.transposed_times(weights * self.times(basis[:, j])), basis)
            return gram.at[j].set(column).at[:, j].set(column)

        return lax.fori_loop(0, spoilt.sum(), recompute, gram)

    def column_sizes(
        self, weights: jax.Array | None, blur: jax.Array, stride: Any = None
    ) -> tuple[jax.Array, jax.Array, jax.Array]:
        weights, values, columns = self._mask(weights), self.matrix.values, self.matrix.columns
        weight, weights = weights.sum(), jnp.sqrt(weights)
        # A stored zero, such as padding, counts as absent.
        shares = jnp.where((values != 0) & jnp.isfinite(values), weights[self.matrix.rows], 0)
        centred = self.matrix.with_values(values - self.shift[columns]).scale_columns(self.gain)
        sizes = jnp.where(shares > 0, jnp.abs(centred.values), 0)
        terms = jnp.stack([shares, shares * sizes, (sizes > blur[columns]).astype(self.dtype)], 1)
        stored, sizes, excess = jax.ops.segment_sum(terms, columns, len(self.shift)).T
        # Counting tells exactly which columns are full, so that a constant one has no spread.
        counts = jax.ops.segment_sum((shares > 0).astype(jnp.int32), columns, len(self.shift))
        total, zero = weights.sum(), jnp.abs(self.shift * self.gain)
        gaps = (counts != (weights > 0).sum()) & (zero > 0)
        absent = jnp.maximum(jnp.abs(total - stored), jnp.finfo(self.dtype).eps * total)
        return weight, (sizes + gaps * absent * zero) / total, gaps | (excess > 0)

    def column_squares(self, weights: jax.Array) -> jax.Array:
        scaled, weights, shift = self._scaled(), self._mask(weights), self.offset
        terms = scaled.values * (scaled.values - 2 * shift[scaled.columns])
        squares = scaled.with_values(terms).transposed_times(weights) + shift**2 * weights.sum()
        return jnp.append(squares, weights.sum()) if self.intercept else squares

    def finite_rows(self) -> jax.Array:
        probe = jnp.ones(self.matrix.shape[1], self.dtype)
        bad = (~jnp.isfinite(self.matrix.values)).astype(self.dtype)
        return self.matrix.with_values(bad).times(probe) == 0

    def sketch_weighted(self, sketch: SketchHooks, roots: jax.Array | None) -> jax.Array:
        if roots is None:
            return self.sketched(sketch)
        scaled, roots = self._scaled(), self._mask(roots)
        scaled = scaled.with_values(scale_rows(scaled.values, pick(roots, scaled.rows)))
        ones = sketch.apply_dense(roots[:, None], None)[:, 0]
        return self._less_offset(scaled.sketched(sketch), ones)

    def group_sums(self, weights: jax.Array, groups: jax.Array, count: int) -> jax.Array:
        scaled, weights = self._scaled(), self._mask(weights)
        sums = jnp.zeros((count, len(self.shift)), self.dtype)
        sums = sums.at[groups[scaled.rows], scaled.columns].add(
            scaled.values * weights[scaled.rows]
        )
        return self._less_offset(sums, jax.ops.segment_sum(weights, groups, count))
