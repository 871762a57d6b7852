"""Standardises a matrix, finds its rank, and builds the basis that preconditions every solver."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from sketchjax.linalg.dense import Dense, dot, row_sums, transposed_dot
from sketchjax.linalg.dense_design import DenseDesign
from sketchjax.linalg.design import Design
from sketchjax.linalg.sparse import Sparse
from sketchjax.linalg.sparse_design import SparseDesign
from sketchjax.linalg.triangular import inverse_factor
from sketchjax.tracing import when

# In scaled columns, a singular value under this many roundings of the largest counts as zero.
_RANK_ROUNDINGS = 64
# A Gram matrix from this many rows per column preconditions to about 2% error a step.
_ROWS_PER_COLUMN = 2500


class Whitening(NamedTuple):
    """Z @ basis has nearly orthonormal columns in the weighted mean, where `kept` is True.

    The other columns of `basis` span the null space of Z.
    """

    shift: jax.Array
    gain: jax.Array
    basis: jax.Array
    kept: jax.Array


def raw_design(matrix: Dense | Sparse, live: jax.Array | None, intercept: bool) -> Design:
    """The design with no shift and no gain."""
    zeros = jnp.zeros(matrix.shape[1], matrix.dtype)
    if isinstance(matrix, Sparse):
        return SparseDesign(matrix, zeros, zeros + 1, live, intercept)
    return DenseDesign(matrix, zeros, zeros + 1, live, intercept)


def standardise(
    design: Design, weights: jax.Array | None, stride: Any = 1
) -> tuple[Design, jax.Array]:
    """Centre the columns if there is an intercept, and bring them to a mean size near one.

    Also returns the weight of the rows that were read.
    """
    shift = jnp.zeros_like(design.shift)
    if design.intercept:
        # Measured from one of its own rows, a constant column is exactly zero.
        row = jnp.zeros(1, jnp.int32) if weights is None else jnp.argmax(weights > 0)[None]
        shift = design.matrix.take(row)[0]
    design = design.replace(shift=shift, gain=jnp.ones_like(shift))
    total, sums, sizes = design.column_sums(weights, stride)
    shift = shift + sums / total if design.intercept else shift
    return design.replace(shift=shift, gain=jnp.where(sizes > 0, total / sizes, 1)), total


def whiten(design: Design, weights: jax.Array | None, *, thorough: bool = False) -> Whitening:
    """Whiten from evenly spaced blocks of rows, or from all rows if those lose rank.

    Rows that are left out cannot lower the rank, so the rank is always that of the whole matrix.
    If `thorough`, only the shift and the gain come from a part of the rows.
    """
    count, width = design.shape
    stride = min(count // (_ROWS_PER_COLUMN * width), design.strips // 4)
    if thorough or stride < 2:
        thorough, stride = True, design.strips // 4
    if stride < 2:
        return _whiten_rows(design, weights, 1, thorough)

    def attempt(state: tuple[jax.Array, Whitening]) -> tuple[jax.Array, Whitening]:
        found = _whiten_rows(design, weights, state[0], thorough)
        finished = (state[0] == 1) | (found.kept.all() & jnp.isfinite(found.basis[-1, -1]))
        return jnp.int32(~finished), found

    basis = jnp.zeros((width, width), design.dtype)
    empty = Whitening(design.shift, design.gain, basis, jnp.zeros(width, bool))
    return lax.while_loop(lambda state: state[0] > 0, attempt, (jnp.int32(stride), empty))[1]


def _whiten_rows(
    design: Design, weights: jax.Array | None, stride: Any, thorough: bool
) -> Whitening:
    eps = jnp.finfo(design.dtype).eps
    design, total = standardise(design, weights, stride)
    if thorough:
        stride = 1
        total = jnp.asarray(design.shape[0], design.dtype) if weights is None else weights.sum()
    gram = design.gram(weights, stride=stride)
    gram, unit = _unit_diagonal(gram / total)
    design = design.replace(gain=design.gain * unit[: len(design.gain)])
    # The data was rounded before it was centred, so a large shift leaves fewer digits.
    rounding = eps * jnp.pad(jnp.abs(design.shift * design.gain), (0, int(design.intercept)))

    basis = inverse_factor(gram)
    trusted = dot(300 * eps + 10 * rounding**2, row_sums(basis**2)) < 1

    def reveal_rank(_: Any) -> tuple[jax.Array, jax.Array]:
        # A Gram matrix resolves half the digits. A second, in the basis of the first, has the rest.
        values, vectors = jnp.linalg.eigh(gram)
        roots = jnp.sqrt(jnp.maximum(values, _RANK_ROUNDINGS * eps * jnp.maximum(values[-1], 1)))
        values, turn = jnp.linalg.eigh(design.gram(weights, vectors / roots, stride) / total)
        factor = dot((turn * jnp.sqrt(jnp.maximum(values, 0))).T, (vectors * roots).T)
        _, singular, rows = jnp.linalg.svd(jnp.nan_to_num(factor))
        noise = jnp.linalg.norm(rows * rounding, axis=1)
        kept = singular > jnp.maximum(_RANK_ROUNDINGS * eps * singular[0], noise)
        return rows.T / jnp.where(kept, singular, 1), kept

    needed = ~trusted & jnp.isfinite(row_sums(row_sums(gram)))
    basis, kept = when(needed, reveal_rank, (basis, jnp.ones(len(gram), bool)))
    return Whitening(design.shift, design.gain, basis, kept)


def _unit_diagonal(gram: jax.Array) -> tuple[jax.Array, jax.Array]:
    diagonal = lax.slice(gram.ravel(), (0,), (gram.size,), (len(gram) + 1,))
    unit = lax.rsqrt(jnp.where(diagonal == 0, 1, diagonal))
    return gram * unit * unit[:, None], unit


def inverse_root(gram: jax.Array) -> jax.Array:
    """R with R @ R.T the inverse of a positive semi-definite `gram`, and NaN for any other.

    A shift at the level of rounding keeps it finite where `gram` is singular.
    """
    gram, unit = _unit_diagonal(gram)
    shift = 4 * jnp.finfo(gram.dtype).eps * len(gram) ** 0.5
    diagonal = jnp.eye(len(gram), dtype=bool)
    return unit[:, None] * inverse_factor(jnp.where(diagonal, 1 + shift, gram))


def in_basis(diagonal: jax.Array, basis: jax.Array) -> jax.Array:
    """basisᵀ·diag(diagonal)·basis."""
    return transposed_dot(basis * diagonal[:, None], basis)


def precise_gram(design: Design, weights: jax.Array | None, basis: jax.Array) -> jax.Array:
    """`design.gram(weights, basis)` to at least half the digits, by the cheaper route if it can."""
    gram = transposed_dot(basis, dot(design.gram(weights), basis))
    design, weights, basis, rough = lax.stop_gradient((design, weights, basis, gram))
    spoilt = (basis**2).sum() * jnp.finfo(gram.dtype).eps ** 0.5 > 1
    return when(spoilt, lambda _: design.gram(weights, basis), rough) + (gram - rough)
