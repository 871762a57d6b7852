"""Two entrywise approximations from p-stable sketches.

`sketched_factors` is Song, Woodruff and Zhong's, from four sketches. `enumerated_basis` is the
scheme of Ban, Bhattiprolu, Bringmann, Kolev, Lee and Woodruff, at the sizes that can run. It
guesses Z = S @ U for the optimal left factor U. Each column of the right factor then minimises
median|Z @ v − (SA)ⱼ|, and U is a regression. The cheapest guess wins.
"""

import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from sketchjax.core.products import dot, transposed_dot
from sketchjax.core.tuning import block_length
from sketchjax.losses import traits_of
from sketchjax.lowrank.entrywise.entries import Entries
from sketchjax.lowrank.entrywise.factors import Factors, fit_rows
from sketchjax.lowrank.entrywise.preparation import Cost, cheapest, provisional, start_cost
from sketchjax.lowrank.goal import Goal
from sketchjax.lowrank.triplets import small_svd, spanning
from sketchjax.sketches import Stable

TRIALS = 32

#: The most guesses × entries that are attempted.
WORK_CAP = 2 * 10**7

_STEPS = 10
_DATA_GUESSES = 256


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


def _sizes(rank: int) -> tuple[int, int]:
    """The rows of the sketch, and the points of the grid on [−1, 1]."""
    return max(5, 2 * rank + 1), 7 if rank == 1 else 3


def check_work(shape: tuple[int, ...], rank: int) -> None:
    rank = min(rank, 8)  # already far past the cap
    m, grid = _sizes(rank)
    guesses = math.comb(m, rank) * grid ** ((m - rank) * rank)
    if guesses * math.prod(shape) > WORK_CAP:
        raise ValueError(
            f'method="enumerate" would try at least {guesses:.3g} guesses on {math.prod(shape)} '
            f"entries, above its cap of {WORK_CAP:.0e} for their product; use rank 1 or 2 on a "
            "tiny matrix, or another method"
        )


def _grid(rank: int) -> np.ndarray:
    """Any Z can be mixed until `rank` of its rows are the identity and the rest lie in [−1, 1]."""
    m, grid = _sizes(rank)
    free = np.array(list(itertools.product(np.linspace(-1, 1, grid), repeat=(m - rank) * rank)))
    identity = np.broadcast_to(np.eye(rank), (len(free), rank, rank))
    stacked = np.concatenate([identity, free.reshape(len(free), -1, rank)], 1)
    orders = [
        [*top, *sorted(set(range(m)) - set(top))] for top in itertools.combinations(range(m), rank)
    ]
    return np.concatenate([stacked[:, np.argsort(order)] for order in orders])


def _least_median(Z: jax.Array, sketched: jax.Array) -> jax.Array:
    """For each column, the exact minimiser. It has rank + 1 residuals of equal size."""
    m, rank = Z.shape
    subsets = np.array(list(itertools.combinations(range(m), rank + 1)))
    signs = np.array([(1, *rest) for rest in itertools.product((1, -1), repeat=rank)])
    rows, signs = np.repeat(subsets, len(signs), 0), np.tile(signs, (len(subsets), 1))
    systems = jnp.concatenate([Z[rows], signs[..., None].astype(Z.dtype)], 2)
    regular = jnp.abs(jnp.linalg.det(systems)) > 1e-4
    inverses = jnp.linalg.inv(
        jnp.where(regular[:, None, None], systems, jnp.eye(rank + 1, dtype=Z.dtype))
    )
    candidates = dot(inverses[:, :rank], sketched[rows])
    errors = jnp.abs(dot(Z, candidates) - sketched)
    halves = itertools.combinations(range(m), m // 2 + 1)
    medians = jnp.stack([errors[:, np.array(half)].max(1) for half in halves]).min(0)
    return jnp.take_along_axis(candidates, cheapest(medians)[None, None], 0)[0].T


def enumerated_basis(key: jax.Array, entries: Entries, goal: Goal, rank: int) -> jax.Array:
    """The d×rank right factor of the cheapest guess."""
    (n, d), m = entries.shape, _sizes(rank)[0]
    S = Stable(key, m, n, stable_index(goal)).todense(entries.dtype)
    sketched = entries.transposed_times(S.T).T
    fixed, goal, fixed_sketch = lax.stop_gradient((entries, goal, sketched))

    # Spans of columns of SA join the grid, so that a matrix of this rank comes back exactly.
    subsets = np.array(
        list(itertools.islice(itertools.combinations(range(d), rank), _DATA_GUESSES))
    )
    principal = jnp.linalg.svd(fixed_sketch, full_matrices=False)[0][None, :, :rank]
    drawn = jnp.linalg.qr(jnp.moveaxis(fixed_sketch[:, subsets], 1, 0))[0]
    guesses = jnp.concatenate([principal, drawn, jnp.asarray(_grid(rank), entries.dtype)])

    def cost(Z: jax.Array) -> jax.Array:
        basis = jnp.linalg.qr(_least_median(Z, fixed_sketch))[0]
        left = fit_rows(fixed, basis, *provisional(goal), _STEPS)
        return fixed.row_costs(left, basis, start_cost(goal, False)).sum()

    batch = block_length(len(guesses), 8 * n * d + 400 * d, entries.dtype)
    guesses = guesses[np.arange(-(-len(guesses) // batch) * batch) % len(guesses)]
    return _least_median(guesses[cheapest(lax.map(cost, guesses, batch_size=batch))], sketched)
