"""`RobustPCA`."""

import dataclasses
from typing import Any, Self

import numpy as np
import scipy.sparse
from sklearn.utils import Tags

from sketchjax.arguments.padding import bucket, padded
from sketchjax.estimators.components import Components
from sketchjax.estimators.validation import checked_features, key_from, on_host
from sketchjax.losses import L1, Loss
from sketchjax.lowrank.entrywise.api import LowRank, robust_low_rank
from sketchjax.lowrank.subspace.api import Subspace, robust_subspace


class RobustPCA(Components):
    """Components that corrupt entries, or outlying rows, cannot pull far.

    `inverse_transform(transform(X))` is X without its errors and its noise.

    Args:
        n_components: The rank.
        loss: A loss from `sketchjax.losses`. None means `L1()`.
        corruption: `"entries"` runs `robust_low_rank`. NaN then marks a missing entry, and
            `transform` is a robust regression of each row. `"rows"` runs `robust_subspace`.
        center: Whether the subspace is affine. None means True for rows. An entrywise fit has no
            centre, so give it one more component for data that is not centred.
        scale, tol, max_steps: As in those functions.
        random_state: None, an integer, a `RandomState` or a PRNG key.

    Attributes:
        components_: The (n_components, d) orthonormal rows.
        mean_: The (d,) centre, or zeros.
        scale_, n_iter_: The scale and the steps of the fit.
        threshold_: The residual, or the distance, beyond which `outliers` flags.
        status_: The `Status` of the fit.
    """

    _result: LowRank | Subspace

    def __init__(
        self,
        n_components: int = 2,
        *,
        loss: Loss | None = None,
        corruption: str = "entries",
        center: bool | None = None,
        scale: float | None = None,
        tol: float | None = None,
        max_steps: int | None = None,
        random_state: Any = None,
    ) -> None:
        self.n_components = n_components
        self.loss = loss
        self.corruption = corruption
        self.center = center
        self.scale = scale
        self.tol = tol
        self.max_steps = max_steps
        self.random_state = random_state

    def fit(self, X: Any, y: Any = None) -> Self:
        """Fit the rows of X. y is ignored."""
        if self.corruption not in ("entries", "rows"):
            raise ValueError(f'corruption must be "entries" or "rows", got {self.corruption!r}')
        if self.center and self.corruption == "entries":
            raise ValueError('center=True needs corruption="rows"; for entries, add a component')
        X = checked_features(self, X, reset=True)
        key, rank = key_from(self.random_state), self._checked_rank(X)
        loss = L1() if self.loss is None else self.loss
        options: dict[str, Any] = dict(scale=self.scale, tol=self.tol, max_steps=self.max_steps)
        if self.corruption == "rows":
            center = True if self.center is None else self.center
            result: Any = robust_subspace(key, X, rank, loss, center=center, **options)
        else:
            A, seen = _with_mask(X, bucket(X.shape))
            result = robust_low_rank(key, A, rank, loss, weights=seen, **options)
        self._result = result = on_host(result)
        if isinstance(result, Subspace):
            self.components_, self.mean_ = np.asarray(result.basis).T, np.asarray(result.center)
        else:
            self._set_components(result.right)
            self.mean_ = np.zeros(X.shape[1], X.dtype)
        self.scale_, self.threshold_ = result.scale, result.threshold
        self.n_iter_, self.status_ = result.steps, result.status
        return self

    def outliers(self, X: Any) -> np.ndarray:
        """A dense mask of the corrupt entries of X, or with `corruption="rows"` of its rows."""
        X = self._new_rows(X)
        if isinstance(self._result, LowRank):
            return self._by_entries(LowRank.outliers, X)[:, : X.shape[1]]
        return np.array(self._result.outliers(X))

    def _coordinates(self, X: Any) -> np.ndarray:
        if isinstance(self._result, Subspace):
            return super()._coordinates(X)
        rotation = self._result.right[:, : X.shape[1]] @ self.components_.T
        return self._by_entries(LowRank.transform, X) @ rotation

    def _by_entries(self, method: Any, X: Any) -> np.ndarray:
        """`method` of the fit for the rows of X, which need the columns that the fit was given."""
        assert isinstance(self._result, LowRank)
        fitted = X.shape[0], self._result.right.shape[1]
        shape = bucket(fitted, tight=True) or (fitted if fitted != X.shape else None)
        # The fit's own rows are not needed, and their number would key the compiled program.
        fit = dataclasses.replace(self._result, left=self._result.left[:0])
        return np.array(method(fit, *_with_mask(X, shape)))[: X.shape[0]]

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = isinstance(self.corruption, str) and self.corruption != "rows"
        return tags


def _with_mask(X: Any, shape: tuple[int, int] | None) -> tuple[Any, np.ndarray | None]:
    """X, padded to `shape` with missing entries, and the mask of those that are present."""
    if shape is not None:
        A = padded(X, shape)
        return A, padded(np.ones(X.shape, bool), shape) & ~np.isnan(A)
    if scipy.sparse.issparse(X):
        if np.isnan(X.data).any():
            raise ValueError("X is large and sparse, so it cannot hold NaN; pass X.toarray()")
        return X, None
    missing = np.isnan(X)
    return X, ~missing if missing.any() else None
