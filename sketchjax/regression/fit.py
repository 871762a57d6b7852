"""The result of a regression."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from sketchjax.arguments.data import (
    as_one_row,
    check_column_names,
    check_matrix,
    compute_dtype,
    first_row,
    numeric,
)
from sketchjax.arguments.padding import row_by_row
from sketchjax.core.boundary import public
from sketchjax.core.internals import is_traced
from sketchjax.core.tracing import pytree, static
from sketchjax.core.transfer import host_precision
from sketchjax.losses import Loss
from sketchjax.status import HasStatus, Status, nan_if_failed


class Start(NamedTuple):
    """An earlier fit."""

    coef: jax.Array
    intercept: jax.Array
    scale: jax.Array


class Estimate(NamedTuple):
    """The answer to a `RegressionProblem`."""

    coef: jax.Array
    intercept: jax.Array
    scale: jax.Array
    objective: jax.Array
    rank: jax.Array
    steps: jax.Array
    status: jax.Array

    def flagged(self, status: jax.Array) -> "Estimate":
        """With the worse of the two statuses, and NaN results if that one is a failure."""
        status = jnp.where(status >= int(Status.NONFINITE), status, self.status)
        usable = status < int(Status.NONFINITE)
        coef, intercept, scale, objective = nan_if_failed(status, self[:4])
        return Estimate(coef, intercept, scale, objective, self.rank * usable, self.steps, status)


@pytree
class Fit(HasStatus):
    """A fitted regression. It is a pytree, so it passes through `jit`, `vmap` and `scan`.

    With t targets, `coef` is (d, t) and the other results have shape (t,).

    Attributes:
        coef: The (d,) coefficients, of least norm in scaled columns where A is collinear.
        intercept: The intercept, or 0 if none was fitted.
        scale: The scale s: given, estimated, 0 at an exact fit, or 1 for a loss without a scale.
        objective: s²·Σ w·M(r/s) + (ridge/2)·‖coef‖², on all rows even with `refine=False`.
        rank: The rank of A, with the column of ones if there is an intercept.
        steps: The iterations of the last stage.
        status: A `Status`; `converged` says whether it is a success.
        loss, ridge, has_intercept, has_weights: What was fitted.
        refined: False if this is the solution of a sketch, not the optimum.
    """

    coef: jax.Array
    intercept: jax.Array
    scale: jax.Array
    objective: jax.Array
    rank: jax.Array
    steps: jax.Array
    status_code: jax.Array
    loss: Loss
    ridge: jax.Array
    has_intercept: bool = static()
    has_weights: bool = static()
    target_axes: int = static()
    names: tuple[str, ...] | None = static()
    refined: bool = static()

    @public
    def predict(self, A: Any) -> jax.Array:
        """A @ coef + intercept for new rows, or for one row. A batch of fits needs `vmap`."""
        self.check_columns(A)
        A = numeric(A, "A")
        if A.shape == self.coef.shape[:1]:
            return first_row(self.predict(as_one_row(A)))
        check_matrix(A, "A")
        if A.shape[1] != len(self.coef):
            raise ValueError(f"A has {A.shape[1]} columns, but the fit has {len(self.coef)}")
        with host_precision(A, self.coef) as to_caller:
            dtype = compute_dtype(A, self.coef)
            return to_caller(row_by_row(_predict, A, dtype, self.coef, self.intercept))

    def check_columns(self, A: Any) -> None:
        """Raise unless this is one fit, and a frame or a labelled row has the fit's columns."""
        if self.coef.ndim != 1 + self.target_axes:
            raise ValueError("this Fit holds a batch of fits; use it under jax.vmap")
        check_column_names(A, self.names)

    @public
    def __repr__(self) -> str:
        if is_traced(self) or not hasattr(self.coef, "shape"):
            return f"Fit({self.loss!r}, coef={self.coef})"
        fields = (
            ["coef"] + ["intercept"] * self.has_intercept + ["scale", "objective", "rank", "steps"]
        )
        with np.printoptions(precision=6, threshold=24):
            lines = [
                f"  {name}: {np.array2string(np.asarray(getattr(self, name)))}" for name in fields
            ]
        return "\n".join([f"Fit with {self.loss!r}: {self.describe_status()}", *lines])


@jax.jit
def _predict(matrix: Any, coef: jax.Array, intercept: jax.Array) -> jax.Array:
    return matrix.times(coef.astype(matrix.dtype)) + intercept.astype(matrix.dtype)
