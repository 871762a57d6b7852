"""The fast Walsh-Hadamard transform."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import scipy.linalg

from sketchjax.inputs import compute_dtype, numeric, on_device


def fwht(x: Any, axis: int = -1) -> jax.Array:
    """The orthonormal Walsh-Hadamard transform along `axis`, in Sylvester order."""
    x = numeric(x, "x")
    length = x.shape[axis]
    if length < 1 or length & (length - 1):
        raise ValueError(f"fwht needs a length that is a power of two, got {length}")
    return _fwht(on_device(x, compute_dtype(x)), axis)


@functools.partial(jax.jit, static_argnums=1)
def _fwht(x: jax.Array, axis: int) -> jax.Array:
    x = jnp.moveaxis(x, axis, 0)
    shape, done = x.shape, 1
    while done < shape[0]:
        size = min(32, shape[0] // done)
        factor = jnp.asarray(scipy.linalg.hadamard(size) / size**0.5, x.dtype)
        x = jnp.einsum("ij,ajb->aib", factor, x.reshape(done, size, -1), precision="highest")
        done *= size
    return jnp.moveaxis(x.reshape(shape), 0, axis)
