"""One label for each row, as groups and clusters have: checked, and then numbered."""

from typing import Any

import jax.numpy as jnp
import numpy as np

from sketchjax.arguments.data import as_size, missing_objects
from sketchjax.core.internals import is_traced

#: The labels of the groups, in the order of their fits.
Labels = range | tuple[Any, ...]


def as_labels(value: Any, rows: int, name: str) -> Any:
    """An array of `rows` labels, on the host unless it is traced."""
    labels: Any = jnp.asarray(value) if is_traced(value) else np.asarray(value)
    if isinstance(value, list | tuple) and labels.dtype.kind == "U":
        # NumPy would spell a NaN among them as text.
        labels = np.array(value, object)
    if labels.shape != (rows,):
        raise ValueError(f"{name} must have shape ({rows},) to match A, got {labels.shape}")
    if is_traced(labels):
        return labels
    if hasattr(value, "isna"):
        missing = value.isna().any()
    else:
        masked = isinstance(value, np.ma.MaskedArray) and np.ma.is_masked(value)
        if labels.dtype == object:
            distinct = np.fromiter(set(labels.tolist()), object)
            missing = masked or missing_objects(distinct).any() or (distinct != distinct).any()
        else:
            missing = masked or (labels.dtype.kind in "fmM" and (labels != labels).any())
    if missing:
        raise ValueError(f"{name} has missing labels")
    return labels


def numbered(labels: np.ndarray, name: str) -> tuple[np.ndarray, np.ndarray]:
    """The distinct labels in order, and the place of each row's among them."""
    if labels.dtype != object:
        return np.unique(labels, return_inverse=True)
    # Sorting all the rows' objects would take ten times as long as hashing them.
    items = labels.tolist()
    try:
        places = {label: place for place, label in enumerate(sorted(set(items)))}
    except TypeError as error:
        raise TypeError(f"the labels of {name} must be of one kind: {error}") from None
    return np.fromiter(places, object), np.fromiter(map(places.get, items), np.int32, len(items))


def group_numbers(
    groups: Any, A: Any, strict: bool, *, count: Any = None, known: Labels | None = None
) -> tuple[Any, Labels]:
    """The place of each row's label among the groups' labels, and those.

    They are `known` from a fit, or `count` integers, or else found here. A label that has no group
    raises if `strict`.
    """
    if len(A.shape) != 2:
        raise ValueError(f"groups needs a two-dimensional A, got shape {A.shape}; try vmap")
    given, rows = as_labels(groups, A.shape[0], "groups"), A.shape[0]
    integers = given.dtype.kind in "iu"
    if count is not None:
        known = range(as_size(count, "num_groups"))
    if is_traced(given):
        if not integers or not isinstance(known, range | None):
            raise TypeError("traced groups must be integers from 0, as for segment_sum")
        if known is None:
            raise TypeError("num_groups fixes array shapes, so traced groups need it")
        return given, known
    if known is None and integers and rows and given.min() == 0 and given.max() < rows:
        known = range(int(given.max()) + 1)
    numbers = given
    if known is None or not (integers and isinstance(known, range)):
        distinct, numbers = numbered(given, "groups")
        if known is None or (count is not None and given.dtype.kind not in "bf"):
            if count not in (None, len(distinct)):
                raise ValueError(f"num_groups is {count}, but groups has {len(distinct)} labels")
            return numbers, tuple(distinct)
        places = {label: place for place, label in enumerate(known)}
        numbers = np.array([places.get(label, -1) for label in distinct], np.int32)[numbers]
    if strict and rows and (numbers.min() < 0 or numbers.max() >= len(known)):
        row = np.argmax((numbers < 0) | (numbers >= len(known)))
        groups_are = f"run from 0 to {len(known) - 1}" if isinstance(known, range) else "lack it"
        raise ValueError(f"row {row} has the label {given[row]}, but the groups {groups_are}")
    return numbers, known
