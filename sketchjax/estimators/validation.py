"""From scikit-learn's arguments to the library's, and back."""

from typing import Any

import jax
import numpy as np
from sklearn.utils import check_array, check_random_state, get_tags
from sklearn.utils.validation import validate_data

from sketchjax.arguments.data import column_names, has_mask, numeric
from sketchjax.core.boundary import public

FLOATS = [np.float64, np.float32]
_FRAME_LIBRARIES = ("pandas", "polars", "pyarrow")


def checked_features(estimator: Any, X: Any, *, reset: bool) -> Any:
    """X as a float array or a CSR matrix. Its width and column names are recorded or compared."""
    if reset and _is_clean(X, 2):
        vars(estimator).pop("feature_names_in_", None)
        estimator.n_features_in_ = X.shape[1]
        return X
    allow_nan = get_tags(estimator).input_tags.allow_nan
    rules = dict(accept_sparse="csr", dtype=FLOATS, ensure_all_finite=not allow_nan or "allow-nan")
    if column_names(X) is None:
        return validate_data(estimator, unmasked(X, "X"), reset=reset, **rules)
    validate_data(estimator, X, reset=reset, skip_check_array=True)
    # scikit-learn would take categories for numbers, and not say which column holds text.
    return check_array(numeric(X, "X"), estimator=estimator, input_name="X", **rules)


def unmasked(value: Any, name: str) -> Any:
    """`value`, as an array if scikit-learn would miss its mask or take its categories for numbers.

    Everything else is left to scikit-learn, whose own errors its users expect.
    """
    library = type(value).__module__.partition(".")[0]
    return numeric(value, name) if library in _FRAME_LIBRARIES or has_mask(value) else value


def checked_targets(estimator: Any, y: Any, rows: int) -> np.ndarray:
    """y as a numeric array of shape (rows,) or (rows, t)."""
    if y is None:
        raise ValueError(
            f"{type(estimator).__name__} requires y to be passed, but the target y is None"
        )
    if not _is_clean(y, 1):
        y = check_array(unmasked(y, "y"), ensure_2d=False, estimator=estimator, input_name="y")
    if len(y) != rows:
        raise ValueError(f"X and y have inconsistent numbers of samples: {rows} and {len(y)}")
    return y.astype(np.float64) if y.dtype == object else y


def _is_clean(array: Any, axes: int) -> bool:
    """Whether it needs none of scikit-learn's checks, which take as long as a small fit."""
    plain = type(array) is np.ndarray and array.ndim == axes and array.dtype in FLOATS
    return plain and array.size > 0 and bool(np.isfinite(np.einsum(array, range(axes), [])))


def checked_weights(weights: Any, rows: int) -> np.ndarray | None:
    """One weight for each row, or None."""
    if weights is None:
        return None
    weights = np.full(rows, weights) if np.isscalar(weights) else weights
    weights = check_array(
        unmasked(weights, "sample_weight"),
        ensure_2d=False,
        dtype=FLOATS,
        input_name="sample_weight",
    )
    if weights.shape != (rows,):
        raise ValueError(f"sample_weight must have shape ({rows},) to match X, got {weights.shape}")
    if weights.min() < 0 or weights.max() == 0:
        raise ValueError("sample_weight must not be negative, nor all zero")
    return weights


@public
def key_from(random_state: Any) -> jax.Array:
    """A PRNG key from None, an integer, a `RandomState` or a key."""
    if isinstance(random_state, jax.Array):
        return random_state
    return _seeded_key(check_random_state(random_state).randint(2**31 - 1))


@jax.jit
def _seeded_key(seed: int) -> jax.Array:
    return jax.random.key(seed)


def on_host(result: Any) -> Any:
    """A result with NumPy arrays and scalars for its leaves."""
    return jax.tree.map(lambda leaf: np.array(leaf)[()], jax.device_get(result))
