"""The small-matrix steps of subspace iteration. Nothing here has length n.

One pass over A takes a d×width `basis` and adds up, over any split of the rows, Y.T @ Y and
A.T @ Y for Y = A @ basis. `power_step` turns those two sums into singular values, right vectors
and the next basis.

Bases are kept graded: column j is close to the j-th right singular vector. The columns of Y are
then nearly orthogonal, and its Gram matrix loses no accuracy on small singular values.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from sketchjax.linalg.dense import dot, transposed_dot
from sketchjax.sketches import Gaussian

# Columns of Y that are this close to dependent hold only rounding errors.
_DEPENDENT = 1e-3
_SAFETY = 3.0


class Step(NamedTuple):
    """The SVD of A projected onto the span of Y: U = Y @ mix, with s and V."""

    mix: jax.Array
    s: jax.Array
    V: jax.Array


def basis_width(rank: int, limit: int) -> int:
    """The rank plus spare columns, rounded up to whole vector registers."""
    return min(-(-(rank + max(6, rank // 4)) // 8) * 8, limit)


def gaussian(key: jax.Array, rows: int, columns: int, dtype: jnp.dtype) -> jax.Array:
    """Normal entries of variance 1/columns. It compiles far faster than `jax.random.normal`."""
    return Gaussian(key, columns, rows).todense(dtype).T


def orthonormal(columns: jax.Array) -> jax.Array:
    """An orthonormal basis that keeps the order and the signs of `columns`."""
    Q, R = jnp.linalg.qr(columns)
    return jnp.where(jnp.diagonal(R) < 0, -Q, Q)


def iterated(
    gram_times: Callable[[jax.Array], jax.Array], start: jax.Array, steps: int
) -> jax.Array:
    """`steps` rounds of plain subspace iteration."""
    return lax.fori_loop(0, steps, lambda _, basis: orthonormal(gram_times(basis)), start)


def start_basis(
    key: jax.Array, sketched: jax.Array, width: int, known: jax.Array | None = None
) -> jax.Array:
    """A graded basis near the leading right singular vectors of `sketched` that spans `known`."""
    start = gaussian(key, sketched.shape[1], width, sketched.dtype)
    basis = iterated(lambda x: dot(dot(sketched, x).T, sketched).T, start, 4)
    if known is not None:
        basis = orthonormal(jnp.concatenate([known, basis[:, : width - known.shape[1]]], 1))
    triangle = jnp.linalg.qr(dot(sketched, basis), mode="r")
    return dot(basis, jnp.linalg.svd(triangle)[2].T)


def power_step(gram: jax.Array, pulled: jax.Array) -> Step:
    """From gram = Y.T @ Y and pulled = A.T @ Y. Past the rank of A, `mix` may have short columns."""
    lengths = jnp.sqrt(jnp.diagonal(gram))
    inverse = jnp.where(lengths > jnp.finfo(gram.dtype).eps * lengths.max(), 1 / lengths, 0)
    values, vectors = jnp.linalg.eigh(gram * inverse * inverse[:, None])
    whiten = inverse[:, None] * vectors * jnp.where(values > _DEPENDENT, lax.rsqrt(values), 0)
    # The symmetric root keeps the columns in graded order.
    whiten = dot(whiten, vectors.T)
    V, s, turn = jnp.linalg.svd(dot(pulled, whiten), full_matrices=False)
    return Step(dot(whiten, turn.T), s, V)


def next_basis(basis: jax.Array, step: Step) -> jax.Array:
    """(AᵀA − shift) @ basis. Half the last eigenvalue centres the unwanted ones on zero."""
    return orthonormal(step.V * step.s - step.s[-1] ** 2 / 2 * dot(basis, step.mix))


def within_tolerance(
    basis: jax.Array, step: Step, rank: int, sketched: jax.Array, tol: jax.Array | float
) -> jax.Array:
    """Whether the error of `step` is estimated to be within 1 + tol of the best at this rank.

    A Ritz value with residual r, at a gap g from the rest of the spectrum, is short by at most
    2r²/(g + √(g² + 4r²)). The step's second half shrinks that by the ratio of the eigenvalues.
    """
    V, energy = step.V[:, :rank], step.s[:rank] ** 2
    rest = step.s[min((rank + len(step.s)) // 2, len(step.s) - 1)] ** 2
    ratio = jnp.where(energy > 0, rest / energy, 0)
    leak = ((V - dot(basis, transposed_dot(basis, V))) ** 2).sum(0)
    gap = 1 - ratio
    missed = 2 * rest * leak / (gap + jnp.sqrt(gap**2 + 4 * leak) + jnp.finfo(V.dtype).tiny)
    error = ((sketched - dot(dot(sketched, V), V.T)) ** 2).sum()
    rounding = rank * (16 * jnp.finfo(V.dtype).eps * step.s[0]) ** 2
    return _SAFETY * missed.sum() <= 2 * tol * error + rounding
