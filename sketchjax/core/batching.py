"""Runs a vmapped solver on a few problems at a time."""

from collections.abc import Callable
from typing import Any

import jax

from sketchjax.core.internals import standard_promotion
from sketchjax.core.loops import sweep
from sketchjax.core.tuning import group_length, is_sharded

# Problems that share their matrix gain from reading it together, however large it is.
_SHARING_PROBLEMS = 8


def _group(count: int, shape: tuple[int, int], dtype: Any, shared: bool) -> int:
    at_least = _SHARING_PROBLEMS if shared else 1
    return group_length(count, shape[0] * (shape[1] + 8), dtype, at_least)


def over_targets(solve: Callable[[Any], Any], columns: Any, shape: tuple[int, int]) -> Any:
    """`solve` for each entry along the last axis of `columns`, for one shared n×k matrix."""
    first = jax.tree.leaves(columns)[0]
    length = _group(first.shape[-1], shape, first.dtype, shared=True)
    return sweep(lambda part, *_: (jax.vmap(solve, -1, -1)(part), None), columns, length, -1)[0]


def in_groups(solve: Callable[..., Any], shape: tuple[int, int], dtype: Any) -> Callable[..., Any]:
    """`solve`, such that `vmap` handles a cache-sized group of n×k problems at a time.

    That bounds the memory, and a slow problem holds up only its own group. The result cannot be
    differentiated.
    """

    def grouped(*arguments: Any) -> Any:
        leaves, structure = jax.tree.flatten(arguments)

        @jax.jit
        @standard_promotion()
        def flat(leaves: list[jax.Array]) -> Any:
            return solve(*jax.tree.unflatten(structure, leaves))

        custom = jax.custom_batching.custom_vmap(flat)

        @custom.def_vmap
        @standard_promotion()
        def rule(count: int, batched: Any, leaves: list[jax.Array]) -> Any:
            own = {i: leaves[i] for i, flag in enumerate(batched[0]) if flag}
            many = jax.vmap(lambda values: flat([values.get(i, x) for i, x in enumerate(leaves)]))
            shared = all(leaf.size <= count * shape[0] for leaf in own.values())
            sharded = any(map(is_sharded, own.values()))
            length = count if sharded else _group(count, shape, dtype, shared)
            results = sweep(lambda values, *_: (many(values), None), own, length)[0]
            return results, jax.tree.map(lambda _: True, results)

        return custom(leaves)

    return grouped
