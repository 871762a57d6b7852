"""The result of a regression."""

import dataclasses
import functools
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from sketchjax.arguments.data import (
    as_matrix,
    as_one_row,
    check_column_names,
    check_matrix,
    check_row_order,
    compute_dtype,
    dense_rows,
    first_row,
    numeric,
)
from sketchjax.arguments.labels import Labels, group_numbers
from sketchjax.arguments.padding import row_by_row
from sketchjax.core.boundary import public
from sketchjax.core.indexing import along_rows
from sketchjax.core.internals import is_eager, is_traced
from sketchjax.core.stacking import (
    Shape,
    is_stacked,
    over_axes,
    picked,
    places_of,
    stacked,
    stacked_unless_equal,
)
from sketchjax.core.tracing import pytree, static
from sketchjax.core.transfer import host_precision, on_device
from sketchjax.losses import Loss
from sketchjax.operators.dense import Dense
from sketchjax.status import HasStatus, Status, nan_if_failed


class Start(NamedTuple):
    """An earlier fit, or until it is `completed` only coefficients."""

    coef: jax.Array
    intercept: Any = None
    scale: Any = None


class Estimate(NamedTuple):
    """The answer to a `RegressionProblem`."""

    coef: jax.Array
    intercept: jax.Array
    scale: jax.Array
    objective: jax.Array
    rank: jax.Array
    steps: jax.Array
    status: jax.Array

    @classmethod
    def failed(cls, shape: Shape, dtype: np.dtype, status: int) -> "Estimate":
        """On the host, for coefficients of this `shape`."""
        values = (np.full(own, np.nan, dtype) for own in (shape, *[shape[1:]] * 3))
        return cls._make([*values, *(np.full(shape[1:], n, np.int32) for n in (0, 0, status))])

    def flagged(self, status: jax.Array) -> "Estimate":
        """With the worse of the two statuses, and NaN results if that one is a failure."""
        status = jnp.where(status >= int(Status.NONFINITE), status, self.status)
        usable = status < int(Status.NONFINITE)
        coef, intercept, scale, objective = nan_if_failed(status, self[:4])
        return Estimate(coef, intercept, scale, objective, self.rank * usable, self.steps, status)


class Indexable:
    """Gives a pytree of results for a batch of fits a length, and NumPy's indexing of the batch."""

    @property
    def batch_shape(self) -> Shape:
        raise NotImplementedError

    def _place_of(self, label: str) -> int:
        raise NotImplementedError

    def _with_labels_at(self, places: Any) -> Self:
        raise NotImplementedError

    def __bool__(self) -> bool:
        return True

    def __len__(self) -> int:
        if not self.batch_shape:
            raise TypeError(f"this {type(self).__name__} is not a batch, so it has no entries")
        return self.batch_shape[0]

    # With `__iter__` too, pandas would take one fit for a list. This alone lets Python iterate.
    @public
    def __getitem__(self, index: Any) -> Self:
        len(self)
        index = (..., self._place_of(index)) if isinstance(index, str) else index
        if isinstance(index, list) and index and all(isinstance(item, str) for item in index):
            index = ..., list(map(self._place_of, index))
        places = places_of(self.batch_shape, index)
        return picked(self._with_labels_at(places), places, len(self.batch_shape))


@pytree
class Fit(HasStatus, Indexable):
    """A fitted regression. It is a pytree, so it passes through `jit`, `vmap` and `scan`.

    With t targets, `coef` is (d, t) and the other results have shape (t,). For a batch, every
    result has leading axes, and `fits[i]` indexes those. `fits["label"]` picks a group by its text.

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
    group_labels: Labels | None = static(default=None)

    @property
    def batch_shape(self) -> Shape:
        """The leading axes of a batch of fits, or () for one fit."""
        shape = np.shape(self.status_code)
        return shape[: len(shape) - self.target_axes]

    @property
    def labels(self) -> np.ndarray | None:
        """The label of each group, along the last axis of the batch, or None without groups."""
        labels = labels_of(self)
        if labels is None:
            return None
        return np.array(labels) if all(map(np.isscalar, labels)) else np.fromiter(labels, object)

    def _place_of(self, label: str) -> int:
        labels: Any = labels_of(self) or ()
        if label not in labels:
            raise KeyError(f"no group has the label {label!r}")
        return labels.index(label)

    def _with_labels_at(self, places: Any) -> Self:
        """Labels stay as long as the last axis runs over groups."""
        old = labels_of(self)
        labels: Labels | None = None
        if old is not None and not is_traced(places) and places.size * places.ndim:
            rows = places.reshape(-1, places.shape[-1]) % len(old)
            several = len(self.batch_shape) == 1 or len(set(rows[0])) == len(rows[0])
            if several and (rows == rows[0]).all():
                labels = tuple(old[place] for place in rows[0])
                labels = old if labels == tuple(old) else labels
        return dataclasses.replace(self, group_labels=labels)

    @public
    def predict(self, A: Any, *, groups: Any = None) -> jax.Array:
        """A @ coef + intercept for new rows, or for one row.

        Leading axes of A broadcast against those of a batch of fits, so a plain matrix goes through
        every fit. With `groups`, each row goes through the fit of its label instead. A label that
        has none raises, or inside a transformation gives NaN.
        """
        check_column_names(A, self.names)
        check_row_order({"A": A, "groups": groups})
        A, shape = numeric(A, "A"), self.batch_shape
        width = self.coef.shape[len(shape)]
        if A.shape == (width,):
            one = self.predict(as_one_row(A), groups=None if groups is None else [groups])
            return first_row(one, len(shape) - (groups is not None))
        if len(A.shape) < 2:
            check_matrix(A, "A")
        if A.shape[-1] != width:
            raise ValueError(f"A has {A.shape[-1]} columns, but the fit has {width}")
        with host_precision(A, self.coef) as to_caller:
            dtype, fitted = compute_dtype(A, self.coef), (self.coef, self.intercept)
            if groups is not None:
                numbers = places_among(self, groups, A, is_eager())
                rows = on_device(dense_rows(A), dtype)
                return to_caller(_predict_groups(rows, numbers, *fitted, len(shape) - 1))
            if len(A.shape) == 2 and not shape:
                return to_caller(row_by_row(_predict, A, dtype, *fitted))
            if len(A.shape) == 2:
                matrix = as_matrix(A, dtype=dtype)
            else:
                matrix = stacked(Dense(on_device(dense_rows(A), dtype)), len(A.shape) - 2)
            return to_caller(
                _predict_batch(joint_shape(self, A), matrix, stacked(fitted, len(shape)))
            )

    @public
    def __repr__(self) -> str:
        if is_traced(self) or not hasattr(self.coef, "shape"):
            return f"Fit({self.loss!r}, coef={self.coef})"
        fields = ["labels"] * isinstance(labels_of(self), tuple) + ["coef"]
        fields += ["intercept"] * self.has_intercept + ["scale", "objective", "rank", "steps"]
        loss = stacked_unless_equal(self.loss, len(self.batch_shape))
        what = "×".join(map(str, self.batch_shape)) + " fits" if self.batch_shape else "Fit"
        with np.printoptions(precision=6, threshold=24):
            lines = [
                f"  {name}: {np.array2string(np.asarray(getattr(self, name)))}" for name in fields
            ]
            title = f"{what} with {loss.tree if is_stacked(loss) else loss!r}"
        return "\n".join([f"{title}: {self.describe_status()}", *lines])


def labels_of(fit: Fit) -> Labels | None:
    """Its labels, unless a transformation has taken their axis away."""
    labels = fit.group_labels
    return labels if labels is not None and fit.batch_shape[-1:] == (len(labels),) else None


def joint_shape(fit: Fit, A: Any) -> Shape:
    """The batch that the fits make with the leading axes of A."""
    try:
        return np.broadcast_shapes(fit.batch_shape, A.shape[:-2])
    except ValueError:
        sizes = f"A has the leading axes {A.shape[:-2]}, but the fits have {fit.batch_shape}"
        raise ValueError(sizes) from None


def places_among(fit: Fit, groups: Any, A: Any, strict: bool) -> Any:
    """For each row of A, the place of its label among the fits'."""
    if not fit.batch_shape:
        raise ValueError("groups needs a fit for each group, but this is one fit")
    return group_numbers(groups, A, strict, known=labels_of(fit) or range(fit.batch_shape[-1]))[0]


def _harmless(coef: jax.Array, dtype: np.dtype) -> jax.Array:
    """A failed fit predicts NaN through its intercept, and so adds none to the gradient in A."""
    return jnp.where(jnp.isnan(coef), 0, coef).astype(dtype)


@jax.jit
def _predict(matrix: Any, coef: jax.Array, intercept: jax.Array) -> jax.Array:
    intercept = jnp.where(jnp.isnan(coef).any(0), jnp.nan, intercept)
    return matrix.times(_harmless(coef, matrix.dtype)) + intercept.astype(matrix.dtype)


@functools.partial(jax.jit, static_argnums=0)
def _predict_batch(shape: Shape, matrix: Any, fitted: Any) -> jax.Array:
    return over_axes(lambda matrix, fit: _predict(matrix, *fit), shape, matrix, fitted)


@functools.partial(jax.jit, static_argnums=4)
def _predict_groups(
    rows: jax.Array, numbers: jax.Array, coef: jax.Array, intercept: jax.Array, axis: int
) -> jax.Array:
    def predict(fit: tuple[jax.Array, jax.Array]) -> jax.Array:
        coef, intercept = (
            values.at[numbers].get(mode="fill", wrap_negative_indices=False) for values in fit
        )
        products = along_rows(rows, coef) * _harmless(coef, rows.dtype)
        return products.sum(1) + intercept.astype(rows.dtype)

    return over_axes(predict, coef.shape[:axis], stacked((coef, intercept), axis))
