"""Column subset selection for entrywise losses. `columns` is the transposed matrix throughout."""

import itertools
import math

import jax
import jax.numpy as jnp
from jax import lax

from sketchjax.core.hashing import gaussian
from sketchjax.core.products import dot
from sketchjax.lowrank.entrywise.entries import Block, Entries
from sketchjax.lowrank.entrywise.factors import fit_rows
from sketchjax.lowrank.entrywise.preparation import cheapest, mismatches, provisional, start_cost
from sketchjax.lowrank.goal import Goal
from sketchjax.lowrank.triplets import spanning
from sketchjax.operators.dense import Dense
from sketchjax.sketches.sampling.row_sample import draw

_DRAWS = 20
_SUBSETS = 32
_EXHAUSTIVE = 256
_SCORING_STEPS = 12


def schedule(d: int, rank: int) -> list[int]:
    """How many columns remain before each round, and after the last."""
    remaining = [d]
    while remaining[-1] > 4 * rank:
        remaining.append((remaining[-1] - 2 * rank) // 2)
    return remaining


def default_size(d: int, rank: int) -> int:
    remaining = schedule(d, rank)
    return 2 * rank * (len(remaining) - 1) + remaining[-1]


def orthogonalised(chosen: jax.Array) -> tuple[jax.Array, jax.Array]:
    """`spanning` for the rows of `chosen`, with columns of zeros past their rank."""
    basis, back = spanning(chosen.T)
    return basis * back.any(0), back


def fewest_mismatches(key: jax.Array, columns: Entries, basis: jax.Array, goal: Goal) -> jax.Array:
    """L0 regression: the best of zero, an L1 fit, and fits through a few entries each."""
    n, width = basis.shape
    trials = min(n, _EXHAUSTIVE) if width == 1 else 2 * _SUBSETS
    count, leverage = mismatches(goal), (basis**2).sum(1)
    if width == 1:
        # Every ratio is tried, so the most frequent one is found.
        noise = jnp.abs(gaussian(key, n, 1, basis.dtype)[:, 0])
        subsets = lax.top_k(jnp.where(leverage > 0, noise, -1), trials)[1][:, None]
    else:
        noise = jnp.abs(gaussian(key, trials, n, basis.dtype))
        subsets = lax.top_k(jnp.where(leverage > 0, noise, -1), min(width, n))[1]
    inverses = jnp.linalg.pinv(basis[subsets])
    exact = goal.replace(tol=jnp.zeros_like(goal.tol))
    smooth = fit_rows(columns, basis, *provisional(exact), 8 * basis.dtype.itemsize)

    def visit(block: Block, smooth: jax.Array) -> tuple[None, jax.Array]:
        def cost(coef: jax.Array) -> jax.Array:
            fit = dot(coef, basis.T)
            return block.weighted(count(block.values - fit, fit)).sum(1, keepdims=True)

        def keep(best: tuple[jax.Array, jax.Array], coef: jax.Array) -> tuple[jax.Array, jax.Array]:
            return jnp.where(cost(coef) < best[1], coef, best[0]), jnp.minimum(cost(coef), best[1])

        def attempt(i: int, best: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
            return keep(best, dot(block.values[:, subsets[i]], inverses[i].T))

        zero = jnp.zeros_like(smooth)
        return None, lax.fori_loop(0, trials, attempt, keep((zero, cost(zero)), smooth))[0]

    return columns.fold(visit, smooth, extra=0)[1]


def _column_costs(
    key: jax.Array, columns: Entries, chosen: jax.Array, goal: Goal, counting: bool
) -> jax.Array:
    basis = orthogonalised(columns.take(chosen).values)[0]
    if counting:
        coef = fewest_mismatches(key, columns, basis, goal)
    else:
        coef = fit_rows(columns, basis, *provisional(goal), _SCORING_STEPS)
    return columns.row_costs(coef, basis, start_cost(goal, counting))


def thinned(key: jax.Array, columns: Entries, goal: Goal, rank: int, counting: bool) -> Entries:
    """For long columns, a weighted sample of their entries that is enough to compare draws."""
    (d, n), count = columns.shape, max(256, 30 * rank)
    if n < 4 * count or count * d > 4 * columns.matrix.stored:
        return columns
    cost = start_cost(goal, counting)

    def visit(block: Block) -> tuple[jax.Array, None]:
        return (block.weighted(cost(block.values, block.values)) * block.fresh).sum(0), None

    costs = columns.fold(visit)[0]
    sample = draw(key, count, jnp.nan_to_num(costs / costs.mean()) + 1)
    block = columns.T.take(sample.indices)
    weights = block.weighted(jnp.broadcast_to(sample.weights[:, None], block.values.shape))
    return Entries(Dense(block.values.T), Dense(weights.T))


def select(
    key: jax.Array, columns: Entries, goal: Goal, rank: int, size: int, counting: bool
) -> jax.Array:
    """Song, Woodruff and Zhong's rounds: keep the best draw, and retire the half it fits best."""
    d = columns.shape[0]
    if size == d:
        return jnp.arange(d, dtype=jnp.int32)
    width, full = min(2 * rank, size), len(schedule(d, rank)) - 1
    complete = size >= default_size(d, rank)
    rounds = max(full if complete else min(full, size // width), 1)

    def one_round(state: tuple[jax.Array, jax.Array], number: jax.Array) -> tuple[tuple, jax.Array]:
        active, _ = state
        left = active.sum() - width
        # If the last round's leftovers cannot all be kept, they count too.
        retired = jnp.where(complete | (number < rounds - 1), left - left // 2, left) + width
        round_key = jax.random.fold_in(key, number)
        noise = jnp.abs(gaussian(round_key, _DRAWS, d, columns.dtype))
        draws = lax.top_k(jnp.where(active, noise, -1), width)[1]

        def scored(chosen: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
            costs = _column_costs(round_key, columns, chosen, goal, counting).at[chosen].set(-1)
            ranked, order = lax.sort_key_val(jnp.where(active, costs, jnp.inf), jnp.arange(d))
            gone = jnp.arange(d) < retired
            return (
                jnp.where(gone, jnp.maximum(ranked, 0), 0).sum(),
                active.at[order].set(~gone),
                costs,
            )

        totals, stay, costs = lax.map(scored, draws)
        best = cheapest(totals)
        return (active & stay[best], costs[best]), draws[best]

    start = jnp.ones(d, bool), jnp.zeros(d, columns.dtype)
    (active, costs), picked = lax.scan(one_round, start, jnp.arange(rounds))
    # The leftovers complete the set, and after them the columns that were fitted worst.
    order = jnp.lexsort((-costs, (~active).astype(jnp.int32).at[picked.ravel()].set(2)))
    return jnp.sort(jnp.append(picked, order[: size - picked.size])).astype(jnp.int32)


def best_subset(
    key: jax.Array, columns: Entries, goal: Goal, rank: int, counting: bool
) -> jax.Array:
    """`rank` columns: the best of all subsets if they are few, else of some from the selection."""
    d = columns.shape[0]
    if math.comb(d, rank) <= _EXHAUSTIVE:
        subsets = jnp.asarray(list(itertools.combinations(range(d), rank)), jnp.int32)
    else:
        pool = select(key, columns, goal, rank, default_size(d, rank), counting)
        subsets = pool[_independent(key, columns.take(pool).values, rank)]
    totals = lax.map(
        lambda chosen: _column_costs(key, columns, chosen, goal, counting).sum(), subsets
    )
    return subsets[cheapest(totals)]


def _independent(key: jax.Array, pool: jax.Array, rank: int) -> jax.Array:
    """Random subsets of the rows of `pool`, each member favouring what the others leave over."""
    sizes = jnp.abs(pool).max(1, keepdims=True)
    triangle = jnp.linalg.qr((pool / jnp.where(sizes > 0, sizes, 1)).T, mode="r").T
    noise = gaussian(jax.random.fold_in(key, 2**20), _SUBSETS * rank, len(pool), pool.dtype)

    def pick(rest: jax.Array, noise: jax.Array) -> tuple[jax.Array, jax.Array]:
        lengths = jnp.linalg.norm(rest, axis=1)
        index = jnp.argmax(lengths * jnp.abs(noise))
        direction = rest[index] / jnp.where(lengths[index] > 0, lengths[index], 1)
        return rest - dot(rest, direction)[:, None] * direction, index

    return jax.vmap(lambda noise: lax.scan(pick, triangle, noise)[1])(
        noise.reshape(_SUBSETS, rank, -1)
    )
