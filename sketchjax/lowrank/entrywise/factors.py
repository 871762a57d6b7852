"""Entries fitted by a product of two factors: one robust regression for each row and column."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from sketchjax.core.products import dot, transposed_dot
from sketchjax.core.tracing import pytree
from sketchjax.linalg.cholesky import solve_many
from sketchjax.linalg.orthonormal import orthonormal, tall_svd
from sketchjax.linalg.rank import is_resolved
from sketchjax.lowrank.alternating import Move, Residuals
from sketchjax.lowrank.entrywise.entries import Block, Entries, Sample
from sketchjax.lowrank.goal import Goal

_WARM_STEPS = 12
# Until it is settled which residuals lie on a kink, the Hessian may be singular. Derivatives then
# give the other residuals this share of their weight as curvature.
_LOOSE_CURVATURE = 0.2


class Factors(NamedTuple):
    """The product left @ right.T. `right` is None where the problem holds it fixed."""

    right: Any
    left: jax.Array


def _pairs(factor: jax.Array) -> jax.Array:
    """Products of pairs of columns: weights @ pairs gives a Gram matrix for each row of weights."""
    first, second = np.triu_indices(factor.shape[1])
    return factor[:, first] * factor[:, second]


def _solve(packed: jax.Array, gradients: jax.Array) -> jax.Array:
    """For each row of `gradients`, the solution with that row's packed Gram matrix."""
    k = gradients.shape[1]
    place = np.zeros((k, k), np.int32)
    place[np.triu_indices(k)] = np.arange(packed.shape[1])
    return solve_many(packed.T[np.maximum(place, place.T)], gradients.T[:, None])[:, 0].T


def _quadratic(
    block: Block,
    fit: jax.Array,
    goal: Goal,
    level: jax.Array,
    warm: Any = False,
    cutoff: Any = None,
) -> tuple[jax.Array, jax.Array]:
    """The slope and the curvature at each entry of the quadratic that stands in for the loss."""
    r = block.values - fit
    weight = goal.weight(r, level, warm)
    if cutoff is not None:
        weight /= jnp.maximum(jnp.abs(r) * (1 / cutoff), 1)
    return block.weighted(weight * r), block.weighted(goal.curvature(r, level, weight))


def _size(packed: jax.Array, factor: jax.Array) -> jax.Array:
    first, second = np.triu_indices(factor.shape[1])
    return (packed[:, first == second] * factor**2).sum(1)


@pytree
class Factorisation:
    """`entries` as a product. With a `basis`, the right factor is that, and only the left moves."""

    entries: Entries
    sample: Sample | None  # only a known level can do without
    basis: jax.Array | None = None

    def _right(self, point: Factors) -> jax.Array:
        return point.right if self.basis is None else self.basis

    def residuals(self, point: Factors) -> Residuals:
        assert self.sample is not None
        (columns, values, weights), right = self.sample, self._right(point)
        if columns is None:
            fit = dot(point.left, right.T)
        else:
            fit = (point.left[:, None] * right[columns]).sum(2)
        return Residuals(values - fit, weights, values != 0)

    def improve(
        self,
        point: Factors,
        cache: None,
        goal: Goal,
        level: jax.Array,
        warm: Any,
        cutoff: jax.Array,
    ) -> Move:
        """One pass: step each row of the left factor, and gather what the right one needs."""
        right = self._right(point)
        pairs = _pairs(right)

        def visit(block: Block, left: jax.Array) -> tuple[Any, jax.Array]:
            fit, fresh = dot(left, right.T), block.fresh
            slope, curvature = _quadratic(block, fit, goal, level, warm, cutoff)
            gram, downhill = dot(curvature, pairs), dot(slope, right)
            step = _solve(gram, downhill)
            gain, size = (step * downhill * fresh).sum(), (_size(gram, left) * fresh[:, 0]).sum()
            cost = jnp.zeros_like(gain)
            if goal.may_be_steep:
                cost = (block.weighted(goal.cost(block.values - fit, level)) * fresh).sum()
            left += step
            if self.basis is not None:
                return (gain, size, cost, None), left
            slope, curvature = _quadratic(block, dot(left, right.T), goal, level, warm, cutoff)
            # An explicit transpose of the small side is much the faster product on a CPU.
            small = lax.optimization_barrier(((_pairs(left) * fresh).T, (left * fresh).T))
            return (gain, size, cost, (dot(small[0], curvature), dot(small[1], slope))), left

        extra = right.shape[1] ** 2
        (gain, size, cost, columns), left = self.entries.fold(visit, point.left, extra=extra)
        size *= right.shape[1] / len(right)
        if columns is None:
            return Move(Factors(None, left), gain, size, cost)
        step = _solve(columns[0].T, columns[1].T)
        return Move(Factors(right + step, left), gain + (step * columns[1].T).sum(), size, cost)

    def retract(self, point: Factors) -> Factors:
        return point

    def _sums(self, point: Factors, goal: Goal, level: jax.Array, which: int) -> Factors:
        """Slopes times the factors, or curvatures times their pairs."""
        right, lift = self._right(point), _pairs if which else jnp.asarray

        def visit(block: Block, left: jax.Array) -> tuple[Any, jax.Array]:
            fit = dot(left, right.T)
            terms = _quadratic(block, fit, goal, level)[which]
            if not which and goal.kinked is not False:
                r = block.values - fit
                still = lax.stop_gradient(r)
                extra = lax.stop_gradient(goal.weight(still, level)) * (jnp.abs(still) > level)
                terms += block.weighted(
                    _LOOSE_CURVATURE * extra * goal.is_loose(level) * (r - still)
                )
            sums = transposed_dot(terms, lift(left) * block.fresh) if self.basis is None else None
            return sums, dot(terms, lift(right))

        return Factors(*self.entries.fold(visit, point.left))

    def gradient(self, point: Factors, goal: Goal, level: jax.Array) -> Factors:
        return jax.tree.map(jnp.negative, self._sums(point, goal, level, 0))

    def tangent(self, point: Factors, change: Factors) -> Factors:
        """`point.right` must be orthonormal. Its changes are kept orthogonal to it."""
        if self.basis is not None:
            return change
        inside = dot(point.right, transposed_dot(point.right, change.right))
        return Factors(change.right - inside, change.left)

    def preconditioner(
        self, point: Factors, goal: Goal, level: jax.Array
    ) -> Callable[[Factors], Factors]:
        if self.basis is None:
            # Components that hold only rounding errors have no derivative.
            point = point._replace(left=point.left * is_resolved(jnp.abs(point.left).max(0)))
        grams = self._sums(point, goal, level, 1)
        return lambda change: jax.tree.map(_solve, grams, change)


def fit_rows(
    entries: Entries, basis: jax.Array, goal: Goal, level: jax.Array, steps: int
) -> jax.Array:
    """The robust regression of each row on the columns of `basis`, at a known level.

    Each row narrows its own level from the size of its entries, and stops by its own test, so its
    answer does not depend on the other rows.
    """
    pairs, eps = _pairs(basis), jnp.finfo(basis.dtype).eps

    def visit(block: Block) -> tuple[None, jax.Array]:
        sizes = jnp.abs(block.values)
        widest = sizes.sum(1, keepdims=True) / jnp.maximum(
            (sizes > 0).sum(1, keepdims=True), 1
        ).astype(sizes.dtype)

        def advance(state: tuple) -> tuple:
            coef, wide, done, count = state
            fit = dot(coef, basis.T)
            now = jnp.maximum(level, jnp.where(goal.robust, wide, 0))
            warm = (now > level) | (count < _WARM_STEPS)
            if goal.may_be_steep:
                largest = jnp.abs(block.values - fit).max(1, keepdims=True) + goal.resolution
                now = jnp.where(goal.steep & goal.homogeneous, largest, now)
            slope, curvature = _quadratic(block, fit, goal, now, warm)
            if goal.may_be_steep:
                # Newton's method starts from least squares, and must not stray far from it.
                plain = goal.steep & (count == 0)
                slope = jnp.where(plain, block.weighted(block.values), slope)
                curvature = jnp.where(plain, block.weighted(jnp.ones_like(fit)), curvature)
            gram, downhill = dot(curvature, pairs), dot(slope, basis)
            step = _solve(gram, downhill)
            budget = (jnp.abs(slope) * jnp.minimum(jnp.abs(block.values - fit), goal.typical)).sum(
                1
            )
            small = (step * downhill).sum(1) <= goal.tol**2 * budget + (8 * eps) ** 2 * _size(
                gram, coef
            )
            if goal.may_be_steep:
                growth = jnp.abs(dot(step, basis.T)).max(1, keepdims=True) / largest
                step /= jnp.where(goal.steep & ~plain, jnp.maximum(2 * growth, 1), 1)
            arrived = (~jnp.asarray(goal.robust) | (wide <= level)) & (goal.loss.convex | ~warm)
            return (
                jnp.where(done, coef, coef + step),
                0.4 * wide,
                done | small[:, None] & arrived,
                count + 1,
            )

        zeros = jnp.zeros((len(sizes), basis.shape[1]), basis.dtype)
        start = zeros, widest, widest == 0, jnp.int32(0)
        return None, lax.while_loop(lambda s: ~s[2].all() & (s[3] < steps), advance, start)[0]

    return entries.fold(visit, extra=basis.shape[1] ** 2)[1]


def balanced(point: Factors) -> Factors:
    """The same product with an orthonormal right factor, and orthogonal columns on the left."""
    basis = orthonormal(point.right)
    left = dot(point.left, transposed_dot(point.right, basis))
    rotation = tall_svd(left)[2]
    return Factors(dot(basis, rotation), dot(left, rotation))
