"""Checks of the arguments that every low-rank call shares."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from sketchjax.inputs import Matrix, as_matrix, as_size, numeric
from sketchjax.internals import is_traced
from sketchjax.options import as_number
from sketchjax.precision import host_precision

T = TypeVar("T")


@contextlib.contextmanager
def matrix_and_rank(A: Any, rank: Any) -> Iterator[tuple[Matrix, int, Callable[[T], T]]]:
    """A as a `Matrix`, a rank that its shape allows, and `host_precision`'s way back."""
    A, rank = numeric(A, "A"), as_size(rank, "rank")
    with host_precision(A) as to_caller:
        matrix = as_matrix(A)
        if rank > min(A.shape):
            limit = f"at most {min(A.shape)} for A of shape {A.shape}"
            raise ValueError(f"rank must be {limit}, got {rank}")
        yield matrix, rank, to_caller


def as_tol(value: Any, dtype: np.dtype, throw: bool) -> Any:
    """`tol`, with 0 and infinity as the nearest numbers that `all_positive` passes."""
    tol = as_number(value, "tol", dtype, throw)
    if tol is None:
        return None
    arrays, limits = jnp if is_traced(tol) else np, np.finfo(dtype)
    return arrays.where(tol >= 0, arrays.clip(tol, limits.tiny, limits.max), tol)


def all_positive(*values: jax.Array | None) -> jax.Array:
    """Whether every number that is given is positive and finite."""
    checks = [(value > 0) & jnp.isfinite(value) for value in values if value is not None]
    return jnp.all(jnp.asarray(checks, bool))
