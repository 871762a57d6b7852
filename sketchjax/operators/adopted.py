"""A large NumPy matrix that a CPU reads where it lies, since a copy can cost more than a fit.

JAX adopts only a buffer that starts at a multiple of 64 bytes. The C library puts a large array 16
bytes past one, after a header of its own, so the buffer is taken from that header on.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from numpy.lib.stride_tricks import as_strided

from sketchjax.core.internals import is_eager
from sketchjax.core.loops import sweep
from sketchjax.core.products import dot
from sketchjax.core.tracing import pytree, static
from sketchjax.core.transfer import ALIGNMENT, for_jit
from sketchjax.core.tuning import block_length, reads_host_memory
from sketchjax.operators.dense import Dense

_HEADER_BYTES = 16
# Smaller arrays lie at varying offsets, so their calls would compile two programs.
_SMALLEST_BYTES = 1 << 25


@pytree
class Adopted(Dense):
    """`values` is flat: the header, which no result depends on, and then the rows."""

    width: int = static()

    @property
    def _skip(self) -> int:
        return _HEADER_BYTES // self.dtype.itemsize

    @property
    def shape(self) -> tuple[int, ...]:
        return (len(self.values) - self._skip) // self.width, self.width

    def todense(self) -> jax.Array:
        return self.values[self._skip :].reshape(self.shape)

    def to_sweep(self) -> jax.Array:
        return jnp.zeros(self.shape[0], bool)

    def swept(self, part: jax.Array, offset: jax.Array) -> jax.Array:
        start, size = self._skip + offset * self.width, len(part) * self.width
        flat = lax.dynamic_slice_in_dim(self.values, start, size, allow_negative_indices=False)
        return flat.reshape(-1, self.width)

    def times(self, x: jax.Array) -> jax.Array:
        def visit(part: jax.Array, offset: jax.Array, _: object) -> tuple[jax.Array, None]:
            return dot(self.swept(part, offset), x), None

        length = block_length(self.shape[0], self.width, self.dtype)
        return sweep(visit, self.to_sweep(), length)[0]

    def take(self, indices: jax.Array) -> jax.Array:
        def row(index: jax.Array) -> jax.Array:
            return self.swept(jnp.zeros(1), index.astype(jnp.int32))[0]

        return jnp.vectorize(row, signature="()->(d)")(indices)


def from_host(array: np.ndarray, dtype: np.dtype) -> Dense:
    """A two-dimensional NumPy array as the argument of a jitted call."""
    as_needed = array.dtype == dtype and array.flags.c_contiguous
    large = array.nbytes >= _SMALLEST_BYTES and array.size < 2**31 - ALIGNMENT
    after_header = array.ctypes.data % ALIGNMENT == _HEADER_BYTES
    if not (large and as_needed and after_header and reads_host_memory() and is_eager()):
        return Dense(for_jit(array, dtype))
    skip, step = _HEADER_BYTES // array.itemsize, array.itemsize
    # The header shares the first entry's cache line, so it is always there to be read.
    header = as_strided(array, (skip + 1,), (-step,))[skip:]
    flat = as_strided(header, (skip + array.size,), (step,), writeable=False)
    return Adopted(jax.device_put(flat), array.shape[1])
