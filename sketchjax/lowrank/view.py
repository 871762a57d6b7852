"""A matrix that is centred, rescaled or transposed without being copied."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from sketchjax.inputs import Matrix
from sketchjax.linalg.blocking import block_length, is_sharded
from sketchjax.linalg.dense import Dense, dot
from sketchjax.linalg.indexing import rows_at
from sketchjax.linalg.sweep import sweep
from sketchjax.sketches import Sketch
from sketchjax.sketches.hashed import Hashed, sketch_of_blocks
from sketchjax.tracing import pytree, standard_promotion, static


@pytree
class View:
    """(matrix − center)/unit, or its transpose if `flipped`.

    Dense blocks are centred before they are multiplied, so a large offset cancels no digits.
    """

    matrix: Matrix
    center: jax.Array | None = None
    unit: jax.Array | float = 1.0
    flipped: bool = static(default=False)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.matrix.shape[::-1] if self.flipped else self.matrix.shape

    @property
    def dtype(self) -> np.dtype:
        return self.matrix.dtype

    @property
    def T(self) -> "View":
        return dataclasses.replace(self, flipped=not self.flipped)

    def times(self, x: jax.Array) -> jax.Array:
        """self @ x, for a matrix x."""
        # A sparse product can be larger than the matrix, so it is not copied just to rescale it.
        if not isinstance(self.matrix, Dense) and len(x) < self.shape[0]:
            return self._product(x / self.unit)
        return self._product(x) / self.unit

    def _product(self, x: jax.Array) -> jax.Array:
        matrix, center = self.matrix, self.center
        if center is None:
            return _transposed_times(matrix, x) if self.flipped else matrix.times(x)
        if isinstance(matrix, Dense):
            return _centred_times(matrix.values, center, x, self.flipped)
        if self.flipped:
            return matrix.transposed_times(x) - center[:, None] * x.sum(0)
        return matrix.times(x) - dot(center, x)

    def transposed_times(self, y: jax.Array) -> jax.Array:
        """self.T @ y, for a matrix y."""
        return self.T.times(y)

    def take(self, indices: jax.Array) -> jax.Array:
        """The rows at `indices` of a view that is not flipped."""
        rows = self.matrix.take(indices)
        return (rows if self.center is None else rows - self.center) / self.unit

    def sketched(self, sketch: Sketch | None) -> jax.Array:
        """sketch @ self. No sketch stands for the identity, where that is as small."""
        if sketch is None:
            matrix = self.matrix
            rows = matrix.values if isinstance(matrix, Dense) else matrix.todense()
            rows = (rows if self.center is None else rows - self.center) / self.unit
            return rows.T if self.flipped else rows
        if isinstance(self.matrix, Dense) and self.center is not None:
            return _centred_sketch(self.flipped, sketch, self.matrix, self.center) / self.unit
        return _shifted_sketch(self.flipped, sketch, self.matrix, self.center) / self.unit


@functools.partial(jax.custom_jvp, nondiff_argnums=(3,))
def _centred_times(values: jax.Array, center: jax.Array, x: jax.Array, flipped: bool) -> jax.Array:
    count, width = values.shape
    length = count if is_sharded(values) else block_length(count, width, values.dtype, at_least=64)
    if not flipped:
        return sweep(lambda rows, *_: (dot(rows - center, x), None), values, length)[0]

    def visit(blocks: Any, _: jax.Array, fresh: jax.Array | None) -> tuple[None, jax.Array]:
        rows, y = blocks
        y = y if fresh is None else y * fresh[:, None]
        return None, _transposed_times(Dense(rows - center), y).T

    return sweep(visit, (values, x), length)[1].T


@_centred_times.defjvp
@standard_promotion()
def _centred_times_jvp(flipped: bool, primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    # A gradient is as large as the matrix, so here a centred copy does no harm.
    def whole(values: jax.Array, center: jax.Array, x: jax.Array) -> jax.Array:
        return View(Dense(values - center), flipped=flipped).times(x)

    return jax.jvp(whole, primals, tangents)


def _shifted_sketch(flipped: bool, sketch: Sketch, matrix: Matrix, center: Any) -> jax.Array:
    """The sketch of the matrix, less that of the centre."""
    product = (matrix @ sketch.T).T if flipped else sketch @ matrix
    if center is None:
        return product
    if flipped:
        return product - (sketch @ center)[:, None]
    return product - (sketch @ jnp.ones(matrix.shape[0], matrix.dtype))[:, None] * center


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _centred_sketch(flipped: bool, sketch: Sketch, matrix: Dense, center: jax.Array) -> jax.Array:
    """`_shifted_sketch`, subtracting first."""
    values = matrix.values
    if not isinstance(sketch, Hashed) or is_sharded(values):
        return _shifted_sketch(flipped, sketch, Dense(values - center), None)

    def read(offset: jax.Array, length: int) -> jax.Array:
        if flipped:
            return (rows_at(values, offset, length, 1) - rows_at(center, offset, length)).T
        return rows_at(values, offset, length) - center

    return sketch_of_blocks(sketch, read, values.shape[0 if flipped else 1], values.dtype)


@_centred_sketch.defjvp
@standard_promotion()
def _centred_sketch_jvp(flipped: bool, primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    change = jax.jvp(functools.partial(_shifted_sketch, flipped), primals, tangents)[1]
    return _centred_sketch(flipped, *primals), change


def _transposed_times(matrix: Matrix, y: jax.Array) -> jax.Array:
    if not isinstance(matrix, Dense):
        return matrix.transposed_times(y)
    # Transposing y first, for real, gives much the faster kernel on a CPU.
    return dot(jax.lax.optimization_barrier(y.T), matrix.values).T


def column_means(matrix: Matrix) -> jax.Array:
    """The mean row."""
    # As products: XLA's own sums down the columns of a wide matrix are ten times slower.
    count = matrix.shape[0]
    ones = jnp.ones((count, 1), matrix.dtype)
    rough = _transposed_times(matrix, ones)[:, 0] / count
    if not isinstance(matrix, Dense):
        return rough
    # The second sum repairs the rounding of the first, which matters under a large offset.
    rough = jax.lax.stop_gradient(rough)
    return rough + _centred_times(matrix.values, rough, ones, True)[:, 0] / count


def unit_near(size: jax.Array) -> jax.Array:
    """A power of two near `size`, so that dividing by it rounds nothing. It is 1 for 0 and NaN."""
    size = jax.lax.stop_gradient(size)
    exponent = jnp.frexp(jnp.where(jnp.isfinite(size) & (size > 0), size, 1))[1]
    limit = jnp.finfo(size.dtype).maxexp - 3
    return jnp.ldexp(jnp.ones_like(size), jnp.clip(exponent - 1, -limit, limit))
