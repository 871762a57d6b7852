"""Checks of the arguments that every low-rank call shares."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from sketchjax.inputs import Matrix, as_matrix, as_size, numeric
from sketchjax.losses import Loss
from sketchjax.precision import host_precision
from sketchjax.tracing import is_traced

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


def as_flag(value: Any, name: str) -> bool:
    """A switch that selects code, checked."""
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{name} must be True or False, and static under jit; got {value!r}")
    return bool(value)


def as_positive(value: Any, name: str, dtype: np.dtype) -> Any:
    """One positive number, or None. A traced value is checked later, by `all_positive`."""
    if value is None:
        return None
    value = numeric(value, name)
    if value.ndim:
        raise ValueError(f"{name} must be a single number, but its shape is {value.shape}")
    if not is_traced(value) and not 0 < float(value) < np.inf:
        raise ValueError(f"{name} must be positive and finite, got {value}")
    return value.astype(dtype)


def all_positive(*values: jax.Array | None) -> jax.Array:
    """Whether every number that is given is positive and finite."""
    checks = [(value > 0) & jnp.isfinite(value) for value in values if value is not None]
    return jnp.all(jnp.asarray(checks, bool))


def as_loss(loss: Any, dtype: np.dtype) -> Loss:
    """`loss` with its parameters in the data's precision."""
    if not isinstance(loss, Loss):
        hint = f"; call it: {loss.__name__}()" if isinstance(loss, type) else ""
        raise TypeError(f"loss must be a Loss such as L1() or Huber(), got {loss!r}{hint}")
    if any(np.ndim(leaf) for leaf in jax.tree.leaves(loss)):
        raise ValueError(f"the parameters of {loss!r} must be single numbers; use vmap for several")
    return jax.tree.map(lambda leaf: numeric(leaf, "loss").astype(dtype), loss)


def earlier_result(init: Any, kind: type[T], caller: str) -> T:
    """`init`, checked to be a result of the same call."""
    if not isinstance(init, kind):
        raise TypeError(f"init must be an earlier result of {caller}, got {type(init).__name__}")
    return init
