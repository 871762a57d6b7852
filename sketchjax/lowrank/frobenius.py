"""The three algorithms behind `svd`: one pass, two passes, and iteration to a tolerance."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from sketchjax.linalg.dense import Dense, dot, transposed_dot
from sketchjax.lowrank import power
from sketchjax.lowrank.failure import gated
from sketchjax.lowrank.tall import orthonormal_by_gram
from sketchjax.lowrank.triplets import Triplets, small_svd, with_derivatives
from sketchjax.lowrank.view import View, unit_near
from sketchjax.sketches import Sketch, SparseSign
from sketchjax.tracing import when

_COLLISION_RISK = 1e-4


class Outcome(NamedTuple):
    triplets: Triplets
    finite: jax.Array
    converged: jax.Array
    passes: jax.Array


def default_sketch(key: jax.Array, m: int, n: int, rank: int) -> Sketch | None:
    """A stack of CountSketches, just deep enough that heavy rows do not collide in all of them."""
    copies = next((c for c in range(2, 8) if rank**2 * (c / (2 * m)) ** c < _COLLISION_RISK), 8)
    return SparseSign(key, m, n, copies) if m < n else None


def _normalised(view: View, sketch: Sketch | None) -> tuple[View, jax.Array, jax.Array]:
    """The view in units where squares neither overflow nor underflow, and its sketch."""
    sketched = view.sketched(sketch)
    finite = jnp.isfinite(sketched).all()
    sketched = jnp.where(finite, sketched, 0)
    unit = unit_near(jnp.abs(sketched).max())
    return dataclasses.replace(view, unit=unit), sketched / unit, finite


def _left_vectors(Y: jax.Array, gram: jax.Array, mix: jax.Array) -> jax.Array:
    """Y @ mix, with orthonormal columns even past the rank of Y."""
    lengths = (mix * dot(gram, mix)).sum(0)
    short = lengths < 0.99

    return when(short.any(), lambda U: orthonormal_by_gram(U * ~short), dot(Y, mix))


def _graded_svd(Y: jax.Array, rank: int) -> Triplets:
    """The leading triplets of a tall matrix with nearly orthogonal columns."""
    fixed = lax.stop_gradient(Y)
    gram = transposed_dot(fixed, fixed)
    mix, s, V = power.power_step(gram, gram)
    U = _left_vectors(fixed, gram, mix[:, :rank])
    return with_derivatives(View(Dense(Y)), Triplets(U, s[:rank], V[:, :rank]))


def two_pass(view: View, rank: int, sketch: Sketch | None) -> Outcome:
    """Sarlós: the best rank-k approximation inside the row space of S @ A."""
    view, sketched, finite = _normalised(view, sketch)
    basis = small_svd(sketched).V
    Y = view.times(basis)
    finite &= jnp.isfinite(Y.sum())
    U, s, turn = _graded_svd(jnp.where(finite, Y, 0), rank)
    return Outcome(Triplets(U, s * view.unit, dot(basis, turn)), finite, finite, jnp.int32(2))


def one_pass(key: jax.Array, view: View, rank: int, sketch: Sketch | None) -> Outcome:
    """Clarkson and Woodruff: X @ SA for the rank-k X that minimises ‖X @ SAR − AR‖."""
    n, d = view.shape
    view, sketched, finite = _normalised(view, sketch)
    # A core that is nearly square would have tiny singular values to invert.
    right = default_sketch(key, 4 * len(sketched), d, rank)
    core = small_svd(sketched if right is None else sketched @ right.T)
    if right is None:
        Y = view.times(core.V)
    elif view.matrix.values.size <= n * right.shape[0]:
        # A has fewer entries than a dense AR would have.
        Y = view.times(right.T @ core.V)
    else:
        Y = dot(view.T.sketched(right).T, core.V)
    finite &= jnp.isfinite(Y.sum())
    U, s, turn = _graded_svd(jnp.where(finite, Y, 0), rank)
    live = core.s > 4 * jnp.finfo(view.dtype).eps * core.s[0]
    inverse = jnp.where(live, 1 / jnp.where(live, core.s, 1), 0)
    rows = transposed_dot(dot(core.U * inverse, turn * s), sketched)
    last = small_svd(rows)
    return Outcome(
        Triplets(dot(U, last.U), last.s * view.unit, last.V), finite, finite, jnp.int32(1)
    )


class _State(NamedTuple):
    basis: jax.Array
    Y: jax.Array
    gram: jax.Array
    step: power.Step
    passes: jax.Array
    done: jax.Array


def iterate(
    key: jax.Array,
    view: View,
    rank: int,
    width: int,
    sketch: Sketch | None,
    known: jax.Array | None,
    tol: jax.Array | float,
    passes: tuple[int, int],
) -> Outcome:
    """Subspace iteration from the sketch's subspace, for a number of passes in the range given."""
    fixed, sketched, finite = _normalised(lax.stop_gradient(view), lax.stop_gradient(sketch))
    start = power.start_basis(key, sketched, width, known)

    def advance(state: _State) -> _State:
        basis = lax.cond(
            state.passes > 1, power.next_basis, lambda b, _: b, state.basis, state.step
        )
        Y = fixed.times(basis)
        gram = transposed_dot(Y, Y)
        step = power.power_step(gram, fixed.transposed_times(Y))
        done = power.within_tolerance(basis, step, rank, sketched, tol)
        return _State(basis, Y, gram, step, state.passes + 1, done)

    def unfinished(state: _State) -> jax.Array:
        wanted = (state.passes < passes[0]) | (~state.done & (state.passes < passes[1]))
        return wanted & finite & jnp.isfinite(state.step.s[0])

    square = jnp.zeros((width, width), view.dtype)
    Y = jnp.zeros((view.shape[0], width), view.dtype)
    blank = _State(start, Y, square, power.Step(square, square[0], start), jnp.int32(1), ~finite)
    last = lax.while_loop(unfinished, advance, blank)
    finite &= jnp.isfinite(last.step.s[0] * fixed.unit)
    mix, s, V = (jnp.where(finite, part[..., :rank], 0) for part in last.step)
    U = jnp.where(finite, _left_vectors(last.Y, last.gram, mix), 0)
    view = dataclasses.replace(gated(finite, view), unit=fixed.unit)
    U, s, V = with_derivatives(view, Triplets(U, s, V))
    return Outcome(Triplets(U, s * fixed.unit, V), finite, last.done, last.passes)
