"""Subspace iteration on a stream, with one pass for each power step."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from sketchjax.inputs import Matrix
from sketchjax.linalg.dense import Dense, dot, transposed_dot
from sketchjax.lowrank import power
from sketchjax.lowrank.svd import DEFAULT_TOL, MAX_PASSES
from sketchjax.lowrank.tall import orthonormal
from sketchjax.lowrank.view import View, unit_near
from sketchjax.sketches import SparseSign
from sketchjax.stream.reservoir import generator
from sketchjax.stream.rows import DOUBLE, Rows, count, to_device
from sketchjax.stream.source import Source

# Up to this many columns, the whole Gram matrix costs less than a second pass.
_NARROW = 256
# A float64 Gram matrix has eight digits of a singular value this far under the largest.
_RESOLVED = 1e-4


class _Sums(NamedTuple):
    """Over the rows of B = (A − origin)/unit, with Y = B @ basis. The last two are for one pass."""

    gram: jax.Array  # YᵀY
    pulled: jax.Array  # BᵀY
    columns: jax.Array  # the column sums of B
    sketched: Any = None  # S @ B
    sketched_ones: Any = None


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
    d, width = source.width, 4 * rank + 10
    whole = d <= max(_NARROW, width)
    basis: Any = None
    if not whole:
        basis = generator(key).normal(size=(d, width))
        basis = _orthonormal(basis if known is None else np.hstack([known, basis[:, rank:]]))
    reader = _Reader(source, center)
    sums = reader.add_up(basis, None if whole or passes == 1 else key, 4 * width)
    if rank > source.row_count:
        raise ValueError(f"rank must be at most the {source.row_count} rows, got {rank}")
    basis, step, sketched, shift = _first_step(basis, sums, source.row_count, center)
    reader.origin = reader.origin + reader.unit * np.asarray(shift)
    s = np.asarray(step.s)
    done = whole and (s[rank - 1] >= _RESOLVED * s[0] or source.dtype != DOUBLE)
    while source.passes < (passes or MAX_PASSES) and np.isfinite(s[0]) and not source.faults.any():
        if done and (whole or passes is None or tol is not None):
            break
        basis = basis if whole else _next_basis(basis, step)
        step = _power_step(*reader.add_up(basis)[:2])
        goal = DEFAULT_TOL if tol is None else tol
        done = whole or bool(_within_tolerance(basis, step, rank, sketched, goal))
    s, V = np.asarray(step.s)[:rank] * reader.unit, np.asarray(step.V)[:, :rank]
    return s, V, reader.origin, done


_next_basis, _power_step = jax.jit(power.next_basis), jax.jit(power.power_step)
_orthonormal = jax.jit(orthonormal)
_within_tolerance = jax.jit(power.within_tolerance, static_argnums=2)


class _Reader:
    """Passes over B = (A − origin)/unit, with the origin at the mean of the first rows."""

    def __init__(self, source: Source, center: bool) -> None:
        self._source, self._center = source, center
        self.origin, self.unit = np.zeros(source.width), 0.0

    def add_up(self, basis: Any, key: jax.Array | None = None, sketch_size: int = 0) -> _Sums:
        """One pass. A `basis` of None is the identity. With a `key` it sketches the rows too."""
        source, total = self._source, None
        basis = jax.device_put(basis)
        for number, chunk in enumerate(source.chunks()):
            shrink = self._adapt(chunk, number) if source.passes == 1 else 1.0
            (matrix,) = to_device(chunk, source.length)
            origin: Any = self.origin if self._center else None
            view = View(matrix, origin, self.unit)
            terms = _terms(view, count(chunk), basis, key, number, sketch_size)
            # Waiting keeps chunks from piling up in JAX's queue.
            total = jax.block_until_ready(terms if total is None else _joined(total, shrink, terms))
        assert total is not None
        return total

    def _adapt(self, chunk: Rows, number: int) -> float:
        """Grow the unit so that no square overflows. Returns the factor on earlier rows."""
        if number == 0 and self._center:
            self.origin = np.ravel(chunk["A"].mean(0, dtype=DOUBLE))
        values = chunk["A"].data if self._source.sparse else chunk["A"]
        size = max(float(values.max(initial=0)), -float(values.min(initial=0)), 1e-300)
        old, self.unit = self.unit, max(self.unit, float(_unit_near(size)))
        return old / self.unit


_unit_near = jax.jit(unit_near)


@functools.partial(jax.jit, static_argnums=5)
def _terms(view: View, length: int, basis: Any, key: Any, number: int, sketch_size: int) -> _Sums:
    matrix: Matrix = view.matrix
    ones = (jnp.arange(matrix.shape[0]) < length).astype(DOUBLE)[:, None]
    if isinstance(matrix, Dense):
        # Subtracting first cancels no digits under a large offset.
        rows = matrix.values if view.center is None else (matrix.values - view.center) * ones
        view = View(Dense(rows), None, view.unit)
    Y = (view.sketched(None) if basis is None else view.times(basis)) * ones
    both = view.transposed_times(jnp.concatenate([Y, ones], 1))
    sums = _Sums(both[:, :-1] if basis is None else transposed_dot(Y, Y), both[:, :-1], both[:, -1])
    if key is None:
        return sums
    sketch = SparseSign(jax.random.fold_in(key, number), sketch_size, len(ones), 2)
    sketched, mixed = View(view.matrix, None, view.unit).sketched(sketch), sketch @ ones
    shift = 0 if view.center is None else mixed * (view.center / view.unit)
    return sums._replace(sketched=sketched - shift, sketched_ones=mixed)


@jax.jit
def _joined(total: _Sums, shrink: float, terms: _Sums) -> _Sums:
    powers = (2, 2, 1, 1, 0)
    parts = zip(total, powers, terms, strict=True)
    return _Sums(*(None if new is None else old * shrink**p + new for old, p, new in parts))  # type: ignore[arg-type]


@functools.partial(jax.jit, static_argnums=3)
def _first_step(
    basis: Any, sums: _Sums, count: int, center: bool
) -> tuple[jax.Array, power.Step, Any, jax.Array]:
    """A graded basis, its power step, the sketch, and the mean row, which all three leave out."""
    mean = sums.columns / count * center
    basis = jnp.eye(len(mean)) if basis is None else basis
    along = dot(mean, basis)
    gram = sums.gram - count * jnp.outer(along, along)
    pulled = sums.pulled - count * jnp.outer(mean, along)
    values, turn = (jnp.flip(part, -1) for part in jnp.linalg.eigh(gram))
    # Directions that hold only rounding errors get no weight.
    live = values > 4 * len(gram) ** 0.5 * np.finfo(DOUBLE).eps * values[0]
    step = power.power_step(jnp.diag(values * live), dot(pulled, turn * live))
    sketched = None if sums.sketched is None else sums.sketched - sums.sketched_ones * mean
    return dot(basis, turn), step, sketched, mean
