"""A weighted matrix that is read in dense blocks of rows, whether it is stored dense or sparse."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from sketchjax.arguments.data import Matrix
from sketchjax.core.indexing import rows_at
from sketchjax.core.loops import sweep
from sketchjax.core.products import dot, transposed_dot
from sketchjax.core.tracing import pytree
from sketchjax.core.tuning import block_length


class Block(NamedTuple):
    """Some rows. Missing entries hold zero. `fresh` is 0 in rows that an earlier block had too."""

    values: jax.Array
    weights: jax.Array | None
    fresh: jax.Array

    def weighted(self, x: jax.Array) -> jax.Array:
        return x if self.weights is None else jnp.where(self.weights > 0, self.weights * x, 0)


class Sample(NamedTuple):
    """A few entries of each row, at `columns`. No `columns` means all of them."""

    columns: jax.Array | None
    values: jax.Array
    weights: jax.Array | None


@pytree
class Entries:
    """matrix/unit, with weights/weight_unit. Zeros that are not stored are entries too.

    In products, a missing entry is zero.
    """

    matrix: Matrix
    weights: Matrix | None = None
    unit: jax.Array | float = 1.0
    weight_unit: jax.Array | float = 1.0

    @property
    def shape(self) -> tuple[int, ...]:
        return self.matrix.shape

    @property
    def dtype(self) -> np.dtype:
        return self.matrix.dtype

    @property
    def T(self) -> "Entries":
        return dataclasses.replace(
            self, matrix=self.matrix.T, weights=self.weights and self.weights.T
        )

    def _block(self, values: Any, weights: Any, fresh: jax.Array | None = None) -> Block:
        fresh = (jnp.ones(len(values)) if fresh is None else fresh)[:, None].astype(self.dtype)
        if weights is None:
            return Block(values * (1 / self.unit), None, fresh)
        weights *= 1 / self.weight_unit
        return Block(jnp.where(weights > 0, values, 0) * (1 / self.unit), weights, fresh)

    def take(self, indices: jax.Array) -> Block:
        return self._block(self.matrix.take(indices), self.weights and self.weights.take(indices))

    def fold(
        self, visit: Callable[..., tuple[Any, Any]], *per_row: Any, extra: int | None = None
    ) -> Any:
        """`visit(block, *its part of per_row)` gives (sums, rows): add up the one, stack the other.

        With `extra`, the numbers that `visit` keeps for each row, blocks are sized for the cache.
        Otherwise dense data is one block, whose gradient is then written only once.
        """
        (n, d), matrices = self.shape, (self.matrix, self.weights)
        stored = [m.stored for m in matrices if m is not None and not m.has_cheap_rows]
        # Filling a sparse block reads every stored entry, so it should hold at least as many.
        length = block_length(n, d + (extra or 0), self.dtype, at_least=sum(stored) // d + 16)
        length = n if extra is None and not stored else min(length, n)

        def at(_: Any, offset: jax.Array, fresh: jax.Array | None) -> tuple[Any, Any]:
            values, weights = (m and m.block(offset, length) for m in matrices)
            parts = jax.tree.map(lambda array: rows_at(array, offset, length), per_row)
            return visit(self._block(values, weights, fresh), *parts)[::-1]

        # Sparse rows cannot be sliced, so the sweep gets only their numbers.
        return sweep(at, jnp.arange(n), length)[::-1]

    def times(self, x: jax.Array) -> jax.Array:
        return self.fold(lambda block: (None, dot(block.values, x)))[1]

    def transposed_times(self, y: jax.Array) -> jax.Array:
        def visit(block: Block, y: jax.Array) -> tuple[jax.Array, None]:
            return transposed_dot(block.values, y * block.fresh), None

        return self.fold(visit, y)[0]

    def row_costs(
        self, left: jax.Array, right: jax.Array, cost: Callable[..., jax.Array]
    ) -> jax.Array:
        """For each row, Σ weight·cost(residual, fit) against left @ right.T."""

        def visit(block: Block, left: jax.Array) -> tuple[None, jax.Array]:
            fit = dot(left, right.T)
            return None, block.weighted(cost(block.values - fit, fit)).sum(1)

        return self.fold(visit, left)[1]

    def sample(self, size: int) -> Sample:
        """All entries, or if there are more than `size`, a lattice that follows the weights."""
        n, d = self.shape
        count = -(-size // n)
        if count >= d:
            return Sample(None, *self.fold(lambda block: (None, block[:2]))[1])
        phase = (jnp.arange(n, dtype=jnp.uint32) * np.uint32(0x9E3779B9) >> 16).astype(self.dtype)
        places = ((phase[:, None] + 0.5) / 2**16 + jnp.arange(count, dtype=self.dtype)) / count

        def visit(block: Block, places: jax.Array) -> tuple[None, Sample]:
            if block.weights is None:
                columns, total = (places * d).astype(jnp.int32), jnp.full_like(places, d)
            else:
                ends = jnp.cumsum(lax.stop_gradient(block.weights), 1)
                total = jnp.broadcast_to(ends[:, -1:], places.shape)
                columns = jax.vmap(jnp.searchsorted)(ends, places * total)
            columns = jnp.minimum(columns, d - 1)
            return None, Sample(
                columns, jnp.take_along_axis(block.values, columns, 1), total / count
            )

        return self.fold(visit, places)[1]
