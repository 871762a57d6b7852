"""Ban, Bhattiprolu, Bringmann, Kolev, Lee and Woodruff's scheme, at the sizes that can run.

Guess Z = S @ U for the optimal left factor U and a p-stable S. Each column of the right factor then
minimises median|Z @ v − (SA)ⱼ|, and U is a regression. The cheapest guess wins.
"""

import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from sketchjax.core.products import dot
from sketchjax.core.tuning import block_length
from sketchjax.lowrank.entrywise.entries import Entries
from sketchjax.lowrank.entrywise.factors import fit_rows
from sketchjax.lowrank.entrywise.preparation import cheapest, provisional, start_cost
from sketchjax.lowrank.entrywise.stable_start import stable_index
from sketchjax.lowrank.goal import Goal
from sketchjax.sketches import Stable

#: The most guesses × entries that are attempted.
WORK_CAP = 2 * 10**7

_STEPS = 10
_DATA_GUESSES = 256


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
