"""Sums over the chunks of a pass, kept on the host."""

from collections.abc import Callable, Iterable
from typing import Any

import jax
import numpy as np

from sketchjax.stream.rows import Rows, computed, to_device


def added(total: Any, terms: Any) -> Any:
    """The sum of two pytrees, of which the first may be None."""
    terms = jax.device_get(terms)
    return terms if total is None else jax.tree.map(np.add, total, terms)


def stacked(trees: list[Any], axis: int = 0) -> Any:
    return jax.tree.map(lambda *leaves: np.stack(leaves, axis), *trees)


def sum_over(chunks: Iterable[Rows], length: int, terms: Callable[..., Any]) -> Any:
    """The sum of `terms(matrix, b, w)`."""
    total = None
    for _, found in computed(chunks, lambda chunk: terms(*to_device(chunk, length, "b", "w"))):
        total = added(total, found)
    return total
