"""CountSketches of pytrees, such as the gradients of a network."""

import functools
import math
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.dtypes import float0

from sketchjax.arguments.data import as_key, as_size, compute_dtype, numeric
from sketchjax.core.boundary import public
from sketchjax.core.hashing import as_sign, counter
from sketchjax.core.transfer import for_jit, on_device
from sketchjax.sketches.hashed import CountSketch

_WINDOW = 2**32


@public
def tree_sketch(key: jax.Array, tree: Any, m: int) -> jax.Array:
    """An (m,) CountSketch of all the numbers in `tree`, computed leaf by leaf.

    It equals `CountSketch(key, m, n) @ v` for the n ≤ 2³² numbers v of the leaves in order, but v
    is never formed. It is linear, so sketches with one key add up across devices. The
    float0 gradient of an integer leaf counts as zeros.
    """
    leaves = [_as_numbers(leaf) for leaf in jax.tree.leaves(tree)]
    dtype = compute_dtype(*leaves)
    leaves = [leaf if isinstance(leaf, jax.Array) else for_jit(leaf, dtype) for leaf in leaves]
    return _sketch_leaves(as_key(key), leaves, as_size(m, "m"))


@public
def tree_unsketch(key: jax.Array, sketched: Any, like: Any) -> Any:
    """The transpose of `tree_sketch`: an unbiased estimate of the tree, shaped as `like`.

    The estimate of each number has a variance of at most ‖tree‖²/m. Only the shapes and dtypes of
    `like` are used; integer leaves come back as floats, and float0 leaves as float0.
    """
    sketched = numeric(sketched, "sketched")
    if len(sketched.shape) != 1:
        raise ValueError(f"sketched must have shape (m,), got {sketched.shape}")
    leaves, structure = jax.tree.flatten(like)
    kinds = tuple((np.shape(leaf), _dtype_of(leaf)) for leaf in leaves)
    sketched = on_device(sketched, compute_dtype(sketched))
    estimates = [
        np.zeros(shape, dtype) if dtype == float0 else leaf
        for leaf, (shape, dtype) in zip(
            _unsketch_leaves(as_key(key), sketched, kinds), kinds, strict=True
        )
    ]
    return jax.tree.unflatten(structure, estimates)


def _as_numbers(leaf: Any) -> Any:
    if getattr(leaf, "dtype", None) == float0:
        return np.zeros(leaf.shape, bool)
    return numeric(leaf, "a leaf of tree")


def _dtype_of(leaf: Any) -> np.dtype:
    dtype = leaf.dtype if hasattr(leaf, "dtype") else np.asarray(leaf).dtype
    return dtype if dtype == float0 else jax.dtypes.canonicalize_dtype(dtype)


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
    places = _placed(key, len(sketched), [math.prod(shape) for shape, _ in kinds])
    leaves = []
    for (shape, dtype), (sketch, positions) in zip(kinds, places, strict=True):
        slot = sketch._slots(positions)
        leaf = (as_sign(slot, sketched.dtype) * sketched[slot >> 1]).reshape(shape)
        leaves.append(leaf.astype(dtype) if jnp.issubdtype(dtype, jnp.floating) else leaf)
    return leaves
