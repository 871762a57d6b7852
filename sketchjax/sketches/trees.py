"""CountSketches of pytrees, such as the gradients of a network."""

import functools
import math
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp

from sketchjax.inputs import as_key, as_size, compute_dtype, numeric
from sketchjax.sketches.hashed import CountSketch
from sketchjax.sketches.hashing import as_sign, counter

_WINDOW = 2**32


def tree_sketch(key: jax.Array, tree: Any, m: int) -> jax.Array:
    """An (m,) CountSketch of all the numbers in `tree`, computed leaf by leaf.

    It equals `CountSketch(key, m, n) @ v` for the n ≤ 2³² numbers v of the leaves in order, but v
    is never formed. It is linear, so sketches with one key add up across devices.
    """
    leaves = [numeric(leaf, "a leaf of tree") for leaf in jax.tree.leaves(tree)]
    return _sketch_leaves(as_key(key), leaves, as_size(m, "m"))


def tree_unsketch(key: jax.Array, sketched: Any, like: Any) -> Any:
    """The transpose of `tree_sketch`: an unbiased estimate of the tree, shaped as `like`.

    The estimate of each number has a variance of at most ‖tree‖²/m. Only the shapes and dtypes of
    `like` are used; integer leaves come back as floats.
    """
    sketched = numeric(sketched, "sketched")
    if len(sketched.shape) != 1:
        raise ValueError(f"sketched must have shape (m,), got {sketched.shape}")
    leaves, structure = jax.tree.flatten(like)
    kinds = tuple((jnp.shape(leaf), jnp.result_type(leaf)) for leaf in leaves)
    return jax.tree.unflatten(structure, _unsketch_leaves(as_key(key), sketched, kinds))


def _placed(key: jax.Array, m: int, sizes: list[int]) -> Iterator[tuple[CountSketch, jax.Array]]:
    """Each leaf's sketch and positions. A fresh key takes over when 32-bit positions run out."""
    start = 0
    for size in sizes:
        if start + size > _WINDOW:
            key, start = jax.random.fold_in(key, 1), 0
        yield CountSketch(key, m, _WINDOW), counter(size) + jnp.uint32(start % _WINDOW)
        start += size


@functools.partial(jax.jit, static_argnums=2)
def _sketch_leaves(key: jax.Array, leaves: list[jax.Array], m: int) -> jax.Array:
    sizes, dtype = [leaf.size for leaf in leaves], compute_dtype(*leaves)
    sketch = CountSketch(key, m, _WINDOW)
    table = jnp.zeros(sketch._table_shape(sum(sizes), 1, dtype), dtype)
    for leaf, (sketch, positions) in zip(leaves, _placed(key, m, sizes), strict=True):
        table = sketch._add_to_table(table, leaf.reshape(-1, 1).astype(dtype), positions)
    return sketch._read_table(table)[:, 0]


@functools.partial(jax.jit, static_argnums=2)
def _unsketch_leaves(key: jax.Array, sketched: jax.Array, kinds: Any) -> list[jax.Array]:
    sketched = sketched.astype(compute_dtype(sketched))
    places = _placed(key, len(sketched), [math.prod(shape) for shape, _ in kinds])
    leaves = []
    for (shape, dtype), (sketch, positions) in zip(kinds, places, strict=True):
        slot = sketch._slots(positions)
        leaf = (as_sign(slot, sketched.dtype) * sketched[slot >> 1]).reshape(shape)
        leaves.append(leaf.astype(dtype) if jnp.issubdtype(dtype, jnp.floating) else leaf)
    return leaves
