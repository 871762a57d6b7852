"""A large NumPy matrix that a CPU reads where it lies, since a copy can cost more than a fit.

JAX adopts only a buffer that starts at a multiple of 64 bytes. NumPy's arrays rarely do, so the
buffer is taken from the start of the array's first cache line, which is always there to be read.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.lib.stride_tricks import as_strided

from sketchjax.core.indexing import rows_at
from sketchjax.core.internals import is_eager
from sketchjax.core.loops import sweep
from sketchjax.core.products import dot
from sketchjax.core.tracing import pytree, static
from sketchjax.core.transfer import ALIGNMENT, for_jit
from sketchjax.core.tuning import block_length, reads_host_memory
from sketchjax.operators.base import SketchHooks
from sketchjax.operators.dense import Dense

# Smaller arrays lie at varying offsets, so their calls would compile several programs.
_SMALLEST_BYTES = 1 << 25


@pytree
class Adopted(Dense):
    """`values` is flat: `skip` numbers that no result depends on, and then the rows."""

    width: int = static()
    skip: int = static()

    @property
    def shape(self) -> tuple[int, int]:
        return (len(self.values) - self.skip) // self.width, self.width

    def todense(self) -> jax.Array:
        return self.values[self.skip :].reshape(self.shape)

    def block(self, offset: Any, length: int) -> jax.Array:
        flat = rows_at(self.values, self.skip + offset * self.width, length * self.width)
        return flat.reshape(-1, self.width)

    def sketched(self, sketch: SketchHooks, start: jax.Array | None = None) -> jax.Array:
        return sketch.apply_computed(self, start)

    def to_sweep(self) -> jax.Array:
        return jnp.zeros(self.shape[0], bool)

    def swept(self, part: jax.Array, offset: jax.Array) -> jax.Array:
        return self.block(offset, len(part))

    def times(self, x: jax.Array) -> jax.Array:
        def visit(part: jax.Array, offset: jax.Array, _: object) -> tuple[jax.Array, None]:
            return dot(self.swept(part, offset), x), None

        length = block_length(self.shape[0], self.width, self.dtype)
        return sweep(visit, self.to_sweep(), length)[0]

    def take(self, indices: jax.Array) -> jax.Array:
        def row(index: jax.Array) -> jax.Array:
            return self.block(index.astype(jnp.int32), 1)[0]

        return jnp.vectorize(row, signature="()->(d)")(indices)


def from_host(array: np.ndarray, dtype: np.dtype) -> Dense:
    """A two-dimensional NumPy array as the argument of a jitted call."""
    as_needed = array.dtype == dtype and array.flags.c_contiguous and array.flags.aligned
    large = array.nbytes >= _SMALLEST_BYTES and array.size < 2**31 - ALIGNMENT
    step = array.itemsize
    skip = array.ctypes.data % ALIGNMENT // step
    if not (large and as_needed and skip and reads_host_memory() and is_eager()):
        return Dense(for_jit(array, dtype))
    line = as_strided(array, (skip + 1,), (-step,))[skip:]
    flat = as_strided(line, (skip + array.size,), (step,), writeable=False)
    return Adopted(jax.device_put(flat), array.shape[1], skip)
