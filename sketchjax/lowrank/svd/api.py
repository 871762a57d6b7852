"""The truncated singular value decomposition."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from sketchjax.arguments.data import Matrix, as_key, as_size, column_names
from sketchjax.arguments.options import (
    all_positive,
    as_flag,
    as_tol,
    earlier_result,
    matrix_and_rank,
)
from sketchjax.core.boundary import public
from sketchjax.core.internals import is_eager
from sketchjax.core.sharding import with_automatic_axes
from sketchjax.core.tracing import pytree, static, warn
from sketchjax.core.transfer import host_precision
from sketchjax.lowrank.results import (
    Names,
    coordinates,
    describe,
    multiplied_out,
    on_new_rows,
    transposed,
)
from sketchjax.lowrank.svd import frobenius
from sketchjax.lowrank.svd.lanczos import DEFAULT_TOL, MAX_PASSES
from sketchjax.lowrank.triplets import stable_signs
from sketchjax.operators.design import about_the_mean
from sketchjax.sketches import Sketch
from sketchjax.status import ConvergenceWarning, HasStatus, Status, nan_if_failed, report, status_of

_OUT_OF_PASSES = "stopped before converging; give tol with more passes, or loosen tol"


@pytree
class SVD(HasStatus):
    """A ≈ (U * s) @ Vt + center. It unpacks as `U, s, Vt`.

    `center` is zero unless it was asked for, and `passes` counts the passes over A.
    """

    U: jax.Array
    s: jax.Array
    Vt: jax.Array
    center: jax.Array
    passes: jax.Array
    status_code: jax.Array
    names: Names = static(default=None)

    def __iter__(self) -> Iterator[jax.Array]:
        return iter((self.U, self.s, self.Vt))

    def __getitem__(self, index: Any) -> Any:
        return tuple(self)[index]

    @public
    def transform(self, A: Any) -> jax.Array:
        """The coordinates (A − center) @ Vt.T of new rows."""
        return on_new_rows(
            lambda rows: coordinates(rows, self.center, transposed(self.Vt)), A, self.Vt, self.names
        )

    @public
    def reconstruct(self) -> jax.Array:
        """The approximation, as a dense n×d array."""
        with host_precision(self.Vt) as to_caller:
            return to_caller(multiplied_out(self.U, self.Vt, self.s, self.center))

    def __repr__(self) -> str:
        shape = self.U.shape[:-1] + self.Vt.shape[-1:]
        line = describe(self, shape, rank=self.s.shape[-1], s=self.s, passes=self.passes)
        return line.replace(str(Status.MAX_STEPS), _OUT_OF_PASSES)


@public
def svd(
    key: jax.Array,
    A: Any,
    rank: int,
    *,
    center: bool = False,
    passes: int | None = None,
    tol: Any = None,
    sketch: Any = None,
    init: SVD | None = None,
    throw: bool = True,
) -> SVD:
    """The leading `rank` singular triplets of a dense or sparse matrix: `U, s, Vt = svd(...)`.

    By default, block Lanczos steps from a random start go on until each singular value is
    estimated to be within the share `tol` (0.005) of the true one, or within rounding errors of
    the largest. The test also looks for components that have not shown yet. Vectors and
    derivatives are good to about √tol where the values are well apart.

    Args:
      center: subtract the column means. Sparse input stays sparse.
      passes: 1 is Clarkson and Woodruff's two-sided sketch, in nnz(A) + (n + d)·poly(rank) time.
        2 is Sarlós's projection onto the rows of a sketch. More is the default method with that
        many passes, or fewer if `tol` is given and met. A product with AᵀA counts as one pass.
      sketch: the sketch of the rows, or a family such as `SRHT`. The default method starts from
        its subspace, unless there is an `init`.
      init: an earlier result, whose subspace is the start and whose signs are kept. Otherwise the
        largest entry of each row of Vt is positive.
      throw: whether NaN or infinity in A raises, outside transformations.

    Derivatives of the subspaces and of the product stay right when singular values repeat or
    vanish. For that, a differentiated call moves equal values apart by a relative √eps/2. Where
    values `rank` and `rank` + 1 are equal there is no derivative, and a finite one is returned.

    >>> U, s, Vt = svd(jax.random.key(0), jnp.diag(jnp.array([1.0, 3.0, 2.0])), 2)
    >>> [round(float(value), 4) for value in s]
    [3.0, 2.0]
    """
    key = as_key(key)
    with matrix_and_rank(A, rank) as (matrix, rank, to_caller):
        passes = None if passes is None else as_size(passes, "passes")
        if tol is not None and passes in (1, 2):
            raise ValueError(f"passes={passes} does not iterate, so it cannot meet tol; omit one")
        tol = as_tol(tol, matrix.dtype, throw)
        known = None if init is None else earlier_result(init, SVD, "svd").Vt
        if known is not None and known.shape != (rank, matrix.shape[1]):
            raise ValueError(f"init.Vt has shape {known.shape}, not {(rank, matrix.shape[1])}")
        sketch = _as_sketch(key, sketch, matrix, rank, passes)
        center = as_flag(center, "center")
        result = _on_any_mesh(key, matrix, sketch, known, tol, rank, center, passes)
        report_passes(result.status_code, "svd", throw=throw)
        return to_caller(dataclasses.replace(result, names=column_names(A)))


def report_passes(status_code: Any, caller: str, *, throw: bool) -> None:
    """`report`, for a call whose limit is named `passes`."""
    if is_eager() and int(status_code) == Status.MAX_STEPS:
        warn(f"{caller}: {_OUT_OF_PASSES}", ConvergenceWarning)
    else:
        report(status_code, caller, throw=throw)


def _sketch_rows(matrix: Matrix, rank: int, passes: int | None) -> int:
    if passes in (1, 2):
        return max(8 * rank, 16) if passes == 1 else 4 * rank + 10
    # Small enough that iterating on the sketch costs a fraction of one pass.
    n, d = matrix.shape
    affordable = matrix.stored // (d * (24 if matrix.has_cheap_rows else 2))
    return max(min(affordable, n // 24, 200 * rank), 4 * rank + 10)


def _as_sketch(
    key: jax.Array, sketch: Any, matrix: Matrix, rank: int, passes: int | None
) -> Sketch | None:
    if sketch is None:
        return None
    n = matrix.shape[0]
    if isinstance(sketch, type) and issubclass(sketch, Sketch):
        rows = min(_sketch_rows(matrix, rank, passes), n)
        sketch = sketch(jax.random.fold_in(key, 1), rows, n)  # type: ignore[call-arg]
    if not isinstance(sketch, Sketch):
        raise TypeError(f"sketch must be a sketch or a family such as SRHT, got {sketch!r}")
    if sketch.shape[1] != n or sketch.shape[0] < rank:
        raise ValueError(
            f"sketch has shape {sketch.shape}; it needs at least rank = {rank} rows, "
            f"and n = {n} columns"
        )
    return sketch.scaled()


@functools.partial(jax.jit, static_argnums=(5, 6, 7))
def _on_any_mesh(key: jax.Array, matrix: Matrix, *rest: Any) -> SVD:
    """Explicit mesh axes are handed to the compiler, which keeps the rows where they are."""
    layout = SVD(jax.P(matrix.row_layout), *[jax.P()] * 5)  # type: ignore[arg-type]
    return with_automatic_axes(
        lambda *a: _svd(*a, *rest[3:]), key, matrix, *rest[:3], layout=layout
    )


def _svd(
    key: jax.Array,
    matrix: Matrix,
    sketch: Sketch | None,
    known: jax.Array | None,
    tol: jax.Array | None,
    rank: int,
    center: bool,
    passes: int | None,
) -> SVD:
    n, d = matrix.shape
    view = about_the_mean(matrix) if center else matrix.centred(None)
    sketch_key, key = jax.random.split(key)
    if known is not None:
        known = jnp.nan_to_num(lax.stop_gradient(known).T.astype(matrix.dtype))
    valid = all_positive(tol)

    if passes in (1, 2):
        rows = _sketch_rows(matrix, rank, passes)
        sketch = sketch or frobenius.default_sketch(sketch_key, rows, n, rank)
        method = functools.partial(frobenius.one_pass, key) if passes == 1 else frobenius.two_pass
        found = method(view, rank, sketch)
    else:
        if passes is not None and sketch is None and known is None and n >= d:
            # Where passes are rationed, a sketch gains more than a first step from noise does.
            rows = _sketch_rows(matrix, rank, passes)
            sketch = frobenius.default_sketch(sketch_key, rows, n, rank)
        span = (2, MAX_PASSES) if passes is None else (passes if tol is None else 2, passes)
        goal = DEFAULT_TOL if tol is None else jnp.where(valid, lax.stop_gradient(tol), 1)
        found = frobenius.iterate(key, view, rank, sketch, known, goal, span)
    U, s, V = found.triplets

    code = status_of(
        (~valid, Status.BAD_PARAMETER),
        (~found.finite, Status.NONFINITE),
        (~found.converged & (passes is None or tol is not None), Status.MAX_STEPS),
    )
    signs = stable_signs(lax.stop_gradient(V), known)
    return SVD(*nan_if_failed(code, (U * signs, s, (V * signs).T, view.shift)), found.passes, code)
