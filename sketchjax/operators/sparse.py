"""A matrix that is stored as its nonzero entries."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from sketchjax.core.indexing import add_at, along_rows, pick, rows_at
from sketchjax.core.internals import multilinear
from sketchjax.core.loops import accumulate, assemble, fold
from sketchjax.core.products import RUN_LENGTH
from sketchjax.core.tracing import pytree, static, when
from sketchjax.core.tuning import block_length, scatter_copies
from sketchjax.operators.base import LinearOperator, SketchHooks
from sketchjax.operators.sparse_design import SparseDesign
from sketchjax.operators.sparse_gram import weighted_gram

# A column that lacks more than one entry in this many has a mean of at most four times its spread.
_ROWS_PER_GAP = 16
# Sums of this many terms err by a few roundings.
_SHORT_RUN = 256
# One entry in this many is sampled to find the long sums of a product.
_SAMPLE_STRIDE = 512
# A sum with more samples than this probably has over twice `RUN_LENGTH` terms.
_LONG_SUM_SAMPLES = 2 * RUN_LENGTH // _SAMPLE_STRIDE


@pytree
class Sparse(LinearOperator):
    """An n×d matrix as its stored entries. Every index is in range, and repeated positions add up.

    `by_row` promises that the nonzero entries of each row are next to each other.
    """

    values: jax.Array
    rows: jax.Array
    columns: jax.Array
    dimensions: tuple[int, int] = static()
    by_row: bool = static(default=False)

    @property
    def shape(self) -> tuple[int, int]:
        return self.dimensions

    @property
    def stored(self) -> int:
        return self.values.size

    @property
    def row_layout(self) -> None:
        return None

    @property
    def dtype(self) -> np.dtype:
        return self.values.dtype

    @property
    def T(self) -> "Sparse":
        return Sparse(self.values, self.columns, self.rows, (self.shape[1], self.shape[0]))

    def keep_rows(self, kept: jax.Array) -> "Sparse":
        """The same matrix with zeros in the other rows."""
        return self.with_values(jnp.where(kept[self.rows], self.values, 0))

    def scale_columns(self, factors: jax.Array) -> "Sparse":
        """A @ diag(factors), as a copy. One number stands for all."""
        return self.with_values(self.values * (factors[self.columns] if factors.ndim else factors))

    def design(self, live: jax.Array | None = None, intercept: bool = False) -> SparseDesign:
        return SparseDesign.of(self, live, intercept)

    def sketched(self, sketch: SketchHooks, start: jax.Array | None = None) -> jax.Array:
        if not self.stored:
            return jnp.zeros((sketch.shape[0], self.shape[1]), self.dtype)
        return sketch.apply_sparse(self, start)

    def sketched_columns(self, sketch: SketchHooks) -> jax.Array:
        return self.T.sketched(sketch)

    def block(self, offset: Any, length: int) -> jax.Array:
        """It reads all the entries once."""
        local = jnp.where(self.rows < offset, length, self.rows - offset)
        block = jnp.zeros((length, self.shape[1]), self.dtype)
        return block.at[local, self.columns].add(self.values, mode="drop")

    def with_values(self, values: jax.Array) -> "Sparse":
        """The same pattern with other stored values."""
        return dataclasses.replace(self, values=values)

    @jax.jit
    def times(self, x: jax.Array) -> jax.Array:
        if len(x) != self.shape[1]:
            raise ValueError(f"cannot multiply shapes {self.shape} and {x.shape}")
        dtype = jnp.result_type(self.values, x)
        if self.values.size == 0 or x.size == 0:
            return jnp.zeros((self.shape[0], *x.shape[1:]), dtype)
        maps = (
            functools.partial(_product, self.shape[0]),
            _entry_products,
            lambda indices, y, values: _product(self.shape[1], indices[::-1], values, y),
        )
        indices = self.rows, self.columns
        return multilinear(maps, indices, self.values.astype(dtype), x.astype(dtype))

    def transposed_times(self, y: jax.Array) -> jax.Array:
        return self.T.times(y)

    @jax.jit
    def take(self, indices: jax.Array) -> jax.Array:
        """It reads all the entries once."""
        count = indices.size
        slots = jnp.full(self.shape[0], count, jnp.int32)
        slots = slots.at[indices.ravel()].set(jnp.arange(count, dtype=jnp.int32))
        if self.values.size == 0:
            return jnp.zeros((*indices.shape, self.shape[1]), self.dtype)
        # The rows that nobody asked for land in a spare one.
        return self._moved(slots, count + 1)[slots[indices]]

    def _moved(self, slots: jax.Array, count: int) -> jax.Array:
        def step(context: Any, total: jax.Array, values: jax.Array, offset: jax.Array) -> jax.Array:
            rows, columns = (rows_at(index, offset, len(values)) for index in context[1:])
            return add_at(total, (pick(context[0], rows), columns), values)

        context, length = (slots, self.rows, self.columns), entry_block_length(self.values)
        return accumulate(step, (count, self.shape[1]), length, context, self.values)

    def squared_row_lengths(self) -> jax.Array:
        """Entries that share a position are added up before they are squared."""
        rows, columns, count = self.rows, self.columns, len(self.values)

        def leaders(order: jax.Array) -> jax.Array:
            r, c, order = lax.sort((rows, columns, order), num_keys=2)
            new = (r != jnp.roll(r, 1)) | (c != jnp.roll(c, 1))
            first = lax.cummax(jnp.where(new, jnp.arange(count, dtype=jnp.int32), 0))
            return order.at[order].set(order[first])

        rising = (rows[1:] > rows[:-1]) | (rows[1:] == rows[:-1]) & (columns[1:] > columns[:-1])
        leader = when(~rising.all(), leaders, jnp.arange(count, dtype=jnp.int32))
        merged = jax.ops.segment_sum(self.values, leader, count)
        return self.with_values(merged**2).times(jnp.ones(self.shape[1], self.dtype))

    @jax.jit
    def absorb(self, center: jax.Array) -> tuple["Sparse", jax.Array]:
        """The matrix less the constant row `absorbed`: `center` in nearly full columns, else zero.

        Only there can a mean dwarf the spread, so that subtracting it after a product would cancel
        the digits. Filling their gaps adds at most a fifteenth to the entries.
        """
        (n, d), count, index = self.shape, len(self.values), self.rows.dtype
        values, center = lax.stop_gradient((self.values, center))
        gaps = n // _ROWS_PER_GAP
        most = min(count // max(n - gaps, 1), d)
        if most == 0:
            return self, jnp.zeros_like(center)
        full = self.nonzeros_by_column() >= n - gaps

        def subtract(_: Any) -> Any:
            chosen = jnp.nonzero(full, size=most)[0].astype(index)
            moved = pick(full, self.columns) & (values != 0)
            cells = self.rows, jnp.where(moved, pick(jnp.cumsum(full) - 1, self.columns), most)
            # Of the entries that share a position, one takes their sum.
            numbers = lax.iota(index, count)
            owners = jnp.full((n, most), -1, index).at[cells].max(numbers, mode="drop")
            sums = jnp.zeros((n, most), self.dtype).at[cells].add(values, mode="drop")
            used = ((owners < 0).sum(0) <= gaps) & (jnp.arange(most) < full.sum())
            shifts = jnp.where(used, center[chosen], 0)
            centred = jnp.where(owners[cells] == numbers, (sums - shifts)[cells], 0)
            rows, places = jnp.nonzero((owners < 0) & used, size=most * gaps, fill_value=(0, most))
            filling = -shifts.at[places].get(mode="fill", fill_value=0)
            rows = jnp.where(places < most, rows.astype(index), spare % n)
            columns = jnp.where(places < most, chosen[places], spare % d)
            absorbed = jnp.zeros_like(center).at[chosen].add(shifts)
            return jnp.where(moved, centred, values), filling, rows, columns, absorbed

        # Spare entries are zeros, spread out so that they make no long sum.
        spare = lax.iota(index, most * gaps)
        unchanged = (
            values,
            jnp.zeros_like(spare, self.dtype),
            spare % n,
            spare % d,
            jnp.zeros_like(center),
        )
        centred, *added, absorbed = when(full.any(), subtract, unchanged)
        # A constant shift leaves the entries' derivatives as they were.
        stored = centred + (self.values - values), self.rows, self.columns
        values, rows, columns = map(jnp.concatenate, zip(stored, added, strict=True))
        return Sparse(values, rows, columns, self.shape), absorbed

    def nonzeros_by_column(self) -> jax.Array:
        """How many nonzero entries each column stores."""
        counts = jnp.zeros(self.shape[1], self.rows.dtype)
        return add_at(counts, (self.columns,), (self.values != 0).astype(counts.dtype))

    def todense(self) -> jax.Array:
        return jnp.zeros(self.shape, self.dtype).at[self.rows, self.columns].add(self.values)

    @jax.jit
    def gram(self, weights: jax.Array | None = None) -> jax.Array:
        """A.T @ diag(weights) @ A as a dense array, in the time of the squared row lengths."""
        d = self.shape[1]
        if self.values.size == 0:
            return jnp.zeros((d, d), self.dtype)
        entries = self.rows, self.columns, self.values
        if not self.by_row:
            ordered = (self.rows[1:] >= self.rows[:-1]).all()
            entries = lax.cond(ordered, lambda e: e, lambda e: lax.sort(e, num_keys=1), entries)
        return weighted_gram(d, *entries, None if weights is None else weights.astype(self.dtype))


def entry_block_length(values: jax.Array, width: int = 1) -> int:
    """How many stored entries to work on at once, each against `width` numbers."""
    return block_length(len(values), width + 7, values.dtype)


def _product(count: int, indices: Any, values: jax.Array, x: jax.Array) -> jax.Array:
    """A scatter adds its terms in turn, so a long float32 sum is spread over several slots."""
    width = x.size // len(x)
    length = entry_block_length(values, width)
    may_be_long = x.dtype == np.float32 and min(len(x), len(values)) > RUN_LENGTH
    # As many copies of the result as cost a fraction of a block, while they still shorten the runs.
    copies = min(length // (4 * count), length // _SHORT_RUN) if may_be_long else 1
    copies = max(scatter_copies(length, count, width), copies)

    def zeros(size: int) -> jax.Array:
        return jnp.zeros_like(x, shape=(size, *x.shape[1:]))

    def scatter(add: Callable[..., jax.Array], size: int) -> jax.Array:
        def step(total: jax.Array, offset: jax.Array, fresh: jax.Array) -> jax.Array:
            rows, columns = (rows_at(index, offset, length) for index in indices)
            terms = along_rows(rows_at(values, offset, length), x) * pick(x, columns)
            return add(total, rows, jnp.where(along_rows(fresh, x), terms, 0), offset)

        return fold(step, zeros(size), len(values), length)

    def to_copies(total: jax.Array, rows: jax.Array, terms: jax.Array, _: Any) -> jax.Array:
        rows += lax.iota(rows.dtype, length) % copies * count
        part = add_at(zeros(copies * count), (rows,), terms)
        return total + part.reshape(copies, *total.shape).sum(0)

    def directly() -> jax.Array:
        return scatter(lambda total, rows, terms, _: add_at(total, (rows,), terms), count)

    if count <= length // 16 and (length <= copies * RUN_LENGTH or not may_be_long):
        return scatter(to_copies, count)
    if not may_be_long:
        return directly()

    # There are too many sums to copy them all. Each gets a spare slot for each of its samples.
    places = lax.iota(
        jnp.uint32 if len(values) < 2**32 else jnp.uint64, len(values) // _SAMPLE_STRIDE
    )
    sampled = pick(indices[0], places * _SAMPLE_STRIDE + _scattered_below(_SAMPLE_STRIDE, places))
    samples = add_at(jnp.zeros_like(sampled, shape=count), (sampled,), jnp.ones_like(sampled))

    def with_spare_slots() -> jax.Array:
        first = count + jnp.cumsum(samples, dtype=samples.dtype) - samples
        first = jnp.where(samples > 0, first, lax.iota(first.dtype, count))

        def add(total: jax.Array, rows: jax.Array, terms: jax.Array, offset: Any) -> jax.Array:
            slots = jnp.minimum(pick(samples, rows), RUN_LENGTH)
            slot = _scattered_below(slots, offset + lax.iota(offset.dtype, length))
            return add_at(total, (pick(first, rows) + slot.astype(first.dtype),), terms)

        table = scatter(add, count + len(sampled))
        return add_at(table[:count], (jnp.sort(sampled),), table[count:])

    return lax.cond(samples.max() > _LONG_SUM_SAMPLES, with_spare_slots, directly)


def _scattered_below(limit: Any, numbers: jax.Array) -> jax.Array:
    """Fibonacci hashing below a `limit` of at most 2¹⁶. It follows no period of the entries."""
    fractions = numbers.astype(jnp.uint32) * np.uint32(0x9E3779B9) >> 16
    return fractions * jnp.asarray(limit, jnp.uint32) >> 16


def _entry_products(indices: Any, y: jax.Array, x: jax.Array) -> jax.Array:
    """The entries of y @ x.T at the stored positions."""
    count = len(indices[0])
    length = block_length(count, 4 * (x.size // len(x) + 1), x.dtype)

    def products(offset: jax.Array) -> jax.Array:
        rows, columns = (rows_at(index, offset, length) for index in indices)
        return (pick(y, rows) * pick(x, columns)).reshape(length, -1).sum(1)

    return assemble(products, count, length)
