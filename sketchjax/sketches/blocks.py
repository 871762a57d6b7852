"""Loops over blocks of rows that neither copy the array nor store the blocks for a gradient."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

Step = Callable[[Any, jax.Array, jax.Array, jax.Array], jax.Array]


def rows_at(array: jax.Array, offset: Any, length: int) -> jax.Array:
    """`length` rows from `offset`, which may be traced."""
    return lax.dynamic_slice_in_dim(array, offset, length, allow_negative_indices=False)


def along_rows(vector: jax.Array, like: jax.Array) -> jax.Array:
    """`vector`, shaped to broadcast against the rows of `like`."""
    return vector.reshape(vector.shape + (1,) * (like.ndim - vector.ndim))


def _offsets(count: int, length: int) -> tuple[jax.Array, jax.Array]:
    """Where each block starts, and how many rows it shares with the one before.

    The last block moves back to end with the array, so that one loop body serves all.
    """
    due = lax.iota(jnp.uint32 if count < 2**32 else jnp.uint64, -(-count // length)) * length
    offsets = jnp.minimum(due, jnp.asarray(count - length, due.dtype))
    return offsets, due - offsets


def _unshared(block: jax.Array, shared: jax.Array) -> jax.Array:
    return jnp.where(along_rows(lax.iota(shared.dtype, len(block)) >= shared, block), block, 0)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1, 2))
def accumulate(
    step: Step, shape: tuple[int, ...], length: int, context: Any, array: jax.Array
) -> jax.Array:
    """From zeros, `total = step(context, total, block, offset)` over blocks of `length` rows.

    The result must be linear in `array`. Traced values reach `step` through `context` alone, and
    count as constants.
    """
    total = jnp.zeros_like(array, shape=shape)
    if length >= len(array):
        return step(context, total, array, jnp.uint32(0))

    def visit(total: jax.Array, place: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, None]:
        block = rows_at(array, place[0], length)
        block = _unshared(block, place[1]) if len(array) % length else block
        return step(context, total, block, place[0]), None

    return lax.scan(visit, total, _offsets(len(array), length))[0]


@accumulate.defjvp
def _accumulate_jvp(
    step: Step, shape: tuple[int, ...], length: int, primals: Any, tangents: Any
) -> tuple[jax.Array, jax.Array]:
    # Transposed, a slice inside the loop would add a whole array at each step. Scanning over
    # stacked blocks writes each once.
    context, tangent = primals[0], tangents[1]
    result = accumulate(step, shape, length, *primals)
    if length >= len(tangent):
        return result, step(context, jnp.zeros_like(result), tangent, jnp.uint32(0))
    whole = (len(tangent) - 1) // length * length
    gap = jnp.zeros_like(tangent, shape=(whole + length - len(tangent), *tangent.shape[1:]))
    stacked = jnp.concatenate([tangent[:whole], gap, tangent[whole:]])
    blocks = stacked.reshape(-1, length, *tangent.shape[1:]), _offsets(len(tangent), length)[0]
    visit = jax.checkpoint(lambda total, item: (step(context, total, *item), None))
    return result, lax.scan(visit, jnp.zeros_like(result), blocks)[0]


def assemble(make: Callable[[jax.Array], jax.Array], count: int, length: int) -> jax.Array:
    """An array of `count` rows, of which `make(offset)` gives the `length` from `offset` on."""
    if length >= count:
        return make(jnp.uint32(0))[:count]
    offsets = _offsets(count, length)[0]
    like = jax.eval_shape(make, offsets[0])

    @jax.checkpoint
    def visit(result: jax.Array, offset: jax.Array) -> tuple[jax.Array, None]:
        return lax.dynamic_update_slice_in_dim(result, make(offset), offset, 0), None

    return lax.scan(visit, jnp.zeros((count, *like.shape[1:]), like.dtype), offsets)[0]
