"""The three algorithms behind `svd`: one pass, two passes, and iteration to a tolerance."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from sketchjax.core.hashing import gaussian
from sketchjax.core.products import dot, gram_of, transposed_dot
from sketchjax.core.tracing import when
from sketchjax.linalg.cholesky import by_elimination
from sketchjax.linalg.orthonormal import graded_svd, orthonormal, orthonormal_by_gram
from sketchjax.linalg.rank import unit_near
from sketchjax.lowrank.svd import lanczos
from sketchjax.lowrank.triplets import Triplets, small_svd, with_derivatives
from sketchjax.operators.base import LinearOperator
from sketchjax.operators.dense import Dense
from sketchjax.sketches import Sketch, SparseSign
from sketchjax.status import gated

_COLLISION_RISK = 1e-4
# A sketch's vectors are only a start, so a few power steps find them well enough.
_STEPS_ON_SKETCH = 4
# U may be this many roundings from orthonormal before it is worth another pass over it.
_MAGNIFICATION = 32
# Inverting a rounding error of the core does little harm, and dropping a true value loses it.
_CORE_ROUNDINGS = 4


class Outcome(NamedTuple):
    triplets: Triplets
    finite: jax.Array
    converged: jax.Array
    passes: jax.Array


def default_sketch(key: jax.Array, m: int, n: int, rank: int) -> Sketch | None:
    """A stack of CountSketches, just deep enough that heavy rows do not collide in all of them."""
    copies = next((c for c in range(2, 8) if rank**2 * (c / (2 * m)) ** c < _COLLISION_RISK), 8)
    return SparseSign(key, m, n, copies) if m < n else None


def sketch_of(matrix: LinearOperator, sketch: Sketch | None) -> jax.Array:
    """No sketch stands for the identity, where that is as small."""
    return matrix.todense() if sketch is None else matrix.sketched(sketch)


def _normalised(
    view: LinearOperator, sketch: Sketch | None
) -> tuple[LinearOperator, jax.Array, jax.Array, jax.Array]:
    """The view in units where squares neither overflow nor underflow, that unit, and its sketch."""
    sketched = sketch_of(view, sketch)
    finite = jnp.isfinite(sketched).all()
    sketched = jnp.where(finite, sketched, 0)
    unit = unit_near(jnp.abs(sketched).max())
    return view.over(unit), unit, sketched / unit, finite


def _svd_by_gram(Y: jax.Array, rank: int) -> Triplets:
    """The constant leading triplets of a tall matrix with nearly orthogonal columns.

    Scaled to a unit diagonal, their Gram matrix loses no accuracy on small singular values.
    """
    Y = lax.stop_gradient(Y)
    gram, eps = gram_of(Y), float(jnp.finfo(Y.dtype).eps)
    lengths = jnp.sqrt(jnp.diagonal(gram))
    inverse = jnp.where(lengths > eps * lengths.max(), 1 / lengths, 0)
    # A column that nearly depends on the ones before it holds only rounding errors.
    floor = min(1e-3, eps ** (1 / 3))
    whiten = inverse[:, None] * by_elimination(gram * inverse * inverse[:, None], floor)
    V, s, rotation = graded_svd(dot(gram, whiten), lengths.min() < eps**0.25 * lengths.max())
    mix = dot(whiten, rotation[:, :rank])
    # Past the rank of Y, the columns of U come out short.
    short = (mix * dot(gram, mix)).sum(0) < 0.99
    # Where the columns of Y cancel, they magnify the Gram matrix's errors.
    rough = ((lengths[:, None] * mix) ** 2).sum(0) > _MAGNIFICATION
    U = when((short | rough).any(), lambda U: orthonormal_by_gram(U * ~short), dot(Y, mix))
    return Triplets(U, s[:rank], V[:, :rank])


def _moving_svd(Y: jax.Array, rank: int) -> Triplets:
    return with_derivatives(Dense(Y), _svd_by_gram(Y, rank))


def two_pass(view: LinearOperator, rank: int, sketch: Sketch | None) -> Outcome:
    """Sarlós: the best rank-k approximation inside the row space of S @ A."""
    view, unit, sketched, finite = _normalised(view, sketch)
    basis = small_svd(sketched).V
    Y = view.times(basis)
    finite &= jnp.isfinite(Y.sum())
    U, s, rotation = _moving_svd(jnp.where(finite, Y, 0), rank)
    return Outcome(Triplets(U, s * unit, dot(basis, rotation)), finite, finite, jnp.int32(2))


def one_pass(key: jax.Array, view: LinearOperator, rank: int, sketch: Sketch | None) -> Outcome:
    """Clarkson and Woodruff: X @ SA for the rank-k X that minimises ‖X @ SAR − AR‖."""
    n, d = view.shape
    view, unit, sketched, finite = _normalised(view, sketch)
    # A core that is nearly square would have tiny singular values to invert.
    right = default_sketch(key, 4 * len(sketched), d, rank)
    core = small_svd(sketched if right is None else sketched @ right.T)
    if right is None:
        Y = view.times(core.V)
    elif view.stored <= n * right.shape[0]:
        # A has fewer entries than a dense AR would have.
        Y = view.times(right.T @ core.V)
    else:
        Y = dot(view.T.sketched(right).T, core.V)
    finite &= jnp.isfinite(Y.sum())
    U, s, rotation = _moving_svd(jnp.where(finite, Y, 0), rank)
    live = core.s > _CORE_ROUNDINGS * jnp.finfo(view.dtype).eps * core.s[0]
    inverse = jnp.where(live, 1 / jnp.where(live, core.s, 1), 0)
    rows = transposed_dot(dot(core.U * inverse, rotation * s), sketched)
    last = small_svd(rows)
    return Outcome(Triplets(dot(U, last.U), last.s * unit, last.V), finite, finite, jnp.int32(1))


def _sketched_vectors(key: jax.Array, view: LinearOperator, rank: int, sketch: Sketch) -> jax.Array:
    """Roughly the leading right singular vectors of S @ A."""
    sketched = _normalised(view, sketch)[2]

    def power_step(_: int, basis: jax.Array) -> jax.Array:
        return orthonormal(transposed_dot(sketched, dot(sketched, basis)))

    noise = gaussian(key, view.shape[1], rank, view.dtype)
    return lax.fori_loop(0, _STEPS_ON_SKETCH, power_step, noise)


def _in_safe_units(
    view: LinearOperator, block: jax.Array, unit: jax.Array
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """`gram_products` of view/unit, and the unit. Zero means that it is still to be chosen.

    It is 1, unless squares then come near to overflow or underflow. That costs a second pass.
    """
    limit = 2.0 ** (jnp.finfo(view.dtype).maxexp // 4)

    def attempt(state: tuple) -> tuple:
        unit, settled = state[2], state[3] > 0
        *sums, size = view.over(unit).gram_products(block)
        safe = settled | ((size < limit) & (size > 1 / limit))
        return *sums, jnp.where(safe, unit, unit_near(size)), jnp.where(safe, 2, 1)

    gram = jnp.zeros((block.shape[1],) * 2, block.dtype)
    blank = gram, block, jnp.where(unit > 0, unit, 1), jnp.where(unit > 0, 1, 0)
    return lax.while_loop(lambda state: state[3] < 2, attempt, blank)[:3]


def leading_triplets(
    key: jax.Array,
    view: LinearOperator,
    rank: int,
    known: jax.Array | None = None,
    tol: jax.Array | float = lanczos.DEFAULT_TOL,
    steps: tuple[int, int] = (1, lanczos.MAX_PASSES - 1),
) -> tuple[Outcome, jax.Array]:
    """Constant triplets by block Lanczos, and the unit of their values. `known` guesses V."""
    view = lax.stop_gradient(view)
    # The factorisations run on the short side, unless the long one is spread over devices.
    flip = view.shape[0] < view.shape[1] and not view.sharded
    if flip:
        view, known = view.T, None if known is None else view.times(known)
    d, width = view.shape[1], lanczos.block_width(rank, view.shape)

    if width == d:
        tol = lanczos.direct_tol(tol, view.dtype)
    state = lanczos.start(key, d, rank, width, view.dtype, known)
    products = functools.partial(_in_safe_units, view)
    state, unit = lanczos.iterate(products, state, jnp.zeros((), view.dtype), tol, steps)
    # One Newton-Schulz step removes the rounding errors that many restarts have left.
    basis = 1.5 * state.V - dot(state.V, transposed_dot(state.V, state.V)) / 2
    Y = view.over(unit).times(basis)
    finite = jnp.isfinite(state.s[0] * unit)
    U, s, rotation = _svd_by_gram(jnp.where(finite, Y, 0), rank)
    finite &= jnp.isfinite(s[0] * unit)
    V = dot(basis, rotation)
    found = Triplets(V, s, U) if flip else Triplets(U, s, V)
    return Outcome(found, finite, state.done, state.steps + 1), unit


def iterate(
    key: jax.Array,
    view: LinearOperator,
    rank: int,
    sketch: Sketch | None,
    known: jax.Array | None,
    tol: jax.Array | float,
    passes: tuple[int, int],
) -> Outcome:
    """Block Lanczos from `known`, or else from the sketch, for a number of passes in a range."""
    start_key, key = jax.random.split(key)
    sketching = sketch is not None and known is None
    if sketch is not None and sketching:
        fixed, sketch = lax.stop_gradient((view, sketch))
        width = min(lanczos.block_width(rank, view.shape), *view.shape, sketch.shape[0])
        known = _sketched_vectors(start_key, fixed, width, sketch)
    # One pass at the end finds U.
    fewest, most = (max(count - 1 - sketching, 1) for count in passes)
    found, unit = leading_triplets(key, view, rank, known, tol, (fewest, most))
    view = gated(found.finite, view).over(unit)
    U, s, V = with_derivatives(view, found.triplets)
    return found._replace(triplets=Triplets(U, s * unit, V), passes=found.passes + sketching)
