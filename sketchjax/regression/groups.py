"""One problem for each label of a long table.

Groups of like size make a class, whose rows are gathered into a batch and padded with weights of
zero. Each class is a program to compile, so their number is weighed against the padding.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from sketchjax.core.indexing import along_rows, pick
from sketchjax.core.internals import is_traced
from sketchjax.core.stacking import Shape, Stacked, map_stacked
from sketchjax.core.tracing import anywhere, when
from sketchjax.regression.problem import RegressionProblem

# Lengths and counts are rounded up to so many values between two powers of two, so that similar
# tables share their programs.
_STEPS_IN_OCTAVE = 4
_SHORTEST = 8
# So many padded rows cost about as much as a call does.
_CHEAP_ROWS = 1 << 13
# One more class must save this share of the table's rows: for a program that is quick to compile,
# and for the general solver.
_QUICK_SAVING, _GENERAL_SAVING = 1 / 4, 1 / 2
# With traced labels the lengths start at twice the mean, and grow by at most this factor.
_MOST_GROWTH = 8
# The longer classes are then mostly empty. Each is cut into so many parts, which can be skipped.
_PARTS = 16

#: (the batch's shape, its problems, their other arguments, their further row values) -> results
Program = Callable[[Shape, RegressionProblem, Any, Any], Any]


class _Table(NamedTuple):
    """Group g has the rows order[starts[g] : starts[g] + sizes[g]]."""

    order: Any
    starts: Any
    sizes: Any


class Groups(NamedTuple):
    """The groups of a table. Those that are not `wanted` keep their earlier results."""

    table: _Table
    wanted: Any

    @classmethod
    def of(cls, numbers: Any, count: int) -> Self:
        """From each row's group. A number outside 0 to `count` − 1 belongs to none."""
        table = (_sorted_on_device if is_traced(numbers) else _sorted_on_host)(numbers, count)
        return cls(table, table.sizes > 0)

    def map(
        self,
        program: Program,
        problem: RegressionProblem,
        rest: Any,
        by_row: Any,
        results: Any,
        shape: Shape,
        *,
        quick: bool = False,
    ) -> Any:
        """`results`, with those of `program` for the wanted groups, the last axis of `shape`."""
        axis = len(shape) - 1

        def solve(members: Any, length: int, arguments: Any) -> Any:
            return program((*shape[:-1], len(members)), *_gathered(members, length, *arguments))

        if not is_traced(self.table):
            saving = _QUICK_SAVING if quick else _GENERAL_SAVING
            arguments = jax.device_put((self.table, problem, rest, by_row))
            for members, length in _classes(self.table.sizes, self.wanted, saving):
                results = _placed(results, solve(members, length, arguments), members, axis)
            return results

        arguments, results = (self.table, problem, rest, by_row), jax.tree.map(jnp.asarray, results)
        for number, (room, length) in enumerate(_possible_classes(self.table)):

            @jax.checkpoint
            def add(results: Any, members: jax.Array, length: int = length) -> tuple[Any, None]:
                def update() -> Any:
                    return _placed(results, solve(members, length, arguments), members, axis)

                return lax.cond(anywhere(members[0] < shape[-1]), update, lambda: results), None

            parts = min(_PARTS, len(room)) if number else 1
            room = jnp.pad(room, (0, -len(room) % parts), constant_values=shape[-1])
            results = lax.scan(add, results, room.reshape(parts, -1))[0]
        return results


def _sorted_on_host(numbers: np.ndarray, count: int) -> _Table:
    if numbers.min() < 0 or numbers.max() >= count:
        numbers = np.where((numbers >= 0) & (numbers < count), numbers.astype(np.int64), count)
    # NumPy sorts 16-bit numbers by counting.
    numbers = numbers.astype(np.uint16 if count < 1 << 16 else np.int32)
    sizes = np.bincount(numbers, minlength=count)[:count].astype(np.int32)
    order = np.argsort(numbers, kind="stable").astype(np.int32)
    return _Table(order, np.cumsum(sizes, dtype=np.int32) - sizes, sizes)


def _sorted_on_device(numbers: jax.Array, count: int) -> _Table:
    numbers = numbers.astype(jnp.int32) if numbers.itemsize < 4 else numbers
    numbers = jnp.where((numbers >= 0) & (numbers < count), numbers, count).astype(jnp.int32)
    sizes = jax.ops.segment_sum(jnp.ones_like(numbers), numbers, count)
    order = when(
        (jnp.diff(numbers) < 0).any(),
        lambda rows: lax.sort((numbers, rows), num_keys=1)[1],
        lax.iota(jnp.int32, len(numbers)),
    )
    return _Table(order, jnp.cumsum(sizes, dtype=jnp.int32) - sizes, sizes)


def _rounded_up(sizes: Any) -> np.ndarray:
    step = 1 << np.maximum(np.frexp(sizes)[1] - _STEPS_IN_OCTAVE.bit_length(), 0)
    return -(-sizes // step) * step


def _classes(sizes: np.ndarray, wanted: np.ndarray, saving: float) -> list[tuple[np.ndarray, int]]:
    """The members and the length of each class, at the least cost, by dynamic programming."""
    (groups,) = np.nonzero(wanted)
    padded = _rounded_up(np.maximum(sizes[groups], _SHORTEST))
    lengths, counts = np.unique(padded, return_counts=True)
    before = np.append(0, np.cumsum(counts))
    overhead = max(saving * padded.sum(), _CHEAP_ROWS / _QUICK_SAVING * saving)
    costs, firsts = np.zeros(len(before)), []
    for end, length in enumerate(lengths, 1):
        choices = costs[:end] + (before[end] - before[:end]) * float(length) + overhead
        costs[end] = choices.min()
        firsts.append(choices.argmin())
    classes, end = [], len(lengths)
    while end:
        length, end = int(lengths[end - 1]), firsts[end - 1]
        members = groups[(padded >= lengths[end]) & (padded <= length)].astype(np.int32)
        count = int(_rounded_up(len(members)))
        if count * length < _CHEAP_ROWS:
            count = 1 << (count - 1).bit_length()
        spare = np.full(count - len(members), len(sizes), np.int32)
        classes.append((np.concatenate([members, spare]), length))
    return classes


def _possible_classes(table: _Table) -> list[tuple[jax.Array, int]]:
    """Classes with room for any sizes that add up to the table's rows."""
    rows, count = len(table.order), len(table.sizes)
    first = min(max(-(-2 * rows // count), _SHORTEST), rows)
    steps = math.ceil(math.log(rows / first, _MOST_GROWTH))
    lengths = np.unique(np.geomspace(first, rows, steps + 1).round().astype(int)).tolist()
    classes = []
    for shorter, length in zip([0, *lengths], lengths, strict=False):
        belongs = (table.sizes > shorter) & (table.sizes <= length)
        room = min(rows // (shorter + 1), count)
        classes.append((jnp.flatnonzero(belongs, size=room, fill_value=count), length))
    return classes


@functools.partial(jax.jit, static_argnums=1)
def _gathered(
    members: jax.Array, length: int, table: _Table, problem: Any, rest: Any, by_row: Any
) -> tuple[RegressionProblem, Any, Any]:
    """The arguments of a `Program`. A spare member repeats the first."""
    members = jnp.where(members < len(table.sizes), members, members[0])
    sizes, steps = table.sizes[members][:, None], lax.iota(jnp.int32, length)
    # Spare rows repeat the last, so that they hold no NaN of another group's.
    rows = pick(
        table.order, jnp.maximum(table.starts[members][:, None] + jnp.minimum(steps, sizes - 1), 0)
    )

    def own(leaf: jax.Array, axes: int) -> jax.Array:
        return leaf if leaf.shape[axes - 1] == 1 else jnp.take(leaf, members, axes - 1, mode="clip")

    data = problem.matrix, problem.b, problem.weights, by_row
    matrix, b, weights, by_row = jax.tree.map(lambda values: pick(values, rows), data)
    weights = jnp.ones(rows.shape, b.dtype) if weights is None else weights
    weights = jnp.where(along_rows(steps < sizes, weights), weights, 0)
    problem, rest = map_stacked(own, (problem, rest))
    matrix, b, weights, by_row = (Stacked(part, 1) for part in (matrix, b, weights, by_row))
    return problem.replace(matrix=matrix, b=b, weights=weights), rest, by_row


@functools.partial(jax.jit, static_argnums=3)
def _placed(results: Any, found: Any, members: jax.Array, axis: int) -> Any:
    def place(old: jax.Array, new: jax.Array) -> jax.Array:
        return old.at[(slice(None),) * axis + (members,)].set(new.astype(old.dtype), mode="drop")

    return jax.tree.map(place, results, found)
