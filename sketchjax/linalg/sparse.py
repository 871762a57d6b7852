"""Sparse matrices behind the operations that solvers use."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from sketchjax.linalg.blocking import block_length, scatter_copies
from sketchjax.linalg.indexing import add_at, along_rows, pick, rows_at
from sketchjax.linalg.loops import accumulate, assemble, fold
from sketchjax.linalg.multilinear import multilinear
from sketchjax.linalg.sparse_gram import weighted_gram
from sketchjax.tracing import pytree, static, when


@pytree
class Sparse:
    """An n×d matrix as its stored entries. Every index is in range, and repeated positions add up.

    `by_row` promises that the nonzero entries of each row are next to each other.
    """

    values: jax.Array
    rows: jax.Array
    columns: jax.Array
    shape: tuple[int, int] = static()
    by_row: bool = static(default=False)

    @property
    def dtype(self) -> np.dtype:
        return self.values.dtype

    @property
    def T(self) -> "Sparse":
        return Sparse(self.values, self.columns, self.rows, (self.shape[1], self.shape[0]))

    def keep_rows(self, kept: jax.Array) -> "Sparse":
        """The same matrix with zeros in the other rows."""
        return self.with_values(jnp.where(kept[self.rows], self.values, 0))

    def with_values(self, values: jax.Array) -> "Sparse":
        """The same pattern with other stored values."""
        return dataclasses.replace(self, values=values)

    @jax.jit
    def times(self, x: jax.Array) -> jax.Array:
        """A @ x, for x of shape (d,) or (d, t)."""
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
        """A.T @ y, for y of shape (n,) or (n, t)."""
        return self.T.times(y)

    @jax.jit
    def take(self, indices: jax.Array) -> jax.Array:
        """The rows at `indices`, as a dense array. It reads all the entries once."""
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
        return jax.ops.segment_sum(merged**2, rows, self.shape[0])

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
    width = x.size // len(x)
    length = entry_block_length(values, width)
    copies = scatter_copies(length, count, width)

    def add(total: jax.Array, offset: jax.Array, fresh: jax.Array) -> jax.Array:
        rows, columns = (rows_at(index, offset, length) for index in indices)
        terms = along_rows(rows_at(values, offset, length), x) * pick(x, columns)
        terms = jnp.where(along_rows(fresh, x), terms, 0)
        if count > length // 16:
            return add_at(total, (rows,), terms)
        # Long sums lose fewer digits when each block starts from zero.
        rows += lax.iota(rows.dtype, length) % copies * count
        part = add_at(jnp.zeros_like(x, shape=(copies * count, *x.shape[1:])), (rows,), terms)
        return total + part.reshape(copies, *total.shape).sum(0)

    return fold(add, jnp.zeros_like(x, shape=(count, *x.shape[1:])), len(values), length)


def _entry_products(indices: Any, y: jax.Array, x: jax.Array) -> jax.Array:
    """The entries of y @ x.T at the stored positions."""
    count = len(indices[0])
    length = block_length(count, 4 * (x.size // len(x) + 1), x.dtype)

    def products(offset: jax.Array) -> jax.Array:
        rows, columns = (rows_at(index, offset, length) for index in indices)
        return (pick(y, rows) * pick(x, columns)).reshape(length, -1).sum(1)

    return assemble(products, count, length)
