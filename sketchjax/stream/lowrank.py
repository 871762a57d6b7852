"""`stream.svd`."""

from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from sketchjax.arguments.data import as_key, as_size
from sketchjax.arguments.options import as_flag, as_tol, in_range
from sketchjax.core.boundary import public
from sketchjax.core.tracing import pytree, static
from sketchjax.lowrank.results import Names, coordinates, describe, on_new_rows, transposed
from sketchjax.lowrank.svd.api import SVD, report_passes
from sketchjax.lowrank.triplets import stable_signs
from sketchjax.status import HasStatus, Status
from sketchjax.stream.lanczos import iterate
from sketchjax.stream.rows import DOUBLE
from sketchjax.stream.source import Source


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
