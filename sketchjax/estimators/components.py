"""What the two decompositions share."""

from typing import Any

import numpy as np
import scipy.sparse
from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils import Tags, check_array
from sklearn.utils.validation import check_is_fitted

from sketchjax.arguments.data import as_size
from sketchjax.estimators.validation import FLOATS, checked_features, unmasked


class Components(ClassNamePrefixFeaturesOutMixin, TransformerMixin, BaseEstimator):
    """A transformer onto the orthonormal rows of `components_`, around `mean_`."""

    n_components: int
    components_: np.ndarray
    mean_: np.ndarray

    def transform(self, X: Any) -> np.ndarray:
        """The (n, n_components) coordinates of the rows of X."""
        return self._coordinates(self._new_rows(X))

    def inverse_transform(self, X: Any) -> np.ndarray:
        """The points at the coordinates X."""
        check_is_fitted(self)
        X = check_array(unmasked(X, "X"), dtype=FLOATS, input_name="X")
        if X.shape[1] != len(self.components_):
            raise ValueError(
                f"X has {X.shape[1]} columns, but there are {len(self.components_)} components"
            )
        return X @ self.components_ + self.mean_

    def _coordinates(self, X: Any) -> np.ndarray:
        if scipy.sparse.issparse(X) or not self.mean_.any():
            return X @ self.components_.T - self.components_ @ self.mean_
        # Subtracting first keeps the digits of data that lies far from the origin.
        return (X - self.mean_) @ self.components_.T

    def _new_rows(self, X: Any) -> Any:
        check_is_fitted(self)
        return checked_features(self, X, reset=False)

    def _checked_rank(self, X: Any) -> int:
        rank = as_size(self.n_components, "n_components")
        if rank > min(X.shape):
            raise ValueError(
                f"n_components={rank} exceeds n_samples={X.shape[0]} or n_features={X.shape[1]}"
            )
        return rank

    def _set_components(self, rows: np.ndarray) -> None:
        """Drop the padding. Where the data has too low a rank, spare rows may have lain in it."""
        if rows.shape[1] > self.n_features_in_:
            basis, triangle = np.linalg.qr(rows[:, : self.n_features_in_].T)
            rows = np.where(np.diagonal(triangle) < 0, -basis, basis).T
        self.components_ = rows

    @property
    def _n_features_out(self) -> int:
        return len(self.components_)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags
