"""The passes over a dense or sparse matrix from which row scores are made."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from sketchjax.arguments.data import Matrix
from sketchjax.core.indexing import pick, rows_at
from sketchjax.core.loops import assemble, fold
from sketchjax.core.products import dot, transposed_dot
from sketchjax.core.tracing import pytree
from sketchjax.core.tuning import block_length, is_sharded
from sketchjax.operators.sparse import Sparse
from sketchjax.sketches.base import Sketch

# How many columns of a product with a sparse matrix exist at once.
_GROUP = 8


@pytree
class Rows:
    """diag(scale)·[matrix − shift, extra], never formed. Rows of scale 0 may hold anything.

    Only a dense matrix can have a shift. The methods are not differentiable.
    """

    matrix: Matrix
    extra: jax.Array | None = None
    scale: jax.Array | None = None
    shift: jax.Array | None = None

    @property
    def shape(self) -> tuple[int, int]:
        count, width = self.matrix.shape
        return count, width + (0 if self.extra is None else self.extra.shape[1])

    @property
    def dtype(self) -> Any:
        return self.matrix.dtype

    @property
    def ceiling(self) -> float:
        """Squares stop here, so that sums of them stay finite."""
        return float(jnp.finfo(self.dtype).max) / 1024

    def rescaled(self, scale: jax.Array | None) -> "Rows":
        return dataclasses.replace(self, scale=scale)

    def sketched(self, sketch: Sketch) -> jax.Array:
        """`sketch @ self`."""
        if isinstance(self.matrix, Sparse):
            values, rows = self.matrix.values, self.matrix.rows
            scale = None if self.scale is None else pick(self.scale, rows)
            total = sketch @ self.matrix.with_values(_scaled(values[:, None], scale)[:, 0])
        elif is_sharded(self.matrix.values):
            total = sketch @ self._read(0, self.shape[0])
        else:
            total = sketch._apply_computed(self._read, self.matrix.shape[1], self.dtype)
        if self.extra is None:
            return total
        return jnp.hstack([total, sketch @ _scaled(self.extra, self.scale)])

    def squared_norms(self, *bases: jax.Array) -> jax.Array:
        """The squared row lengths of `self @ basis`, a column for each basis."""
        basis = jnp.hstack(bases)
        # On a CPU, a product with zeros and ones is several times faster than sums of short rows.
        owners = np.repeat(np.eye(len(bases), dtype=self.dtype), [b.shape[1] for b in bases], 1)

        def norms(product: jax.Array, basis: jax.Array, owners: Any, offset: Any) -> jax.Array:
            if self.extra is not None:
                extra = rows_at(self.extra, offset, len(product))
                product += dot(extra, basis[self.matrix.shape[1] :])
            return dot(jnp.minimum(product**2, self.ceiling), owners.T)

        def add_group(total: jax.Array, group: Any) -> tuple[jax.Array, None]:
            return total + norms(self._times(group[0]), group[0], group[1], 0), None

        def of_block(offset: jax.Array) -> jax.Array:
            product = dot(self._block(offset, self._length), basis[: self.matrix.shape[1]])
            return norms(product, basis, owners, offset)

        if isinstance(self.matrix, Sparse):
            total = jnp.zeros((self.shape[0], len(bases)), self.dtype)
            total = lax.scan(add_group, total, (_groups(basis), _groups(jnp.asarray(owners))))[0]
        else:
            total = assemble(of_block, self.shape[0], self._length)
        return _scaled(total, None if self.scale is None else self.scale**2)

    def gram(self, basis: jax.Array) -> jax.Array:
        """The Gram matrix of `self @ basis`, for rows with no `extra`."""
        matrix, size = self.matrix, basis.shape[1]
        if isinstance(matrix, Sparse):
            square = None if self.scale is None else self.scale**2

            def columns(group: jax.Array) -> jax.Array:
                return matrix.transposed_times(_scaled(self._times(group), square)).T

            return dot(lax.map(columns, _groups(basis)).reshape(-1, len(basis))[:size], basis)

        def add(total: jax.Array, offset: jax.Array, fresh: jax.Array) -> jax.Array:
            product = dot(jnp.where(fresh[:, None], self._read(offset, self._length), 0), basis)
            return total + transposed_dot(product, product)

        return fold(add, jnp.zeros((size, size), self.dtype), self.shape[0], self._length)

    @property
    def _length(self) -> int:
        if is_sharded(self.matrix.values):
            return self.shape[0]
        return block_length(self.shape[0], 2 * self.shape[1], self.dtype, at_least=512)

    def _block(self, offset: Any, length: int) -> jax.Array:
        block = rows_at(self.matrix.values, offset, length)
        return block if self.shift is None else block - self.shift

    def _read(self, offset: Any, length: int) -> jax.Array:
        scale = None if self.scale is None else rows_at(self.scale, offset, length)
        return _scaled(self._block(offset, length), scale)

    def _times(self, basis: jax.Array) -> jax.Array:
        return self.matrix.times(basis[: self.matrix.shape[1]])


def _scaled(rows: jax.Array, scale: jax.Array | None) -> jax.Array:
    return rows if scale is None else jnp.where(scale[:, None] == 0, 0, scale[:, None] * rows)


def _groups(basis: jax.Array) -> jax.Array:
    size = min(_GROUP, basis.shape[1])
    padded = jnp.pad(basis, ((0, 0), (0, -basis.shape[1] % size)))
    return padded.reshape(len(basis), -1, size).transpose(1, 0, 2)
