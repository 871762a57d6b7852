"""A large NumPy matrix that a CPU reads where it lies, since a copy can cost more than a fit.

JAX adopts only a buffer that starts at a multiple of 64 bytes. NumPy's arrays rarely do, so the
buffer is taken from the start of the array's first cache line, which is always there to be read.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.lib.stride_tricks import as_strided

from sketchjax.core.indexing import position_dtype, rows_at
from sketchjax.core.internals import is_eager
from sketchjax.core.loops import sweep
from sketchjax.core.products import dot
from sketchjax.core.tracing import pytree, static
from sketchjax.core.transfer import ALIGNMENT, for_jit
from sketchjax.core.tuning import block_length, reads_host_memory
from sketchjax.operators.base import SketchHooks
from sketchjax.operators.dense import Dense

# Each offset compiles a program of its own, and under 32 MB the offsets vary. Only a product, which
# compiles quickly, is worth that, and only from the second size on.
_SMALLEST_BYTES, _SMALLEST_PRODUCT_BYTES = 1 << 25, 1 << 22


@pytree
class Adopted(Dense):
    """`values` is flat: `skip` numbers that no result depends on, and then the rows.

    `shifted` views the same memory as a matrix, from the cache line that lies nearest before one of
    the first rows. Unless that row starts the line, each row starts with the end of the last.
    """

    shifted: jax.Array
    skip: int = static()

    @property
    def shape(self) -> tuple[int, int]:
        return (len(self.values) - self.skip) // self.shifted.shape[1], self.shifted.shape[1]

    def todense(self) -> jax.Array:
        return self.values[self.skip :].reshape(self.shape)

    def block(self, offset: Any, length: int) -> jax.Array:
        d = self.shape[1]
        return rows_at(self.values, self.skip + offset * d, length * d).reshape(-1, d)

    def sketched(self, sketch: SketchHooks, start: jax.Array | None = None) -> jax.Array:
        (count, d), line = self.shape, ALIGNMENT // self.dtype.itemsize
        first = count - len(self.shifted)
        lead = (self.skip + first * d) % line
        if not sketch.scatters or 2 * lead > d:
            return sketch.apply_computed(self, start)
        # A scatter reads the array as it lies, so a copy of each block would double its time.
        start = jnp.zeros((), position_dtype(sketch.shape[1])) if start is None else start
        total = sketch.apply_dense(self.shifted, start + first)[:, lead:]
        if lead:
            ends = jnp.vstack([self.shifted[1:, :lead], self.values[-lead:]])
            total = jnp.hstack([total, sketch.apply_dense(ends, start + first)])
        return total + sketch.apply_dense(self.block(0, first), start) if first else total

    def to_sweep(self) -> jax.Array:
        return jnp.zeros(self.shape[0], bool)

    def swept(self, part: jax.Array, offset: jax.Array) -> jax.Array:
        return self.block(offset, len(part))

    def times(self, x: jax.Array) -> jax.Array:
        def visit(part: jax.Array, offset: jax.Array, _: object) -> tuple[jax.Array, None]:
            return dot(self.swept(part, offset), x), None

        length = block_length(*self.shape, self.dtype)
        return sweep(visit, self.to_sweep(), length)[0]

    def take(self, indices: jax.Array) -> jax.Array:
        def row(index: jax.Array) -> jax.Array:
            return self.block(index.astype(jnp.int32), 1)[0]

        return jnp.vectorize(row, signature="()->(d)")(indices)


def from_host(array: np.ndarray, dtype: np.dtype, *, one_product: bool = False) -> Dense:
    """A two-dimensional NumPy array as the argument of a jitted call."""
    as_needed = array.dtype == dtype and array.flags.c_contiguous and array.flags.aligned
    smallest = _SMALLEST_PRODUCT_BYTES if one_product else _SMALLEST_BYTES
    large = array.nbytes >= smallest and array.size < 2**31 - ALIGNMENT
    step = array.itemsize
    skip = array.ctypes.data % ALIGNMENT // step
    if not (large and as_needed and skip and reads_host_memory() and is_eager()):
        return Dense(for_jit(array, dtype))
    line = as_strided(array, (skip + 1,), (-step,))[skip:]
    flat = as_strided(line, (skip + array.size,), (step,), writeable=False)
    starts = skip + np.arange(min(len(array), ALIGNMENT)) * array.shape[1]
    leads = starts % (ALIGNMENT // step)
    first = int(leads.argmin())
    shifted = flat[starts[first] - leads[first] :][: array[first:].size].reshape(-1, array.shape[1])
    return Adopted(jax.device_put(flat), jax.device_put(shifted), skip)
