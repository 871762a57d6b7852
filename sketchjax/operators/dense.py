"""A matrix that is stored as an array."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from sketchjax.core.indexing import position_dtype, rows_at
from sketchjax.core.products import dot, thin_transposed_dot
from sketchjax.core.sharding import row_parts, with_automatic_axes
from sketchjax.core.tracing import pytree
from sketchjax.core.tuning import is_sharded
from sketchjax.operators.base import LinearOperator, SketchHooks
from sketchjax.operators.dense_design import DenseDesign


@pytree
class Dense(LinearOperator):
    """An n×d array."""

    values: jax.Array

    @property
    def shape(self) -> tuple[int, int]:
        return self.values.shape  # type: ignore[return-value]

    @property
    def dtype(self) -> np.dtype:
        return self.values.dtype

    @property
    def sharded(self) -> bool:
        return is_sharded(self.values)

    @property
    def has_cheap_rows(self) -> bool:
        return True

    @property
    def T(self) -> "Dense":
        return Dense(self.todense().T)

    @property
    def row_layout(self) -> Any:
        """The explicit mesh axis that splits the rows, or None."""
        return jax.typeof(self.values).sharding.spec[0]

    def times(self, x: jax.Array) -> jax.Array:
        return dot(self.values, x)

    def transposed_times(self, y: jax.Array) -> jax.Array:
        return thin_transposed_dot(y, self.todense()).T

    def take(self, indices: jax.Array) -> jax.Array:
        return self.values[indices]

    def block(self, offset: Any, length: int) -> jax.Array:
        return rows_at(self.values, offset, length)

    def todense(self) -> jax.Array:
        return self.values

    def keep_rows(self, kept: jax.Array) -> "Dense":
        """The same matrix with zeros in the other rows."""
        return Dense(jnp.where(kept[:, None], self.todense(), 0))

    def scale_columns(self, factors: jax.Array) -> "Dense":
        """A @ diag(factors), as a copy. One number stands for all."""
        return Dense(self.todense() * factors)

    def design(self, live: jax.Array | None = None, intercept: bool = False) -> DenseDesign:
        return DenseDesign.of(self, live, intercept)

    def sketched(self, sketch: SketchHooks, start: jax.Array | None = None) -> jax.Array:
        if self.sharded:
            return _sketch_shards(sketch, self.values, start)
        return sketch.apply_dense(self.values, start)

    def sketched_columns(self, sketch: SketchHooks) -> jax.Array:
        return self.T.sketched(sketch) if self.sharded else super().sketched_columns(sketch)

    def to_sweep(self) -> jax.Array:
        """An array of n rows, whose blocks `swept` turns into those of the matrix."""
        return self.values

    def swept(self, part: jax.Array, offset: jax.Array) -> jax.Array:
        return part


def _sketch_shards(sketch: SketchHooks, block: jax.Array, start: jax.Array | None) -> jax.Array:
    """One part for each device, then their sum.

    The parts are a batch, so the compiler leaves each on the device that holds its rows, whichever
    axes of the mesh those are split over.
    """
    sharding = jax.typeof(block).sharding
    parts = row_parts(block)
    if parts == 1 and not sharding.mesh.explicit_axes:
        return sketch.apply_dense(block, start)

    def total(sketch: SketchHooks, block: jax.Array, start: jax.Array | None) -> jax.Array:
        starts = lax.iota(position_dtype(sketch.shape[1]), parts) * (len(block) // parts)
        starts += 0 if start is None else start
        return jax.vmap(sketch.apply_dense)(block.reshape(parts, -1, block.shape[1]), starts).sum(0)

    return with_automatic_axes(total, sketch, block, start, layout=jax.P(None, sharding.spec[1]))
