"""Dense sketches, whose entries are generated one block at a time."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from sketchjax.linalg.blocking import block_length
from sketchjax.linalg.dense import dot, transposed_dot
from sketchjax.linalg.sparse import Sparse
from sketchjax.sketches.base import Oblivious, checked_pytree
from sketchjax.sketches.blocks import accumulate, assemble, rows_at
from sketchjax.sketches.hashing import as_uniform, counter, random_bits, seed_at, seed_of
from sketchjax.tracing import is_traced


class Generated(Oblivious):
    """A sketch with a formula for each entry."""

    def _columns(self, positions: jax.Array, dtype: np.dtype) -> jax.Array:
        """The columns of S at `positions`, as the rows of an array."""
        raise NotImplementedError

    def _uniforms(self, purpose: str, positions: jax.Array, dtype: np.dtype) -> jax.Array:
        seed = seed_at(seed_of(self.key, purpose, self.m), positions[:, None])
        return as_uniform(random_bits(lax.optimization_barrier(seed), counter(self.m)[None]), dtype)

    def _apply(self, block: jax.Array, start: jax.Array | None) -> jax.Array:
        length = block_length(len(block), self.m + block.shape[1], block.dtype, at_least=256)
        return accumulate(_add_rows, (self.m, block.shape[1]), length, (self, start), block)

    def _apply_sparse(self, block: Sparse, start: jax.Array | None) -> jax.Array:
        length = block_length(len(block.values), self.m, block.dtype)
        context = self, start, block.rows, block.columns
        return accumulate(_add_entries, (block.shape[1], self.m), length, context, block.values).T

    def _transposed(self, y: jax.Array) -> jax.Array:
        length = block_length(self.n, self.m + y.shape[1], y.dtype, at_least=256)

        def rows(offset: jax.Array) -> jax.Array:
            return dot(self._columns(self._positions(length, offset), y.dtype), y)

        return assemble(rows, self.n, length)

    def _todense(self, dtype: np.dtype) -> jax.Array:
        return self._columns(self._positions(self.n), dtype).T


def _add_rows(context: Any, total: jax.Array, block: jax.Array, offset: jax.Array) -> jax.Array:
    sketch, start = context
    columns = sketch._columns(sketch._positions(len(block), start, offset), block.dtype)
    return total + transposed_dot(columns, block)


def _add_entries(context: Any, total: jax.Array, values: jax.Array, offset: jax.Array) -> jax.Array:
    sketch, start, *indices = context
    rows, columns = (rows_at(index, offset, len(values)) for index in indices)
    entries = sketch._columns(sketch._positions(rows, start), values.dtype)
    return total.at[columns].add(values[:, None] * entries)


@checked_pytree
class Gaussian(Generated):
    """Independent N(0, 1/m) entries."""

    def _columns(self, positions: jax.Array, dtype: np.dtype) -> jax.Array:
        return lax.erf_inv(self._uniforms("normal", positions, dtype)) * math.sqrt(2 / self.m)


@checked_pytree
class Stable(Generated):
    """Independent standard symmetric p-stable entries."""

    p: Any = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        if not is_traced(self.p):
            vars(self).update(p=float(self.p))
            if not 0 < self.p <= 2:
                raise ValueError(f"p must lie in (0, 2], got {self.p}")

    def _columns(self, positions: jax.Array, dtype: np.dtype) -> jax.Array:
        angle = self._uniforms("angle", positions, dtype) * (math.pi / 2)
        if isinstance(self.p, float) and self.p == 1:
            return jnp.tan(angle)
        p = lax.stop_gradient(jnp.asarray(self.p, dtype))
        waiting = -jnp.log((self._uniforms("waiting", positions, dtype) + 1) / 2)
        spread = (jnp.cos((1 - p) * angle) / waiting) ** ((1 - p) / p)
        return jnp.sin(p * angle) / jnp.cos(angle) ** (1 / p) * spread
