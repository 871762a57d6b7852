"""The search for a good subspace among points of low dimension: many starts, a few steps each."""

import jax
import jax.numpy as jnp
from jax import lax

from sketchjax.core.hashing import gaussian
from sketchjax.core.products import dot, transposed_dot
from sketchjax.core.tracing import when
from sketchjax.linalg.orthonormal import orthonormal, tall_svd
from sketchjax.losses import traits_of
from sketchjax.lowrank.alternating import alternate
from sketchjax.lowrank.goal import Goal, rough_spread
from sketchjax.lowrank.subspace import relaxation
from sketchjax.lowrank.subspace.points import Flat, Points, safe_sqrt
from sketchjax.lowrank.subspace.preparation import sampled
from sketchjax.lowrank.svd.frobenius import leading_triplets
from sketchjax.lowrank.svd.lanczos import DEFAULT_TOL
from sketchjax.operators.dense import Dense

# In few dimensions the cost has many shallow local minima, and many starts are cheap.
_SCORING_WORK = 2 * 10**6


def sample_size(rank: int, d: int, entries: int = 1 << 16) -> int:
    """How many points of dimension d to search among."""
    return max(128 * rank, min(entries // d, 8192))


def search(key: jax.Array, judges: Points, goal: Goal, rank: int, center: bool) -> Flat:
    """The best of several local fits to dense points, which must have weights.

    A part of the points is enough to find the fits. Telling close ones apart takes them all.
    """
    subset_key, rounding_key, sample_key = jax.random.split(key, 3)
    lengths = safe_sqrt(judges.squared_lengths() + judges.beyond)
    count = sample_size(rank, judges.view.shape[1], 1 << 14)
    rows = sampled(
        sample_key, judges, goal, lengths, count if 2 * count < len(lengths) else len(lengths)
    )
    points, weights = rows.view.matrix.values, rows.weights
    assert weights is not None
    draws = min(max(_SCORING_WORK // (judges.view.stored * rank), 4), 1024)
    kept = min(max(draws // 16, 2), 24)

    subsets = _through_subsets(subset_key, points, weights, rank, center, draws)
    if traits_of(goal.loss).power is not None and rank < points.shape[1]:
        subsets = when(goal.steep, lambda _: _relaxed(rounding_key, rows, goal, subsets), subsets)
    subsets = jax.vmap(rows.retract)(subsets)
    best = lax.top_k(-_costs(rows, goal, subsets), kept)[1]
    starts = jax.tree.map(
        lambda drawn, principal: jnp.concatenate([principal, drawn[best]]),
        subsets,
        _principal(key, points, weights, rank, center),
    )
    short = goal.replace(max_steps=jnp.int32(5 + kept // 2))
    share = jnp.where(goal.homogeneous, 0, 0.5)
    found = jax.vmap(lambda start: alternate(rows, short, start, share, rough=True).point)(starts)
    winner = jnp.argmin(_costs(judges, goal, found))
    return graded(rows, jax.tree.map(lambda leaf: leaf[winner], found))


def by_svd(
    key: jax.Array, rows: Points, goal: Goal, rank: int, center: bool, guess: Flat | None
) -> Flat:
    """The constant least-squares flat of points that have no weights."""
    view, offset = lax.stop_gradient(rows.view), None
    if center:
        offset = view.transposed_times(jnp.ones((view.shape[0], 1), view.dtype))[:, 0]
        offset /= view.shape[0]
        mean = offset * view.unit + view.shift
        view = view.replace(shift=mean, has_shift=True)
    known, tol = None if guess is None else guess.basis, jnp.minimum(goal.tol, DEFAULT_TOL)
    return Flat(leading_triplets(key, view, rank, known, tol)[0].triplets.V, offset)


def graded(rows: Points, flat: Flat) -> Flat:
    """The same flat on its principal axes, so that its Gram matrices solve accurately."""
    return Flat(orthonormal(dot(flat.basis, tall_svd(rows.project(flat)[0])[2])), flat.offset)


def _costs(rows: Points, goal: Goal, flats: Flat) -> jax.Array:
    """The cost of each flat, all at the scale of the tightest."""
    distances = jax.vmap(lambda flat: safe_sqrt(rows.project(flat)[1]))(flats)
    spread = jnp.nanmin(rough_spread(distances, rows.weights, goal.resolution))
    level = goal.level(spread, jnp.nanmin(distances.max(1)))
    costs = jnp.average(goal.cost(distances, level), 1, rows.weights)
    return jnp.where(jnp.isnan(costs), jnp.inf, costs)


def _through_subsets(
    key: jax.Array, points: jax.Array, weights: jax.Array, rank: int, center: bool, count: int
) -> Flat:
    ends = jnp.cumsum(weights)
    noise = gaussian(key, count * (rank + center), 1, points.dtype).reshape(count, -1)
    subsets = points[jnp.searchsorted(ends[:-1], jax.scipy.special.ndtr(noise) * ends[-1])]
    if not center:
        return Flat(subsets.mT, None)
    return Flat((subsets[:, 1:] - subsets[:, :1]).mT, subsets[:, 0])


def _principal(
    key: jax.Array, points: jax.Array, weights: jax.Array, rank: int, center: bool
) -> Flat:
    """The principal axes of the points, and those of their directions."""
    lengths, start = (points**2).sum(1), gaussian(key, points.shape[1], rank, points.dtype)

    def axes(weights: jax.Array) -> Flat:
        offset = jnp.average(points, 0, weights) if center else None
        moved = points if offset is None else points - offset
        gram = transposed_dot(moved * weights[:, None], moved)
        return Flat(lax.fori_loop(0, 6, lambda _, V: orthonormal(dot(gram, V)), start), offset)

    floor = jnp.finfo(points.dtype).eps ** 2 * lengths.max() + jnp.finfo(points.dtype).tiny ** 0.5
    inverse = jnp.where(lengths > floor, 1 / lengths, 1 / (lengths.max() + floor))
    return jax.vmap(axes)(jnp.stack([weights, weights * inverse]))


def _relaxed(key: jax.Array, rows: Points, goal: Goal, like: Flat) -> Flat:
    points, (count, _, rank) = rows.view.matrix.values, like.basis.shape
    offsets = None
    if like.offset is not None:
        mean = jnp.average(points, 0, rows.weights)
        points, offsets = points - mean, jnp.broadcast_to(mean, like.offset.shape)
    p = traits_of(goal.loss).power
    X = relaxation.relaxed_optimum(points, rows.weights, rows.beyond, p, rank)  # type: ignore[arg-type]
    return Flat(relaxation.rounded(key, X, rank, count), offsets)


def in_span(rows: Points, span: jax.Array) -> Points:
    """The same problem for subspaces of `span`. Distances still count what lies outside it."""
    points, beyond = rows.project(Flat(span, None))
    return Points(Dense(points).centred(None), rows.weights, beyond)
