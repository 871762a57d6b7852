"""`stream.svd`: subspace iteration, with one pass for each power step."""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from sketchjax.inputs import Matrix, as_key, as_size
from sketchjax.linalg.dense import Dense, dot, transposed_dot
from sketchjax.lowrank import arguments, power
from sketchjax.lowrank.results import coordinates, describe, new_rows
from sketchjax.lowrank.svd import DEFAULT_TOL, MAX_PASSES, SVD
from sketchjax.lowrank.tall import orthonormal
from sketchjax.lowrank.triplets import stable_signs
from sketchjax.lowrank.view import View, unit_near
from sketchjax.precision import host_precision
from sketchjax.sketches import SparseSign
from sketchjax.status import HasStatus, Status, report
from sketchjax.stream.reservoir import generator
from sketchjax.stream.rows import DOUBLE, Rows, count, to_device
from sketchjax.stream.source import Source
from sketchjax.tracing import pytree

# Up to this many columns, the whole Gram matrix costs less than a second pass.
_NARROW = 256
# A float64 Gram matrix has eight digits of a singular value this far under the largest.
_RESOLVED = 1e-4


@pytree
class RightSVD(HasStatus):
    """The singular values and right vectors of A − center. It unpacks as `s, Vt`.

    U has a row for each of A's, so it is left out: a block's is `transform(block) / s`.
    """

    s: jax.Array
    Vt: jax.Array
    center: jax.Array
    passes: jax.Array
    status_code: jax.Array

    def __iter__(self) -> Iterator[jax.Array]:
        return iter((self.s, self.Vt))

    def transform(self, A: Any) -> jax.Array:
        """The coordinates (A − center) @ Vt.T of rows."""
        with host_precision(self.Vt) as to_caller:
            matrix = new_rows(A, self.Vt.shape[1], self.Vt.dtype)
            return to_caller(coordinates(matrix, self.center, self.Vt.T))

    def __repr__(self) -> str:
        return describe(self, self.Vt.shape, s=self.s, passes=self.passes)


class _Sums(NamedTuple):
    """Over the rows of B = (A − origin)/unit, with Y = B @ basis. The last two are for one pass."""

    gram: jax.Array  # YᵀY
    pulled: jax.Array  # BᵀY
    columns: jax.Array  # the column sums of B
    sketched: Any = None  # S @ B
    sketched_ones: Any = None


def svd(
    key: jax.Array,
    blocks: Any,
    rank: int,
    *,
    center: bool = False,
    refine: bool = True,
    passes: int | None = None,
    tol: Any = None,
    init: RightSVD | SVD | None = None,
    throw: bool = True,
) -> RightSVD:
    """The leading `rank` singular values and right vectors of rows that arrive in blocks.

    Each pass is a power step on a basis of 4·rank + 10 columns. They go on until the Frobenius
    error is estimated to be within 1 + `tol` (1.001) of the best. With at most 256 columns, the
    first pass adds up AᵀA in float64, and that ends it unless s[rank − 1] < s[0]/10⁴.

    Args:
      blocks: a re-iterable of dense or sparse blocks, or a function that returns a fresh iterator.
      center: subtract the column means. It costs no further pass.
      refine: False means `passes=1`, for which an iterator will do. On more than 256 columns that
        is the Nyström approximation of AᵀA, whose singular values err on the low side.
      passes: take this many passes, or fewer if `tol` is given and met.
      init: an earlier result, whose subspace is the start and whose signs are kept.
      throw: whether NaN or infinity raises. Otherwise the results are NaN, with a `status`.

    >>> s, Vt = svd(jax.random.key(0), [np.diag([1.0, 3.0, 2.0]), np.zeros((5, 3))], 2)
    >>> [round(float(value), 4) for value in s]
    [3.0, 2.0]
    """
    key, rank, center = as_key(key), as_size(rank, "rank"), arguments.as_flag(center, "center")
    if not refine and passes not in (None, 1):
        raise ValueError(f"refine=False takes one pass, but passes is {passes}")
    passes = 1 if not refine else None if passes is None else as_size(passes, "passes")
    if tol is not None and passes == 1:
        raise ValueError("one pass does not iterate, so it cannot meet tol; omit one")
    if init is not None and not isinstance(init, RightSVD | SVD):
        raise TypeError(f"init must be an earlier result of svd, got {type(init).__name__}")
    source = Source(blocks, "stream.svd", labelled=False, once=passes == 1, throw=throw)
    with jax.enable_x64(True):
        tol = arguments.as_positive(tol, "tol", DOUBLE)
        source.open()
        d = source.width
        if rank > d:
            raise ValueError(f"rank must be at most {d} for blocks of {d} columns, got {rank}")
        if init is not None and init.Vt.shape != (rank, d):
            raise ValueError(f"init.Vt has shape {init.Vt.shape}, not {(rank, d)}")
        known = None if init is None else np.nan_to_num(np.asarray(init.Vt, DOUBLE).T)
        s, V, mean, done = _iterate(key, source, rank, center, known, tol, passes)
        V = V * np.asarray(_signs(V, known))
    status: Any = Status.CONVERGED if done or (passes and tol is None) else Status.MAX_STEPS
    if source.faults.any() or not np.isfinite(s).all():
        status, (s, V, mean) = Status.NONFINITE, (np.nan * part for part in (s, V, mean))
    report(status, "stream.svd", throw=throw)
    return RightSVD(*source.deliver((s, V.T, mean, source.passes, status)))


_signs = jax.jit(stable_signs)


def _iterate(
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
