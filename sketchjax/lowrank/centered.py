"""A matrix that is centred, rescaled or transposed without being copied."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from sketchjax.arguments.data import Matrix
from sketchjax.core.indexing import rows_at
from sketchjax.core.internals import standard_promotion
from sketchjax.core.loops import sweep
from sketchjax.core.products import dot
from sketchjax.core.tracing import pytree, static
from sketchjax.core.tuning import block_length, has_cache_blocks, is_sharded
from sketchjax.linalg.orthonormal import gram_of
from sketchjax.operators.dense import Dense
from sketchjax.sketches import Sketch


@pytree
class CenteredMatrix:
    """(matrix − center − residue)/unit, or its transpose if `flipped`.

    A large offset cancels no digits. Dense blocks are centred before they are multiplied. A sparse
    `matrix` has `absorbed` subtracted from its entries already. `residue` is the part of a mean
    that was lost in rounding it to `center`.
    """

    matrix: Matrix
    center: jax.Array | None = None
    unit: jax.Array | float = 1.0
    flipped: bool = static(default=False)
    absorbed: jax.Array | None = None
    residue: jax.Array | None = None

    def prepared(self) -> "CenteredMatrix":
        """The same view, with the work done that each product would otherwise repeat."""
        if isinstance(self.matrix, Dense) or self.center is None or self.absorbed is not None:
            return self
        matrix, absorbed = self.matrix.absorb(self.center)
        return dataclasses.replace(self, matrix=matrix, absorbed=absorbed)

    @property
    def shift(self) -> Any:
        """What is still to be subtracted from the rows of a sparse `matrix`, or None."""
        shift: Any = self.center if self.absorbed is None else self.center - self.absorbed  # type: ignore[operator]
        return shift if self.residue is None else shift + self.residue

    def _centred(self, rows: jax.Array) -> jax.Array:
        if self.center is None:
            return rows
        if not isinstance(self.matrix, Dense):
            return rows - self.shift
        return rows - self.center if self.residue is None else rows - self.center - self.residue

    @property
    def shape(self) -> tuple[int, ...]:
        return self.matrix.shape[::-1] if self.flipped else self.matrix.shape

    @property
    def dtype(self) -> np.dtype:
        return self.matrix.dtype

    @property
    def T(self) -> "CenteredMatrix":
        return dataclasses.replace(self, flipped=not self.flipped)

    def times(self, x: jax.Array) -> jax.Array:
        """self @ x, for a matrix x."""
        # A sparse product can be larger than the matrix, so it is not copied just to rescale it.
        if not isinstance(self.matrix, Dense) and len(x) < self.shape[0]:
            return self.prepared()._product(x / self.unit)
        return self.prepared()._product(x) / self.unit

    def _product(self, x: jax.Array) -> jax.Array:
        matrix = self.matrix
        if isinstance(matrix, Dense) and self.center is not None:
            product, shift = (
                _centred_times(matrix.values, self.center, x, self.flipped),
                self.residue,
            )
        else:
            product, shift = (
                _transposed_times(matrix, x) if self.flipped else matrix.times(x),
                self.shift,
            )
        if shift is None:
            return product
        return product - (shift[:, None] * x.sum(0) if self.flipped else dot(shift, x))

    def transposed_times(self, y: jax.Array) -> jax.Array:
        """self.T @ y, for a matrix y."""
        return self.T.times(y)

    def gram_products(self, x: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        """Y.T @ Y, self.T @ Y and roughly the largest entry of Y = self @ x."""

        def sums(view: CenteredMatrix, fresh: jax.Array | None = None) -> Any:
            Y = view.times(x) if fresh is None else view.times(x) * fresh[:, None]
            return gram_of(Y), view.transposed_times(Y), jnp.maximum(Y.max(), -Y.min())

        def visit(rows: jax.Array, _: jax.Array, fresh: jax.Array | None) -> Any:
            return None, sums(CenteredMatrix(Dense(self._centred(rows)), None, self.unit), fresh)

        values = self.matrix.values
        cached = has_cache_blocks() and not is_sharded(values)
        if self.flipped or not (isinstance(self.matrix, Dense) and cached):
            return sums(self)
        # Each block of rows serves both products while it is in the cache.
        return sweep(
            visit, values, block_length(len(values), self.shape[1], self.dtype, at_least=256)
        )[1]

    def take(self, indices: jax.Array) -> jax.Array:
        """The rows at `indices` of a view that is not flipped."""
        return self._centred(self.matrix.take(indices)) / self.unit

    def sketched(self, sketch: Sketch | None) -> jax.Array:
        """sketch @ self. No sketch stands for the identity, where that is as small."""
        if sketch is None:
            rows = self._centred(self.matrix.todense()) / self.unit
            return rows.T if self.flipped else rows
        if isinstance(self.matrix, Dense) and self.center is not None:
            product = _centred_sketch(self.flipped, sketch, self.matrix, self.center)
            return _less_shift(self.flipped, sketch, product, self.residue) / self.unit
        view = self.prepared()
        return _shifted_sketch(self.flipped, sketch, view.matrix, view.shift) / self.unit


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
        return CenteredMatrix(Dense(values - center), flipped=flipped).times(x)

    return jax.jvp(whole, primals, tangents)


def _shifted_sketch(flipped: bool, sketch: Sketch, matrix: Matrix, center: Any) -> jax.Array:
    """The sketch of the matrix, less that of the centre."""
    product = (matrix @ sketch.T).T if flipped else sketch @ matrix
    return _less_shift(flipped, sketch, product, center)


def _less_shift(flipped: bool, sketch: Sketch, product: jax.Array, shift: Any) -> jax.Array:
    if shift is None:
        return product
    if flipped:
        return product - (sketch @ shift)[:, None]
    return product - (sketch @ jnp.ones(sketch.shape[1], product.dtype))[:, None] * shift


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _centred_sketch(flipped: bool, sketch: Sketch, matrix: Dense, center: jax.Array) -> jax.Array:
    """`_shifted_sketch`, subtracting first."""
    values = matrix.values
    if is_sharded(values):
        return _shifted_sketch(flipped, sketch, Dense(values - center), None)

    def read(offset: jax.Array, length: int) -> jax.Array:
        if flipped:
            return (rows_at(values, offset, length, 1) - rows_at(center, offset, length)).T
        return rows_at(values, offset, length) - center

    return sketch._apply_computed(read, values.shape[0 if flipped else 1], values.dtype)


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


def about_the_mean(matrix: Matrix) -> CenteredMatrix:
    """The matrix less its mean row."""
    # As products: XLA's own sums down the columns of a wide matrix are ten times slower.
    count = matrix.shape[0]
    ones = jnp.ones((count, 1), matrix.dtype)
    rough = jax.lax.stop_gradient(_rounded(_transposed_times(matrix, ones)[:, 0] / count))
    # The second sum repairs the rounding of the first, which matters under a large offset.
    if isinstance(matrix, Dense):
        repair = _centred_times(matrix.values, rough, ones, True)[:, 0] / count
    else:
        centred = matrix.values - jnp.where(matrix.values != 0, rough[matrix.columns], 0)
        absent = (count - matrix.nonzeros_by_column()).astype(rough.dtype)
        repair = (matrix.with_values(centred).transposed_times(ones)[:, 0] - absent * rough) / count
    repair = _rounded(repair)
    center = rough + repair
    residue = jax.lax.stop_gradient(repair - (center - rough))
    return CenteredMatrix(matrix, center, residue=residue).prepared()


def _rounded(x: jax.Array) -> jax.Array:
    """x less its last bit. That keeps XLA from fusing it, unrounded, into only some of its uses."""
    info = jnp.finfo(x.dtype)
    return jax.lax.reduce_precision(x, info.nexp, info.nmant - 1)


def unit_near(size: jax.Array) -> jax.Array:
    """A power of two near `size`, so that dividing by it rounds nothing. It is 1 for 0 and NaN."""
    size = jax.lax.stop_gradient(size)
    exponent = jnp.frexp(jnp.where(jnp.isfinite(size) & (size > 0), size, 1))[1]
    limit = jnp.finfo(size.dtype).maxexp - 3
    return jnp.ldexp(jnp.ones_like(size), jnp.clip(exponent - 1, -limit, limit))
