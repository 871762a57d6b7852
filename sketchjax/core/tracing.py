"""Small tools for code that runs both eagerly and under JAX's transformations."""

import dataclasses
import inspect
import warnings
from collections.abc import Callable
from typing import Any, Self, TypeVar, dataclass_transform

import chex
import jax
import jax.numpy as jnp
from jax import lax

T = TypeVar("T")

# The attribute in which an object that JAX has rebuilt keeps the names of its static attributes.
_STATIC_NAMES = "_static_names"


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


class Replaceable:
    """Gives a frozen dataclass the method `replace`."""

    def replace(self, **changes: Any) -> Self:
        return dataclasses.replace(self, **changes)  # type: ignore[type-var]


def reset_overridden(cls: type, root: type, method: str, dependents: tuple[str, ...]) -> None:
    """If `cls` overrides a parent's `method`, what was derived from it reverts to `root`'s."""

    def owner(name: str) -> int:
        return next(i for i, base in enumerate(cls.__mro__) if name in vars(base))

    if cls.__mro__[owner(method)].__module__.partition(".")[0] != "sketchjax":
        for name in dependents:
            if owner(name) > owner(method) and issubclass(cls.__mro__[owner(name)], root):
                setattr(cls, name, vars(root)[name])


def attributes_of(instance: Any) -> dict[str, Any]:
    """What an instance of a class with `register_attributes` holds."""
    return {name: value for name, value in vars(instance).items() if name != _STATIC_NAMES}


def register_attributes(cls: type, is_static: Callable[[Any], bool]) -> None:
    """Make `cls` a pytree of its attributes, whose constructor does not run when JAX rebuilds it.

    The values that an instance was built with decide which attributes are static. A tree map may
    later put anything in a leaf's place, and that leaves the structure as it is.
    """

    def flatten(instance: Any) -> tuple[list[Any], Any]:
        fields, known = sorted(attributes_of(instance).items()), vars(instance).get(_STATIC_NAMES)
        fixed = {k: v for k, v in fields if (is_static(v) if known is None else k in known)}
        names = tuple(k for k, _ in fields if k not in fixed)
        return [vars(instance)[k] for k in names], (names, tuple(fixed.items()))

    def flatten_with_keys(instance: Any) -> tuple[list[Any], Any]:
        leaves, structure = flatten(instance)
        keys = map(jax.tree_util.GetAttrKey, structure[0])
        return list(zip(keys, leaves, strict=True)), structure

    def unflatten(structure: Any, leaves: Any) -> Any:
        names, fixed = structure
        instance: Any = object.__new__(cls)
        vars(instance).update(zip(names, leaves, strict=True), **dict(fixed))
        vars(instance)[_STATIC_NAMES] = tuple(name for name, _ in fixed)
        return instance

    jax.tree_util.register_pytree_with_keys(cls, flatten_with_keys, unflatten, flatten)


def when(needed: chex.Numeric, update: Callable[[T], T], state: T) -> T:
    """`update(state)` if `needed`, else `state`.

    Under `vmap`, a plain `lax.cond` always pays for both branches. This skips the update whenever
    no problem in the batch needs it.
    """
    needed = jnp.asarray(needed, bool)
    return lax.cond(anywhere(needed), lambda: select(needed, update(state), state), lambda: state)


@jax.custom_batching.custom_vmap
def anywhere(flag: jax.Array) -> jax.Array:
    """`flag`, or under `vmap` whether it is set for any problem of the batch."""
    return flag


anywhere.def_vmap(lambda count, batched, flags: (anywhere(flags.any()), False))


def share_of_batch(flag: jax.Array) -> jax.Array:
    """`flag` as a number, or under `vmap` the share of the batch for which it is set."""
    return _batch_mean(flag.astype(jnp.float32))


@jax.custom_batching.custom_vmap
def _batch_mean(value: jax.Array) -> jax.Array:
    return value


_batch_mean.def_vmap(lambda count, batched, values: (_batch_mean(values.mean()), False))


def select(condition: chex.Numeric, if_true: T, if_false: T) -> T:
    """`jnp.where` over every leaf of two pytrees."""
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), if_true, if_false)


def filled(usable: jax.Array, tree: Any, value: float) -> Any:
    """`tree` if it is `usable`, and otherwise `value` throughout."""
    return select(usable, tree, jax.tree.map(lambda leaf: jnp.full_like(leaf, value), tree))
