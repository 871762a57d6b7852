"""The checks of the options that the public calls share.

A wrong type or shape always raises. A number out of range is a bad value: it raises in an eager
call with `throw=True`, and otherwise the solver reports `BAD_PARAMETER`.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from sketchjax.arguments.data import Matrix, as_matrix, as_size, numeric
from sketchjax.core.internals import is_eager, is_traced
from sketchjax.core.transfer import for_jit, host_precision
from sketchjax.losses import Loss

T = TypeVar("T")

_MOST_STEPS = np.iinfo(np.int32).max
_RANGES = {
    "scale": ("positive and finite", lambda value: 0 < value < np.inf),
    "ridge": ("positive or 0 and finite", lambda value: 0 <= value < np.inf),
    "tol": ("positive or 0", lambda value: value >= 0),
}


def as_flag(value: Any, name: str) -> bool:
    """A switch that selects code: a boolean, or the integer 0 or 1."""
    if isinstance(value, bool):
        return value
    if isinstance(value, int | np.generic | np.ndarray | jax.Array) and not is_traced(value):
        array = np.asarray(value)
        if array.shape == () and array.dtype.kind in "biu" and array in (0, 1):
            return bool(array)
    raise TypeError(f"{name} must be True or False, and static under jit; got {value!r}")


def scalar(value: Any, name: str, dtype: Any) -> Any:
    """One number of type `dtype`, which stays on the host unless it is traced."""
    value = numeric(value, name)
    if value.shape:
        raise ValueError(
            f"{name} must be one number, but has shape {value.shape}; use vmap for many"
        )
    return value.astype(dtype) if is_traced(value) else np.array(value, dtype)


def as_number(value: Any, name: str, dtype: Any, throw: bool) -> Any:
    """`scale`, `ridge` or `tol` as a `scalar`, or None."""
    throw = as_flag(throw, "throw")
    if value is None:
        return None
    value = scalar(value, name, dtype)
    if throw and is_eager() and not in_range(value, name):
        raise ValueError(f"{name} must be {_RANGES[name][0]}, got {value}")
    return value


def in_range(value: Any, name: str) -> bool:
    """Whether a `scale`, `ridge` or `tol` that is not traced is valid or absent."""
    return value is None or _RANGES[name][1](float(value))


def as_scale(scale: Any, loss: Loss, dtype: Any, throw: bool) -> Any:
    """`scale`, or None for a loss that has no use for one."""
    scale = as_number(scale, "scale", dtype, as_flag(throw, "throw") and not loss.scale_free)
    return None if loss.scale_free else scale


def as_max_steps(value: Any) -> Any:
    """A limit on steps as an int32 `scalar`, or None. Infinity is no limit."""
    if value is None or is_traced(value):
        return None if value is None else scalar(value, "max_steps", np.int32)
    if not (steps := scalar(value, "max_steps", np.float64)) >= 0:
        raise ValueError(f"max_steps must be at least 0, got {value}")
    return np.array(min(steps, _MOST_STEPS), np.int32)


def as_loss(loss: Any, dtype: Any) -> Loss:
    """A copy of `loss` in this precision. A user's own loss may hold arrays and integers."""
    if isinstance(loss, type) and issubclass(loss, Loss):
        raise TypeError(f"loss must be an instance: write {loss.__name__}(), not {loss.__name__}")
    if not isinstance(loss, Loss):
        raise TypeError(f"loss must be a Loss from sketchjax.losses, such as Huber(); got {loss!r}")
    if loss.traits() is not None:
        return jax.tree.map(lambda value: scalar(value, "each parameter of the loss", dtype), loss)

    def in_precision(value: Any) -> Any:
        value = value if isinstance(value, jax.Array) else np.array(value)
        return for_jit(value, dtype) if jnp.issubdtype(value.dtype, jnp.floating) else value

    return jax.tree.map(in_precision, loss)


def earlier_result(init: Any, kind: type[T], caller: str) -> T:
    """`init`, checked to be a result of the same call."""
    if not isinstance(init, kind):
        raise TypeError(f"init must be an earlier result of {caller}, got {type(init).__name__}")
    return init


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
