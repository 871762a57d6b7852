"""The small-matrix steps of subspace iteration. Nothing here has length n.

One pass over A takes a d×width `basis` and adds up, over any split of the rows, Y.T @ Y and
A.T @ Y for Y = A @ basis. `power_step` turns those two sums into singular values, right vectors
and the next basis.

Bases are kept graded: column j is close to the j-th right singular vector. The columns of Y are
then nearly orthogonal, and its Gram matrix loses no accuracy on small singular values.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from sketchjax.linalg.dense import dot, transposed_dot
from sketchjax.linalg.triangular import by_elimination
from sketchjax.lowrank.tall import orthonormal, tall_svd
from sketchjax.sketches.noise import gaussian

_SAFETY = 2.0


class Step(NamedTuple):
    """The SVD of A projected onto the span of Y: U = Y @ mix, with s and V."""

    mix: jax.Array
    s: jax.Array
    V: jax.Array


def basis_width(rank: int, limit: int) -> int:
    """The rank plus spare columns, rounded up to whole vector registers."""
    return min(-(-(rank + max(6, rank // 4)) // 8) * 8, limit)


def start_basis(
    key: jax.Array, sketched: jax.Array, width: int, known: jax.Array | None = None
) -> jax.Array:
    """A graded basis near the leading right singular vectors of `sketched` that spans `known`."""
    m, d = sketched.shape
    # Faint noise stands in for the directions that a small or poor sketch lacks.
    faint = gaussian(key, d, width, sketched.dtype) * (jnp.finfo(sketched.dtype).eps / d**0.5)
    if m < width:
        sketched = jnp.concatenate([sketched, faint.T])
    if width == d:
        return tall_svd(sketched)[2]

    def advance(_: int, basis: jax.Array) -> jax.Array:
        pulled = dot(dot(sketched, basis).T, sketched).T
        return orthonormal(pulled + faint * jnp.abs(pulled).max(0))

    basis = lax.fori_loop(0, 4, advance, faint / jnp.finfo(sketched.dtype).eps)
    if known is not None:
        basis = orthonormal(jnp.concatenate([known, basis[:, : width - known.shape[1]]], 1))
    return dot(basis, tall_svd(dot(sketched, basis))[2])


def power_step(gram: jax.Array, pulled: jax.Array) -> Step:
    """From gram = Y.T @ Y and pulled = A.T @ Y. Past A's rank, `mix` has short columns."""
    lengths = jnp.sqrt(jnp.diagonal(gram))
    inverse = jnp.where(lengths > jnp.finfo(gram.dtype).eps * lengths.max(), 1 / lengths, 0)
    # A column that nearly depends on the ones before it holds only rounding errors.
    floor = min(1e-3, float(jnp.finfo(gram.dtype).eps) ** (1 / 3))
    whiten = inverse[:, None] * by_elimination(gram * inverse * inverse[:, None], floor)
    V, s, turn = tall_svd(dot(pulled, whiten))
    return Step(dot(whiten, turn), s, V)


def next_basis(basis: jax.Array, step: Step) -> jax.Array:
    """(AᵀA − shift) @ basis. Half the last eigenvalue centres the unwanted ones on zero."""
    return orthonormal(step.V * step.s - step.s[-1] ** 2 / 2 * dot(basis, step.mix))


def within_tolerance(
    basis: jax.Array, step: Step, rank: int, sketched: jax.Array, tol: jax.Array | float
) -> jax.Array:
    """Whether the error of `step` is estimated to be within 1 + tol of the best at this rank.

    A Ritz value with residual r, at a gap g from the rest of the spectrum, is short by at most
    2r²/(g + √(g² + 4r²)). The step's second half shrinks that by the ratio of the energy along
    the residual, which `sketched` estimates, to the Ritz value.
    """
    V, energy = step.V[:, :rank], step.s[:rank] ** 2
    rest = step.s[min((rank + len(step.s)) // 2, len(step.s) - 1)] ** 2
    ratio = jnp.where(energy > 0, rest / energy, 0)
    outside = V - dot(basis, transposed_dot(basis, V))
    leak, gap = (outside**2).sum(0), 1 - ratio
    leaked = jnp.minimum(rest * leak, 1.5 * (dot(sketched, outside) ** 2).sum(0))
    rounding = (16 * jnp.finfo(V.dtype).eps * step.s[0]) ** 2
    leaked *= leak * energy > 4 * rounding
    missed = 2 * leaked / (gap + jnp.sqrt(gap**2 + 4 * leak) + jnp.finfo(V.dtype).tiny)
    error = ((sketched - dot(dot(sketched, V), V.T)) ** 2).sum()
    return _SAFETY * missed.sum() <= 2 * tol * error + rank * rounding
