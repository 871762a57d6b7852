"""Small tools for code that runs both eagerly and under JAX's transformations."""

import contextlib
import dataclasses
import inspect
import warnings
from collections.abc import Callable, Iterator
from typing import Any, TypeVar, dataclass_transform

import chex
import jax
import jax.extend.core
import jax.numpy as jnp
from jax import lax

T = TypeVar("T")

with jax.core.eval_context():
    _EAGER = jax.extend.core.get_opaque_trace_state()


def is_eager() -> bool:
    """Whether the caller is outside every transformation."""
    return jax.extend.core.get_opaque_trace_state() == _EAGER


@contextlib.contextmanager
def standard_promotion() -> Iterator[None]:
    """JAX's default rules for mixing ranks and dtypes, whatever the caller has set.

    Each derivative or batching rule needs it, since JAX may trace those after the public call has
    returned.
    """
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        yield


def is_traced(tree: Any) -> bool:
    """Whether any leaf is an abstract value that Python cannot inspect."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    """Warn, at the line of the caller's that called the library."""
    frame, level = inspect.currentframe(), 1
    while frame is not None and frame.f_globals.get("__name__", "").startswith("sketchjax."):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)


def static(**options: Any) -> Any:
    """A field of a `pytree` class that is part of the structure, not a leaf."""
    return dataclasses.field(metadata={"static": True}, **options)


@dataclass_transform(frozen_default=True, field_specifiers=(static,))
def pytree(cls: type[T]) -> type[T]:
    """Make a class a frozen dataclass and a pytree. A `__repr__` of its own is kept."""
    return jax.tree_util.register_dataclass(dataclasses.dataclass(frozen=True, eq=False)(cls))


def when(needed: chex.Numeric, update: Callable[[T], T], state: T) -> T:
    """`update(state)` if `needed`, else `state`.

    Under `vmap`, a plain `lax.cond` always pays for both branches. This skips the update whenever
    no problem in the batch needs it.
    """
    needed = jnp.asarray(needed, bool)
    return lax.cond(_anywhere(needed), lambda: select(needed, update(state), state), lambda: state)


@jax.custom_batching.custom_vmap
def _anywhere(flag: jax.Array) -> jax.Array:
    return flag


_anywhere.def_vmap(lambda count, batched, flags: (_anywhere(flags.any()), False))


def select(condition: chex.Numeric, if_true: T, if_false: T) -> T:
    """`jnp.where` over every leaf of two pytrees."""
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), if_true, if_false)
