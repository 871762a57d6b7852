"""The first pass: a sample by weight and leverage that keeps every direction of the rows."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from sketchjax.arguments.data import Matrix, as_size
from sketchjax.core.products import dot
from sketchjax.core.tracing import pytree, static
from sketchjax.linalg.whitening import Whitening, inverse_root, whiten
from sketchjax.operators.design import Design
from sketchjax.regression.arguments import MAX_FACTOR_WIDTH
from sketchjax.regression.optimality import hides_rank
from sketchjax.stream.reservoir import Reservoir, for_the_stream
from sketchjax.stream.rows import DOUBLE, Rows, count, join, to_device
from sketchjax.stream.source import Source

MAX_TARGETS = 256
MAX_DENSE_WIDTH = 1024
_USUAL_SIZE = 1 << 16
_PROBES = 16
# A row that leaves the span of the earlier ones must be kept, whatever its units.
_NEW_DIRECTION = 1e7
_NEW_COLUMN = 1e30


@pytree
class Frame:
    """The standardised columns that all chunks share. `probes` estimate leverage."""

    white: Whitening
    probes: jax.Array
    intercept: bool = static()

    def design(self, matrix: Matrix) -> Design:
        raw = matrix.design(intercept=self.intercept)
        return raw.replace(shift=self.white.shift, gain=self.white.gain)

    def leverage(self, matrix: Matrix) -> jax.Array:
        """One plus each row's leverage over the mean."""
        return 1 + jnp.minimum(self.design(matrix).squared_norms(self.probes)[:, 0], 1e100)


class Pilot(NamedTuple):
    """A sample of at most `size` rows, or with no `frame` all the rows."""

    rows: Rows
    size: int
    frame: Frame | None
    total: np.ndarray  # each target's weight
    present: np.ndarray  # each target's rows of positive weight
    spread: np.ndarray  # each column's root mean square, about its mean if there is an intercept
    uneven: bool = False  # a few rows hide a direction that the others determine

    @property
    def observations(self) -> np.ndarray:
        """How many observations the weights stand for, as in memory."""
        return np.maximum(self.total, self.present)


def sample_size(source: Source, intercept: bool, wanted: Any, refine: bool) -> int:
    """Each pass shrinks the error by about √(unknowns/size)."""
    unknowns, targets = source.width + intercept, len(source.faults)
    limit = MAX_FACTOR_WIDTH if source.sparse else MAX_DENSE_WIDTH
    if source.width > limit:
        kind = "sparse" if source.sparse else "dense"
        raise ValueError(f"{kind} blocks may have at most {limit} columns, got {source.width}")
    if unknowns == 0:
        raise ValueError("A has no columns and intercept=False, so there is nothing to fit")
    if targets > MAX_TARGETS:
        each = f", counted once for each of {source.copies} losses" * (source.copies > 1)
        raise ValueError(
            f"b may have at most {MAX_TARGETS} columns in a stream{each}; got {targets}"
        )
    least = max(64 * unknowns, 256 * targets, 4096)
    if wanted is None:
        return max(_USUAL_SIZE, least, 256 * unknowns * source.sparse)
    wanted = as_size(wanted, "sketch_size", 1 if refine else 4 * unknowns)
    return max(wanted, least) if refine else wanted


def first_pass(rng: np.random.Generator, source: Source, intercept: bool, size: int) -> Pilot:
    """Leverage is measured against the sample so far, so a late, rare feature stands out."""
    total, present = np.zeros((2, len(source.faults)))
    capacity, frame, shares = 2 * size + source.length, None, np.ones_like(total)

    def importance(rows: Rows, matrix: Matrix) -> np.ndarray:
        return (rows["w"] * shares).sum(1) * np.asarray(_leverage(frame, matrix))[: count(rows)]

    def whitened(rows: Rows, dtype: np.dtype) -> tuple[Whitening, Matrix, np.ndarray, Any]:
        mixed = (rows["w"] * shares).sum(1) * (size / len(shares))
        matrix, weights = to_device(rows | {"w": mixed}, capacity, "w", dtype=dtype)
        matrix = jax.device_put(matrix)
        return (
            whiten_sample(matrix, weights, intercept),
            matrix,
            _mix(rng, source.width + intercept),
            weights,
        )

    def rescore(parts: list[Rows]) -> np.ndarray:
        nonlocal frame, shares
        shares = 1 / np.where(total > 0, total, 1e-100)
        rows = join(parts, capacity)
        white, matrix, mix, _ = whitened(for_the_stream(rows), DOUBLE)
        frame = _alert_frame(white, matrix, mix, intercept)
        return importance(rows, matrix)

    reservoir = Reservoir(rng, size, rescore)
    origin, moments = None, np.zeros((2, source.width))
    for chunk in source.chunks():
        if origin is None:
            centred = intercept and not source.sparse
            origin = chunk["A"][0].astype(DOUBLE) if centred else np.zeros(source.width)
        total += chunk["w"].sum(0)
        present += (chunk["w"] > 0).sum(0)
        matrix, w = to_device(chunk, source.length, "w")
        moments += np.asarray(_column_moments(matrix, w, origin))
        reservoir.offer(
            chunk, np.ones(count(chunk)) if frame is None else importance(chunk, matrix)
        )
    mean, square = moments / np.where(total.any(), total.sum(), 1)
    spread = np.sqrt(np.maximum(square - intercept * mean**2, 0))
    if reservoir.complete:
        return Pilot(reservoir.held() if total.any() else {}, size, None, total, present, spread)
    rows = reservoir.sample()
    shares = 1 / np.where(total > 0, total, 1)
    targets = np.where(rows["w"] > 0, rows["b"], 0).sum(1)
    # The rank is judged in the data's own precision, as in memory, unless huge rows hide it there.
    for single in dict.fromkeys([source.dtype != DOUBLE, False]):
        white, matrix, mix, weights = whitened(rows, source.dtype if single else DOUBLE)
        b = np.pad(targets, (0, len(weights) - len(targets))).astype(weights.dtype)
        uneven = bool(_hides_rank(matrix, b, weights, white, intercept))
        if not uneven:
            break
    probes = jnp.asarray(np.asarray(white.basis) * np.asarray(white.kept) @ mix)
    return Pilot(rows, size, Frame(white, probes, intercept), total, present, spread, uneven)


def reweighted(rng: np.random.Generator, frame: Frame, matrix: Matrix, weights: Any) -> Frame:
    """`frame`, with leverage measured against these weighted rows."""
    return _reweighted(frame, matrix, weights, _mix(rng, len(frame.probes)))


@jax.jit
def _reweighted(frame: Frame, matrix: Matrix, weights: jax.Array, mix: jax.Array) -> Frame:
    basis = frame.white.basis * frame.white.kept
    gram = frame.design(matrix).gram(weights / weights.sum(), basis)
    probes = dot(basis, dot(inverse_root(gram + jnp.diag(~frame.white.kept)), mix))
    usable = jnp.isfinite(probes).all()
    return Frame(frame.white, jnp.where(usable, probes, frame.probes), frame.intercept)


def _mix(rng: np.random.Generator, k: int) -> np.ndarray:
    """A few columns that turn the squared norm of k numbers into their mean square, roughly."""
    mix = np.eye(k) if k <= _PROBES else rng.normal(size=(k, _PROBES)) / _PROBES**0.5
    return mix / k**0.5


_leverage = jax.jit(Frame.leverage)


@jax.jit
def _column_moments(matrix: Matrix, w: jax.Array, origin: jax.Array) -> jax.Array:
    design = matrix.design().replace(shift=origin)
    return jnp.stack([design.transposed_times(w.sum(1)), design.column_squares(w.sum(1))])


@functools.partial(jax.jit, static_argnums=2)
def whiten_sample(matrix: Matrix, weights: jax.Array, intercept: bool) -> Whitening:
    """Computed in the precision of `matrix`, and returned in float64."""
    white = whiten(matrix.design(intercept=intercept), weights, thorough=True)
    return jax.tree.map(lambda part: part if part.dtype == bool else part.astype(DOUBLE), white)


@functools.partial(jax.jit, static_argnums=4)
def _hides_rank(
    matrix: Matrix, b: jax.Array, weights: jax.Array, white: Whitening, intercept: bool
) -> jax.Array:
    """Before any fit, the targets stand in for the residuals."""
    white = jax.tree.map(
        lambda part: part if part.dtype == bool else part.astype(matrix.dtype), white
    )
    return hides_rank(matrix.design(intercept=intercept), weights, white, (b, b))


@functools.partial(jax.jit, static_argnums=3)
def _alert_frame(white: Whitening, matrix: Matrix, mix: jax.Array, intercept: bool) -> Frame:
    """A frame in which anything outside the span of `matrix` has a huge leverage."""
    unused = matrix.design().column_squares(jnp.ones(matrix.shape[0])) == 0
    probes = dot(white.basis * jnp.where(white.kept, 1, _NEW_DIRECTION), mix)
    return Frame(white._replace(gain=jnp.where(unused, _NEW_COLUMN, white.gain)), probes, intercept)
