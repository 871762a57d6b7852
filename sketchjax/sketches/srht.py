"""The subsampled randomised Hadamard transform."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from sketchjax.core.hashing import as_sign, counter, random_bits, seed_at, seed_of, shuffled
from sketchjax.core.indexing import position_dtype, rows_at
from sketchjax.core.internals import multilinear
from sketchjax.core.loops import assemble, fold, unset
from sketchjax.core.products import dot
from sketchjax.core.tuning import block_length
from sketchjax.sketches.generated import Generated
from sketchjax.sketches.hadamard import hadamard_products


@dataclasses.dataclass(frozen=True, eq=False)
class SRHT(Generated):
    """Random signs, the Hadamard transform of the next power of two, then m of its rows.

    Entries are ±1/√m and E[SᵀS] = I. About d·log(d)/ε² rows embed any subspace of dimension d, and
    `S @ A` takes O(log m) operations for each number of a dense A, but m for each nonzero of a
    sparse one.

    The rows are drawn without replacement, and evenly from the classes that share their low bits.
    So only transforms of length at most m/4 are needed, and the full one is never formed.
    """

    @property
    def _classes(self) -> int:
        return 1 << min(max(self.m // 4, 1).bit_length() - 1, (self.n - 1).bit_length())

    def _kept(self, outputs: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The class and the high bits of the Hadamard row behind each row of S."""
        seed, low_width = seed_of(self.key, "kept", self.m), self._classes.bit_length() - 1
        low = shuffled(seed, outputs % self._classes, low_width)
        return low, self._high_bits(low, outputs // self._classes)

    def _high_bits(self, low: jax.Array, turn: jax.Array) -> jax.Array:
        width = (self.n - 1).bit_length() - (self._classes.bit_length() - 1)
        seed = seed_at(seed_of(self.key, "high", self.m), low)
        return shuffled(seed, turn.astype(position_dtype(self.n)), width)

    def _flips(self, positions: jax.Array) -> jax.Array:
        return random_bits(seed_of(self.key, "flip", self.m), positions)

    def _entries(self, positions: jax.Array, outputs: jax.Array, dtype: np.dtype) -> jax.Array:
        low, high = self._kept(outputs)
        kept, flips = lax.optimization_barrier((high * self._classes + low, self._flips(positions)))
        parity = lax.population_count(positions[:, None] & kept[None]) + flips[:, None]
        return as_sign(parity, dtype) * self.m**-0.5

    def apply_dense(self, block: jax.Array, start: jax.Array | None) -> jax.Array:
        classes, outputs = self._classes, counter(self.m)
        turns = -(-self.m // classes)
        high = self._high_bits(counter(classes)[:, None], counter(turns)[None])
        context = self, start, jnp.broadcast_to(high, (classes, turns))
        table = multilinear(
            (_sum_runs, functools.partial(_spread_runs, len(block))), context, block
        )
        return table[self._kept(outputs)[0], outputs // classes] * self.m**-0.5


class _Runs:
    """A block of rows, cut into runs that start at multiples of the number of classes.

    The rows of a run share their high bits. Runs are transformed a group at a time.
    """

    def __init__(self, context: Any, count: int, like: jax.Array) -> None:
        self.sketch, start, self.high = context
        classes, d = self.sketch._classes, like.shape[-1]
        runs = -(-(count + (0 if start is None else classes - 1)) // classes)
        self.shape = block_length(runs, 2 * classes * d, like.dtype, at_least=32), classes, d
        self.groups, self.length = -(-runs // self.shape[0]), self.shape[0] * classes
        first = self.sketch._positions(1, start)[0]
        self.lead = first % classes  # the rows of the first run that come before the block
        self.first = first - self.lead

    def signs(self, group: jax.Array, dtype: np.dtype) -> tuple[jax.Array, jax.Array]:
        """The random sign of each row, and the sign with which each run enters each output."""
        runs, classes, _ = self.shape
        first = self.first + group.astype(self.first.dtype) * self.length
        flips = as_sign(self.sketch._flips(self.sketch._positions(self.length, first)), dtype)
        numbers = self.sketch._positions(runs, first // classes)[None, None]
        parity = lax.population_count(self.high[:, :, None] & numbers)
        return lax.optimization_barrier(flips.reshape(runs, classes, 1)), as_sign(parity, dtype)


def _sum_runs(context: Any, block: jax.Array) -> jax.Array:
    runs = _Runs(context, len(block), block)

    def add(table: jax.Array, group: jax.Array, _: jax.Array) -> jax.Array:
        begin = group.astype(runs.lead.dtype) * runs.length
        rows = _window(block, begin - runs.lead, runs.length)
        flips, mixing = runs.signs(group, block.dtype)
        mixed = hadamard_products(rows.reshape(runs.shape) * flips)
        return table + dot(mixing, mixed.transpose(1, 0, 2))

    return fold(
        add, jnp.zeros_like(block, shape=(*runs.high.shape, block.shape[1])), runs.groups, 1
    )


def _window(block: jax.Array, begin: jax.Array, length: int) -> jax.Array:
    """Rows of `block`, with zeros beyond its ends. `begin` is unsigned, and wraps round."""

    def padded() -> jax.Array:
        return block.at[begin + lax.iota(begin.dtype, length)].get(mode="fill", fill_value=0)

    if length > len(block):
        return padded()
    return lax.cond(begin <= len(block) - length, lambda: rows_at(block, begin, length), padded)


def _spread_runs(count: int, context: Any, table: jax.Array) -> jax.Array:
    """The transpose of `_sum_runs`."""
    runs = _Runs(context, count, table)

    def rows(offset: jax.Array) -> jax.Array:
        flips, mixing = runs.signs(offset // runs.length, table.dtype)
        mixed = dot(mixing.transpose(0, 2, 1), table).transpose(1, 0, 2)
        return (hadamard_products(mixed) * flips).reshape(runs.length, -1)

    whole = count // runs.length * runs.length
    if context[1] is not None or whole in (0, count):
        return rows_at(assemble(rows, runs.groups * runs.length, runs.length), runs.lead, count)

    # Writing the ragged end apart spares trimming, and so copying, the whole result.
    def write(result: jax.Array, offset: jax.Array, _: jax.Array) -> jax.Array:
        return lax.dynamic_update_slice_in_dim(result, rows(offset), offset, 0)

    result = fold(write, unset(jax.typeof(table), (count, table.shape[-1])), whole, runs.length)
    return result.at[whole:].set(rows(jnp.asarray(whole, runs.first.dtype))[: count - whole])
