"""`summarize`."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from sketchjax.arguments.data import (
    check_column_names,
    check_entry_order,
    check_row_order,
    compute_dtype,
    numeric,
)
from sketchjax.arguments.labels import as_labels, numbered
from sketchjax.arguments.options import as_flag
from sketchjax.arguments.padding import padded, padded_length
from sketchjax.core.boundary import public
from sketchjax.core.internals import is_eager, is_traced
from sketchjax.core.sharding import with_automatic_axes
from sketchjax.core.stacking import over_axes, stacked, stacked_unless_equal
from sketchjax.core.tracing import warn
from sketchjax.core.transfer import for_jit, host_precision
from sketchjax.regression.arguments import (
    MAX_FACTOR_WIDTH,
    can_try_again,
    coefficient_shape,
    deciding_arrays,
    make_problem,
    with_dense_matrix,
)
from sketchjax.regression.batch import Batch
from sketchjax.regression.fit import Fit, joint_shape, labels_of, places_among
from sketchjax.regression.groups import Groups
from sketchjax.regression.inference.covariance import Errors, standard_errors
from sketchjax.regression.inference.summary import Summary
from sketchjax.regression.problem import RegressionProblem
from sketchjax.regression.rotation import can_rotate
from sketchjax.regression.search import Effort
from sketchjax.regression.starts.given import as_start

_FEWEST_CLUSTERS = 256


@public
def summarize(
    fit: Fit,
    A: Any,
    b: Any,
    *,
    weights: Any = None,
    groups: Any = None,
    kind: str = "sandwich",
    clusters: Any = None,
    throw: bool = True,
) -> Summary:
    """Standard errors and intervals for `fit`, from the data that it was made on.

    The errors are asymptotic and treat the scale as known. L1 and Quantile use Powell's kernel
    with the Hall-Sheather bandwidth. A coefficient that the data does not identify has a NaN error.

    Args:
        fit: The result of `regress`, for one problem or for a batch.
        A, b, weights, groups: As they were passed to `regress`.
        kind: "sandwich" (HC1) allows the noise to differ from row to row. "iid" is Huber's H1,
            the default of statsmodels' RLM.
        clusters: One label for each row. The sandwich then allows any dependence within a cluster.
            A batch may share them, or have them in the shape of A's rows.
        throw: Whether bad values raise outside transformations. Otherwise the errors are NaN.
    """
    check_request(fit, kind, clusters is not None)
    check_column_names(A, fit.names)
    if fit.has_weights and weights is None:
        raise ValueError("the fit was made with weights; pass the same weights to summarize")
    throw = as_flag(throw, "throw")
    check_row_order({"A": A, "b": b, "weights": weights, "groups": groups, "clusters": clusters})
    check_entry_order({"b": b, "weights": weights})
    A, b = numeric(A, "A"), numeric(b, "b")
    deciding = deciding_arrays(A, b)
    with host_precision(*deciding) as to_caller:
        dtype = compute_dtype(*deciding)
        fits, numbers = fit.batch_shape, None
        if groups is not None:
            numbers = places_among(fit, groups, A, throw and is_eager())
        elif labels_of(fit) is not None and len(A.shape) == 2:
            raise ValueError("the fits were made with groups; pass the same groups to summarize")
        joint_shape(fit, A)
        loss, ridge = (stacked_unless_equal(part, len(fits)) for part in (fit.loss, fit.ridge))
        problem, shape = make_problem(
            A, b, loss, weights, fit.has_intercept, ridge, None, dtype,
            pad=True, groups=None if groups is None else fits[-1],
        )  # fmt: skip
        own = coefficient_shape(A, b)
        if fit.coef.shape != (wanted := np.broadcast_shapes(shape, fits) + own):
            raise ValueError(
                f"A and b call for coefficients of shape {wanted}, not {fit.coef.shape}"
            )
        batch = Batch(
            fits, None if groups is None else Groups.of(numbers, fits[-1]), labels_of(fit)
        )
        labels, count = (None, 0) if clusters is None else _numbered(clusters, A, problem)
        rank = stacked(for_jit(fit.rank, np.dtype(np.int32)), len(fits))
        fitted = as_start(fit, own, fits, dtype), rank
        zeros = np.zeros(own[1:], np.int32)
        results = batch.blank((Errors.unknown(own, dtype), zeros, zeros))
        # As in `regress`, an eager call compiles the rotation only if it turns out to be needed.
        later = can_try_again(problem) and bool(fits or can_rotate(problem))
        effort = Effort.UNROTATED if can_try_again(problem) else Effort.TRACED
        program = functools.partial(_errors, effort, count, kind)
        results = batch.map(program, problem, fitted, results, by_row=labels)
        if later and (short := np.asarray(results[2]) < np.asarray(fit.rank)).any():
            program, dense = (
                functools.partial(_errors, Effort.ROTATED, count, kind),
                with_dense_matrix(problem),
            )
            results = batch.only(short).map(program, dense, fitted, results, by_row=labels)
        errors, status, _ = results
        if not is_traced((status, fit.scale)):
            # A problem that the fit has flagged already keeps its NaN results.
            status = np.asarray(status) * np.isfinite(np.asarray(fit.scale))
        batch.report(status, problem, "summarize", throw)
        fields: tuple[Any, ...] = (fit, *to_caller(errors), "cluster-robust" if count else kind)
        return Summary(*fields)


def check_request(fit: Fit, kind: str, clustered: bool) -> None:
    """Raise unless errors of this kind can be computed for `fit`."""
    if not isinstance(fit, Fit):
        raise TypeError(f"fit must be the result of regress, got {type(fit).__name__}")
    if kind not in ("iid", "sandwich"):
        raise ValueError(f'kind must be "iid" or "sandwich", got {kind!r}')
    if clustered and kind == "iid":
        raise ValueError('clusters need kind="sandwich": iid errors assume independent rows')
    if (width := fit.coef.shape[len(fit.batch_shape)]) > MAX_FACTOR_WIDTH:
        raise ValueError(f"summarize takes at most {MAX_FACTOR_WIDTH} columns, got {width}")
    if not fit.refined:
        warn("these errors leave out the sketch's own; fit with refine=True for inference")


def _numbered(clusters: Any, A: Any, problem: RegressionProblem) -> tuple[Any, int]:
    """Each row's cluster as a number, padded like the rows, and a bound on the numbers."""
    rows = A.shape[-2]
    if len(A.shape) > 2 and np.shape(clusters) == A.shape[:-1]:
        flat = clusters.ravel() if is_traced(clusters) else np.ravel(clusters)
        labels = as_labels(flat, len(flat), "clusters")
    else:
        labels = as_labels(clusters, rows, "clusters")
    if is_traced(labels):
        # With a bound over its number of rows, each problem numbers its own clusters.
        numbers, bound = labels, int(np.iinfo(np.int32).max)
    else:
        distinct, numbers = numbered(labels, "clusters")
        if len(distinct) < 2:
            raise ValueError("clusters must have at least two distinct labels")
        # Empty clusters count for nothing, so many counts can share a program.
        bound = padded_length(len(distinct), 0, _FEWEST_CLUSTERS)
        numbers = padded(
            numbers, numbers.shape if problem.has_own_rows else problem.b.shape[:1], np.int32
        )
    if len(labels) == rows:
        return numbers, bound
    return stacked(numbers.reshape(A.shape[:-1]), len(A.shape) - 2), bound


@functools.partial(jax.jit, static_argnums=(0, 1, 2, 3))
def _errors(
    effort: Effort,
    count: int,
    kind: str,
    shape: tuple[int, ...],
    problem: RegressionProblem,
    fitted: Any,
    labels: Any,
) -> tuple[Errors, Any, Any]:
    def every_target(problem: RegressionProblem, fits: Any, labels: Any) -> tuple[Errors, Any, Any]:
        rotates, bound = effort.rotates(problem), min(count, len(problem.b))
        if count > bound:
            labels = jnp.unique(labels, return_inverse=True, size=bound)[1]

        def one_target(single: RegressionProblem, fit: Any) -> tuple[Errors, Any, Any]:
            return standard_errors(single, fit[0], kind, labels, bound, fit[1] if rotates else None)

        return problem.for_each_target(one_target, fits)

    each = functools.partial(over_axes, every_target, shape)
    return with_automatic_axes(each, problem, fitted, labels)
