"""The Gram matrix of a sparse matrix, from the pairs of entries that share a row.

The entries of a row are next to each other, so a block of entries is paired with itself moved on by
0, 1, 2, ... places, until no pair shares a row.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from sketchjax.core.indexing import add_at, pick, rows_at
from sketchjax.core.internals import multilinear, standard_promotion
from sketchjax.core.loops import fold_in_groups
from sketchjax.core.products import RUN_LENGTH
from sketchjax.core.tuning import block_length

# Every entry of a block pays for the block's longest row, so blocks are far smaller than a cache.
_BYTES_PER_ENTRY = 3 << 10
# Adding up this many cells of a table takes about as long as pairing one entry.
_CELLS_PER_ENTRY = 32


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def weighted_gram(
    d: int, rows: jax.Array, columns: jax.Array, values: jax.Array, weights: jax.Array | None
) -> jax.Array:
    """Σ weights[i]·aᵢaᵢᵀ over the rows aᵢ that the entries make up."""

    def product(first: Any, second: Any) -> jax.Array:
        pair = first(values) * second(values)
        return pair if weights is None else pair * pick(weights, first(rows))

    return _symmetric_sum(d, (rows, columns), product, values)


@weighted_gram.defjvp
@standard_promotion()
def _weighted_gram_jvp(d: int, primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    rows, columns, values, weights = primals
    change = 2 * tangents[2]
    if weights is not None:
        change = change * pick(weights, rows) + values * pick(tangents[3], rows)
    maps = functools.partial(_cross_gram, d), _pull_back, _pull_back
    return weighted_gram(d, *primals), multilinear(maps, (rows, columns), change, values)


def _over_pairs(
    step: Callable[..., jax.Array], zeros: jax.Array, rows: jax.Array, group: int
) -> jax.Array:
    """`total = step(total, first, second, share)` over all pairs of entries, a block at a time.

    `first` and `second` read each pair's members from an array over the entries. `share` is 1 for
    two entries of one row, 1/2 for an entry with itself, and otherwise 0. Sums start again from
    `zeros` every `group` entries.
    """
    count = len(rows)
    length = block_length(count, _BYTES_PER_ENTRY, jnp.uint8)

    def visit(total: jax.Array, offset: jax.Array, fresh: jax.Array) -> jax.Array:
        first = functools.partial(rows_at, offset=offset, length=length)

        def near(gap: jax.Array) -> tuple[Any, jax.Array]:
            second = functools.partial(rows_at, offset=offset + gap, length=length)
            return second, offset + gap <= count - length

        def at_the_end(gap: jax.Array) -> tuple[Any, jax.Array]:
            places = offset + gap + lax.iota(offset.dtype, length)
            return lambda array: pick(array, jnp.minimum(places, count - 1)), places < count

        def paired(reach: Any, gap: jax.Array) -> jax.Array:
            second, inside = reach(gap)
            return fresh & inside & (first(rows) == second(rows))

        def advance(reach: Any, state: Any) -> Any:
            gap, total = state
            share = jnp.where(paired(reach, gap), jnp.where(gap == 0, 0.5, 1), 0)
            return gap + 1, step(total, first, reach(gap)[0], share.astype(total.dtype))

        def run(reach: Any, state: Any) -> Any:
            more = functools.partial(advance, reach)
            return lax.while_loop(lambda state: paired(reach, state[0]).any(), more, state)

        # Slices are several times faster than gathers, but cannot reach past the end.
        return run(at_the_end, run(near, (jnp.zeros_like(offset), total)))[1]

    return fold_in_groups(visit, zeros, count, length, group)


def _symmetric_sum(d: int, indices: Any, product: Any, like: jax.Array) -> jax.Array:
    rows, columns = indices

    def add(total: jax.Array, first: Any, second: Any, share: jax.Array) -> jax.Array:
        terms = jnp.where(share > 0, share * product(first, second), 0)
        return add_at(total, (first(columns).astype(index) * d + second(columns),), terms)

    index = jnp.int32 if d * d < 2**31 else jnp.int64
    group = max(RUN_LENGTH, d * d // _CELLS_PER_ENTRY) if like.dtype == jnp.float32 else len(rows)
    half = _over_pairs(add, jnp.zeros_like(like, shape=(d * d,)), rows, group).reshape(d, d)
    return half + half.T


def _cross_gram(d: int, indices: Any, a: jax.Array, b: jax.Array) -> jax.Array:
    """The symmetric part of AᵀB, for two sets of values on one pattern."""
    return _symmetric_sum(d, indices, lambda i, j: (i(a) * j(b) + i(b) * j(a)) / 2, a)


def _pull_back(indices: Any, cotangent: jax.Array, other: jax.Array) -> jax.Array:
    """The gradient of Σ cotangent·`_cross_gram` in one set of values."""
    rows, columns = indices
    symmetric = (cotangent + cotangent.T) / 2
    entries = lax.iota(jnp.uint32 if len(rows) < 2**32 else jnp.uint64, len(rows))

    def add(total: jax.Array, first: Any, second: Any, share: jax.Array) -> jax.Array:
        link = share * pick(symmetric, first(columns), second(columns))
        for own, partner in ((first, second), (second, first)):
            total = add_at(total, (own(entries),), jnp.where(share > 0, link * partner(other), 0))
        return total

    return _over_pairs(add, jnp.zeros_like(other), rows, len(rows))
