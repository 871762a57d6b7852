"""From scikit-learn's arguments to the library's."""

from typing import Any

import jax
import numpy as np
from sklearn.utils import check_array, check_random_state, get_tags
from sklearn.utils.validation import validate_data

from sketchjax.inputs import column_names, numeric

FLOATS = [np.float64, np.float32]


def checked_features(estimator: Any, X: Any, *, reset: bool) -> Any:
    """X as a float array or a CSR matrix. Its width and column names are recorded or compared."""
    allow_nan = get_tags(estimator).input_tags.allow_nan
    rules = dict(accept_sparse="csr", dtype=FLOATS, ensure_all_finite=not allow_nan or "allow-nan")
    if column_names(X) is None:
        return validate_data(estimator, X, reset=reset, **rules)
    validate_data(estimator, X, reset=reset, skip_check_array=True)
    # scikit-learn would take categories for numbers, and not say which column holds text.
    return check_array(numeric(X, "X"), estimator=estimator, input_name="X", **rules)


def checked_weights(weights: Any, rows: int) -> np.ndarray | None:
    """One weight for each row, or None."""
    if weights is None:
        return None
    weights = np.full(rows, weights) if np.isscalar(weights) else weights
    weights = check_array(weights, ensure_2d=False, dtype=FLOATS, input_name="sample_weight")
    if weights.shape != (rows,):
        raise ValueError(f"sample_weight must have shape ({rows},) to match X, got {weights.shape}")
    if weights.min() < 0 or weights.max() == 0:
        raise ValueError("sample_weight must not be negative, nor all zero")
    return weights


def key_from(random_state: Any) -> jax.Array:
    """A PRNG key from None, an integer, a `RandomState` or a key."""
    if isinstance(random_state, jax.Array):
        return random_state
    return jax.random.key(check_random_state(random_state).randint(2**31 - 1))
