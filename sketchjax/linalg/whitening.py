"""Standardises a matrix, finds its rank, and builds the basis that preconditions every solver."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from sketchjax.core.products import dot, row_sums, transposed_dot
from sketchjax.core.tracing import when
from sketchjax.linalg.cholesky import inverse_factor
from sketchjax.linalg.rank import RANK_ROUNDINGS, blur_of, data_rounding, is_resolved, mean_blur_of
from sketchjax.operators.design import Design
from sketchjax.operators.typical import ninther, typical_indices

# A Gram matrix from this many rows per column preconditions to about 2% error a step.
_ROWS_PER_COLUMN = 2500
# A pass that skips strips reads at least so many.
_FEWEST_STRIPS = 4
# Cholesky's factor is trusted while this many roundings of the Gram matrix, and this many times the
# square of the data's own rounding, are under the least variance that a column adds to the others.
_GRAM_ROUNDINGS, _DATA_MARGIN = 300, 10
# An estimate of the growth of errors can be this many times too small.
_GROWTH_MARGIN = 3


class Whitening(NamedTuple):
    """Z @ basis has nearly orthonormal columns in the weighted mean, where `kept` is True.

    The other columns of `basis` span the null space of Z. Their first d entries are orthonormal,
    and orthogonal to those of the kept columns. `factor`.T @ `factor` is the mean Gram matrix of Z.
    """

    shift: jax.Array
    gain: jax.Array
    basis: jax.Array
    kept: jax.Array
    factor: jax.Array


def typical_row(design: Design, weights: jax.Array | None) -> jax.Array:
    """The (d,) shift that an intercept calls for, or zeros.

    One huge entry would carry the mean away, and the digits of the other entries with it.
    """
    if not design.intercept:
        return jnp.zeros_like(design.shift)
    return ninther(design.matrix.take(typical_indices(design.shape[0], weights)))


def is_well_conditioned(growth: jax.Array, offsets: jax.Array) -> jax.Array:
    """Whether normal equations keep over half of the digits, so that the rank is plainly full.

    A solve magnifies errors by `growth`. `offsets` are the shifts over the sizes of the columns.
    """
    eps = jnp.finfo(growth.dtype).eps
    rounding = _DATA_MARGIN * ((eps * offsets) ** 2).sum(0)
    return (growth > 0) & (growth * (_GROWTH_MARGIN * eps**0.5 + rounding) < 1)


def standardise(
    design: Design, weights: jax.Array | None, stride: Any = None
) -> tuple[Design, jax.Array, jax.Array]:
    """Centre the columns if there is an intercept, and bring them to a mean size near one.

    Also returns the weight of the rows that were read, and which columns vary by more than
    rounding. The others are scaled by their value, so that their rounding stays as small as it is.
    """
    shift = typical_row(design, weights)
    design = design.replace(shift=shift, gain=jnp.ones_like(shift))
    total, sizes, varies = design.column_sizes(weights, blur_of(shift), stride)
    varies |= sizes > mean_blur_of(shift)
    sizes = jnp.where(varies, sizes, jnp.abs(shift))
    return design.replace(gain=1 / jnp.where(sizes == 0, 1, sizes)), total, varies


def whiten(design: Design, weights: jax.Array | None, *, thorough: bool = False) -> Whitening:
    """Whiten from evenly spaced blocks of rows, or from all rows if those lose rank.

    Rows that are left out cannot lower the rank, so the rank is always that of the whole matrix.
    If `thorough`, only the shift and the gain come from a part of the rows.
    """
    count, width = design.shape
    stride = min(count // (_ROWS_PER_COLUMN * width), design.strips // _FEWEST_STRIPS)
    if thorough or stride < 2:
        thorough, stride = True, design.strips // _FEWEST_STRIPS
    if stride < 2:
        return _whiten_rows(design, weights, None, thorough)

    def attempt(state: tuple[jax.Array, Whitening]) -> tuple[jax.Array, Whitening]:
        found = _whiten_rows(design, weights, state[0], thorough)
        finished = (state[0] == 1) | (found.kept.all() & jnp.isfinite(found.basis[-1, -1]))
        return jnp.int32(~finished), found

    square = jnp.zeros((width, width), design.dtype)
    blank = Whitening(design.shift, design.gain, square, jnp.zeros(width, bool), square)
    return lax.while_loop(lambda state: state[0] > 0, attempt, (jnp.int32(stride), blank))[1]


def _whiten_rows(
    design: Design, weights: jax.Array | None, stride: Any, thorough: bool
) -> Whitening:
    eps = jnp.finfo(design.dtype).eps
    design, total, varies = standardise(design, weights, stride)
    if thorough:
        stride = None
        total = jnp.asarray(design.shape[0], design.dtype) if weights is None else weights.sum()
    gram, extra = design.gram(weights, stride=stride) / total, int(design.intercept)
    means = jnp.pad(gram[-1, :-1], (0, 1)) if design.intercept else jnp.zeros_like(gram[0])
    variance = jnp.maximum(_diagonal(gram) - means**2, eps * _diagonal(gram))
    if design.cancelled is not None:
        varies &= (variance > (eps * design.cancelled) ** 2)[:-1]
    varies = jnp.pad(varies, (0, extra), constant_values=True)
    unit = lax.rsqrt(jnp.where(varies & (variance != 0), variance, 1))
    gram, means = gram * unit * unit[:, None], means * unit
    gain = design.gain * unit[: len(design.gain)]
    rounding = jnp.pad(data_rounding(design.shift, gain), (0, extra))

    basis = inverse_factor(gram)
    trusted = dot(_GRAM_ROUNDINGS * eps + _DATA_MARGIN * rounding**2, row_sums(basis**2)) < 1

    def reveal_rank(_: Any) -> tuple[jax.Array, jax.Array, jax.Array]:
        # About their means, columns are orthogonal to the ones, so the least norm leaves those out.
        identity = jnp.eye(len(gram), dtype=gram.dtype)
        centring = identity.at[-1].add(-means)
        # A Gram matrix resolves half the digits. A second, in the basis of the first, has the rest.
        values, vectors = jnp.linalg.eigh(transposed_dot(centring, dot(gram, centring)))
        roots = jnp.sqrt(jnp.maximum(values, RANK_ROUNDINGS * eps * jnp.maximum(values[-1], 1)))
        first = dot(centring, vectors / roots)
        second = design.replace(gain=gain).gram(weights, first, stride)
        values, rotation = jnp.linalg.eigh(second / total)
        factor = dot((rotation * jnp.sqrt(jnp.maximum(values, 0))).T, (vectors * roots).T)
        _, singular, rows = jnp.linalg.svd(jnp.nan_to_num(factor) * varies)
        noise = jnp.linalg.norm(rows * rounding, axis=1)
        kept = is_resolved(singular, noise, data=True)
        rows *= varies | ~kept[:, None]
        factor = dot((kept * singular)[:, None] * rows, 2 * identity - centring)
        return dot(centring, rows.T / jnp.where(kept, singular, 1)), kept, factor

    needed = ~trusted & jnp.isfinite(row_sums(row_sums(gram)))
    whole = basis, jnp.ones(len(gram), bool), transposed_dot(basis, gram)
    return Whitening(design.shift, gain, *when(needed, reveal_rank, whole))


def _diagonal(square: jax.Array) -> jax.Array:
    return lax.slice(square.ravel(), (0,), (square.size,), (len(square) + 1,))


def inverse_root(gram: jax.Array) -> jax.Array:
    """R with R @ R.T the inverse of a positive semi-definite `gram`, and NaN for any other.

    A shift at the level of rounding keeps it finite where `gram` is singular.
    """
    unit = lax.rsqrt(jnp.where(_diagonal(gram) == 0, 1, _diagonal(gram)))
    gram = gram * unit * unit[:, None]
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
