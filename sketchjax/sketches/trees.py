"""CountSketches of pytrees, such as the gradients of a network."""

import dataclasses
import functools
import math
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.dtypes import float0

from sketchjax.arguments.data import as_key, as_size, compute_dtype, numeric
from sketchjax.core.boundary import public
from sketchjax.core.transfer import for_jit, on_device
from sketchjax.sketches.hashed import CountSketch

_WINDOW = 2**32
# Each piece is a kernel to compile, so neighbouring leaves are joined into pieces of up to this
# share of the tree, or this many numbers.
_PIECE_SHARE, _SHORTEST_PIECE = 1 / 4, 1 << 18


@dataclasses.dataclass(frozen=True, eq=False)
class _Piece(CountSketch):
    """The n columns of a longer CountSketch from `first` on."""

    first: Any = 0

    def _slots(self, positions: jax.Array, nonzero: Any = 0) -> jax.Array:
        return super()._slots(positions + self.first, nonzero)


@public
def tree_sketch(key: jax.Array, tree: Any, m: int) -> jax.Array:
    """An (m,) CountSketch of all the numbers in `tree`, computed a few leaves at a time.

    It equals `CountSketch(key, m, n) @ v` for the n ≤ 2³² numbers v of the leaves in order, but a
    large v is never formed. It is linear, so sketches with one key add up across devices. The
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


def _pieces(key: jax.Array, m: int, sizes: list[int]) -> Iterator[tuple[slice, _Piece]]:
    """Runs of leaves, and their sketches. A fresh key takes over when 32-bit positions run out."""
    longest, start, begin, total = max(_PIECE_SHARE * sum(sizes), _SHORTEST_PIECE), 0, 0, 0
    for end, size in enumerate([*sizes, _WINDOW + 1]):
        wraps = start + total + size > _WINDOW
        if total and (wraps or total + size > longest):
            yield slice(begin, end), _Piece(key, m, total, jnp.uint32(start))
            start, begin, total = start + total, end, 0
        if wraps:
            key, start = jax.random.fold_in(key, 1), 0
        total += size


@functools.partial(jax.jit, static_argnums=2)
def _sketch_leaves(key: jax.Array, leaves: list[jax.Array], m: int) -> jax.Array:
    dtype = compute_dtype(*leaves)
    total = jnp.zeros(m, dtype)
    for run, sketch in _pieces(key, m, [leaf.size for leaf in leaves]):
        total += sketch @ jnp.concatenate([leaf.ravel().astype(dtype) for leaf in leaves[run]])
    return total


@functools.partial(jax.jit, static_argnums=2)
def _unsketch_leaves(key: jax.Array, sketched: jax.Array, kinds: Any) -> list[jax.Array]:
    sizes = [math.prod(shape) for shape, _ in kinds]
    leaves = [sketched[:0]] * len(kinds)
    for run, sketch in _pieces(key, len(sketched), sizes):
        leaves[run] = lax.split(lax.optimization_barrier(sketch.T @ sketched), sizes[run])
    return [
        leaf.reshape(shape).astype(dtype if jnp.issubdtype(dtype, jnp.floating) else leaf.dtype)
        for leaf, (shape, dtype) in zip(leaves, kinds, strict=True)
    ]
