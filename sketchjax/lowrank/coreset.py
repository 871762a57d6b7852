"""Clarkson and Woodruff's weak coreset: a few rows whose span holds a near-optimal subspace."""

import jax
import jax.numpy as jnp
from jax import lax

from sketchjax.lowrank.frobenius import default_sketch
from sketchjax.lowrank.goal import Goal
from sketchjax.lowrank.rows import Flat, Rows, safe_sqrt
from sketchjax.lowrank.triplets import small_svd
from sketchjax.sketches import lewis_sample
from sketchjax.sketches.row_sample import draw


def default_size(rank: int, d: int) -> int:
    return min(14 * rank, d)


def coreset_span(
    key: jax.Array, rows: Rows, goal: Goal, rank: int, size: int
) -> tuple[jax.Array, jax.Array]:
    """An orthonormal d×size basis of the sampled rows, and which of its columns they span."""
    view, (n, d) = rows.view, rows.view.shape
    if size == d:
        return jnp.eye(d, dtype=view.dtype), jnp.ones(d, bool)
    if n <= size:
        return _span(view.take(jnp.arange(size) % n))
    fixed, goal = lax.stop_gradient((rows, goal))
    sketch_key, first_key, second_key = jax.random.split(key, 3)

    # Lewis weights are the row norms of a well-conditioned basis of AR.
    AR = fixed.view.T.sketched(default_sketch(sketch_key, 4 * rank, d, rank)).T
    p = jnp.clip(getattr(goal.loss, "p", 1.0), 1, 2) if goal.homogeneous else 1.0
    picked = lewis_sample(first_key, max(rank, size * 2 // 7), AR, p).indices
    if len(picked) < size:
        basis, live = _span(fixed.view.take(picked))
        distances = safe_sqrt(fixed.project(Flat(basis * live, None))[1])
        level = goal.level(distances.mean(), distances.max())
        scores = goal.cost(distances + goal.resolution, level)
        scores *= 1 if rows.weights is None else fixed.weights
        picked = jnp.concatenate([picked, draw(second_key, size - len(picked), scores).indices])
    return _span(view.take(picked))


def _span(rows: jax.Array) -> tuple[jax.Array, jax.Array]:
    sizes = lax.stop_gradient(jnp.abs(rows).max(1, keepdims=True))
    _, s, V = small_svd(rows / jnp.where(sizes > 0, sizes, 1))
    return V, s > 16 * jnp.finfo(s.dtype).eps * s[0]
