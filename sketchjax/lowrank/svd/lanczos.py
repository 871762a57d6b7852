"""Block Lanczos on AᵀA with thick restarts, for the leading singular values. Nothing has length n.

A step takes a d×width `block` and needs two sums over any split of the rows: Y.T @ Y and A.T @ Y,
for Y = A @ block. So the same steps serve a matrix in memory and a stream. After each one,

    AᵀA @ ritz = ritz * energies + block @ coupling,

where `ritz` and the next `block` are orthonormal together.

The small eigenproblems are solved through factors, so singular values are resolved down to
rounding errors of the largest. That needs a graded basis, in which few columns have long images.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
import scipy.special
from jax import lax

from sketchjax.core.hashing import gaussian
from sketchjax.core.products import dot, transposed_dot
from sketchjax.core.tracing import when
from sketchjax.linalg.orthonormal import after_factorising, graded_svd, orthonormal, tall_svd

T = TypeVar("T")

DEFAULT_TOL = 5e-3
MAX_PASSES = 300

# The chance that the random start is so nearly orthogonal to a singular vector as to hide it.
_RISK = 1e-6
# The values are tested in at most this many groups, which bounds the cost of the test.
_GROUPS = 8
# Ritz values overstate the gap below them.
_SAFETY = 2
# Shorter cycles lose Lanczos' advantage over power steps. Longer ones cost memory and a larger SVD.
_BLOCKS, _FEWEST_COLUMNS = 4, 64
# Singular values are not resolved more finely than this many roundings of the largest.
_ROUNDINGS = 4
# Each regrading resolves about half of the digits.
_MAX_REGRADINGS = 4
# Two rounds of Gram-Schmidt are enough, unless a block holds only rounding errors.
_MAX_ROUNDS = 5


class State(NamedTuple):
    """`s` and `V` are the answer so far, and `block` is what to multiply next."""

    s: jax.Array
    V: jax.Array
    done: jax.Array
    steps: jax.Array
    block: jax.Array
    ritz: jax.Array  # zero past the first `filled` columns
    energies: jax.Array
    coupling: jax.Array
    filled: jax.Array
    noise: jax.Array  # standard normal
    probes: jax.Array  # the coordinates of the random start in [ritz, block]
    lengths: jax.Array  # the longest images of any columns since the start
    regradings: jax.Array


def block_width(rank: int, shape: tuple[int, ...]) -> int:
    """The rank plus spare columns, in whole vector registers, or all d where that is as cheap."""
    width, (n, d) = -(-(rank + max(6, rank // 4)) // 8) * 8, shape
    return d if d <= 2 * width or (d <= _FEWEST_COLUMNS and n * d <= 1 << 15) else width


def direct_tol(tol: Any, dtype: Any) -> jax.Array:
    """The `tol` for a block of all d columns: half of the digits rarely cost it a second step."""
    return jnp.minimum(tol, float(jnp.finfo(dtype).eps) ** 0.5)


def start(key: jax.Array, d: int, rank: int, width: int, dtype: Any, known: Any = None) -> State:
    """The state before any step. The first block is random, but spans the columns of `known`."""
    kept = 0 if width == d else min((max(_BLOCKS, _FEWEST_COLUMNS // width) - 1) * width, d)
    noise = gaussian(key, d, width, dtype) * width**0.5
    columns = noise
    if known is not None:
        # A trace of the noise remains, so that no vector can hide from these columns either.
        weight = (d / jnp.finfo(dtype).eps) ** 0.5
        columns = noise.at[:, : known.shape[1]].add(weight * orthonormal(known[:, :width]))
    block, probes = _first_block(columns, kept)
    zero, s, energies = jnp.int32(0), jnp.zeros(rank, dtype), jnp.zeros(kept, dtype)
    ritz, coupling = jnp.zeros((d, kept), dtype), jnp.zeros((width, kept), dtype)
    return State(
        s, block[:, :rank], jnp.asarray(False), zero, block, ritz, energies, coupling, zero,
        noise, probes, s, zero,
    )  # fmt: skip


def iterate(
    products: Callable[[jax.Array, T], tuple[jax.Array, jax.Array, T]],
    state: State,
    carry: T,
    tol: jax.Array | float = DEFAULT_TOL,
    steps: tuple[int, int] = (1, MAX_PASSES),
) -> tuple[State, T]:
    """Take a number of `steps` in the range given. `products(block, carry)` gives the two sums."""

    def step(both: tuple[State, T]) -> tuple[State, T]:
        gram, product, carry = products(both[0].block, both[1])
        return advance(both[0], gram, product, tol), carry

    def unfinished(both: tuple[State, T]) -> jax.Array:
        state = both[0]
        wanted = (state.steps < steps[0]) | (~state.done & (state.steps < steps[1]))
        return wanted & jnp.isfinite(state.s[0])

    return lax.while_loop(unfinished, step, (state, carry))


def advance(state: State, gram: jax.Array, product: jax.Array, tol: jax.Array | float) -> State:
    """One step, from gram = Y.T @ Y and product = A.T @ Y. `s` is NaN unless they are finite.

    It is `done` when each of `s` is within the share `tol` of A's singular value, or of rounding.
    """
    (d, width), rank, kept = state.block.shape, len(state.s), len(state.energies)
    eps = jnp.finfo(gram.dtype).eps
    tol = jnp.clip(tol, _ROUNDINGS * eps, 1)
    finite = jnp.isfinite(gram.sum() + product.sum())
    gram, product = jnp.where(finite, gram, 0), jnp.where(finite, product, 0)
    lengths = jnp.concatenate([state.lengths, jnp.sqrt(jnp.abs(jnp.diagonal(gram)))])
    lengths = lax.top_k(lengths, rank)[0]
    largest = jnp.maximum(lengths[0], state.s[0])
    floor = _ROUNDINGS * eps * jnp.where(largest > 0, largest, 1)
    precise = _ROUNDINGS**2 * floor > tol * lengths[-1]

    filled = jnp.minimum(state.filled + width, d)
    energies, eigenvectors = _ritz_pairs(state, gram, lengths[-1] + floor, precise)
    live = jnp.arange(kept + width) < filled
    energies, eigenvectors = energies * live, eigenvectors * live
    basis = jnp.hstack([state.ritz, state.block])
    ritz, values = dot(basis, eigenvectors), _root(energies[:rank])
    after = state._replace(s=values, V=ritz[:, :rank], done=jnp.asarray(True), lengths=lengths)
    if width < d:
        block = _extension(basis, after_factorising(energies, product), d - filled)
        residual = product - dot(basis, transposed_dot(basis, product))
        coupling = dot(transposed_dot(block, residual), eigenvectors[kept:])
        # Nyström's approximation of AᵀA gains half a step. A shift above the errors steadies it.
        shift = floor * (_ROUNDINGS * lengths[-1] + floor)
        top = jnp.sqrt(jnp.maximum(energies[:width], 0) + shift)
        mix, s, _ = graded_svd(jnp.vstack([jnp.diag(top), coupling[:, :width] / top]), precise)
        s = jnp.maximum(_root(s[:rank] ** 2 - shift), values)
        V = dot(jnp.hstack([ritz[:, :width], block]), mix[:, :rank])

        bounds, probes = (s * (1 + tol)) ** 2 + floor**2, transposed_dot(eigenvectors, state.probes)
        relative = energies / bounds[-1], coupling / bounds[-1]
        probes = after_factorising(s, probes)
        done = _are_upper_bounds(bounds / bounds[-1], *relative, probes, state.filled > 0)
        # A full basis restarts from its leading vectors. In the test for hidden values, the next
        # block stands in for the others.
        filled = jnp.where(filled > kept, width, filled)
        stays = jnp.arange(kept + width) < filled
        folded = dot(relative[1] * jnp.where(stays, 0, 1 / (1 - relative[0])), probes)
        after = after._replace(
            s=s,
            V=V,
            done=done,
            block=block,
            ritz=(ritz * stays)[:, :kept],
            energies=(energies * stays)[:kept],
            coupling=(coupling * stays)[:, :kept],
            filled=filled,
            probes=jnp.vstack([(probes * stays[:, None])[:kept], folded]),
        )
    ungraded = _is_ungraded(lengths, values, after.s[0], tol)
    after = when(ungraded & (state.regradings < _MAX_REGRADINGS), _regraded, after)
    s = jnp.where(finite, after.s * (largest > 0), jnp.nan)
    return after._replace(s=s, steps=state.steps + 1)


def _root(energies: jax.Array) -> jax.Array:
    return jnp.sqrt(jnp.maximum(energies, 0))


def _ritz_pairs(
    state: State, gram: jax.Array, lift: jax.Array, precise: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """The eigenvalues and eigenvectors of AᵀA on [ritz, block], with the unfilled columns last.

    They come from a Cholesky factor, which keeps the digits of small values. Adding lift² to AᵀA
    makes that stable where A is singular, and sets the real columns apart from the unfilled ones.
    """
    width, kept = state.coupling.shape
    roots = jnp.sqrt(jnp.maximum(state.energies + lift**2, lift**2 / 2))
    border = state.coupling / roots
    lengths = jnp.sqrt(jnp.abs(jnp.diagonal(gram)) + (border**2).sum(1) + lift**2)
    schur = gram + lift**2 * jnp.eye(width, dtype=gram.dtype) - dot(border, border.T)
    _, spread, axes = tall_svd(schur / lengths / lengths[:, None])
    present = jnp.arange(width) < len(state.block) - state.filled
    corner = (axes * jnp.sqrt(spread)).T * (lengths * present)
    known = jnp.diag(roots * (jnp.arange(kept) < state.filled))
    factor = jnp.block([[known, border.T], [jnp.zeros_like(border), corner]])
    _, roots, eigenvectors = graded_svd(factor, precise)
    return (roots - lift) * (roots + lift), eigenvectors


def _extension(basis: jax.Array, columns: jax.Array, room: jax.Array) -> jax.Array:
    """Orthonormal columns outside `basis` that span the rest of `columns`. At most `room` fit."""
    present = jnp.arange(columns.shape[1]) < room

    def improve(state: tuple) -> tuple:
        columns, _, rounds = state
        inside = transposed_dot(basis, columns)
        far = (rounds == 0) | ((inside**2).sum() > 0.5)
        return orthonormal(columns - dot(basis, inside)) * present, far, rounds + 1

    first = columns, jnp.asarray(True), jnp.int32(0)
    return lax.while_loop(lambda s: s[1] & (s[2] < _MAX_ROUNDS), improve, first)[0]


def _first_block(columns: jax.Array, kept: int) -> tuple[jax.Array, jax.Array]:
    """An orthonormal basis for the start, and `State.probes`."""
    block = orthonormal(columns)
    return block, jnp.pad(transposed_dot(block, columns), ((kept, 0), (0, 0)))


def _is_ungraded(lengths: jax.Array, values: jax.Array, top: jax.Array, tol: Any) -> jax.Array:
    """Whether a small value is the difference of long images, whose rounding errors spoil it."""
    rounding = _ROUNDINGS * jnp.finfo(values.dtype).eps * top
    spoilt = rounding * lengths > tol * values**2
    return (spoilt & (lengths > _ROUNDINGS * (values + rounding))).any()


def _regraded(state: State) -> State:
    """A fresh start from V. The other columns are orthogonal to it, so their images are short."""
    d, rank = state.V.shape
    # V has grown from the noise, and sees the leading vectors at least as well as noise does.
    columns = state.noise.at[:, :rank].set(state.V * d**0.5)
    block, probes = _first_block(columns, len(state.energies))
    names = "done", "ritz", "energies", "coupling", "filled", "lengths"
    empty = {name: jnp.zeros_like(getattr(state, name)) for name in names}
    return state._replace(block=block, probes=probes, regradings=state.regradings + 1, **empty)


def _are_upper_bounds(
    bounds: jax.Array, energies: jax.Array, coupling: jax.Array, probes: jax.Array, grown: Any
) -> jax.Array:
    """Whether the leading eigenvalues of AᵀA are at most `bounds`, of which the last is 1.

    Small residuals show that some eigenvalues lie near the Ritz values `energies`, but not that
    none lies above them. For any eigenvector u with an eigenvalue λ, the Lanczos relation gives

        u @ start = (u @ block) @ (coupling / (λ − energies)) @ probes,

    whose left side is standard normal. Take the mixes of the start that the first p Ritz vectors do
    not see. On them the right side has no poles above `energies[p]`. If it is tiny at some level
    there, then at most p eigenvalues exceed that level, unless the start was very unlucky.

    That settles a group of values directly, however flat the spectrum. Where the spectrum falls,
    Temple's estimate residual²/gap settles it sooner, once no value hides above the last bound.
    The Ritz values show the gap only when the basis has `grown` beyond its first block.
    """
    rank, width, size = len(bounds), len(coupling), len(energies)
    edges = np.unique(np.linspace(0, rank, _GROUPS + 1).round().astype(int))
    last, beyond = edges[1:] - 1, rank + (width - rank) // 3
    splits, levels = np.append(edges[:-1], beyond), bounds[np.append(last, rank - 1)]
    rest = np.arange(size) >= splits[:, None]
    resolvent = jnp.where(rest, 1 / (levels[:, None] - energies), 0)
    mixes = dot(probes, orthonormal(probes[:width].T))
    seen = dot(coupling * resolvent[:, None], mixes) * rest[:, None, :width]
    slack = lax.rsqrt(bounds - energies[:rank])
    residuals = (coupling[:, :rank] * slack) * (np.arange(rank) <= last[:, None, None])
    seen, residuals = _squared_norm(seen), _squared_norm(residuals)
    unlucky = 2 * scipy.special.gammaincinv((width - splits) / 2, _RISK)  # a quantile of χ²
    counted = seen < unlucky.astype(seen.dtype)
    estimated = grown & counted[-1] & (_SAFETY * residuals < energies[last] - energies[beyond])
    return (counted[:-1] | estimated).all()


def _squared_norm(matrices: jax.Array) -> jax.Array:
    """Upper bounds on squared spectral norms: the Schatten 8-norms, which need no factorisation."""
    size = (matrices**2).sum((1, 2))
    gram = dot(matrices.mT, matrices) / jnp.where(size > 0, size, 1)[:, None, None]
    return size * (dot(gram, gram) ** 2).sum((1, 2)) ** 0.25
