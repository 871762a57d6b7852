"""Loops over blocks of rows that update one array in place.

They count past 2³¹ rows, and leave derivatives to `multilinear`. Where the blocks' terms are small
and need only adding up, `sweep` is simpler, and JAX can differentiate it.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from sketchjax.internals import multilinear
from sketchjax.linalg.indexing import along_rows, rows_at

T = TypeVar("T")


def fold(
    step: Callable[[T, jax.Array, jax.Array], T],
    state: T,
    count: int,
    length: int,
    blocks: tuple[Any, Any] | None = None,
) -> T:
    """`state = step(state, offset, fresh)` over blocks of `length` ≤ `count` rows.

    The last block moves back to end at `count`, so that one loop body serves all. The mask `fresh`
    marks the rows that no earlier block covered. `blocks` limits the loop to a range of them.
    """
    index = jnp.uint32 if count + length < 2**32 else jnp.uint64
    if length >= count:
        return step(state, index(0), jnp.ones(count, bool))

    def visit(number: jax.Array, state: T) -> T:
        due = number * length
        offset = jnp.minimum(due, index(count - length))
        if count % length == 0:
            return step(state, offset, jnp.ones(length, bool))
        return step(state, offset, lax.iota(index, length) >= due - offset)

    first, last = blocks or (0, -(-count // length))
    return lax.fori_loop(index(first), index(last), visit, state)


def fold_in_groups(
    add: Callable[[jax.Array, jax.Array, jax.Array], jax.Array],
    zeros: jax.Array,
    count: int,
    length: int,
    group: int,
) -> jax.Array:
    """`fold` for a sum, which starts again from `zeros` every `group` rows to keep its digits."""
    blocks, together = -(-count // length), -(-group // length)
    if blocks <= together:
        return fold(add, zeros, count, length)

    def add_group(number: jax.Array, total: jax.Array) -> jax.Array:
        span = number * together, jnp.minimum((number + 1) * together, blocks)
        return total + fold(add, zeros, count, length, span)

    return lax.fori_loop(0, -(-blocks // together), add_group, zeros)


def assemble(make: Callable[[jax.Array], jax.Array], count: int, length: int) -> jax.Array:
    """An array of `count` rows, of which `make(offset)` gives the `length` from `offset` on."""
    if length >= count:
        return make(jnp.uint32(0))

    def write(result: jax.Array, offset: jax.Array, _: jax.Array) -> jax.Array:
        return lax.dynamic_update_slice_in_dim(result, make(offset), offset, 0)

    make = jax.jit(make)
    like = jax.make_jaxpr(make)(jnp.uint32(0)).out_avals[0]
    return fold(write, unset(like, (count, *like.shape[1:])), count, length)


def unset(like: Any, shape: tuple[int, ...]) -> jax.Array:
    """An array to be overwritten in a loop. Filling it first would double the cost of writing."""
    varying = tuple(like.manual_axis_type.varying)
    array = lax.empty(shape, like.dtype)
    return lax.pcast(array, varying, to="varying") if varying else array


def accumulate(
    step: Callable[[Any, jax.Array, jax.Array, jax.Array], jax.Array],
    shape: tuple[int, ...],
    length: int,
    context: Any,
    array: jax.Array,
    axis: int = 0,
) -> jax.Array:
    """From zeros, `total = step(context, total, block, offset)` over blocks of `length` rows.

    `step` must add something linear in the block. Derivatives run block by block too. Traced values
    reach `step` through `context` alone, and count as constants. The rows lie along `axis` of
    `array`, and along the first axis of each block.
    """
    count, trailing = array.shape[axis], array.shape[:axis] + array.shape[axis + 1 :]
    length = min(length, count)

    def forward(context: Any, array: jax.Array) -> jax.Array:
        def add(total: jax.Array, offset: jax.Array, fresh: jax.Array) -> jax.Array:
            block = jnp.moveaxis(rows_at(array, offset, length, axis), axis, 0)
            return step(context, total, jnp.where(along_rows(fresh, block), block, 0), offset)

        return fold(add, jnp.zeros_like(array, shape=shape), count, length)

    def backward(context: Any, cotangent: jax.Array) -> jax.Array:
        def rows(offset: jax.Array) -> jax.Array:
            empty = jnp.zeros_like(cotangent)
            block = jnp.zeros_like(cotangent, shape=(length, *trailing))
            return jax.vjp(lambda b: step(context, empty, b, offset), block)[1](cotangent)[0]

        return jnp.moveaxis(assemble(rows, count, length), 0, axis)

    return multilinear((forward, backward), context, array)
