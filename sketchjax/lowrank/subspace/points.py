"""Rows as points, and their distances to a subspace."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from sketchjax.core.hashing import probes
from sketchjax.core.products import dot, transposed_dot
from sketchjax.core.tracing import pytree
from sketchjax.linalg.cholesky import solve_many
from sketchjax.linalg.orthonormal import orthonormal
from sketchjax.linalg.rank import is_resolved
from sketchjax.lowrank.alternating import Move, Residuals
from sketchjax.lowrank.goal import Goal
from sketchjax.operators.design import Design

_PROBES = 4


class Flat(NamedTuple):
    """The span of `basis`, moved by `offset` unless that is None."""

    basis: jax.Array
    offset: jax.Array | None


def safe_sqrt(x: jax.Array) -> jax.Array:
    """A root whose derivative at zero is zero."""
    return jnp.where(x <= 0, 0, jnp.sqrt(jnp.where(x <= 0, 1, x)))


@pytree
class Points:
    """Weighted points. `beyond` is each one's squared distance to the space they are given in."""

    view: Design
    weights: jax.Array | None = None
    beyond: jax.Array | float = 0.0
    stored: jax.Array | None = None  # for sparse rows, their squared lengths

    @classmethod
    def of(cls, view: Design, weights: jax.Array | None = None) -> "Points":
        return cls(view, weights, stored=view.stored_squares())

    def squared_lengths(self, offset: jax.Array | None = None) -> jax.Array:
        """The squared distances of the rows to `offset`."""
        view = self.view
        if self.stored is None:
            return ((view.todense() - (0 if offset is None else offset)) ** 2).sum(1)
        if offset is None and view.center is None:
            return self.stored
        center = view.offset + (0 if offset is None else offset)
        cross = view.times(center[:, None])[:, 0] + dot(view.offset, center)
        return jnp.maximum(self.stored - 2 * cross + (center**2).sum(), 0)

    def project(self, flat: Flat, basis_is_orthonormal: bool = True) -> tuple[jax.Array, jax.Array]:
        """The coordinates of the rows in `flat`, and their squared distances to it."""
        V, offset = flat

        # The offset is kept apart from the view's centre, which may be far too large to add it to.
        def times(x: jax.Array) -> jax.Array:
            return self.view.times(x) if offset is None else self.view.times(x) - dot(offset, x)

        dual = V if basis_is_orthonormal else jnp.linalg.solve(transposed_dot(V, V), V.T).T
        if self.stored is None:
            Y = times(V)
            return Y, _squares(self.view, Y, Flat(dual, offset)) + self.beyond
        across = probes(jax.random.key(0), V.T, _PROBES)
        across -= dot(dual, transposed_dot(V, across))
        Y, probed = jnp.split(times(jnp.concatenate([V, across], 1)), [V.shape[1]], 1)
        inside = Y if basis_is_orthonormal else dot(Y, transposed_dot(dual, dual))
        lengths = self.squared_lengths(offset)
        squares = lengths - (Y * inside).sum(1)
        # Where the difference is lost to rounding, a random projection still resolves it.
        lost = squares < 32 * jnp.finfo(V.dtype).eps * (lengths + self.stored)
        return Y, jnp.where(lost, (probed**2).sum(1), squares) + self.beyond

    def residuals(self, point: Flat) -> Residuals:
        Y, squares = self.project(point)
        distances = safe_sqrt(squares)
        return Residuals(distances, self.weights, cache=(Y, distances))

    def _weighted(self, values: jax.Array) -> jax.Array:
        return values if self.weights is None else values * self.weights

    def improve(
        self,
        point: Flat,
        cache: tuple[jax.Array, jax.Array],
        goal: Goal,
        level: jax.Array,
        warm: bool,
        cutoff: jax.Array,
    ) -> Move:
        """Regress the rows on their coordinates, with the weights of the loss."""
        Y, distances = cache
        weight = goal.weight(distances, level)
        Y = _with_ones(Y, point)
        weighted = Y * self._weighted(weight)[:, None]
        gram = transposed_dot(weighted, Y)
        product = self.view.transposed_times(weighted)
        product -= 0 if point.offset is None else jnp.outer(point.offset, gram[:, -1])
        downhill = self.tangent(point, _unpacked(product, point))
        step = solve_many(gram, _packed(downhill).T).T
        gain = (step * _packed(downhill)).sum()
        size = jnp.trace(gram[: point.basis.shape[1]])
        if point.offset is not None:
            size += gram[-1, -1] * (point.offset**2).sum()
        cost = jnp.zeros_like(gain)
        if goal.may_be_steep:
            cost = self._weighted(goal.cost(distances, level)).sum()
        return Move(_unpacked(_packed(point) + step, point), gain, size, cost)

    def retract(self, point: Flat) -> Flat:
        return Flat(orthonormal(point.basis), point.offset)

    def gradient(self, point: Flat, goal: Goal, level: jax.Array) -> Flat:
        # Second derivatives multiply the data by itself, so here it is rescaled for real.
        rows = dataclasses.replace(self, view=self.view.with_gain_applied())
        squares, pull_back = jax.vjp(lambda flat: rows.project(flat, False)[1], point)
        return pull_back(self._weighted(goal.weight(safe_sqrt(squares), level)) / 2)[0]

    def tangent(self, point: Flat, change: Flat) -> Flat:
        packed = _packed(change)
        return _unpacked(packed - dot(point.basis, transposed_dot(point.basis, packed)), point)

    def preconditioner(self, point: Flat, goal: Goal, level: jax.Array) -> Callable[[Flat], Flat]:
        Y, squares = self.project(point)
        Y = _with_ones(Y, point)
        gram = transposed_dot(
            Y * self._weighted(goal.weight(safe_sqrt(squares), level))[:, None], Y
        )
        # Directions that hold only rounding errors have no derivative.
        live = is_resolved(jnp.sqrt(jnp.diagonal(gram)))
        inverse = solve_many(gram * live * live[:, None], jnp.eye(len(gram), dtype=Y.dtype))
        return lambda change: _unpacked(dot(_packed(change), inverse), point)


def _squares(view: Design, Y: jax.Array, flat: Flat) -> jax.Array:
    """Squared distances from the rows of a dense view to the points of `flat` at Y."""
    # Tied to the fit, neither can be spread over an n×d array ahead of a loop.
    tied = Y * view.unit, view.gain, view.center
    coordinates, inverse, center = lax.optimization_barrier(tied)
    fit = dot(coordinates, flat.basis.T)
    fit = fit if flat.offset is None else fit + flat.offset * view.unit
    rows = view.matrix.values if center is None else view.matrix.values - center
    return (((rows - fit) * inverse) ** 2).sum(1)


def _with_ones(Y: jax.Array, point: Flat) -> jax.Array:
    return Y if point.offset is None else jnp.pad(Y, ((0, 0), (0, 1)), constant_values=1)


def _packed(flat: Flat) -> jax.Array:
    return flat.basis if flat.offset is None else jnp.column_stack([flat.basis, flat.offset])


def _unpacked(packed: jax.Array, like: Flat) -> Flat:
    return Flat(packed, None) if like.offset is None else Flat(packed[:, :-1], packed[:, -1])
