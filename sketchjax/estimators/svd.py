"""`SketchedSVD`."""

from typing import Any, Self

import numpy as np
import scipy.sparse

from sketchjax.arguments.data import check_row_order
from sketchjax.arguments.options import as_flag
from sketchjax.arguments.padding import bucket, padded
from sketchjax.estimators.components import Components
from sketchjax.estimators.validation import checked_features, checked_weights, key_from
from sketchjax.lowrank.svd.api import svd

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
        check_row_order({"X": X, "sample_weight": sample_weight})
        X = checked_features(self, X, reset=True)
        rank, center = self._checked_rank(X), as_flag(self.center, "center")
        weights = checked_weights(sample_weight, X.shape[0])
        counts = np.ones(X.shape[0]) if weights is None else weights.astype(float)
        total = float(counts.sum())
        shape = bucket(X.shape) if self.passes is None and self.sketch is None else None
        X = X.toarray() if shape is not None and scipy.sparse.issparse(X) else X
        mean, squares = _moments(X, counts, total)
        self.mean_ = mean.astype(X.dtype) * center

        if weights is not None or shape is not None:
            X = _weighted(X, mean if center else None, weights, shape or X.shape)
            center = False
        U, s, Vt = svd(
            key_from(self.random_state), X, rank, center=center, passes=self.passes, tol=self.tol,
            sketch=self.sketch,
        )  # fmt: skip
        self._set_components(np.array(Vt))
        self.singular_values_ = np.array(s)

        variance = self.singular_values_.astype(float) ** 2 / total
        if not self.center:
            variance *= _share_about_the_mean(np.asarray(U)[: len(counts)], counts / total)
        self.explained_variance_ratio_ = variance / (squares if squares > 0 else np.inf)
        # Weights of mean under 1 are only relative.
        rows = max(total, float(np.count_nonzero(counts)))
        self.explained_variance_ = variance * (rows / max(rows - 1, 1) if self.center else 1)
        return self


def _moments(X: Any, counts: np.ndarray, total: float) -> tuple[np.ndarray, float]:
    """The weighted mean of the rows, and their mean squared distance from it.

    Sums are in float64 and about one of the rows, so neither many rows nor a large offset cost
    digits. BLAS is avoided, since its threads would hold up the SVD.
    """
    if scipy.sparse.issparse(X):
        mean, each = counts @ X / total, np.repeat(counts, np.diff(X.indptr))
        absent = total - np.bincount(X.indices, each, X.shape[1])
        absent[np.bincount(X.indices, each > 0, X.shape[1]) == np.count_nonzero(counts)] = 0
        stored = (each * (X.data - mean[X.indices]) ** 2).sum()
        return mean, (stored + (absent * mean**2).sum()) / total
    origin, mean, squares = X[np.argmax(counts > 0)].astype(float), np.zeros(X.shape[1]), 0.0
    length, shares = max(_BATCH_ENTRIES // X.shape[1], 1), counts / total
    for start in range(0, len(X), length):
        block, share = X[start : start + length].astype(float), shares[start : start + length]
        block -= origin
        mean += np.einsum("i,ij", share, block)
        squares += float((share * np.einsum("ij,ij->i", block, block)).sum())
    return origin + mean, squares - (mean**2).sum()


def _share_about_the_mean(U: np.ndarray, shares: np.ndarray) -> np.ndarray:
    """The part of each unit column of U that does not lie along √shares."""
    root = np.sqrt(shares)
    rest = U - root[:, None] * np.einsum("i,ij", root, U)
    return np.einsum("ij,ij->j", rest, rest)


def _weighted(X: Any, center: Any, weights: Any, shape: tuple[int, int]) -> Any:
    """diag(√weights)·(X − center), padded to `shape`. Either may be None."""
    root = None if weights is None else np.sqrt(weights).astype(X.dtype)
    if scipy.sparse.issparse(X):
        if center is not None:
            raise ValueError(
                "center=True with sample_weight would make a large sparse X dense; "
                "pass X.toarray(), or omit one of the two"
            )
        return scipy.sparse.diags_array(root) @ X
    result = padded(X, shape)
    rows = result[: X.shape[0], : X.shape[1]]
    if center is not None:
        # In two parts, since rounding a large mean can move it by more than its column's spread.
        rounded = center.astype(X.dtype)
        rows -= rounded
        rows -= (center - rounded).astype(X.dtype)
    if root is not None:
        rows *= root[:, None]
    return result
