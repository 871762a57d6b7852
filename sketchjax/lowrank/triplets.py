"""Leading singular triplets: their signs, and derivatives that survive ties and zeros."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from sketchjax.core.internals import standard_promotion
from sketchjax.core.products import dot, transposed_dot
from sketchjax.linalg.conjugate_gradients import solve_symmetric
from sketchjax.linalg.orthonormal import tall_svd
from sketchjax.linalg.rank import is_resolved, unit_near
from sketchjax.operators.base import LinearOperator
from sketchjax.operators.dense import Dense


class Triplets(NamedTuple):
    """A ≈ (U * s) @ V.T, with s decreasing."""

    U: jax.Array
    s: jax.Array
    V: jax.Array


def stable_signs(V: jax.Array, like: jax.Array | None = None) -> jax.Array:
    """For each column, the sign that aligns it with `like`, or makes its largest entry positive."""
    # Of nearly equal entries the first decides, so that rounding does not.
    nearly = 1 - jnp.finfo(V.dtype).eps ** 0.5
    leading = jnp.argmax(jnp.abs(V) >= nearly * jnp.abs(V).max(0), axis=0)
    score = jnp.take_along_axis(V, leading[None], 0)[0]
    if like is not None:
        overlap = (V * like).sum(0)
        score = jnp.where(jnp.abs(overlap) > 0, overlap, score)
    return jnp.where(score < 0, -1, 1).astype(V.dtype)


def small_svd(matrix: jax.Array, rank: int | None = None) -> Triplets:
    """The leading triplets of a small dense matrix, with safe derivatives."""
    U, s, V = tall_svd(lax.stop_gradient(matrix))
    return with_derivatives(Dense(matrix), Triplets(U[:, :rank], s[:rank], V[:, :rank]))


def spanning(columns: jax.Array) -> tuple[jax.Array, jax.Array]:
    """An orthonormal basis for the columns, and `back` with basis = columns @ back.

    Past their rank, the basis is completed and `back` is zero. Derivatives are safe at any rank.
    """
    units = unit_near(jnp.abs(columns).max(0))
    basis, back = _spanning(columns / units)
    return basis, back / units[:, None]


@jax.custom_jvp
def _spanning(columns: jax.Array) -> tuple[jax.Array, jax.Array]:
    U, s, V = tall_svd(columns)
    return U, V * _reciprocal(jnp.where(is_resolved(s, data=True), s, 0))


@_spanning.defjvp
@standard_promotion()
def _spanning_jvp(primals: Any, tangents: Any) -> Any:
    # The basis follows its span without turning inside it, so equal lengths cost no accuracy.
    basis, back = _spanning(*primals)
    moved = dot(tangents[0], back)
    return (basis, back), (_outside(basis, moved), -dot(back, transposed_dot(basis, moved)))


@jax.custom_jvp
def with_derivatives(view: LinearOperator, found: Triplets) -> Triplets:
    """`found`, the constant leading triplets of `view`, as a differentiable function of `view`."""
    return found


@with_derivatives.defjvp
@standard_promotion()
def _triplets_jvp(primals: Any, tangents: Any) -> tuple[Triplets, Triplets]:
    view, moved = primals[0], tangents[0]
    U, values, V = with_derivatives(*primals)
    values = _untied(values)
    live = is_resolved(values)
    s, inverse = jnp.where(live, values, 0), _reciprocal(jnp.where(live, values, 0))

    def products(view: LinearOperator) -> tuple[jax.Array, jax.Array]:
        return view.times(V), view.transposed_times(U)

    right, left = jax.jvp(products, (view,), (moved,))[1]
    core = transposed_dot(U, right)
    common = (core + core.T) / 2 * _reciprocal(s - s[:, None])
    opposed = (core - core.T) / 2 * _reciprocal(s + s[:, None])

    # The parts of the motion that leave the spans of U and V.
    dU, dV = _outside(U, right) * inverse, _outside(V, left) * inverse
    if len(s) < min(view.shape):
        # A product in blocks can be transposed only in its linearised form.
        times = jax.linearize(view.times, V)[1]
        transposed_times = jax.linearize(view.transposed_times, U)[1]

        def pull(y: jax.Array) -> jax.Array:
            return _outside(V, transposed_times(y)) * inverse

        def push(x: jax.Array) -> jax.Array:
            return _outside(U, times(_outside(V, x))) * inverse

        dV = solve_symmetric(lambda x: x - pull(push(x)), dV + pull(dU))
        dU += push(dV)
    ds = jnp.where(live, jnp.diagonal(core), 0)
    motion = Triplets(dU + dot(U, common + opposed), ds, dV + dot(V, common - opposed))
    return Triplets(U, values, V), motion


def _untied(s: jax.Array) -> jax.Array:
    """Equal values, moved apart by a relative √eps/2. The others stay as they are.

    At a tie, no motion of U, s and V reproduces a symmetric change to the tied block. Beside the
    tie one does, and `(U * s) @ V.T` and `V @ V.T` get their true derivatives.
    """
    gap = jnp.finfo(s.dtype).eps ** 0.5 / 2
    tilted = lax.stop_gradient(s) * (1 + gap) ** jnp.arange(len(s), dtype=s.dtype)
    level = (lax.cummin(tilted) + lax.cummax(tilted, reverse=True)) / 2
    return jnp.where(level == tilted, s, s * level * _reciprocal(tilted))


def _reciprocal(x: jax.Array) -> jax.Array:
    return jnp.where(x == 0, 0, 1 / jnp.where(x == 0, 1, x))


def _outside(basis: jax.Array, x: jax.Array) -> jax.Array:
    return x - dot(basis, transposed_dot(basis, x))
