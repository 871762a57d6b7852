"""The coordinates that solvers work in: they whiten the data and the ridge together."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from sketchjax.core.products import dot, row_sums, transposed_dot
from sketchjax.core.tracing import when
from sketchjax.linalg.rank import RANK_ROUNDINGS
from sketchjax.linalg.whitening import Whitening, inverse_root
from sketchjax.losses import traits_of
from sketchjax.regression.problem import RegressionProblem


class Coordinates(NamedTuple):
    """x = `basis` @ y, in columns scaled by `gain`. Each column is zero in `basis` or in `null`.

    `null` spans the directions that the data does not see. Along them the fit has the least
    ‖`metric`·x‖, which is the ridge's norm or else that of the scaled slopes. In that norm `null`
    is orthonormal, and orthogonal to `basis`.
    """

    gain: jax.Array
    basis: jax.Array
    null: jax.Array
    metric: jax.Array
    #: The degrees of freedom that the fit uses: the rank, or less under a ridge.
    freedom: jax.Array
    #: Whether there is a ridge, so that `metric` is its own.
    held: jax.Array

    def least_norm(self, x: jax.Array) -> jax.Array:
        """The x of least norm that has the same fitted values."""
        return x - dot(self.null, dot(self.metric * x, self.metric[:, None] * self.null))


def coordinates_for(problem: RegressionProblem, white: Whitening, scale: jax.Array) -> Coordinates:
    """The coordinates that suit residuals of about this `scale`."""
    if problem.penalty is None:
        return _coordinates(white, None)
    traits, root = traits_of(problem.loss), jnp.sqrt(problem.penalty.strength / problem.total)
    if traits.check is not None:
        root *= jnp.sqrt(scale / traits.check.height).astype(root.dtype)
    elif traits.power is not None:
        # A high power of the scale would overflow. Reweighting makes up for what is left out.
        root *= scale ** jnp.maximum(1 - traits.power / 2, 0)
    return _coordinates(white, root * white.gain)


def _coordinates(white: Whitening, root_stiffness: jax.Array | None) -> Coordinates:
    """`root_stiffness` is the (d,) square root of the ridge's Hessian in the whitened columns."""
    width, dtype = len(white.gain), white.basis.dtype
    slopes = (jnp.arange(len(white.basis)) < width).astype(dtype)
    basis, null = white.basis * white.kept, white.basis * ~white.kept
    if root_stiffness is None:
        rank = white.kept.sum(dtype=dtype)
        return Coordinates(white.gain, basis, null, slopes, rank, jnp.zeros((), bool))

    # A column that the ridge outweighs gets its unit from the ridge, so that neither overflows.
    root = jnp.minimum(jnp.pad(root_stiffness, (0, len(basis) - width)), jnp.finfo(dtype).max / 2)
    held = (root > 0).any()
    length = jnp.hypot(jnp.sqrt(row_sums(white.factor.T**2) + jnp.finfo(dtype).eps), root)
    length = jnp.where(held & (slopes > 0), length, 1)
    metric = jnp.where(held, root, slopes)

    def complement(_: Any) -> tuple[jax.Array, jax.Array]:
        echelon = _echelon(null, basis, metric)
        others = jnp.diag((jnp.diagonal(echelon) == 0).astype(dtype))
        # In the new columns, with each vector's largest weighted entry at 1.
        pivots = jnp.where(jnp.diagonal(echelon) * metric > 0, metric, 1)
        weighted = echelon * metric[:, None] / pivots
        normaliser = inverse_root(transposed_dot(weighted, weighted))
        unit_null, weighted = (
            dot(echelon * length[:, None] / pivots, normaliser),
            dot(weighted, normaliser),
        )
        overlap = transposed_dot(weighted, others * (metric / length)[:, None])
        return others - dot(unit_null, overlap), unit_null

    identity = jnp.eye(len(basis), dtype=dtype)
    span, null = when(~white.kept.all(), complement, (identity, 0 * identity))
    data, root = white.factor / length, root / length
    basis = _whitened(data, root, span)
    rough = row_sums(row_sums(basis**2)) > jnp.finfo(dtype).eps ** -0.5
    # Cholesky QR resolves half of the digits at a time.
    basis = when(rough, lambda basis: _whitened(data, root, basis), basis)
    freedom = row_sums(row_sums(dot(data, basis) ** 2))
    return Coordinates(white.gain / length[:width], basis, null, metric / length, freedom, held)


def _whitened(data: jax.Array, root: jax.Array, span: jax.Array) -> jax.Array:
    stacked = jnp.concatenate([dot(data, span), root[:, None] * span])
    return dot(span, inverse_root(transposed_dot(stacked, stacked)))


def _echelon(null: jax.Array, basis: jax.Array, metric: jax.Array) -> jax.Array:
    """The same span, by Gauss-Jordan elimination. A vector with its 1 in row j is column j.

    Pivots are the largest entries under `metric`, whose weights may differ by any factor. So
    entries that are only rounding errors must become zeros, or they would be taken for pivots.
    """
    eps, width = jnp.finfo(null.dtype).eps, len(null)
    noise = jnp.minimum(RANK_ROUNDINGS * eps * jnp.sqrt(1 + row_sums(basis**2)), eps**0.25)[:, None]

    def eliminate(_: int, state: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        table, waiting, slots = state
        table = jnp.where(jnp.abs(table) > noise * jnp.abs(table).max(0), table, 0)
        score = jnp.where(waiting & (table != 0), jnp.abs(table) * metric[:, None], -1)
        row, column = jnp.divmod(jnp.argmax(score), width)
        pivot = table[:, column] / table[row, column]
        chosen = jnp.arange(width) == column
        table = jnp.where(chosen, pivot[:, None], table - pivot[:, None] * table[row])
        return table, waiting & ~chosen, jnp.where(chosen, row, slots)

    waiting = (null != 0).any(0)
    start = null, waiting, jnp.full(width, width)
    table, _, slots = lax.fori_loop(0, waiting.sum(), eliminate, start)
    return jnp.zeros_like(table).at[:, slots].set(table, mode="drop")
