"""Linear and bilinear maps that bring their own transposes.

JAX cannot transpose a loop of unknown length, and it transposes a slice inside a loop into a whole
array for each step. A map given here may use any loop, and still works in both modes of
differentiation, to any order, and under `vmap`.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from sketchjax.tracing import standard_promotion

Maps = tuple[Callable[..., jax.Array], ...]

_primitive = Primitive("multilinear")


def multilinear(maps: Sequence[Callable[..., jax.Array]], context: Any, *operands: Any) -> Any:
    """`maps[0](context, *operands)`, which is linear in each operand.

    Write Σ y·maps[0](context, *operands) as a form in (y, *operands). `maps[k]` is its gradient in
    argument k, as a function of `context` and the other arguments in order. `context` is a pytree
    of constants, and the only other way for traced values to reach the maps.
    """
    leaves, structure = jax.tree.flatten(context)
    count, restore = len(leaves), functools.partial(jax.tree.unflatten, structure)

    def flat(function: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
        @standard_promotion()
        def on_leaves(*args: Any) -> jax.Array:
            return function(restore(args[:count]), *args[count:])

        return jax.jit(on_leaves)

    args = _varying_alike([*leaves, *operands])
    return _primitive.bind(*args, maps=tuple(map(flat, maps)), slot=0)


def _varying_alike(args: list[Any]) -> list[Any]:
    """Inside `shard_map`, a shared operand needs this cast for its gradient to be summed."""
    axes = [jax.typeof(arg).manual_axis_type.varying for arg in args]
    missing = [tuple(frozenset().union(*axes) - own) for own in axes]
    return [lax.pcast(a, m, to="varying") if m else a for a, m in zip(args, missing, strict=True)]


def _evaluate(*args: Any, maps: Maps, slot: int) -> jax.Array:
    return maps[slot](*args)


def _result_type(*types: Any, maps: Maps, slot: int) -> Any:
    return jax.make_jaxpr(maps[slot])(*types).out_avals[0]


def _jvp(primals: Any, tangents: Any, *, maps: Maps, slot: int) -> tuple[Any, Any]:
    bind = functools.partial(_primitive.bind, maps=maps, slot=slot)
    result = bind(*primals)
    terms = [
        bind(*primals[:k], tangents[k], *primals[k + 1 :])
        for k in range(len(primals) - len(maps) + 1, len(primals))
        if not isinstance(tangents[k], ad.Zero)
    ]
    if not terms:
        return result, ad.Zero(jax.typeof(result).to_tangent_aval())
    return result, functools.reduce(operator.add, terms)


def _transpose(cotangent: Any, *args: Any, maps: Maps, slot: int) -> list[Any]:
    count = len(args) - len(maps) + 1
    form = [*args[count : count + slot], ad.instantiate_zeros(cotangent), *args[count + slot :]]
    (wanted,) = (k for k, arg in enumerate(form) if ad.is_undefined_primal(arg))
    del form[wanted]
    gradient = _primitive.bind(*args[:count], *form, maps=maps, slot=wanted)
    return [gradient if ad.is_undefined_primal(arg) else None for arg in args]


def _batch(args: Any, axes: Any, *, maps: Maps, slot: int) -> tuple[Any, int]:
    count = len(args) - len(maps) + 1
    form = [*axes[count : count + slot], 0, *axes[count + slot :]]

    def batched(k: int) -> Callable[..., jax.Array]:
        in_axes = (*axes[:count], *form[:k], *form[k + 1 :])
        mapped = jax.vmap(maps[k], in_axes, form[k] or 0)
        return mapped if form[k] is not None else lambda *args: mapped(*args).sum(0)

    return _primitive.bind(*args, maps=tuple(map(batched, range(len(maps)))), slot=slot), 0


_primitive.def_impl(_evaluate)
_primitive.def_abstract_eval(_result_type)
mlir.register_lowering(_primitive, mlir.lower_fun(_evaluate, multiple_results=False))
ad.primitive_jvps[_primitive] = _jvp
ad.primitive_transposes[_primitive] = _transpose
batching.primitive_batchers[_primitive] = _batch
