"""`SketchedSVD`."""

from typing import Any, Self

import numpy as np
import scipy.sparse
from sklearn.utils import gen_batches
from sklearn.utils.extmath import row_norms

from sketchjax.estimators.components import Components
from sketchjax.estimators.padding import bucket, padded
from sketchjax.estimators.validation import checked_features, checked_weights, key_from
from sketchjax.lowrank.arguments import as_flag
from sketchjax.lowrank.svd import svd
from sketchjax.precision import host_precision

_BATCH_ENTRIES = 1 << 16


class SketchedSVD(Components):
    """The truncated SVD, or with `center=True` principal components: `svd` as an estimator.

    Args:
        n_components: The rank.
        center: Whether to subtract the column means. Sparse data stays sparse.
        passes, tol, sketch: As in `svd`.
        random_state: None, an integer, a `RandomState` or a PRNG key.

    Attributes:
        components_: The (n_components, d) right singular vectors.
        singular_values_: Their singular values.
        mean_: The (d,) centre, which is zero unless `center` is True.
        explained_variance_, explained_variance_ratio_: As in scikit-learn's `PCA` if `center` is
            True, and otherwise as in its `TruncatedSVD`.
    """

    def __init__(
        self,
        n_components: int = 2,
        *,
        center: bool = False,
        passes: int | None = None,
        tol: float | None = None,
        sketch: Any = None,
        random_state: Any = None,
    ) -> None:
        self.n_components = n_components
        self.center = center
        self.passes = passes
        self.tol = tol
        self.sketch = sketch
        self.random_state = random_state

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Fit the rows of X. A row of weight 2 counts as two rows. y is ignored."""
        X = checked_features(self, X, reset=True)
        rank, center = self._checked_rank(X), as_flag(self.center, "center")
        weights = checked_weights(sample_weight, X.shape[0])
        counts = np.ones(X.shape[0], X.dtype) if weights is None else weights.astype(X.dtype)
        total = float(counts.sum(dtype=np.float64))
        mean, squares = _moments(X, counts / total)
        self.mean_ = mean.astype(X.dtype) * center

        shape = bucket(X.shape) if self.passes is None and self.sketch is None else None
        if weights is not None or shape is not None:
            X = _weighted(X, self.mean_, counts, small=shape is not None)
            X, center = X if shape is None else padded(X, shape), False
        with host_precision(X):
            result = svd(
                key_from(self.random_state), X, rank, center=center, passes=self.passes,
                tol=self.tol, sketch=self.sketch,
            )  # fmt: skip
        self._set_components(np.array(result.Vt))
        self.singular_values_ = np.array(result.s)

        offsets = 0 if self.center else self.components_ @ mean
        variance = np.maximum(self.singular_values_.astype(float) ** 2 / total - offsets**2, 0)
        self.explained_variance_ratio_ = variance / (squares if squares > 0 else np.inf)
        # Weights of mean under 1 are only relative.
        rows = max(total, float(np.count_nonzero(counts)))
        self.explained_variance_ = variance * (rows / max(rows - 1, 1) if self.center else 1)
        return self


def _moments(X: Any, shares: np.ndarray) -> tuple[np.ndarray, float]:
    """The weighted mean of the rows, and their mean squared distance from it."""
    if scipy.sparse.issparse(X):
        mean = shares.astype(float) @ X
        return mean, shares @ row_norms(X.astype(float, copy=False), squared=True) - mean @ mean
    # One pass in cache, from a row of the data, so that a large offset costs no digits.
    origin, mean, squares = X[np.argmax(shares > 0)], np.zeros(X.shape[1]), 0.0
    for rows in gen_batches(len(X), max(_BATCH_ENTRIES // X.shape[1], 1)):
        block = X[rows] - origin
        mean += shares[rows] @ block
        squares += float(shares[rows] @ row_norms(block, squared=True))
    return origin + mean, squares - mean @ mean


def _weighted(X: Any, center: np.ndarray, counts: np.ndarray, small: bool) -> Any:
    """diag(√counts)·(X − center)."""
    if scipy.sparse.issparse(X) and not small:
        if center.any():
            raise ValueError(
                "center=True with sample_weight would make a large sparse X dense; "
                "pass X.toarray(), or omit one of the two"
            )
        return scipy.sparse.diags_array(np.sqrt(counts)) @ X
    return (padded(X, X.shape) - center) * np.sqrt(counts)[:, None]
