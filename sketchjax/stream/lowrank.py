"""`stream.svd`: block Lanczos, with one pass for each step."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from sketchjax.arguments.data import Matrix, as_key, as_size
from sketchjax.arguments.options import as_flag, as_tol, in_range
from sketchjax.core.boundary import public
from sketchjax.core.products import dot, transposed_dot
from sketchjax.core.tracing import pytree, static
from sketchjax.linalg.rank import unit_near
from sketchjax.lowrank.results import Names, coordinates, describe, on_new_rows, transposed
from sketchjax.lowrank.svd import lanczos
from sketchjax.lowrank.svd.api import SVD, report_passes
from sketchjax.lowrank.triplets import stable_signs
from sketchjax.status import HasStatus, Status
from sketchjax.stream.rows import DOUBLE, Rows, count, to_device
from sketchjax.stream.source import Source

# Up to this many columns, the whole Gram matrix costs less than a second pass.
_NARROW = 256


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
    names: Names = static(default=None)

    def __iter__(self) -> Iterator[jax.Array]:
        return iter((self.s, self.Vt))

    @public
    def transform(self, A: Any) -> jax.Array:
        """The coordinates (A − center) @ Vt.T of rows."""
        return on_new_rows(
            lambda rows: coordinates(rows, self.center, transposed(self.Vt)), A, self.Vt, self.names
        )

    def __repr__(self) -> str:
        return describe(self, self.Vt.shape, s=self.s, passes=self.passes)


@public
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

    Each pass is a block Lanczos step on 4·rank + 10 columns. They go on until each singular value
    is estimated to be within the share `tol` (0.005), as in `svd`. With at most 256 columns, the
    first pass adds up AᵀA in float64, and that ends it unless s[rank − 1] is under about s[0]/10⁴.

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
    key, rank, center = as_key(key), as_size(rank, "rank"), as_flag(center, "center")
    refine, throw = as_flag(refine, "refine"), as_flag(throw, "throw")
    if not refine and passes not in (None, 1):
        raise ValueError(f"refine=False takes one pass, but passes is {passes}")
    passes = 1 if not refine else None if passes is None else as_size(passes, "passes")
    if tol is not None and passes == 1:
        raise ValueError("one pass does not iterate, so it cannot meet tol; omit one")
    if init is not None and not isinstance(init, RightSVD | SVD):
        raise TypeError(f"init must be an earlier result of svd, got {type(init).__name__}")
    source = Source(blocks, "stream.svd", labelled=False, once=passes == 1, throw=throw)
    with jax.enable_x64(True):
        tol = as_tol(tol, DOUBLE, throw)
        source.open()
        d = source.width
        if rank > d:
            raise ValueError(f"rank must be at most {d} for blocks of {d} columns, got {rank}")
        if init is not None and init.Vt.shape != (rank, d):
            raise ValueError(f"init.Vt has shape {init.Vt.shape}, not {(rank, d)}")
        known = None if init is None else np.nan_to_num(np.asarray(init.Vt, DOUBLE).T)
        valid = in_range(tol, "tol")
        s, V, mean, done = iterate(key, source, rank, center, known, tol if valid else None, passes)
        V = V * np.asarray(_signs(V, known))
    status: Any = Status.CONVERGED if done or (passes and tol is None) else Status.MAX_STEPS
    if not valid or source.faults.any() or not np.isfinite(s).all():
        status = Status.NONFINITE if valid else Status.BAD_PARAMETER
        s, V, mean = (np.nan * part for part in (s, V, mean))
    report_passes(status, "stream.svd", throw=throw)
    fields = (*source.deliver((s, V.T, mean, source.passes, status)), source.names)
    return RightSVD(*fields)


_signs = jax.jit(stable_signs)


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
            terms = _terms(matrix, origin, self.unit, count(chunk), basis)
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
def _terms(matrix: Matrix, origin: Any, unit: float, length: int, basis: Any) -> _Sums:
    view = matrix.centred(origin, unit)
    ones = (jnp.arange(matrix.shape[0]) < length).astype(DOUBLE)[:, None]
    Y = (view.todense() if basis is None else view.times(basis)) * ones
    both = view.transposed_times(jnp.concatenate([Y, ones], 1))
    # Centred after the product, BᵀY is too rough to serve as a Gram matrix.
    same = basis is None and (origin is None or matrix.has_cheap_rows)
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
