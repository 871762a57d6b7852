"""The fast Walsh-Hadamard transform, as products with small Hadamard matrices."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.linalg
from jax import lax

from sketchjax.arguments.data import compute_dtype, numeric
from sketchjax.core.boundary import public
from sketchjax.core.indexing import rows_at
from sketchjax.core.internals import multilinear
from sketchjax.core.loops import assemble, fold
from sketchjax.core.products import dot
from sketchjax.core.sharding import with_automatic_axes
from sketchjax.core.transfer import on_device
from sketchjax.core.tuning import block_length, hadamard_radix, has_cache_blocks, is_sharded


@public
def fwht(x: Any, axis: int = -1) -> jax.Array:
    """The orthonormal Walsh-Hadamard transform along `axis`, in Sylvester order.

    It multiplies by `scipy.linalg.hadamard(n) / √n` in O(n log n) time, and is its own inverse.
    The length n must be a power of two.

    >>> fwht([1.0, 1.0, 1.0, 1.0]).tolist()
    [2.0, 0.0, 0.0, 0.0]
    """
    x = numeric(x, "x")
    if not isinstance(x, jax.Array | np.ndarray):
        raise TypeError("fwht needs a dense x; to sketch a sparse matrix, use SRHT")
    axis = np.lib.array_utils.normalize_axis_index(axis, x.ndim)
    length = x.shape[axis]
    if length < 1 or length & (length - 1):
        raise ValueError(
            f"fwht needs a length that is a power of two, but axis {axis} has {length}"
        )
    return _fwht(on_device(x, compute_dtype(x)), axis)


@functools.partial(jax.jit, static_argnums=1)
def _fwht(x: jax.Array, axis: int) -> jax.Array:
    if x.size == 0:
        return x
    shape = math.prod(x.shape[:axis]), x.shape[axis], math.prod(x.shape[axis + 1 :])

    def whole(x: jax.Array) -> jax.Array:
        return hadamard_products(x.reshape(shape), shape[1] ** -0.5).reshape(x.shape)

    if is_sharded(x) or not has_cache_blocks():
        return with_automatic_axes(whole, x, layout=jax.typeof(x).sharding.spec)
    transform = functools.partial(_in_blocks, shape)
    return multilinear((transform, transform), (), x)


def hadamard_products(cube: jax.Array, scale: float = 1.0) -> jax.Array:
    """`scale` times the ±1 Hadamard matrix, applied along the middle one of three axes."""
    batch, length, width = cube.shape
    if length == 1:
        return cube * scale
    if width == 1:
        # With nothing to the right of the axis, its lowest bits are multiplied from that side.
        low = min(length, 64)
        factor = (scipy.linalg.hadamard(low) * scale).astype(cube.dtype)
        cube = dot(cube.reshape(-1, low), factor).reshape(batch, -1, low)
        length, scale = length // low, 1.0
    bits = length.bit_length() - 1
    stages = -(-bits // (hadamard_radix().bit_length() - 1))
    result, done = cube, batch
    for stage in range(stages):
        size = 1 << (bits + stage) // stages
        factor = (scipy.linalg.hadamard(size) * (scale if stage == 0 else 1)).astype(cube.dtype)
        if done == 1:
            result = dot(factor, result.reshape(size, -1))
        else:
            result = dot(
                jnp.broadcast_to(factor, (done, size, size)), result.reshape(done, size, -1)
            )
        done *= size
    return result.reshape(batch, -1, width)


def _in_blocks(shape: tuple[int, int, int], _: Any, x: jax.Array) -> jax.Array:
    """Two passes at most: the low bits on contiguous blocks, then the high bits in place."""
    batch, length, width = shape
    low = min(length, 1 << block_length(4 * length, width, x.dtype).bit_length())
    high, stride = length // low, low * width
    pieces = x.reshape(-1, stride)
    count = block_length(len(pieces), stride, x.dtype)

    def contiguous(offset: jax.Array) -> jax.Array:
        block = rows_at(pieces, offset, count).reshape(count, low, width)
        return hadamard_products(block, length**-0.5).reshape(count, stride)

    result = assemble(contiguous, len(pieces), count)
    if high == 1:
        return result.reshape(x.shape)
    # Blocks must not overlap here, so their width divides the stride.
    span = block_length(stride, high, x.dtype, at_least=256)
    span = next(size for size in range(span, stride + 1) if stride % size == 0)

    def strided(result: jax.Array, number: jax.Array, _: jax.Array) -> jax.Array:
        item, part = jnp.divmod(number, stride // span)
        corner = item * high, part * span
        block = hadamard_products(lax.dynamic_slice(result, corner, (high, span))[None])
        return lax.dynamic_update_slice(result, block[0], corner)

    return fold(strided, result, batch * (stride // span), 1).reshape(x.shape)
