"""`summarize`."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from sketchjax.arguments.data import (
    check_entry_order,
    check_row_order,
    compute_dtype,
    missing_objects,
    numeric,
)
from sketchjax.arguments.options import as_flag
from sketchjax.arguments.padding import padded, padded_length
from sketchjax.core.boundary import public
from sketchjax.core.internals import is_traced
from sketchjax.core.sharding import with_automatic_axes
from sketchjax.core.tracing import warn
from sketchjax.core.transfer import for_jit, host_precision
from sketchjax.operators.dense import Dense
from sketchjax.regression.arguments import (
    MAX_FACTOR_WIDTH,
    can_try_again,
    deciding_arrays,
    describe_bad_values,
    make_problem,
    start_from,
)
from sketchjax.regression.fit import Fit, Start
from sketchjax.regression.inference.covariance import Errors, standard_errors
from sketchjax.regression.inference.summary import Summary
from sketchjax.regression.problem import RegressionProblem
from sketchjax.regression.rotation import can_rotate
from sketchjax.status import report

_FEWEST_CLUSTERS = 256


@public
def summarize(
    fit: Fit,
    A: Any,
    b: Any,
    *,
    weights: Any = None,
    kind: str = "sandwich",
    clusters: Any = None,
    throw: bool = True,
) -> Summary:
    """Standard errors and intervals for `fit`, from the data that it was made on.

    The errors are asymptotic and treat the scale as known. L1 and Quantile use Powell's kernel
    with the Hall-Sheather bandwidth. A coefficient that the data does not identify has a NaN error.

    Args:
        fit: The result of `regress`.
        A, b, weights: As they were passed to `regress`.
        kind: "sandwich" (HC1) allows the noise to differ from row to row. "iid" is Huber's H1,
            the default of statsmodels' RLM.
        clusters: One label for each row. The sandwich then allows any dependence within a cluster.
        throw: Whether bad values raise outside transformations. Otherwise the errors are NaN.
    """
    check_request(fit, kind, clusters is not None)
    fit.check_columns(A)
    if fit.has_weights and weights is None:
        raise ValueError("the fit was made with weights; pass the same weights to summarize")
    throw = as_flag(throw, "throw")
    check_row_order({"A": A, "b": b, "weights": weights, "clusters": clusters})
    check_entry_order({"b": b, "weights": weights})
    A, b = numeric(A, "A"), numeric(b, "b")
    deciding = deciding_arrays(A, b)
    with host_precision(*deciding) as to_caller:
        dtype = compute_dtype(*deciding)
        problem = make_problem(
            A, b, fit.loss, weights, fit.has_intercept, fit.ridge, None, dtype, pad=True
        )
        if fit.coef.shape != (shape := (problem.matrix.shape[1], *problem.b.shape[1:])):
            raise ValueError(
                f"A and b call for coefficients of shape {shape}, not {fit.coef.shape}"
            )
        labels, count = (
            (None, 0) if clusters is None else _numbered(clusters, A.shape[0], len(problem.b))
        )
        fitted = start_from(fit, dtype)
        # As in `regress`, an eager call compiles the rotation only if it turns out to be needed.
        later, rotate = can_try_again(problem), can_rotate(problem)
        now = rotate and not later and problem.design.is_small
        rank = for_jit(fit.rank, np.dtype(np.int32))
        errors, status, found = _errors(problem, fitted, rank if now else None, labels, count, kind)
        if rotate and later and (np.asarray(found) < np.asarray(rank)).any():
            problem = problem.replace(matrix=Dense(problem.matrix.todense()))
            errors, status, _ = _errors(problem, fitted, rank, labels, count, kind)
        if not is_traced((status, fit.scale)):
            # A problem that the fit has flagged already keeps its NaN results.
            status = np.asarray(status) * np.isfinite(np.asarray(fit.scale))
        report(status, "summarize", throw=throw, explain=lambda: describe_bad_values(problem))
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
    if len(fit.coef) > MAX_FACTOR_WIDTH:
        raise ValueError(f"summarize takes at most {MAX_FACTOR_WIDTH} columns, got {len(fit.coef)}")
    if not fit.refined:
        warn("these errors leave out the sketch's own; fit with refine=True for inference")


def cluster_labels(clusters: Any, rows: int, name: str = "clusters") -> Any:
    """One label for each row, checked."""
    labels = clusters if is_traced(clusters) else np.asarray(clusters)
    if labels.shape != (rows,):
        raise ValueError(f"{name} must have shape ({rows},) to match A, got {labels.shape}")
    if is_traced(labels):
        return labels
    if hasattr(clusters, "isna"):
        missing = clusters.isna().any()
    else:
        masked = isinstance(clusters, np.ma.MaskedArray) and np.ma.is_masked(clusters)
        absent = labels.dtype == object and missing_objects(labels).any()
        missing = masked or absent or (labels != labels).any()
    if missing:
        raise ValueError(f"{name} has missing labels")
    return labels


def _numbered(clusters: Any, rows: int, length: int) -> tuple[Any, int]:
    """Each row's cluster as a number, padded to `length`, and a bound on those numbers."""
    clusters = cluster_labels(clusters, rows)
    if is_traced(clusters):
        return jnp.unique(clusters, return_inverse=True, size=rows)[1], rows
    labels, numbers = np.unique(clusters, return_inverse=True)
    if len(labels) < 2:
        raise ValueError("clusters must have at least two distinct labels")
    # Empty clusters count for nothing, so many counts can share a program.
    bound = padded_length(len(labels), 0, _FEWEST_CLUSTERS)
    return padded(numbers, (length,), np.int32), bound


@functools.partial(jax.jit, static_argnums=(4, 5))
def _errors(
    problem: RegressionProblem, fitted: Start, rank: Any, labels: Any, count: int, kind: str
) -> tuple[Errors, Any, Any]:
    def every_target(problem: RegressionProblem, fits: Any, labels: Any) -> tuple[Errors, Any, Any]:
        def one_target(single: RegressionProblem, fit: Any) -> tuple[Errors, Any, Any]:
            return standard_errors(single, fit[0], kind, labels, count, fit[1])

        return problem.for_each_target(one_target, fits)

    return with_automatic_axes(every_target, problem, (fitted, rank), labels)
