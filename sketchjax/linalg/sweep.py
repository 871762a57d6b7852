"""One pass over the rows of several arrays, a block at a time."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from sketchjax.internals import with_tangent_of

#: (blocks, offset, fresh) -> (values for each row, terms to add up). The last block moves back to
#: end with the arrays. `fresh` is False on the rows that it shares, which must add nothing.
Visit = Callable[[Any, jax.Array, jax.Array | None], tuple[Any, Any]]


def sweep(visit: Visit, arrays: Any, length: int, axis: int = 0) -> tuple[Any, Any]:
    """The joined row values and the summed terms of `visit` over a pytree of arrays.

    No array is copied, and a reverse pass stores no blocks. The rows lie along `axis`.
    """
    count = jax.tree.leaves(arrays)[0].shape[axis]
    if length >= count:
        return visit(arrays, jnp.int32(0), None)
    fixed = lax.stop_gradient(arrays)
    at = jax.jit(functools.partial(_visit_block, visit, count, length, axis))

    @jax.checkpoint
    def step(carry: tuple[Any, Any], item: tuple[jax.Array, Any]) -> tuple[tuple[Any, Any], None]:
        rows, terms = at(fixed, *item)
        place = functools.partial(
            lax.dynamic_update_slice_in_dim,
            start_index=_offset(item[0], count, length),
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


def sum_every(stride: jax.Array | int, visit: Visit, arrays: Any, length: int) -> Any:
    """The summed terms of `visit` over every `stride`-th block. `stride` may be traced."""
    count = len(jax.tree.leaves(arrays)[0])
    if length >= count or (isinstance(stride, int) and stride == 1):
        return sweep(visit, arrays, length)[1]
    terms = jax.jit(lambda index: _visit_block(visit, count, length, 0, arrays, index, None)[1])
    return lax.fori_loop(
        jnp.int32(0),
        jnp.int32((count - 1) // length // stride + 1),
        lambda i, total: jax.tree.map(jnp.add, total, terms(jnp.int32(i * stride))),
        jax.tree.map(jnp.zeros_like, terms.eval_shape(jnp.int32(0))),
    )


def _offset(index: jax.Array, count: int, length: int) -> jax.Array:
    return jnp.minimum(index * length, count - length)


def _visit_block(
    visit: Visit, count: int, length: int, axis: int, arrays: Any, index: jax.Array, twins: Any
) -> tuple[Any, Any]:
    offset = _offset(index, count, length)
    blocks = jax.tree.map(
        lambda array: lax.dynamic_slice_in_dim(
            array, offset, length, axis, allow_negative_indices=False
        ),
        arrays,
    )
    if twins is not None:
        # Values come from a slice, which copies nothing. Tangents come from the stacked twin, whose
        # transpose writes each block once, where a slice's would add a whole array at every step.
        blocks = jax.tree.map(with_tangent_of, blocks, twins)
    fresh = lax.iota(jnp.int32, length) >= index * length - offset if count % length else None
    return visit(blocks, offset, fresh)


def _resized(shape: tuple[int, ...], axis: int, size: int) -> list[int]:
    return [size if place == axis % len(shape) else old for place, old in enumerate(shape)]


def _stack(array: jax.Array, length: int, axis: int) -> jax.Array:
    rows = jnp.moveaxis(array, axis, 0)
    whole = (len(rows) - 1) // length * length
    blocks = jnp.concatenate([rows[:whole], rows[-length:]]).reshape(-1, length, *rows.shape[1:])
    return jnp.moveaxis(blocks, 1, axis % array.ndim + 1)
