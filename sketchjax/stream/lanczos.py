"""Block Lanczos on a stream, with one pass for each step."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from sketchjax.arguments.data import Matrix
from sketchjax.core.products import dot, transposed_dot
from sketchjax.lowrank.centered import CenteredMatrix, unit_near
from sketchjax.lowrank.svd import lanczos
from sketchjax.operators.dense import Dense
from sketchjax.stream.rows import DOUBLE, Rows, count, to_device
from sketchjax.stream.source import Source

# Up to this many columns, the whole Gram matrix costs less than a second pass.
_NARROW = 256


class _Sums(NamedTuple):
    """Over the rows of B = (A − origin)/unit, with Y = B @ basis."""

    gram: jax.Array  # YᵀY
    product: jax.Array  # BᵀY
    columns: jax.Array  # the column sums of B


def iterate(
    key: jax.Array,
    source: Source,
    rank: int,
    center: bool,
    known: np.ndarray | None,
    tol: Any,
    passes: int | None,
) -> tuple[np.ndarray, np.ndarray, np.ndarray, bool]:
    """s, V, the centre, and whether the tolerance was met."""
    # Reading costs more than multiplying, so the block is wider than in memory.
    d, width = source.width, 4 * rank + 10
    whole = d <= max(_NARROW, width)
    goal = lanczos.DEFAULT_TOL if tol is None else tol
    state = _start(key, d, rank, d if whole else width, DOUBLE, known)
    if whole:
        state, goal = state._replace(block=np.eye(d)), lanczos.direct_tol(goal, source.dtype)
    reader = _Reader(source, center)
    sums = reader.add_up(None if whole else state.block)
    if rank > source.row_count:
        raise ValueError(f"rank must be at most the {source.row_count} rows, got {rank}")
    if center:
        sums, shift = _about_the_mean(sums, state.block, source.row_count)
        reader.origin = reader.origin + reader.unit * np.asarray(shift)
    while True:
        state = _advance(state, sums.gram, sums.product, np.float64(goal))
        s, done = np.asarray(state.s), bool(state.done)
        failed = not np.isfinite(s[0]) or source.faults.any()
        enough = done and (whole or passes is None or tol is not None)
        if failed or enough or source.passes >= (passes or lanczos.MAX_PASSES):
            return s * reader.unit, np.asarray(state.V), reader.origin, done
        sums = reader.add_up(state.block)


_start, _advance = jax.jit(lanczos.start, static_argnums=(1, 2, 3, 4)), jax.jit(lanczos.advance)


class _Reader:
    """Passes over B = (A − origin)/unit, with the origin at the mean of the first rows."""

    def __init__(self, source: Source, center: bool) -> None:
        self._source, self._center = source, center
        self.origin, self.unit = np.zeros(source.width), 0.0

    def add_up(self, basis: Any) -> _Sums:
        """One pass. A `basis` of None is the identity."""
        source, total = self._source, None
        basis = jax.device_put(basis)
        for number, chunk in enumerate(source.chunks()):
            shrink = self._adapt(chunk, number) if source.passes == 1 else 1.0
            (matrix,) = to_device(chunk, source.length)
            origin: Any = self.origin if self._center else None
            view = CenteredMatrix(matrix, origin, self.unit)
            terms = _terms(view, count(chunk), basis)
            # Waiting keeps chunks from piling up in JAX's queue.
            total = jax.block_until_ready(terms if total is None else _joined(total, shrink, terms))
        assert total is not None
        return total

    def _adapt(self, chunk: Rows, number: int) -> float:
        """Grow the unit so that no square overflows. Returns the factor on earlier rows."""
        if number == 0 and self._center:
            self.origin = np.ravel(chunk["A"].astype(DOUBLE, copy=False).mean(0))
        values = chunk["A"].data if self._source.sparse else chunk["A"]
        size = max(float(values.max(initial=0)), -float(values.min(initial=0)), 1e-300)
        old, self.unit = self.unit, max(self.unit, float(_unit_near(size)))
        return old / self.unit


_unit_near = jax.jit(unit_near)


@jax.jit
def _terms(view: CenteredMatrix, length: int, basis: Any) -> _Sums:
    matrix: Matrix = view.matrix
    ones = (jnp.arange(matrix.shape[0]) < length).astype(DOUBLE)[:, None]
    if isinstance(matrix, Dense):
        # Subtracting first cancels no digits under a large offset.
        rows = matrix.values if view.center is None else (matrix.values - view.center) * ones
        view = CenteredMatrix(Dense(rows), None, view.unit)
    view = view.prepared()
    Y = (view.sketched(None) if basis is None else view.times(basis)) * ones
    both = view.transposed_times(jnp.concatenate([Y, ones], 1))
    # Centred after the product, BᵀY is too rough to serve as a Gram matrix.
    same = basis is None and view.center is None
    return _Sums(both[:, :-1] if same else transposed_dot(Y, Y), both[:, :-1], both[:, -1])


@jax.jit
def _joined(total: _Sums, shrink: float, terms: _Sums) -> _Sums:
    parts = zip(total, (2, 2, 1), terms, strict=True)
    return _Sums(*(old * shrink**power + new for old, power, new in parts))


@jax.jit
def _about_the_mean(sums: _Sums, basis: jax.Array, count: int) -> tuple[_Sums, jax.Array]:
    """The sums of the centred rows, and the mean row."""
    mean = sums.columns / count
    along = dot(mean, basis)
    # The margin keeps the difference positive where it is all rounding errors.
    margin = len(along) * np.finfo(DOUBLE).eps * jnp.diag(along**2)
    gram = sums.gram - count * (jnp.outer(along, along) - margin)
    return _Sums(gram, sums.product - count * jnp.outer(mean, along), 0 * mean), mean
