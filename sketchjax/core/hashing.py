"""Counter-based random bits: any part of a sketch follows from its key and a position.

The solvers take their small random matrices from here too, which compile far faster than
`jax.random`'s.
"""

import math
import zlib
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

Seed = tuple[jax.Array, jax.Array]

_GOLDEN = np.uint32(0x9E3779B9)


def _mix(x: jax.Array) -> jax.Array:
    """MurmurHash3's finaliser: a bijection in which every input bit flips half the output."""
    x = (x ^ (x >> 16)) * np.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * np.uint32(0xC2B2AE35)
    return x ^ (x >> 16)


def seed_of(key: jax.Array, *purpose: Any) -> Seed:
    """Two words that depend on the whole key. Different purposes give independent seeds."""
    salt = np.uint32(zlib.crc32(repr(purpose).encode()))
    words = jax.random.key_data(key)
    first, second = words[0], words[1]
    for position in range(2, len(words)):
        first, second = second, first ^ _mix(second + words[position] * _GOLDEN)
    first = first ^ _mix(second + salt)
    second = second ^ _mix(first + _GOLDEN)
    # Left to itself, XLA repeats these steps for every element that it hashes.
    return lax.optimization_barrier((first ^ _mix(second), second))


def random_bits(seed: Seed, position: jax.Array) -> jax.Array:
    """One uniform 32-bit word for each unsigned position. The seed's words may be arrays."""
    first, second = seed
    if position.dtype == jnp.uint64:
        second = second + _mix((position >> 32).astype(jnp.uint32))
    return _mix(_mix(position.astype(jnp.uint32) * _GOLDEN + first) ^ second)


def seed_at(seed: Seed, position: jax.Array) -> Seed:
    """A seed of its own for each position, so that two-dimensional counters never overflow."""
    return random_bits(seed, position), random_bits((seed[1], ~seed[0]), position)


def counter(length: int) -> jax.Array:
    """The positions 0 to length − 1."""
    return lax.iota(jnp.uint32, length)


def below(bits: jax.Array, bound: Any) -> jax.Array:
    """Uniform integers under `bound`: the high word of bits × bound, without 64-bit types."""
    bound = jnp.asarray(bound, jnp.uint32)
    high, low = bits >> 16, bits & 0xFFFF
    middle = high * (bound & 0xFFFF) + (low * (bound & 0xFFFF) >> 16)
    return high * (bound >> 16) + (middle >> 16) + ((middle & 0xFFFF) + low * (bound >> 16) >> 16)


def as_sign(bits: jax.Array, dtype: Any) -> jax.Array:
    """−1 where the lowest bit is set, otherwise 1."""
    return jnp.where(bits & 1 == 1, jnp.array(-1, dtype), jnp.array(1, dtype))


def as_uniform(bits: jax.Array, dtype: Any) -> jax.Array:
    """Uniform on (−1, 1): 2²⁴ symmetric values, the same ones in float32 and float64."""
    odd = (lax.bitcast_convert_type(bits, jnp.int32) >> 7) | 1
    return odd.astype(dtype) * 2.0**-24


def shuffled(seed: Seed, position: jax.Array, width: int) -> jax.Array:
    """A random bijection of the integers of `width` bits: a Feistel network of four rounds."""
    left_width, right_width = width // 2, width - width // 2
    left, right = (position >> right_width) & (2**left_width - 1), position & (2**right_width - 1)
    for round_ in range(4):
        noise = _mix((right.astype(jnp.uint32) * 4 + round_) * _GOLDEN + seed[round_ % 2])
        left, right = right, (left ^ noise) & np.uint32(2**left_width - 1)
        left_width, right_width = right_width, left_width
    return left << right_width | right


def uniforms(key: jax.Array, purpose: str, shape: tuple[int, int], like: jax.Array) -> jax.Array:
    """Uniform values on (−1, 1)."""
    bits = random_bits(seed_of(key, purpose), counter(shape[0] * shape[1]))
    return as_uniform(bits, like.dtype).reshape(shape)


def uniform_entries(seed: Seed, rows: jax.Array, columns: jax.Array, dtype: Any) -> jax.Array:
    """The block at these positions of an endless matrix of uniform values on (−1, 1)."""
    by_row = lax.optimization_barrier(seed_at(seed, rows[:, None]))
    return as_uniform(random_bits(by_row, columns[None]), dtype)


def normal_entries(
    key: jax.Array, width: int, rows: jax.Array, columns: jax.Array, dtype: Any
) -> jax.Array:
    """The same for a matrix of `width` columns, with normal entries of variance 1/width."""
    values = uniform_entries(seed_of(key, "normal", width), rows, columns, dtype)
    return lax.erf_inv(values) * math.sqrt(2 / width)


def gaussian(key: jax.Array, rows: int, columns: int, dtype: Any) -> jax.Array:
    """Normal entries of variance 1/columns."""
    return normal_entries(key, columns, counter(rows), counter(columns), dtype)


def probes(key: jax.Array, like: jax.Array, count: int) -> jax.Array:
    """G, of at most `count` columns, with ‖xG‖ ≈ ‖x‖ for x as long as a row of `like`.

    For rows no longer than `count` it is the identity.
    """
    width = like.shape[-1]
    if width <= count:
        return jnp.eye(width, dtype=like.dtype)
    return uniforms(key, "norms", (width, count), like) * (3 / count) ** 0.5
