"""Sketches that add each row, with a random sign, into a few random buckets."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from sketchjax.arguments.data import as_size
from sketchjax.core.hashing import as_sign, below, random_bits, seed_at, seed_of
from sketchjax.core.indexing import add_at, pick, rows_at
from sketchjax.core.internals import multilinear
from sketchjax.core.loops import accumulate, fold
from sketchjax.core.products import transposed_dot
from sketchjax.core.tuning import (
    block_length,
    is_sharded,
    scatter_copies,
    scatter_lanes,
)
from sketchjax.operators.base import LinearOperator
from sketchjax.operators.sparse import Sparse, entry_block_length
from sketchjax.sketches.base import Oblivious

# Sums of one sign grow and then cancel. This many terms leave float32 about five digits.
_LONGEST_FLOAT32_SUM = 1024
_LEVELS = 3


class Hashed(Oblivious):
    """Rows are added into a table of 2m slots, one for each bucket and sign.

    Subtracting the halves at the end spares multiplying A by the signs, which would copy it.
    """

    @property
    def _nonzeros(self) -> int:
        return 1

    @property
    def scatters(self) -> bool:
        return self._nonzeros == 1

    def _slots(self, positions: jax.Array, nonzero: Any = 0) -> jax.Array:
        """2·bucket + sign bit, for the given nonzero of the columns of S at `positions`."""
        raise NotImplementedError

    def _table_shape(self, count: int, d: int, dtype: np.dtype) -> tuple[int, int]:
        """The shape of a table for `count` rows: as many copies of the 2m slots as serve best."""
        additions, slots = count * self._nonzeros, 2 * self.m
        accurate = additions // (slots * _LONGEST_FLOAT32_SUM) if dtype == np.float32 else 1
        return max(scatter_copies(additions, slots, d), accurate) * slots, d

    def _each_nonzero(self, add: Callable[[Any, jax.Array], jax.Array], total: Any) -> jax.Array:
        if self._nonzeros == 1:
            return add(0, total)
        return lax.fori_loop(0, self._nonzeros, add, total)

    def _table_slots(self, size: int, positions: jax.Array, nonzero: Any = 0) -> jax.Array:
        copy = (positions % (size // (2 * self.m))).astype(jnp.int32)
        return self._slots(positions, nonzero) + copy * (2 * self.m)

    def _add_to_table(self, table: jax.Array, block: jax.Array, positions: jax.Array) -> jax.Array:
        def add(nonzero: Any, table: jax.Array) -> jax.Array:
            return add_at(table, (self._table_slots(len(table), positions, nonzero),), block)

        return self._each_nonzero(add, table)

    def _read_table(self, table: jax.Array) -> jax.Array:
        halves = table.reshape(-1, self.m, 2, table.shape[1])
        return (halves[:, :, 0] - halves[:, :, 1]).sum(0) * self._nonzeros**-0.5

    def apply_dense(self, block: jax.Array, start: jax.Array | None) -> jax.Array:
        count, d = block.shape
        shape = self._table_shape(count, d, block.dtype)
        if self._nonzeros == 1:
            slots = self._table_slots(shape[0], self._positions(count, start))
            maps = (
                functools.partial(_sum_by_slot, shape[0]),
                # Fused into the gather, the slots would be hashed again for each column.
                lambda slots, table: pick(table, lax.optimization_barrier(slots)),
            )
            return self._read_table(multilinear(maps, slots, block))
        # Rows that are read several times are worth a copy in cache.
        length = block_length(count, 4 * d, block.dtype)
        return self._read_table(accumulate(_add_rows, shape, length, (self, start), block))

    def apply_transposed(self, matrix: jax.Array) -> jax.Array:
        d, count = matrix.shape
        shape = self._table_shape(count, d, matrix.dtype)
        length = block_length(count, 4 * d, matrix.dtype, at_least=64)
        return self._read_table(accumulate(_add_rows, shape, length, (self, None), matrix, axis=1))

    def apply_sparse(self, block: Sparse, start: jax.Array | None) -> jax.Array:
        context = self, start, block.rows, block.columns
        shape, length = (self.m, block.shape[1]), entry_block_length(block.values)
        return accumulate(_add_entries, shape, length, context, block.values) * self._nonzeros**-0.5

    def apply_computed(self, matrix: LinearOperator, start: jax.Array | None) -> jax.Array:
        (count, d), dtype = matrix.shape, matrix.dtype
        length = block_length(count, 4 * d, dtype, at_least=64)

        def add(table: jax.Array, offset: jax.Array, fresh: jax.Array) -> jax.Array:
            block = jnp.where(fresh[:, None], matrix.block(offset, length), 0)
            return _add_rows((self, start), table, block, offset)

        table = jnp.zeros(self._table_shape(count, d, dtype), dtype)
        return self._read_table(fold(add, table, count, length))


def _sum_by_slot(size: int, slots: jax.Array, block: jax.Array) -> jax.Array:
    lanes = scatter_lanes(len(block), size)
    if lanes == 1:
        return jax.ops.segment_sum(block, slots, size, mode="promise_in_bounds")
    in_lanes = functools.partial(_sum_in_lanes, lanes, size)
    if is_sharded(block):
        return in_lanes(slots, block)
    # A batched scatter would first copy all the matrices into one.
    return jax.custom_batching.sequential_vmap(in_lanes)(slots, block)


def _sum_in_lanes(lanes: int, size: int, slots: jax.Array, block: jax.Array) -> jax.Array:
    # Each lane skips the others' rows, because slicing the block would copy it.
    index, length = lax.iota(jnp.uint32, len(block)), -(-len(block) // lanes)
    own = [jnp.where(index - k * length < length, slots, size) for k in range(lanes)]
    tables = jnp.stack([jax.ops.segment_sum(block, ids, size) for ids in own])
    # A plain sum fuses into so few steps that JAX 0.10 runs them one after another.
    return transposed_dot(jnp.ones(lanes, block.dtype), tables)


def _add_rows(context: Any, table: jax.Array, block: jax.Array, offset: jax.Array) -> jax.Array:
    sketch, start = context
    return sketch._add_to_table(table, block, sketch._positions(len(block), start, offset))


def _add_entries(context: Any, total: jax.Array, values: jax.Array, offset: jax.Array) -> jax.Array:
    sketch, start, *indices = context
    rows, columns = (rows_at(index, offset, len(values)) for index in indices)

    def add(nonzero: Any, total: jax.Array) -> jax.Array:
        slots = sketch._slots(sketch._positions(rows, start), nonzero)
        return add_at(total, (slots >> 1, columns), as_sign(slots, values.dtype) * values)

    return sketch._each_nonzero(add, total)


def _slot_between(low: Any, high: Any, bits: jax.Array) -> jax.Array:
    """A uniform slot among those of the buckets from `low` up to `high`."""
    return (2 * low + below(bits, 2 * (high - low))).astype(jnp.int32)


@dataclasses.dataclass(frozen=True, eq=False)
class CountSketch(Hashed):
    """Each of the n rows goes to one of m buckets, with a random sign.

    `S @ A` is one segment sum over A, or over its nonzeros. E[SᵀS] = I, and S embeds a subspace of
    dimension d once m is of order d²/ε². Below that, two rows that alone carry a direction can
    collide; `SparseSign` survives such collisions.
    """

    def _slots(self, positions: jax.Array, nonzero: Any = 0) -> jax.Array:
        return _slot_between(0, self.m, random_bits(seed_of(self.key, "count", self.m), positions))


@dataclasses.dataclass(frozen=True, eq=False)
class SparseSign(Hashed):
    """Each column has `nnz_per_column` entries ±1/√nnz_per_column, in different rows.

    It is a stack of that many CountSketches, and costs as many additions for each number of A.
    E[SᵀS] = I. If m is smaller than `nnz_per_column`, the columns are full.
    """

    nnz_per_column: int = 8

    def __post_init__(self) -> None:
        super().__post_init__()
        count = as_size(self.nnz_per_column, "nnz_per_column")
        vars(self).update(nnz_per_column=min(count, self.m))

    @property
    def _nonzeros(self) -> int:
        return self.nnz_per_column

    def _slots(self, positions: jax.Array, nonzero: Any = 0) -> jax.Array:
        nonzero = jnp.asarray(nonzero, jnp.uint32)
        height, spare = divmod(self.m, self.nnz_per_column)
        low, high = (k * height + jnp.minimum(k, spare) for k in (nonzero, nonzero + 1))
        seed = lax.optimization_barrier(seed_at(seed_of(self.key, "sign", self.m), nonzero))
        return _slot_between(low, high, random_bits(seed, positions))


@dataclasses.dataclass(frozen=True, eq=False)
class MSketch(Hashed):
    """Clarkson and Woodruff's one sketch for every nice loss, such as Huber, L1L2, Fair and L1.

    It has three levels of m/3 buckets. A row lands in level h with probability proportional to
    B⁻ʰ, where B = √(3n/m), and there in a random bucket with a random sign. `weights` holds the
    inverse of that probability. The first level keeps rare heavy rows, and the last is nearly a
    uniform sample.

    With about log n levels, the minimiser of Σ weights·M(S @ r) is within a constant factor of
    optimal for a symmetric loss that grows between linearly and quadratically. For three there is
    no such proof. That sum itself overstates the cost: threefold for squares.
    """

    power, weighted, unbiased = None, True, False

    def _levels(self) -> tuple[list[int], np.ndarray]:
        """The first bucket of each level and the end of the last, and each level's probability."""
        count = min(_LEVELS, self.m)
        edges = [-(-self.m * level // count) for level in range(count + 1)]
        branching = max(self.n * count / self.m, 4) ** (1 / (_LEVELS - 1))
        rates = branching ** -np.arange(count, dtype=float)
        return edges, rates / rates.sum()

    @property
    def weights(self) -> jax.Array:
        edges, shares = self._levels()
        return jax.device_put(np.repeat(1 / shares, np.diff(edges)))

    def _slots(self, positions: jax.Array, nonzero: Any = 0) -> jax.Array:
        edges, shares = self._levels()
        draw, bits = seed_at(seed_of(self.key, "levels", self.m), positions)
        low, high = jnp.uint32(edges[0]), jnp.uint32(edges[1])
        for level in range(1, len(shares)):
            reached = draw < np.uint32(shares[level:].sum() * 2**32)
            low = jnp.where(reached, edges[level], low)
            high = jnp.where(reached, edges[level + 1], high)
        return _slot_between(low, high, bits)
