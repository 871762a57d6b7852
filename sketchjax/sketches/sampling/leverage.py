"""Leverage scores and Lewis weights, exact or estimated."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import jax.scipy.linalg
from jax import lax

from sketchjax.arguments.data import Matrix, as_key, as_matrix, compute_dtype, numeric
from sketchjax.arguments.options import as_flag
from sketchjax.core.boundary import public
from sketchjax.core.hashing import below, probes, seed_at, seed_of
from sketchjax.core.internals import is_eager, is_traced, standard_promotion
from sketchjax.core.products import dot, transposed_dot
from sketchjax.core.sharding import with_automatic_axes
from sketchjax.core.tracing import when
from sketchjax.core.transfer import host_precision
from sketchjax.linalg.rank import is_resolved
from sketchjax.linalg.whitening import whiten
from sketchjax.operators.design import Design, scale_rows
from sketchjax.sketches.hashed import Hashed

T = TypeVar("T")

#: How many random directions estimate the length of a row.
PROBES = 16

_GROUP_RATIO = 32
# Directions shorter than this many roundings of a unit column count as absent.
_RIDGE = 100
_ROUNDS_FOR_TRACED_P = 24


def leverage_scores(key: jax.Array, A: Any, *, throw: bool = True) -> jax.Array:
    """The (n,) diagonal of the projection onto A's columns. It sums to the rank.

    The scores are exact to rounding, so the key does not change them. They take two passes over A,
    or up to four if its columns nearly depend on each other. That is O(nd²) time, or O(nnz·d + d³)
    for sparse A, and O(n + d²) memory. Derivatives are exact where the rank stays the same, and
    hold a dense n×d array.

    >>> leverage_scores(jax.random.key(0), [[1.0, 0.0], [1.0, 0.0], [0.0, 5.0]]).round(3).tolist()
    [0.5, 0.5, 1.0]
    """
    return lewis_weights(key, A, 2.0, throw=throw)


@public
def lewis_weights(key: jax.Array, A: Any, p: Any = 1.0, *, throw: bool = True) -> jax.Array:
    """The (n,) ℓp Lewis weights w: the leverage scores of diag(w)^(1/2 − 1/p)·A, for 0 < p < 4.

    They sum to the rank. Cohen and Peng's iteration finds them to about three digits, in rounds
    that each cost as much as `leverage_scores`: 12 for p = 1, and more towards 0 and 4. A traced p
    gets 24 rounds. Bad values raise, or give NaN inside transformations and with `throw=False`.
    """
    as_key(key)
    with scorable(A, throw=throw) as (matrix, finish):
        return finish(_lewis_weights(matrix, p, lewis_rounds(p, 3e-4)), "A")


@contextlib.contextmanager
def scorable(A: Any, *others: Any, throw: bool) -> Iterator[tuple[Matrix, Callable[[T, str], T]]]:
    """A as a matrix in the precision that it and `others` call for, and how to finish a result.

    Bad values turn a result to NaN. Outside transformations, finishing then raises if `throw`.
    """
    A = numeric(A, "A")

    def finish(result: T, inputs: str) -> T:
        if as_flag(throw, "throw") and is_eager() and not _all_finite(result):
            raise ValueError(f"found NaN or infinity in {inputs}")
        return to_caller(result)

    with host_precision(A, *others) as to_caller:
        matrix = as_matrix(A, "A", compute_dtype(A, *others), in_blocks=True)
        if 0 in A.shape or A.shape[0] >= 2**31:
            raise ValueError(f"A needs a column and from 1 to 2³¹ − 1 rows, got shape {A.shape}")
        yield matrix, finish


@jax.jit
def _all_finite(tree: Any) -> jax.Array:
    return jnp.stack([jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(tree)]).all()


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


@dataclasses.dataclass(frozen=True, eq=False)
class _Layers(Hashed):
    """Stacked CountSketches. One row in 32ʰ lands in layer h or a later one."""

    count: int = 1

    def _slots(self, positions: jax.Array, nonzero: Any = 0) -> jax.Array:
        draw, bits = seed_at(seed_of(self.key, "layers"), positions)
        layer = sum(draw < 2**32 // _GROUP_RATIO**h for h in range(1, self.count))
        size = 2 * self.m // self.count
        return (below(bits, size).astype(jnp.int32) + layer * size).astype(jnp.int32)


def estimated_leverage(
    key: jax.Array,
    design: Design,
    roots: jax.Array | None = None,
    beside: jax.Array | None = None,
    *,
    unmask: bool = False,
) -> jax.Array:
    """The leverage scores of diag(roots)·[design, beside] within a small factor, in two passes.

    They are NaN for bad values. With `unmask`, a row also scores 1/α of its leverage in a random
    group of one row in α, for α = 32, 32², ... That finds the rows that a few larger ones hide.
    """
    count, width = design.shape[0], design.shape[1] + (0 if beside is None else beside.shape[1])
    layers = 1 + unmask * max(math.floor(math.log(count / (4 * width), _GROUP_RATIO)), 0)
    height = max(4 * width, min(1024, 4 * count))
    sketch = _Layers(key, layers * height, count, layers)
    parts = design.sketch_weighted(sketch, roots)
    if beside is not None:
        parts = jnp.hstack([parts, sketch @ scale_rows(beside, roots)])
    parts = parts.reshape(layers, height, -1)
    groups = jnp.stack([parts[layer:].sum(0) for layer in range(layers)])
    first, *others = jax.vmap(_whitened, (0, None))(groups, probes(key, parts, PROBES))
    if width > PROBES:
        # Half of the probes are enough for the smaller groups.
        others = [basis[:, : PROBES // 2] * 2**0.5 for basis in others]
    norms = design.squared_norms(first, *others, beside=beside)
    norms = scale_rows(norms, None if roots is None else roots**2)
    scores = jnp.where(norms < 1, norms, 1)
    best = functools.reduce(jnp.maximum, (scores[:, h] / _GROUP_RATIO**h for h in range(layers)))
    return jnp.where(jnp.isfinite(parts).all(), best, jnp.nan)


@functools.partial(jax.jit, static_argnums=2)
def _lewis_weights(matrix: Matrix, p: Any, rounds: int) -> jax.Array:
    def iterate(matrix: Matrix, p: Any) -> jax.Array:
        basis = _column_basis(lax.stop_gradient(matrix))
        scores = _scores(matrix, None, basis)
        if rounds == 0:
            return scores

        @jax.checkpoint
        def improve(state: Any, _: None) -> tuple[Any, None]:
            weights, scale = lewis_step(state[0], state[1], p)
            basis = _orthonormalised(*lax.stop_gradient((matrix, scale**2, state[2])), 0)
            return (weights, _scores(matrix, scale, basis), basis), None

        return lax.scan(improve, (jnp.ones_like(scores), scores, basis), length=rounds)[0][1]

    return with_automatic_axes(iterate, matrix, p, layout=jax.P(matrix.row_layout))


def _column_basis(matrix: Matrix) -> jax.Array:
    """B for which matrix @ B has orthonormal columns, and columns of zeros past its rank."""
    found = whiten(matrix.design(), None, thorough=True)
    basis = found.gain[:, None] * jnp.where(found.kept, found.basis, 0) / matrix.shape[0] ** 0.5
    # A Gram matrix's rounding errors grow by the variance inflation factors.
    rough = (found.basis**2).sum(1).max() > jnp.finfo(basis.dtype).eps ** -0.25
    # In this basis a direction has length near 1, or near 0 if the matrix lacks it.
    return when(rough, lambda basis: _orthonormalised(matrix, None, basis, 0.1), basis)


def _orthonormalised(
    matrix: Matrix, weights: jax.Array | None, basis: jax.Array, floor: float
) -> jax.Array:
    """`basis`, made orthonormal for the rows. Directions of squared length under `floor` go."""
    values, vectors = jnp.linalg.eigh(matrix.centred(None).gram_by_products(weights, basis))
    absent = ~is_resolved(values, floor) & jnp.isfinite(values)
    return dot(basis, jnp.where(absent, 0, vectors * lax.rsqrt(values)))


@jax.custom_jvp
def _scores(matrix: Matrix, scale: jax.Array | None, basis: jax.Array) -> jax.Array:
    """The leverage scores of diag(scale)·matrix, which the constant `basis` makes orthonormal."""
    norms = matrix.centred(None).squared_norms(basis)[:, 0]
    return scale_rows(norms, None if scale is None else scale**2)


@_scores.defjvp
@standard_promotion()
def _scores_jvp(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    basis = primals[2]

    def plain(matrix: Matrix, scale: jax.Array | None) -> jax.Array:
        U = matrix.times(basis) * (1 if scale is None else scale[:, None])
        gram = transposed_dot(U, U) + jnp.diag((basis == 0).all(0).astype(U.dtype))
        return (U * dot(U, jnp.linalg.inv(gram))).sum(1)

    return jax.jvp(plain, primals[:2], tangents[:2])
