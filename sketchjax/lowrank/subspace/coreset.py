"""Clarkson and Woodruff's weak coreset: a few rows whose span holds a near-optimal subspace."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from sketchjax.arguments.data import Matrix, as_key, as_size
from sketchjax.arguments.options import matrix_and_rank
from sketchjax.core.boundary import public
from sketchjax.core.programs import jit_on_any_mesh
from sketchjax.linalg.orthonormal import orthonormal
from sketchjax.linalg.rank import is_resolved, unit_near
from sketchjax.losses import L1, Loss, traits_of
from sketchjax.lowrank.goal import Goal, Request
from sketchjax.lowrank.subspace import preparation
from sketchjax.lowrank.subspace.points import Flat, Points, safe_sqrt
from sketchjax.lowrank.svd.frobenius import default_sketch, sketch_of
from sketchjax.lowrank.triplets import small_svd
from sketchjax.sketches.sampling.leverage import lewis_step
from sketchjax.sketches.sampling.row_sample import draw
from sketchjax.status import gated, nan_if_failed, report

_DEFAULT_LOSS = L1()
_LEWIS_ROUNDS = 3


@public
def weak_coreset(
    key: jax.Array,
    A: Any,
    rank: int,
    loss: Loss = _DEFAULT_LOSS,
    *,
    size: int | None = None,
    scale: Any = None,
    throw: bool = True,
) -> jax.Array:
    """An orthonormal d×size basis whose span holds a near-optimal subspace for `robust_subspace`.

    It is the span of some rows of A. Two sevenths are drawn by their Lewis weights in a sketch AR,
    and the others in proportion to M(distance to the first ones). `size` defaults to 14·rank, and
    at most d. Clarkson and Woodruff prove the ratio 1 + ε for sizes polynomial in rank/ε, far above
    this default. Bad values raise, or give NaN inside transformations and with `throw=False`.
    """
    key = as_key(key)
    with matrix_and_rank(A, rank) as (matrix, rank, to_caller):
        d = matrix.shape[1]
        size = default_size(rank, d) if size is None else as_size(size, "size", rank)
        if size > d:
            raise ValueError(f"size must be at most the {d} columns of A, got {size}")
        span, code = _weak_coreset(
            key,
            matrix,
            preparation.checked_options(loss, scale, None, None, matrix, throw),
            rank,
            size,
        )
        report(
            code, "weak_coreset", throw=throw, explain=lambda _: preparation.explain(code, matrix)
        )
        return to_caller(span)


@jit_on_any_mesh(3, 4)
def _weak_coreset(
    key: jax.Array, matrix: Matrix, options: Request, rank: int, size: int
) -> tuple[jax.Array, jax.Array]:
    unit, code = preparation.screened(matrix, options)
    matrix = gated(code == 0, matrix)
    rows, goal, _ = preparation.prepared(matrix.centred(None, unit), options)
    return nan_if_failed(code, moving_span(coreset_rows(key, rows, goal, rank, size))[0]), code


def default_size(rank: int, d: int) -> int:
    return min(14 * rank, d)


def coreset_rows(key: jax.Array, rows: Points, goal: Goal, rank: int, size: int) -> jax.Array:
    """`size` rows, each rescaled, that are differentiable once they are drawn."""
    n, d = rows.view.shape
    if size == d:
        return jnp.eye(d, dtype=rows.view.dtype)
    picked = (
        jnp.arange(size) % n
        if n <= size
        else _drawn(key, *lax.stop_gradient((rows, goal)), rank, size)
    )
    taken = rows.view.take(picked)
    return taken / unit_near(jnp.abs(taken).max(1, keepdims=True))


def _drawn(key: jax.Array, rows: Points, goal: Goal, rank: int, size: int) -> jax.Array:
    sketch_key, first_key, second_key = jax.random.split(key, 3)
    AR = sketch_of(rows.view.T, default_sketch(sketch_key, 4 * rank, rows.view.shape[1], rank)).T
    power = traits_of(goal.loss).power
    p = 1.0 if power is None else jnp.clip(power, 1, 2)
    first = draw(first_key, max(rank, size * 2 // 7), _conditioned_norms(AR, p)).indices
    if len(first) == size:
        return first
    distances = safe_sqrt(rows.project(Flat(orthonormal(rows.view.take(first).T), None))[1])
    level = goal.level(distances.mean(), distances.max())
    scores = goal.cost(distances + goal.resolution, level)
    scores *= 1 if rows.weights is None else rows.weights
    return jnp.concatenate([first, draw(second_key, size - len(first), scores).indices])


def _conditioned_norms(AR: jax.Array, p: jax.Array | float) -> jax.Array:
    """Rough ℓp Lewis weights, which are the row norms of a well-conditioned basis of AR."""

    def improve(_: int, state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        weights, row_scale = state
        leverage = (orthonormal(AR * row_scale[:, None]) ** 2).sum(1)
        return lewis_step(weights, leverage + jnp.finfo(AR.dtype).eps, jnp.asarray(p))

    ones = jnp.ones(len(AR), AR.dtype)
    return lax.fori_loop(0, _LEWIS_ROUNDS, improve, (ones, ones))[0]


def moving_span(rows: jax.Array) -> tuple[jax.Array, jax.Array]:
    """A differentiable orthonormal basis for `rows`, and which of its columns they span."""
    _, s, V = small_svd(rows)
    return V, is_resolved(s)
