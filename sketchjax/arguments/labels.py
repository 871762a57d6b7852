"""One label for each row, as groups and clusters have: checked, and then numbered."""

from typing import Any

import numpy as np

from sketchjax.arguments.data import as_size, missing_objects
from sketchjax.core.internals import is_traced


def as_labels(value: Any, rows: int, name: str) -> Any:
    """An array of `rows` labels, on the host unless it is traced."""
    labels = value if is_traced(value) else np.asarray(value)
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
    groups: Any, A: Any, count: int | None, known: tuple[Any, ...] | None, strict: bool
) -> tuple[Any, int, tuple[Any, ...] | None]:
    """Each row's group as a number, how many there are, and the labels unless they are numbers.

    Labels may be `known` from a fit. One that has no group raises if `strict`.
    """
    if len(A.shape) != 2:
        raise ValueError(
            f"groups needs a two-dimensional A, got shape {A.shape}; for more, use vmap"
        )
    given, rows = as_labels(groups, A.shape[0], "groups"), A.shape[0]
    count = None if count is None else as_size(count, "num_groups")
    integers = given.dtype.kind in "iu"
    if is_traced(given):
        if not integers or known is not None:
            raise TypeError("traced groups must be integers from 0, as for segment_sum")
        if count is None:
            raise TypeError("num_groups fixes array shapes, so traced groups need it")
        return given, count, None
    if integers and rows and count is None and given.min() == 0 and given.max() < rows:
        count = int(given.max()) + 1
    labels, numbers = known, given
    if known is not None or not integers or count is None:
        distinct, numbers = numbered(given, "groups")
        if known is None and count not in (None, len(distinct)) and np.size(distinct):
            if given.dtype.kind not in "bf" or (distinct.astype(int) != distinct).any():
                raise ValueError(f"num_groups is {count}, but groups has {len(distinct)} labels")
            return group_numbers(given.astype(int), A, count, None, strict)
        labels = tuple(distinct) if known is None else known
        places, count = {label: place for place, label in enumerate(labels)}, len(labels)
        numbers = np.array([places.get(label, -1) for label in distinct], np.int32)[numbers]
    if strict and rows and (numbers.min() < 0 or numbers.max() >= count):
        row = np.argmax((numbers < 0) | (numbers >= count))
        groups_are = f"run from 0 to {count - 1}" if labels is None else "lack it"
        raise ValueError(f"row {row} has the label {given[row]}, but the groups {groups_are}")
    return numbers, count, labels
