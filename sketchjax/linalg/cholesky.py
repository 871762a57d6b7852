"""Cholesky factors and eliminations, for one matrix or for many small ones at once."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from sketchjax.core.internals import standard_promotion
from sketchjax.core.products import dot
from sketchjax.core.tracing import pytree, static
from sketchjax.core.tuning import avoids_lapack, launches_kernels

#: Up to this width, a batch of eliminations is faster than a call of LAPACK for each matrix.
ELIMINATED_WIDTH = 16
_PROBES = 2


@pytree
class Cholesky:
    """Solves with a positive definite (k, k) matrix, or with (k, k, t): one for each target."""

    table: jax.Array  # the inverse of a narrow matrix, or the lower factor of a wider one
    inverted: bool = static()

    @classmethod
    def solved(cls, gram: jax.Array, rhs: jax.Array) -> tuple["Cholesky", jax.Array, jax.Array]:
        """The factor, its solution for `rhs`, and by how much the scaled matrix magnifies errors.

        That growth is NaN, negative or huge unless the matrix is positive definite.
        """
        width, diagonal = len(gram), jnp.diagonal(gram).T
        if width <= ELIMINATED_WIDTH or gram.ndim == 3:
            inverse = solve_small(gram, jnp.broadcast_to(identity_like(gram), gram.shape))
            inflation = jnp.diagonal(inverse).T * diagonal
            growth = jnp.where(inflation > 0, inflation, jnp.inf).max(0)
            return cls(inverse, True), cls(inverse, True).solve(rhs), growth
        # The transpose is the layout that LAPACK takes.
        lower, sizes = lax.linalg.cholesky(gram.T, symmetrize_input=False), jnp.sqrt(diagonal)
        # A few fixed directions ride along. A pivot shows what they might all miss.
        probes = np.random.default_rng(0).standard_normal((width, _PROBES)).astype(gram.dtype)
        both = _substituted(lower, jnp.column_stack([sizes[:, None] * probes, rhs]))
        growth = jnp.linalg.norm(sizes[:, None] * both[:, :_PROBES]) / np.linalg.norm(probes)
        growth = jnp.maximum(growth, (diagonal / jnp.diagonal(lower) ** 2).max())
        return cls(lower, False), both[:, _PROBES:].reshape(rhs.shape), growth

    @property
    def for_each_target(self) -> bool:
        return self.table.ndim == 3

    def solve(self, rhs: jax.Array) -> jax.Array:
        """For `rhs` of shape (k,) or (k, t)."""
        if self.inverted:
            return (self.table * rhs).sum(1) if self.for_each_target else dot(self.table, rhs)
        return _substituted(self.table, rhs.reshape(len(rhs), -1)).reshape(rhs.shape)

    def unless(self, failed: jax.Array) -> "Cholesky":
        """The same, but finite where it has `failed`."""
        return Cholesky(jnp.where(failed, identity_like(self.table), self.table), self.inverted)


def _substituted(lower: jax.Array, rhs: jax.Array) -> jax.Array:
    half = lax.linalg.triangular_solve(lower, rhs, left_side=True, lower=True)
    return lax.linalg.triangular_solve(lower, half, left_side=True, lower=True, transpose_a=True)


def inverse_factor(gram: jax.Array) -> jax.Array:
    """The upper triangular W with W.T @ gram @ W = I. Its last entry is NaN if there is none."""
    if avoids_lapack(len(gram)):
        return by_elimination(gram)
    lower = lax.linalg.cholesky(gram, symmetrize_input=False)
    identity = jnp.eye(len(gram), dtype=gram.dtype)
    return lax.linalg.triangular_solve(lower, identity, left_side=True, lower=True).T


def by_elimination(gram: jax.Array, floor: float | None = None) -> jax.Array:
    """`inverse_factor` without LAPACK. A column is zero where its pivot is under `floor`."""
    width = len(gram)
    below = jnp.arange(width)[:, None]

    def eliminate(j: jax.Array, table: jax.Array) -> jax.Array:
        pivot = table[j, j]
        row = table[j] * lax.rsqrt(pivot)
        row = row if floor is None else jnp.where(pivot > floor, row, 0)
        return jnp.where(below == j, row, table - jnp.where(below > j, row[:width, None], 0) * row)

    table = jnp.concatenate([gram, jnp.eye(width, dtype=gram.dtype)], 1)
    return lax.fori_loop(0, width, eliminate, table)[:, width:].T


def solve_many(gram: jax.Array, rhs: jax.Array) -> jax.Array:
    """Solve systems of shape (k, k, ...) for right-hand sides of shape (k, t, ...).

    The batch lies along the last axes, so each of the k elimination steps is one vector operation,
    where LAPACK would make a call for each system. The diagonal is raised by a few roundings, so
    singular systems give finite answers, and an unknown with a zero diagonal gets zero.
    """
    damping = 4 * len(gram) * jnp.finfo(gram.dtype).eps * identity_like(gram) * gram
    return _gauss_jordan(gram + damping, rhs, damping.sum(1) / 2)


@jax.custom_batching.custom_vmap
def solve_small(gram: jax.Array, rhs: jax.Array) -> jax.Array:
    """`solve_many` with no damping, and with the axis of `vmap` last. It has no derivative."""
    return _gauss_jordan(gram, rhs, None)


@solve_small.def_vmap
@standard_promotion()
def _solve_small_batch(count: int, batched: Any, *arrays: jax.Array) -> tuple[jax.Array, bool]:
    gram, rhs = (
        jnp.moveaxis(a, 0, -1) if own else jnp.broadcast_to(a[..., None], (*a.shape, count))
        for a, own in zip(arrays, batched, strict=True)
    )
    return jnp.moveaxis(solve_small(gram, rhs), -1, 0), True


def identity_like(gram: jax.Array) -> jax.Array:
    """The identity, shaped to broadcast against (k, k, ...)."""
    return jnp.eye(len(gram), dtype=gram.dtype).reshape(*gram.shape[:2], *[1] * (gram.ndim - 2))


def _gauss_jordan(gram: jax.Array, rhs: jax.Array, floor: jax.Array | None) -> jax.Array:
    k, identity = len(gram), identity_like(gram)

    def eliminate(j: jax.Array, table: jax.Array) -> jax.Array:
        column = lax.dynamic_index_in_dim(table, j, 1)
        pivot = column[j]
        row = table[j] * (1 / pivot if floor is None else jnp.where(pivot > floor[j], 1 / pivot, 0))
        return jnp.where(identity[j][:, None] > 0, row, table - column * row)

    unroll = k <= ELIMINATED_WIDTH and launches_kernels()
    return lax.fori_loop(0, k, eliminate, jnp.concatenate([gram, rhs], 1), unroll=unroll)[:, k:]
