"""All use of JAX's internals: the state of tracing, and two primitives of our own.

A new release of JAX that breaks the library most likely breaks this file.
"""

import contextlib
import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.extend.core
from jax import lax
from jax.interpreters import ad, batching, mlir

Maps = tuple[Callable[..., jax.Array], ...]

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


def _primitive(
    name: str, evaluate: Any, result_type: Any, jvp: Any, batch: Any
) -> jax.extend.core.Primitive:
    """A primitive with one result. `batch` is called only if an argument has a batch axis."""
    primitive = jax.extend.core.Primitive(name)

    def any_batch(_: Any, args: Any, axes: Any, **params: Any) -> tuple[Any, int | None]:
        if all(axis is None for axis in axes):
            return primitive.bind(*args, **params), None
        return batch(args, axes, **params)

    primitive.def_impl(evaluate)
    primitive.def_abstract_eval(result_type)
    mlir.register_lowering(primitive, mlir.lower_fun(evaluate, multiple_results=False))
    ad.primitive_jvps[primitive] = jvp
    batching.fancy_primitive_batchers[primitive] = any_batch
    return primitive


def multilinear(maps: Sequence[Callable[..., jax.Array]], context: Any, *operands: Any) -> Any:
    """`maps[0](context, *operands)`, which is linear in each operand.

    Write Σ y·maps[0](context, *operands) as a form in (y, *operands). `maps[k]` is its gradient in
    argument k, as a function of `context` and the other arguments in order. `context` is a pytree
    of constants, and the only other way for traced values to reach the maps.

    JAX cannot transpose a loop of unknown length, and it transposes a slice inside a loop into a
    whole array for each step. A map given here may use any loop, and still works in both modes of
    differentiation, to any order, and under `vmap`.
    """
    leaves, structure = jax.tree.flatten(context)
    count, restore = len(leaves), functools.partial(jax.tree.unflatten, structure)

    def flat(function: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
        @standard_promotion()
        def on_leaves(*args: Any) -> jax.Array:
            return function(restore(args[:count]), *args[count:])

        return jax.jit(on_leaves)

    args = _varying_alike([*leaves, *operands])
    return _multilinear.bind(*args, maps=tuple(map(flat, maps)), slot=0)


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
    bind = functools.partial(_multilinear.bind, maps=maps, slot=slot)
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
    gradient = _multilinear.bind(*args[:count], *form, maps=maps, slot=wanted)
    return [gradient if ad.is_undefined_primal(arg) else None for arg in args]


def _batch(args: Any, axes: Any, *, maps: Maps, slot: int) -> tuple[Any, int]:
    count = len(args) - len(maps) + 1
    form = [*axes[count : count + slot], 0, *axes[count + slot :]]

    def batched(k: int) -> Callable[..., jax.Array]:
        in_axes = (*axes[:count], *form[:k], *form[k + 1 :])
        mapped = jax.vmap(maps[k], in_axes, form[k] or 0)
        return mapped if form[k] is not None else lambda *args: mapped(*args).sum(0)

    return _multilinear.bind(*args, maps=tuple(map(batched, range(len(maps)))), slot=slot), 0


_multilinear = _primitive("multilinear", _evaluate, _result_type, _jvp, _batch)
ad.primitive_transposes[_multilinear] = _transpose


def with_tangent_of(value: jax.Array, twin: jax.Array) -> jax.Array:
    """`value`, with the tangent of an equal `twin`.

    It is a primitive because JAX 0.10 drops a `custom_jvp` rule when it transposes a checkpoint.
    """
    return _with_tangent_of.bind(value, twin)


def _first(value: Any, twin: Any) -> Any:
    return value


def _twin_jvp(primals: Any, tangents: Any) -> tuple[jax.Array, Any]:
    return with_tangent_of(*primals), tangents[1]


def _batch_twins(arrays: Any, axes: Any) -> tuple[jax.Array, int]:
    pairs = list(zip(arrays, axes, strict=True))
    size = next(array.shape[axis] for array, axis in pairs if axis is not None)
    return with_tangent_of(*(batching.bdim_at_front(*pair, size) for pair in pairs)), 0


_with_tangent_of = _primitive("with_tangent_of", _first, _first, _twin_jvp, _batch_twins)
