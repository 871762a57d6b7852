"""Runs a vmapped solver on a few problems at a time, and finishes the hard ones apart."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from sketchjax.core.internals import standard_promotion
from sketchjax.core.loops import sweep
from sketchjax.core.tuning import group_length, is_sharded

# Problems that share their matrix gain from reading it together, however large it is.
_SHARING_PROBLEMS = 8
# The vectors of a solver take as much room in a row as this many columns.
_ROW_OVERHEAD = 8
#: For a smaller batch, a first attempt saves less time than it takes to compile.
FEWEST_ATTEMPTED = 32
# Its few kernels get groups so many times as long, which XLA spreads over the cores.
_ATTEMPTS_IN_GROUP = 8
# The unfinished problems are solved in groups of at most this share of the batch.
_LAST_GROUPS = 16
# A solver that forms its own groups takes this many groups of targets at once.
_GROUPS_AT_ONCE = 64

#: (a result of zeros, the solver's arguments) -> (a result, whether that is the answer)
Attempt = Callable[..., tuple[Any, jax.Array]]


def _group(count: int, shape: tuple[int, int], dtype: Any, shared: bool, times: int = 1) -> int:
    at_least = _SHARING_PROBLEMS if shared else 1
    return group_length(count, shape[0] * (shape[1] + _ROW_OVERHEAD), dtype, at_least, times)


def over_targets(
    solve: Callable[[Any], Any],
    columns: Any,
    shape: tuple[int, int],
    *,
    grouped: bool = False,
    parts: int = 1,
) -> Any:
    """`solve` for each entry along the last axis of `columns`, for one shared n×k matrix.

    If it is `grouped` itself, the blocks here only bound the memory of its results. There are at
    least so many `parts`.
    """
    first = jax.tree.leaves(columns)[0]
    length = _group(first.shape[-1], shape, first.dtype, True, _GROUPS_AT_ONCE if grouped else 1)
    length = min(length, -(-first.shape[-1] // parts))
    return sweep(lambda part, *_: (jax.vmap(solve, -1, -1)(part), None), columns, length, -1)[0]


def in_groups(
    solve: Callable[..., Any], shape: tuple[int, int], dtype: Any, first: Attempt | None = None
) -> Callable[..., Any]:
    """`solve`, such that `vmap` handles a cache-sized group of n×k problems at a time.

    That bounds the memory, and a slow problem holds up only its own group. A batch also gets a
    `first` attempt, after which only the unfinished problems are gathered and solved. The result
    cannot be differentiated.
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

            def whole(values: dict[int, jax.Array]) -> list[jax.Array]:
                return [values.get(i, leaf) for i, leaf in enumerate(leaves)]

            def attempt(values: dict[int, jax.Array]) -> Any:
                assert first is not None
                blank = jax.tree.map(jnp.zeros_like, flat.eval_shape(whole(values)))
                return first(blank, *jax.tree.unflatten(structure, whole(values)))

            many = jax.vmap(lambda values: flat(whole(values)))
            shared = all(leaf.size <= count * shape[0] for leaf in own.values())
            sharded = any(map(is_sharded, own.values()))
            length = count if sharded else _group(count, shape, dtype, shared)
            if first is None or sharded or count < FEWEST_ATTEMPTED:
                results = sweep(lambda values, *_: (many(values), None), own, length)[0]
            else:
                longer = _group(count, shape, dtype, shared, _ATTEMPTS_IN_GROUP)
                visit = lambda values, *_: (jax.vmap(attempt)(values), None)  # noqa: E731
                results, done = sweep(visit, own, longer)[0]
                results = _finished(many, own, results, done, min(length, count // _LAST_GROUPS))
            return results, jax.tree.map(lambda _: True, results)

        return custom(leaves)

    return grouped


def _finished(
    many: Callable[[Any], Any], arrays: Any, results: Any, done: jax.Array, length: int
) -> Any:
    """`results`, with those of `many` for the problems that are not `done`."""
    count, left = len(done), (~done).sum(dtype=jnp.int32)
    places = jnp.cumsum(~done, dtype=jnp.int32)

    def solve(number: jax.Array, results: Any) -> Any:
        # A short last group repeats its last problem, which takes no more steps than it does once.
        wanted = jnp.minimum(number * length + jnp.arange(1, length + 1, dtype=jnp.int32), left)
        chosen = jnp.searchsorted(places, wanted)
        found = many(jax.tree.map(lambda array: array[chosen], arrays))
        chosen = jnp.where(jnp.diff(wanted, prepend=0) > 0, chosen, count)
        return jax.tree.map(lambda old, new: old.at[chosen].set(new, mode="drop"), results, found)

    return lax.fori_loop(jnp.int32(0), (left + length - 1) // length, solve, results)
