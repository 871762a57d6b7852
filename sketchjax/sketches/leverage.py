"""Leverage scores and Lewis weights, exact or estimated."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import jax.scipy.linalg
from jax import lax

from sketchjax.inputs import Matrix, as_key, as_matrix
from sketchjax.linalg.dense import dot, transposed_dot
from sketchjax.sketches.base import checked_pytree
from sketchjax.sketches.hashed import Hashed, SparseSign
from sketchjax.sketches.hashing import below, seed_at, seed_of
from sketchjax.sketches.noise import probes
from sketchjax.sketches.rows import Rows
from sketchjax.tracing import is_traced

#: How many random directions estimate the length of a row.
PROBES = 16

_GROUP_RATIO = 32
# Directions shorter than this many roundings of a unit column count as absent.
_RIDGE = 100
_ROUNDS_FOR_TRACED_P = 24


def leverage_scores(key: jax.Array, A: Any) -> jax.Array:
    """The (n,) diagonal of the projection onto A's columns. It sums to the rank.

    A sketch makes A well conditioned, and two more passes then give the scores to rounding, so the
    key hardly matters. That takes O(nd²) time, or O(nnz·d + d³) for sparse A, and O(n + d²) memory.
    Derivatives are exact where the rank stays the same, and hold a dense n×d array.

    >>> leverage_scores(jax.random.key(0), [[1.0, 0.0], [1.0, 0.0], [0.0, 5.0]]).round(3).tolist()
    [0.5, 0.5, 1.0]
    """
    return require_finite(_lewis_weights(as_key(key), scorable(A), 2.0, 0), "A")


def lewis_weights(key: jax.Array, A: Any, p: Any = 1.0) -> jax.Array:
    """The (n,) ℓp Lewis weights w: the leverage scores of diag(w)^(1/2 − 1/p)·A, for 0 < p < 4.

    They sum to the rank. Cohen and Peng's iteration finds them to about three digits, in rounds
    that each cost as much as `leverage_scores`: 12 for p = 1, and more towards 0 and 4. A traced p
    gets 24 rounds.
    """
    rounds = lewis_rounds(p, 3e-4)
    return require_finite(_lewis_weights(as_key(key), scorable(A), p, rounds), "A")


def scorable(A: Any, dtype: Any = None) -> Matrix:
    """A as a matrix that has rows to score."""
    matrix = as_matrix(A, "A", dtype)
    if 0 in matrix.shape or matrix.shape[0] >= 2**31:
        raise ValueError(f"A needs a column and from 1 to 2³¹ − 1 rows, got shape {matrix.shape}")
    return matrix


def require_finite(result: jax.Array, inputs: str) -> jax.Array:
    """Bad values turn a result to NaN. Outside transformations, that raises."""
    if not is_traced(result) and not jnp.isfinite(result).all():
        raise ValueError(f"found NaN or infinity in {inputs}")
    return result


def lewis_rounds(p: Any, shrink: float) -> int:
    """How many rounds shrink the error in the logarithms of the weights by `shrink`."""
    if is_traced(p):
        return _ROUNDS_FOR_TRACED_P
    if not 0 < p < 4:
        raise ValueError(f"p must lie strictly between 0 and 4 for Lewis weights, got {p}")
    return 0 if p == 2 else math.ceil(math.log(shrink) / math.log(abs(1 - p / 2)))


def lewis_step(weights: jax.Array, scores: jax.Array, p: Any) -> tuple[jax.Array, jax.Array]:
    """The next weights, from the leverage scores that `weights` gave, and their row scale."""
    p = jnp.where((p > 0) & (p < 4), p, jnp.nan).astype(scores.dtype)
    scores = jnp.where(scores <= 0, 1, scores)  # a row of zeros takes any scale
    logs = (1 - p / 2) * jnp.log(weights) + p / 2 * jnp.log(scores)
    return jnp.exp(logs), jnp.exp((0.5 - 1 / p) * logs)


def _unit_gain(sketched: jax.Array) -> jax.Array:
    """What scales each column to length one without overflow. A zero column gets a huge gain."""
    largest = jnp.abs(sketched).max(0)
    gain = jnp.where(largest == 0, jnp.finfo(sketched.dtype).max ** 0.5, 1 / largest)
    return gain / jnp.where(largest == 0, 1, jnp.linalg.norm(sketched * gain, axis=0))


def _whitened(sketched: jax.Array, directions: jax.Array) -> jax.Array:
    """R⁻¹ @ directions, where `sketched` @ R⁻¹ is orthonormal.

    A direction that the sketch lost comes out very long, so the rows that carry it stand out.
    """
    gain, info = _unit_gain(sketched), jnp.finfo(sketched.dtype)
    ridge = _RIDGE * info.eps * jnp.eye(len(gain), dtype=sketched.dtype)
    triangle = jnp.linalg.qr(jnp.vstack([sketched * gain, ridge]), mode="r")
    return gain[:, None] * jax.scipy.linalg.solve_triangular(triangle, directions)


@checked_pytree
class _Layers(Hashed):
    """Stacked CountSketches. One row in 32ʰ lands in layer h or a later one."""

    count: int = 1

    def _slots(self, positions: jax.Array, nonzero: Any = 0) -> jax.Array:
        draw, bits = seed_at(seed_of(self.key, "layers"), positions)
        layer = sum(draw < 2**32 // _GROUP_RATIO**h for h in range(1, self.count))
        size = 2 * self.m // self.count
        return (below(bits, size).astype(jnp.int32) + layer * size).astype(jnp.int32)


def estimated_leverage(key: jax.Array, rows: Rows, *, unmask: bool = False) -> jax.Array:
    """Leverage scores within a small factor, in two cheap passes. They are NaN for bad values.

    With `unmask`, a row also scores 1/α of its leverage in a random group of one row in α, for
    α = 32, 32², ... That finds the rows that a few larger ones hide.
    """
    count, width = rows.shape
    layers = 1 + unmask * max(math.floor(math.log(count / (4 * width), _GROUP_RATIO)), 0)
    height = max(4 * width, min(1024, 4 * count))
    parts = rows.sketched(_Layers(key, layers * height, count, layers)).reshape(layers, height, -1)
    groups = jnp.stack([parts[layer:].sum(0) for layer in range(layers)])
    bases = jax.vmap(_whitened, (0, None))(groups, probes(key, parts, PROBES))
    if width > PROBES:
        # Half of the probes are enough for the smaller groups.
        norms = rows.squared_norms(bases[0], *(bases[1:, :, : PROBES // 2] * 2**0.5))
    else:
        norms = rows.squared_norms(*bases)
    scores = jnp.where(norms < 1, norms, 1)
    best = functools.reduce(jnp.maximum, (scores[:, h] / _GROUP_RATIO**h for h in range(layers)))
    return jnp.where(jnp.isfinite(parts).all(), best, jnp.nan)


@functools.partial(jax.jit, static_argnums=3)
def _lewis_weights(key: jax.Array, matrix: Matrix, p: Any, rounds: int) -> jax.Array:
    count, width = matrix.shape
    sketch = SparseSign(key, max(8 * width, 512), count)
    sketched = Rows(lax.stop_gradient(matrix)).sketched(sketch)
    gain, valid = _unit_gain(sketched), jnp.isfinite(sketched).all()
    # An SVD need not return on bad values.
    triangle = jnp.linalg.qr(jnp.where(valid, sketched * gain, 0), mode="r")
    _, lengths, directions = jnp.linalg.svd(triangle)
    present = lengths > _RIDGE * jnp.finfo(matrix.dtype).eps
    basis = gain[:, None] * jnp.where(present, directions.T / lengths, 0)
    # In this basis a direction has length near 1, or near 0 if A lacks it.
    scores, basis = _exact_leverage(0.1, matrix, None, basis)
    if rounds == 0:
        return scores

    @jax.checkpoint
    def improve(state: Any, _: None) -> tuple[Any, None]:
        weights, scale = lewis_step(state[0], state[1], p)
        return (weights, *_exact_leverage(0.0, matrix, scale, state[2])), None

    return lax.scan(improve, (jnp.ones_like(scores), scores, basis), length=rounds)[0][1]


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _exact_leverage(
    floor: float, matrix: Matrix, scale: jax.Array | None, basis: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """The scores of diag(scale)·matrix, and `basis` made orthonormal for it, or zero in part."""
    rows = Rows(matrix, scale=scale)
    values, vectors = jnp.linalg.eigh(rows.gram(basis))
    absent = values <= jnp.maximum(floor, 10 * jnp.finfo(values.dtype).eps * values[-1])
    basis = dot(basis, jnp.where(absent, 0, vectors * lax.rsqrt(values)))
    return rows.squared_norms(basis)[:, 0], basis


@_exact_leverage.defjvp
def _exact_leverage_jvp(floor: float, primals: Any, tangents: Any) -> tuple[Any, Any]:
    basis = _exact_leverage(floor, *lax.stop_gradient(primals))[1]

    def plain(matrix: Matrix, scale: jax.Array | None) -> jax.Array:
        U = matrix.times(basis) * (1 if scale is None else scale[:, None])
        gram = transposed_dot(U, U) + jnp.diag((basis == 0).all(0).astype(U.dtype))
        return (U * dot(U, jnp.linalg.inv(gram))).sum(1)

    scores, change = jax.jvp(plain, primals[:2], tangents[:2])
    return (scores, basis), (change, jnp.zeros_like(basis))
