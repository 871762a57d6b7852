"""`RobustRegressor`."""

import dataclasses
from functools import partial
from types import SimpleNamespace
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, MultiOutputMixin, RegressorMixin
from sklearn.metrics import d2_pinball_score, r2_score
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted

from sketchjax.arguments.data import check_row_order, row_labels
from sketchjax.arguments.padding import bucket, padded
from sketchjax.estimators.validation import (
    checked_features,
    checked_targets,
    checked_weights,
    key_from,
    on_host,
)
from sketchjax.linalg.scale import NORMAL_MAD
from sketchjax.losses import Huber, Loss, traits_of
from sketchjax.regression import Summary, regress, summarize

_OUTLIER_DEVIATIONS = 3
_ROUNDING_ERRORS = 100


class RobustRegressor(MultiOutputMixin, RegressorMixin, BaseEstimator):
    """Linear regression under any loss, quantiles included: `regress` as an estimator.

    Args:
        loss: A loss from `sketchjax.losses`, such as `Quantile(0.9)`. None means `Huber()`.
            With `Quantile(taus)`, the attributes gain a first axis for the taus, and predictions
            and `outliers_` have it after the rows.
        fit_intercept: Whether to fit an intercept.
        ridge, scale, sketch, sketch_size, refine, tol, max_steps: As in `regress`. With `L2()`,
            `ridge` is the `alpha` of scikit-learn's `Ridge`.
        random_state: None, an integer, a `RandomState` or a PRNG key.

    Attributes:
        coef_: The (d,) coefficients, or (t, d) for t targets.
        intercept_, scale_, rank_, n_iter_: The intercept, scale, rank and steps of the fit.
        outliers_: A mask of y's shape: the residuals beyond 3 times median(|r|)/0.67449. For an
            asymmetric loss, r is first centred at its median.
        result_: The `Fit`, with its `status`.

    >>> x = np.arange(20.0)
    >>> model = RobustRegressor().fit(x[:, None], np.where(x == 7, 1000, 2 * x + 1))
    >>> model.coef_.round(6), np.flatnonzero(model.outliers_)
    (array([2.]), array([7]))
    """

    def __init__(
        self,
        loss: Loss | None = None,
        *,
        fit_intercept: bool = True,
        ridge: float = 0.0,
        scale: float | None = None,
        sketch: Any = None,
        sketch_size: int | None = None,
        refine: bool = True,
        tol: float | None = None,
        max_steps: int | None = None,
        random_state: Any = None,
    ) -> None:
        self.loss = loss
        self.fit_intercept = fit_intercept
        self.ridge = ridge
        self.scale = scale
        self.sketch = sketch
        self.sketch_size = sketch_size
        self.refine = refine
        self.tol = tol
        self.max_steps = max_steps
        self.random_state = random_state

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit y, of shape (n,) or (n, t). A row of weight 2 counts as two rows."""
        labels = next((i for i in map(row_labels, (X, y, sample_weight)) if i is not None), None)
        X, y, weights = self._checked(X, y, sample_weight, reset=True)
        data = X, y, weights, labels
        loss = Huber() if self.loss is None else self.loss
        A, b, counts = self._padded(X, y, weights, loss)
        result = regress(
            key_from(self.random_state), A, b, loss, weights=counts, intercept=self.fit_intercept,
            ridge=self.ridge, scale=self.scale, sketch=self.sketch, sketch_size=self.sketch_size,
            refine=self.refine, tol=self.tol, max_steps=self.max_steps,
        )  # fmt: skip
        result = on_host(result)
        names = tuple(self.feature_names_in_) if hasattr(self, "feature_names_in_") else None
        coef = result.coef.take(range(X.shape[1]), len(result.batch_shape))
        self.result_ = dataclasses.replace(
            result, coef=coef, has_weights=weights is not None, names=names
        )
        self.coef_ = np.moveaxis(coef, len(result.batch_shape), -1)
        self.intercept_ = result.intercept
        self.scale_, self.rank_, self.n_iter_ = result.scale, result.rank, result.steps
        y = self._for_each_loss(y)
        residual = y - self._predicted(X)
        self.outliers_ = self._outliers(residual, y, weights, loss)
        self._data, self._misfit = data, self._mean_size(residual, y, weights)
        return self

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """R², or for several quantiles the mean share of each one's loss that the fit explains."""
        check_is_fitted(self)
        if not self.result_.batch_shape:
            return super().score(X, y, sample_weight)
        predicted, scores = self.predict(X), []
        for index in np.ndindex(self.result_.batch_shape):
            check, own = traits_of(self.result_[index].loss).check, predicted[:, *index]
            metric = (
                r2_score if check is None else partial(d2_pinball_score, alpha=float(check.tau))
            )
            scores.append(metric(y, own, sample_weight=sample_weight))
        return float(np.mean(scores))

    def predict(self, X: Any) -> np.ndarray:
        """X @ coef_.T + intercept_."""
        check_is_fitted(self)
        return self._predicted(checked_features(self, X, reset=False))

    def summary(
        self,
        X: Any = None,
        y: Any = None,
        sample_weight: Any = None,
        *,
        kind: str = "sandwich",
        clusters: Any = None,
    ) -> Summary:
        """Standard errors and intervals, as from `summarize`.

        The estimator keeps a reference to its training data for this, but a pickle or a copy leaves
        the data out. After loading one, pass what was passed to `fit`.
        """
        check_is_fitted(self)
        if X is None and self._data is None:
            raise ValueError("a pickle or a copy holds no training data; call summary(X, y)")
        if X is None:
            X, y, weights, labels = self._data
            check_row_order(
                {"the training data": SimpleNamespace(index=labels), "clusters": clusters}
            )
        else:
            check_row_order({"X": X, "y": y, "sample_weight": sample_weight, "clusters": clusters})
            X, y, weights = self._checked(X, y, sample_weight, reset=False)
        each = self._for_each_loss(y)
        if each.shape != self.outliers_.shape or not np.allclose(
            self._mean_size(each - self._predicted(X), each, weights),
            self._misfit,
            rtol=1e-5,
            atol=0,
        ):
            raise ValueError("summary needs the X, y and sample_weight of the fit, unchanged")
        return summarize(self.result_, X, y, weights=weights, kind=kind, clusters=clusters)

    def _checked(self, X: Any, y: Any, weights: Any, reset: bool) -> tuple[Any, Any, Any]:
        check_row_order({"X": X, "y": y, "sample_weight": weights})
        X = checked_features(self, X, reset=reset)
        return X, checked_targets(self, y, X.shape[0]), checked_weights(weights, X.shape[0])

    def _padded(self, X: Any, y: Any, weights: Any, loss: Loss) -> tuple[Any, Any, Any]:
        """Adds columns of zeros, which leave the optimum as it is, to the rows of `regress`."""
        # Spare columns would weaken the search behind a non-convex loss.
        shape = bucket(X.shape) if getattr(loss, "convex", False) else None
        sketched = not self.refine or self.sketch is not None or self.sketch_size is not None
        if shape is None or sketched:
            return X, y, weights
        weights = np.ones(len(y), X.dtype) if weights is None else weights
        return padded(X, shape), padded(y, shape[:1]), padded(weights, shape[:1])

    def _predicted(self, X: Any) -> np.ndarray:
        products = X @ self.coef_.reshape(-1, X.shape[1]).T
        return products.reshape(-1, *self.coef_.shape[:-1]) + self.intercept_

    def _for_each_loss(self, y: np.ndarray) -> np.ndarray:
        """y in the shape of the predictions."""
        batch = self.result_.batch_shape
        spread = np.expand_dims(y, tuple(range(1, 1 + len(batch))))
        return np.broadcast_to(spread, (len(y), *batch, *y.shape[1:]))

    def _outliers(self, residual: Any, y: Any, weights: Any, loss: Loss) -> np.ndarray:
        def median(values: np.ndarray) -> np.ndarray:
            if weights is None:
                middle = (len(values) - 1) // 2
                return np.partition(values, middle, axis=0)[middle]
            return np.quantile(values, 0.5, axis=0, weights=weights, method="inverted_cdf")

        size = np.abs(residual if loss.symmetric else residual - median(residual))
        # At an exact fit the median is a rounding error, and the others must not stand out from it.
        rounding = np.abs(y) + median(np.abs(y)) + np.abs(self.intercept_)
        rounding = rounding * (_ROUNDING_ERRORS * np.finfo(self.coef_.dtype).eps)
        return size > np.maximum(_OUTLIER_DEVIATIONS * median(size) / NORMAL_MAD, rounding)

    def _mean_size(self, residual: Any, y: Any, weights: Any) -> np.ndarray:
        """Tells the training data from other data. A share of y hides an exact fit's rounding."""
        share = np.finfo(self.coef_.dtype).eps * 1e7
        return np.average(np.abs(residual) + share * np.abs(y), axis=0, weights=weights)

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()
        return {name: None if name == "_data" else value for name, value in state.items()}

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags
