"""Small random matrices for the solvers' own use. They compile far faster than `jax.random`."""

from typing import Any

import jax
import jax.numpy as jnp

from sketchjax.sketches.generated import Gaussian
from sketchjax.sketches.hashing import as_uniform, counter, random_bits, seed_of


def uniforms(key: jax.Array, purpose: str, shape: tuple[int, int], like: jax.Array) -> jax.Array:
    """Uniform values on (−1, 1)."""
    bits = random_bits(seed_of(key, purpose), counter(shape[0] * shape[1]))
    return as_uniform(bits, like.dtype).reshape(shape)


def gaussian(key: jax.Array, rows: int, columns: int, dtype: Any) -> jax.Array:
    """Normal entries of variance 1/columns."""
    return Gaussian(key, columns, rows).todense(dtype).T


def probes(key: jax.Array, like: jax.Array, count: int) -> jax.Array:
    """G, of at most `count` columns, with ‖xG‖ ≈ ‖x‖ for x as long as a row of `like`.

    For rows no longer than `count` it is the identity.
    """
    width = like.shape[-1]
    if width <= count:
        return jnp.eye(width, dtype=like.dtype)
    return uniforms(key, "norms", (width, count), like) * (3 / count) ** 0.5
