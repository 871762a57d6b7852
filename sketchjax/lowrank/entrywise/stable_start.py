"""Song, Woodruff and Zhong's entrywise approximation from four p-stable sketches."""

import jax
import jax.numpy as jnp
from jax import lax

from sketchjax.core.products import dot, transposed_dot
from sketchjax.losses import traits_of
from sketchjax.lowrank.entrywise.entries import Entries
from sketchjax.lowrank.entrywise.factors import Factors
from sketchjax.lowrank.entrywise.preparation import Cost, cheapest
from sketchjax.lowrank.goal import Goal
from sketchjax.lowrank.triplets import small_svd, spanning
from sketchjax.sketches import Stable

TRIALS = 32


def stable_index(goal: Goal) -> jax.Array | float:
    """The p of the stable law that suits the loss: 1, the Cauchy law, unless it is a power."""
    p = traits_of(goal.loss).power
    return 1.0 if p is None else jnp.clip(lax.stop_gradient(p), 0.5, 2)


def sketched_factors(
    key: jax.Array, entries: Entries, goal: Goal, cost: Cost, rank: int, differentiable: bool
) -> Factors:
    """The cheapest of several trials. Missing entries are sketched as zeros."""
    fixed, keys = lax.stop_gradient(entries), jax.random.split(key, TRIALS)

    def keep_best(best: tuple, key: jax.Array) -> tuple[tuple, None]:
        found = _trial(key, fixed, goal, rank)
        total = fixed.row_costs(found.left, found.right, cost).sum()
        better = cheapest(jnp.stack([best[0], total])) == 1
        new = total, jax.random.key_data(key), found
        return jax.tree.map(lambda a, b: jnp.where(better, a, b), new, best), None

    zeros = Factors(*(jnp.zeros((size, rank), entries.dtype) for size in entries.shape[::-1]))
    start = jnp.full((), jnp.inf, entries.dtype), jax.random.key_data(key), zeros
    _, winner, found = lax.scan(keep_best, start, keys)[0]
    if not differentiable:
        return found
    return _trial(
        jax.random.wrap_key_data(winner, impl=jax.random.key_impl(key)), entries, goal, rank
    )


def _trial(key: jax.Array, entries: Entries, goal: Goal, rank: int) -> Factors:
    """AR·X·SA, for the rank-k X that minimises ‖T₁(AR·X·SA − A)T₂‖_F."""
    n, d = entries.shape
    inner, outer = min(4 * rank, n, d), 12 * rank
    table = Stable(key, inner + outer, n + d, stable_index(goal)).todense(entries.dtype).T
    S, T1, R, T2 = table[:n, :inner], table[:n, inner:], table[n:, :inner], table[n:, inner:]
    # Only the spans of AR and SA matter. Orthonormal bases keep the heavy tails in range.
    column_span = spanning(entries.times(R))[0]
    row_span = spanning(entries.transposed_times(S))[0]
    left, left_dual = _regressor(column_span, T1)
    right, right_dual = _regressor(row_span, T2)
    U, s, V = small_svd(transposed_dot(left_dual, entries.times(right_dual)), rank)
    return Factors(dot(right, V), dot(left, U * s))


def _regressor(span: jax.Array, T: jax.Array) -> tuple[jax.Array, jax.Array]:
    """A basis of `span` that T.T makes orthonormal, and the matrix that regresses onto it."""
    if T.shape[1] >= len(T):
        return span, span
    basis, back = spanning(transposed_dot(T, span))
    return dot(span, back), dot(T, basis)
