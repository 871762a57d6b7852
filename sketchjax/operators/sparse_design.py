"""The standardised matrix for sparse data. The shift stays implicit, so no zero is filled in."""

from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import lax

from sketchjax.core.products import dot, transposed_dot
from sketchjax.core.tracing import pytree, when
from sketchjax.operators.design import Apply, Design
from sketchjax.operators.sparse import Sparse
from sketchjax.operators.typical import ninther, typical_indices


@pytree
class SparseDesign(Design):
    """Z = [A·gain, 1] @ C, where the k×k matrix C subtracts the shift.

    A column with an entry in every row may have its `origin` subtracted from the stored values
    instead, which then are `centred`.
    """

    matrix: Sparse
    origin: jax.Array | None = None
    centred: jax.Array | None = None

    @property
    def _stored(self) -> Sparse:
        return self.matrix if self.centred is None else self.matrix.with_values(self.centred)

    @property
    def _offset(self) -> jax.Array:
        """What is still to be subtracted from each column of `_stored`·gain."""
        return (self.shift - (0 if self.origin is None else self.origin)) * self.gain

    def precentred(self) -> Self:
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
        return self.replace(origin=origin, centred=self.matrix.values - change)

    @property
    def gram_cost(self) -> float:
        count, width = self.shape
        stored = self.matrix.values.size
        # Entries beyond a full row's are padding, which pairs with nothing.
        return 2 + min(stored / count, width) / 2 + width**3 / (100 * (stored + count))

    @property
    def cancelled(self) -> jax.Array | None:
        return jnp.pad(jnp.abs(self._offset), (0, 1)) if self.intercept else None

    def _scaled(self) -> Sparse:
        """A·gain, with dead rows and bad entries at zero."""
        values = self._stored.values
        if self.live is not None:
            live = self.live[self.matrix.rows] if self.live.ndim else True
            values = jnp.where(live & jnp.isfinite(values), values, 0)
        return self.matrix.with_values(values * self.gain[self.matrix.columns])

    def _clean(self) -> tuple[Sparse, jax.Array]:
        """A matrix and a column scale whose product is `_scaled()`, with no pass if none is due."""
        if self.live is None:
            return self._stored, self.gain
        return self._scaled(), jnp.ones_like(self.gain)

    def _mask(self, rows: jax.Array | None) -> jax.Array:
        rows = jnp.ones(self.shape[0], self.dtype) if rows is None else rows
        return rows if self.live is None else jnp.where(self.live, rows.T, 0).T

    def _centre(self, columns: jax.Array, ones: jax.Array) -> jax.Array:
        """Y @ Z, from Y @ (A·gain) and Y @ 1."""
        if not self.intercept:
            return columns
        ones = ones[..., None]
        return jnp.concatenate([columns - ones * self._offset, ones], axis=-1)

    def times(self, x: jax.Array) -> jax.Array:
        matrix, gain = self._clean()
        slopes = x[: len(gain)]
        product = matrix.times((gain * slopes.T).T)
        if self.intercept:
            product += x[-1] - dot(self._offset, slopes)
        return self._mask(product)

    def transposed_times(self, y: jax.Array) -> jax.Array:
        matrix, gain = self._clean()
        y = self._mask(y)
        return self._centre(gain * matrix.transposed_times(y), y.sum())

    def gram(
        self, weights: jax.Array | None, basis: jax.Array | None = None, stride: Any = 1
    ) -> jax.Array:
        scaled, weights = self._scaled(), self._mask(weights)
        gram = scaled.gram(weights)
        if self.intercept:
            sums = scaled.transposed_times(weights)
            gram = self._centre(self._centre(gram, sums).T, self._centre(sums, weights.sum()))
        if basis is None:
            basis = jnp.eye(len(gram), dtype=self.dtype)
        else:
            gram = transposed_dot(basis, dot(gram, basis))
        repaired = SparseDesign._repair(*lax.stop_gradient((self, gram, weights, basis)))
        return repaired + (gram - lax.stop_gradient(gram))

    def _repair(self, gram: jax.Array, weights: jax.Array, basis: jax.Array) -> jax.Array:
        """Recompute by products the few columns of `gram` that cancellation has spoilt."""
        size = jnp.append(1 + jnp.abs(self._offset), jnp.ones(1, self.dtype))
        growth = ((basis * size[: len(basis), None]) ** 2).sum(0)
        spoilt = growth * jnp.finfo(self.dtype).eps ** 0.5 > 1
        order = jnp.argsort(jnp.where(spoilt, growth, jnp.inf))

        def recompute(position: jax.Array, gram: jax.Array) -> jax.Array:
            j = order[position]
            column = dot(self.transposed_times(weights * self.times(basis[:, j])), basis)
            return gram.at[j].set(column).at[:, j].set(column)

        return lax.fori_loop(0, spoilt.sum(), recompute, gram)

    def column_sizes(
        self, weights: jax.Array | None, blur: jax.Array, stride: Any = 1
    ) -> tuple[jax.Array, jax.Array, jax.Array]:
        weights, values, columns = self._mask(weights), self.matrix.values, self.matrix.columns
        weight, weights = weights.sum(), jnp.sqrt(weights)
        # A stored zero, such as padding, counts as absent.
        shares = jnp.where((values != 0) & jnp.isfinite(values), weights[self.matrix.rows], 0)
        sizes = jnp.where(
            shares > 0, jnp.abs((values - self.shift[columns]) * self.gain[columns]), 0
        )
        terms = jnp.stack([shares, shares * sizes, (sizes > blur[columns]).astype(self.dtype)], 1)
        stored, sizes, excess = jax.ops.segment_sum(terms, columns, len(self.gain)).T
        # Counting tells exactly which columns are full, so that a constant one has no spread.
        counts = jax.ops.segment_sum((shares > 0).astype(jnp.int32), columns, len(self.gain))
        total, zero = weights.sum(), jnp.abs(self.shift * self.gain)
        gaps = (counts != (weights > 0).sum()) & (zero > 0)
        absent = jnp.maximum(jnp.abs(total - stored), jnp.finfo(self.dtype).eps * total)
        return weight, (sizes + gaps * absent * zero) / total, gaps | (excess > 0)

    def column_squares(self, weights: jax.Array) -> jax.Array:
        scaled, weights, shift = self._scaled(), self._mask(weights), self._offset
        terms = scaled.values * (scaled.values - 2 * shift[scaled.columns])
        squares = scaled.with_values(terms).transposed_times(weights) + shift**2 * weights.sum()
        return jnp.append(squares, weights.sum()) if self.intercept else squares

    def finite_rows(self) -> jax.Array:
        probe = jnp.ones(self.matrix.shape[1], self.dtype)
        bad = (~jnp.isfinite(self.matrix.values)).astype(self.dtype)
        return self.matrix.with_values(bad).times(probe) == 0

    def sketch(self, apply: Apply, rows: int, row_scale: jax.Array | None) -> jax.Array:
        scaled, row_scale = self._scaled(), self._mask(row_scale)
        scaled = scaled.with_values(scaled.values * row_scale[scaled.rows])
        return self._centre(apply(scaled, 0), apply(row_scale, 0))

    def group_sums(self, weights: jax.Array, groups: jax.Array, count: int) -> jax.Array:
        scaled, weights = self._scaled(), self._mask(weights)
        sums = jnp.zeros((count, len(self.gain)), self.dtype)
        sums = sums.at[groups[scaled.rows], scaled.columns].add(
            scaled.values * weights[scaled.rows]
        )
        return self._centre(sums, jax.ops.segment_sum(weights, groups, count))
