"""Loops over blocks of rows.

`sweep` joins values for each row and adds up small terms, and can be differentiated. `fold` and the
loops built on it update one large array in place, count past 2³¹ rows, and leave derivatives to
`multilinear`. In both, the last block moves back to end with the rows, so one body serves all.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from sketchjax.core.indexing import along_rows, rows_at
from sketchjax.core.internals import multilinear, with_tangent_of

#: (blocks, offset, fresh) -> (values for each row, terms to add up). `fresh` is False on the rows
#: that the last block shares with the one before, which must add nothing.
Visit = Callable[[Any, jax.Array, jax.Array | None], tuple[Any, Any]]

T = TypeVar("T")


def sweep(
    visit: Visit, arrays: Any, length: int, axis: int = 0, *, stride: Any = None
) -> tuple[Any, Any]:
    """The joined row values and the summed terms of `visit` over a pytree of arrays.

    No array is copied, and a reverse pass stores no blocks. The rows lie along `axis`. With a
    `stride`, which may be traced, only one block in so many adds its terms, and none has values.
    """
    count = jax.tree.leaves(arrays)[0].shape[axis]
    if length >= count:
        return visit(arrays, jnp.int32(0), None)
    fixed = lax.stop_gradient(arrays)
    at = jax.jit(functools.partial(_visit_block, visit, count, length, axis))
    if stride is not None:

        def add(turn: jax.Array, total: Any) -> Any:
            return jax.tree.map(jnp.add, total, at(arrays, jnp.int32(turn * stride), None)[1])

        zeros = jax.tree.map(jnp.zeros_like, at.eval_shape(arrays, jnp.int32(0), None)[1])
        turns = jnp.int32((count - 1) // length // stride + 1)
        return None, lax.fori_loop(jnp.int32(0), turns, add, zeros)

    @jax.checkpoint
    def step(carry: tuple[Any, Any], item: tuple[jax.Array, Any]) -> tuple[tuple[Any, Any], None]:
        rows, terms = at(fixed, *item)
        place = functools.partial(
            lax.dynamic_update_slice_in_dim,
            start_index=_place(item[0], count, length)[0],
            axis=axis,
            allow_negative_indices=False,
        )
        return (jax.tree.map(place, carry[0], rows), jax.tree.map(jnp.add, carry[1], terms)), None

    items = (
        lax.iota(jnp.int32, -(-count // length)),
        jax.tree.map(lambda a: _stack(a, length, axis), arrays),
    )
    item = jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape[1:], a.dtype), items)
    rows, terms = at.eval_shape(fixed, *item)
    rows = jax.tree.map(lambda a: jnp.zeros(_resized(a.shape, axis, count), a.dtype), rows)
    # Last block first, so that the rows that it shares are written again by their own block.
    return lax.scan(step, (rows, jax.tree.map(jnp.zeros_like, terms)), items, reverse=True)[0]


def _place(number: jax.Array, count: int, length: int) -> tuple[jax.Array, jax.Array | None]:
    """The offset of a block, and which of its rows are fresh, or None if all blocks' are."""
    due = number * length
    offset = jnp.minimum(due, jnp.asarray(count - length, due.dtype))
    return offset, lax.iota(due.dtype, length) >= due - offset if count % length else None


def _visit_block(
    visit: Visit, count: int, length: int, axis: int, arrays: Any, number: jax.Array, twins: Any
) -> tuple[Any, Any]:
    offset, fresh = _place(number, count, length)
    blocks = jax.tree.map(lambda array: rows_at(array, offset, length, axis), arrays)
    if twins is not None:
        # Values come from a slice, which copies nothing. Tangents come from the stacked twin, whose
        # transpose writes each block once, where a slice's would add a whole array at every step.
        blocks = jax.tree.map(with_tangent_of, blocks, twins)
    return visit(blocks, offset, fresh)


def _resized(shape: tuple[int, ...], axis: int, size: int) -> list[int]:
    return [size if place == axis % len(shape) else old for place, old in enumerate(shape)]


def _stack(array: jax.Array, length: int, axis: int) -> jax.Array:
    rows = jnp.moveaxis(array, axis, 0)
    whole = (len(rows) - 1) // length * length
    blocks = jnp.concatenate([rows[:whole], rows[-length:]]).reshape(-1, length, *rows.shape[1:])
    return jnp.moveaxis(blocks, 1, axis % array.ndim + 1)


def fold(
    step: Callable[[T, jax.Array, jax.Array], T],
    state: T,
    count: int,
    length: int,
    blocks: tuple[Any, Any] | None = None,
) -> T:
    """`state = step(state, offset, fresh)` over blocks of `length` ≤ `count` rows.

    `blocks` limits the loop to a range of them.
    """
    index = jnp.uint32 if count + length < 2**32 else jnp.uint64
    if length >= count:
        return step(state, index(0), jnp.ones(count, bool))

    def visit(number: jax.Array, state: T) -> T:
        offset, fresh = _place(number, count, length)
        return step(state, offset, jnp.ones(length, bool) if fresh is None else fresh)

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
