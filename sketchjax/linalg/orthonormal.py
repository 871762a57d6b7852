"""Factorisations of tall, thin matrices.

On a CPU they go through Gram matrices. LAPACK would start its own threads, which then spin for a
tenth of a second and halve the speed of the products that follow.
"""

import jax
import jax.numpy as jnp
from jax import lax

from sketchjax.core.hashing import gaussian
from sketchjax.core.products import dot, transposed_dot
from sketchjax.core.tracing import when
from sketchjax.core.tuning import avoids_tall_lapack
from sketchjax.linalg.cholesky import by_elimination

_MAX_ROUNDS = 8


def after_factorising(result: jax.Array, array: jax.Array) -> jax.Array:
    """`array`, made to wait for the finite `result` of a factorisation.

    In JAX 0.10 a batched LAPACK call blocks one of XLA's threads until the others have done its
    work. On two cores, two such calls at once wait for ever.
    """
    return array + 0 * result[0]


def orthonormal(columns: jax.Array) -> jax.Array:
    """An orthonormal basis that keeps the order and the signs of `columns`, at any rank."""
    if avoids_tall_lapack(columns.size):
        return orthonormal_by_gram(columns)
    Q, R = jnp.linalg.qr(columns)
    return jnp.where(jnp.diagonal(R) < 0, -Q, Q)


def orthonormal_by_gram(columns: jax.Array) -> jax.Array:
    """Repeated Cholesky QR, shifted until the columns are well conditioned (Fukaya et al.)."""
    (n, width), eps = columns.shape, jnp.finfo(columns.dtype).eps
    identity = jnp.eye(width, dtype=columns.dtype)
    sizes = jnp.abs(columns).max(0)
    columns /= jnp.where(sizes > 0, sizes, 1)
    # Noise at the size of the rounding errors gives dependent columns a direction of their own.
    noise = gaussian(jax.random.key(0), n, width, columns.dtype) * (width / n) ** 0.5
    columns += eps * jnp.where(sizes > 0, jnp.linalg.norm(columns, axis=0), 1 / eps) * noise

    def improve(state: tuple) -> tuple:
        columns, _, rounds = state
        gram = transposed_dot(columns, columns)
        inverse = lax.rsqrt(jnp.diagonal(gram))
        gram *= inverse * inverse[:, None]
        far = jnp.abs(gram - identity).sum(0).max() > 0.5
        factor = by_elimination(gram + far * (16 * width * eps) * identity)
        return dot(columns, inverse[:, None] * factor), far, rounds + 1

    start = columns, jnp.asarray(True), jnp.int32(0)
    return lax.while_loop(lambda s: s[1] & (s[2] < _MAX_ROUNDS), improve, start)[0]


def tall_svd(columns: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """U, s and V of the thin SVD, also of a wide matrix. Not for differentiation."""
    if len(columns) < columns.shape[1]:
        return tall_svd(columns.T)[::-1]
    if not avoids_tall_lapack(columns.size) or len(columns) < 2 * columns.shape[1]:
        U, s, Vt = jnp.linalg.svd(columns, full_matrices=False)
        return U, s, Vt.T
    basis = orthonormal_by_gram(columns)
    U, s, Vt = jnp.linalg.svd(transposed_dot(basis, columns))
    return dot(basis, U), s, Vt.T


def graded_svd(matrix: jax.Array, precise: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """`tall_svd` of a small matrix whose large entries come first.

    Divide and conquer errs by several roundings of the largest value. If `precise`, the slower QR
    iteration gives each value its own digits.
    """

    def by_qr(_: object) -> tuple[jax.Array, jax.Array, jax.Array]:
        U, s, Vt = lax.linalg.svd(matrix, full_matrices=False, algorithm=lax.linalg.SvdAlgorithm.QR)
        return U, s, Vt.T

    U, s, Vt = jnp.linalg.svd(matrix, full_matrices=False)
    return when(precise, by_qr, (U, s, Vt.T))
