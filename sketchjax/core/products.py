"""Products of dense arrays that keep their digits, on a GPU and over millions of terms."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from sketchjax.core.indexing import rows_at
from sketchjax.core.internals import multilinear
from sketchjax.core.loops import fold, sweep
from sketchjax.core.sharding import row_parts
from sketchjax.core.tuning import block_length, equal_runs, fuses_reductions, is_sharded

_SLOW_PRODUCT_SIZE = 512
#: Adding this many terms of one sign in turn leaves float32 at least four digits.
RUN_LENGTH = 1 << 12
# Splitting a matrix-vector product copies the matrix, which is worth it only for longer sums.
_LONGEST_VECTOR_SUM = 1 << 15
# From this width on, kernels for two matrices add up panels of a few hundred terms first.
_PANEL_WIDTH, _LONGEST_PANEL_SUM = 8, 1 << 21


def dot(left: jax.Array, right: jax.Array) -> jax.Array:
    """`left @ right` at full precision.

    By default a GPU rounds float32 factors to TF32, and a sum of a million terms keeps two digits.
    """
    if _has_long_sums(left, right, left.ndim - 1):
        return _long_product(left, right, left.ndim - 1)
    return _at_full_precision(jnp.matmul, left, right)


def transposed_dot(left: jax.Array, right: jax.Array) -> jax.Array:
    """`left.T @ right` at full precision, with no transposed copy."""
    if _has_long_sums(left, right, 0):
        return _long_product(left, right, 0)
    return _at_full_precision(functools.partial(jnp.tensordot, axes=(0, 0)), left, right)


def thin_transposed_dot(left: jax.Array, right: jax.Array) -> jax.Array:
    """`left.T @ right`. A real transpose of the thinner side gives the faster kernel on a CPU."""
    if left.size > right.size:
        return thin_transposed_dot(right, left).T
    runs = equal_runs(len(right), right.size)
    if runs > 1 and left.ndim == 2 and not is_sharded(right):
        parts = (side.reshape(runs, -1, side.shape[1]) for side in (left, right))
        return jnp.einsum("rni,rnj->rij", *parts, precision=lax.Precision.HIGHEST).sum(0)
    return dot(lax.optimization_barrier(left.T), right)


def gram_of(Y: jax.Array) -> jax.Array:
    """Y.T @ Y. On a CPU, a block at a time is twice as fast once Y outgrows the cache."""

    def visit(rows: jax.Array, _: jax.Array, fresh: jax.Array | None) -> tuple[None, jax.Array]:
        rows = rows if fresh is None else rows * fresh[:, None]
        return None, transposed_dot(rows, rows)

    count, width = Y.shape
    return sweep(visit, Y, count if is_sharded(Y) else block_length(count, width, Y.dtype))[1]


def row_sums(values: jax.Array) -> jax.Array:
    """The sums along the last axis, as a product: XLA compiles one kernel, where `sum` takes up to
    three."""
    return dot(values, jnp.ones(values.shape[-1], values.dtype))


def summed(terms: jax.Array) -> jax.Array:
    """The sum of a vector of computed terms.

    A CPU that fuses their formula into the sum takes up to three times as long as without.
    """
    if fuses_reductions() or is_sharded(terms):
        return terms.sum()
    return row_sums(terms) if len(terms) <= RUN_LENGTH else lax.optimization_barrier(terms).sum()


def _at_full_precision(product: Callable[..., jax.Array], left: Any, right: Any) -> jax.Array:
    # A CPU and float64 have full precision anyway, and asking for it makes XLA's matrix-vector
    # products on a CPU three times slower.
    if jnp.result_type(left, right) == np.float64:
        return product(left, right)
    highest = functools.partial(product, precision=lax.Precision.HIGHEST)
    if max(left.size, right.size) < _SLOW_PRODUCT_SIZE or min(left.ndim, right.ndim) > 1:
        return highest(left, right)
    return lax.platform_dependent(left, right, cpu=product, default=highest)


def _is_long(count: int, *sides: int) -> bool:
    """Whether a kernel loses digits on a result with these two sides and `count` terms an entry."""
    if min(sides) == 1:
        # Where such a product becomes a reduction, its terms are added in a tree.
        return count > _LONGEST_VECTOR_SUM and not fuses_reductions()
    return count > (_LONGEST_PANEL_SUM if max(sides) >= _PANEL_WIDTH else RUN_LENGTH)


def _has_long_sums(left: jax.Array, right: jax.Array, axis: int) -> bool:
    """Whether the product over this axis of `left`, or a gradient of it, has sums to split."""
    if max(left.size, right.size) <= RUN_LENGTH or max(left.ndim, right.ndim) > 2:
        return False
    if jnp.result_type(left, right) != np.float32 or 0 in (left.size, right.size):
        return False
    # Splitting would need a sharding for each piece. The solvers run on automatic axes.
    if any(jax.typeof(array).sharding.mesh.explicit_axes for array in (left, right)):
        return False
    sides = len(right), left.size // left.shape[axis], right.size // len(right)
    return any(_is_long(*sides[k:], *sides[:k]) for k in range(3))


@functools.partial(jax.jit, static_argnums=2)
def _long_product(left: jax.Array, right: jax.Array, axis: int) -> jax.Array:
    """The product over `axis` of `left` and the first of `right`. Gradients split their sums."""
    vectors = left.ndim == 1, right.ndim == 1

    def as_matrix(result: jax.Array) -> jax.Array:
        return jnp.expand_dims(result, tuple(k for k in (0, 1) if vectors[k]))

    def by_left(_: Any, result: jax.Array, right: jax.Array) -> jax.Array:
        factors = as_matrix(result), right.reshape(len(right), -1)
        gradient = _contract(*(factors if axis else factors[::-1]), (1, 1))
        return gradient[:, 0] if vectors[0] else gradient

    def by_right(_: Any, result: jax.Array, left: jax.Array) -> jax.Array:
        gradient = _contract(left.reshape(len(left), -1), as_matrix(result), (1 - axis, 0))
        return gradient[:, 0] if vectors[1] else gradient

    maps = (lambda _, left, right: _contract(left, right, (axis, 0))), by_left, by_right
    return multilinear(maps, (), left.astype(np.float32), right.astype(np.float32))


def _contract(left: jax.Array, right: jax.Array, axes: tuple[int, int]) -> jax.Array:
    """`tensordot` of vectors or matrices. A long sum is split into runs that each start at zero."""
    count = left.shape[axes[0]]
    sides = left.size // count, right.size // count
    if not _is_long(count, *sides):
        return _at_full_precision(functools.partial(jnp.tensordot, axes=axes), left, right)
    sharded = is_sharded(left) or is_sharded(right)
    length = count if sharded else block_length(count, sum(sides), left.dtype, at_least=RUN_LENGTH)
    # Each device splits its own terms.
    pairs = zip((left, right), axes, strict=True)
    parts = max(row_parts(jnp.moveaxis(*pair, 0)) for pair in pairs) if sharded else 1
    runs = -(-length // (parts * RUN_LENGTH))

    def in_runs(array: jax.Array, axis: int, offset: jax.Array, fresh: jax.Array) -> jax.Array:
        block = jnp.moveaxis(rows_at(array, offset, length, axis), axis, 0).reshape(length, -1)
        block = jnp.where(fresh[:, None], block, 0).reshape(parts, length // parts, -1)
        block = jnp.pad(block, ((0, 0), (0, -block.shape[1] % runs), (0, 0)))
        return block.reshape(parts * runs, -1, block.shape[2])

    def add(total: jax.Array, offset: jax.Array, fresh: jax.Array) -> jax.Array:
        blocks = in_runs(left, axes[0], offset, fresh), in_runs(right, axes[1], offset, fresh)
        terms = jnp.einsum("rni,rnj->rij", *blocks, precision=lax.Precision.HIGHEST)
        return total + terms.sum(0)

    total = fold(add, jnp.zeros(sides, left.dtype), count, length)
    return total.reshape(sides[: left.ndim - 1] + sides[3 - right.ndim :])
