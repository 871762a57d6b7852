"""Leverage scores, Lewis weights and the samplers built on them."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from sketchjax.inputs import as_key, as_matrix
from sketchjax.linalg.dense import dot
from sketchjax.linalg.sparse import Sparse
from sketchjax.sketches.row_sample import RowSample, draw


def _dense(A: Any) -> jax.Array:
    A = as_matrix(A)
    return lax.stop_gradient(A.todense() if isinstance(A, Sparse) else A.values)


def _leverage(A: jax.Array) -> jax.Array:
    norms = jnp.linalg.norm(A, axis=0)
    U, s, _ = jnp.linalg.svd(A / jnp.where(norms > 0, norms, 1), full_matrices=False)
    return (U**2 * (s > 100 * jnp.finfo(A.dtype).eps * s[0])).sum(1)


def leverage_scores(key: jax.Array, A: Any) -> jax.Array:
    return _leverage(_dense(A))


def lewis_weights(key: jax.Array, A: Any, p: Any = 1.0) -> jax.Array:
    A = _dense(A)

    def update(_: Any, w: jax.Array) -> jax.Array:
        scores = _leverage(jnp.maximum(w, 1e-20)[:, None] ** (0.5 - 1 / p) * A)
        return (w ** (1 - p / 2) * scores ** (p / 2)).astype(A.dtype)

    return lax.fori_loop(0, 12, update, jnp.ones(len(A), A.dtype))


def leverage_sample(key: jax.Array, m: int, A: Any) -> RowSample:
    return draw(as_key(key), m, leverage_scores(key, A))


def lewis_sample(key: jax.Array, m: int, A: Any, p: Any = 1.0) -> RowSample:
    return draw(as_key(key), m, lewis_weights(key, A, p))


def sensitivity_sample(
    key: jax.Array,
    m: int,
    A: Any,
    b: Any,
    loss: Any,
    *,
    weights: Any = None,
    intercept: bool = False,
) -> RowSample:
    A = _dense(A)
    w = jnp.ones(len(A), A.dtype) if weights is None else jnp.asarray(weights, A.dtype)
    Z = jnp.column_stack([A, jnp.asarray(b, A.dtype)] + [jnp.ones_like(w)] * intercept)
    scores = _leverage(lax.stop_gradient(jnp.where(w[:, None] > 0, jnp.sqrt(w)[:, None] * Z, 0)))
    scores = jnp.where(w > 0, scores / scores.sum() + w / w.sum(), 0)
    S = draw(as_key(key), m, lax.stop_gradient(scores))
    return RowSample(S.indices, S.weights * w[S.indices], S.n)


def residual_sample(key: jax.Array, m: int, A: Any, basis: Any, loss: Any) -> RowSample:
    A = _dense(A)
    scores = loss(jnp.linalg.norm(A - dot(dot(A, basis), basis.T), axis=1))
    return draw(as_key(key), m, lax.stop_gradient(scores + 1e-3 * scores.mean() + 1e-30))
