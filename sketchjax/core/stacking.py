"""Leading batch axes: arguments that have some of them, and results that have all."""

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from sketchjax.core.internals import is_traced
from sketchjax.core.tracing import pytree, static

Shape = tuple[int, ...]


@pytree
class Stacked:
    """A pytree whose leaves begin with `axes` axes, which broadcast against a batch's shape.

    Whatever is not `Stacked` is shared by all problems.
    """

    tree: Any
    axes: int = static()

    @property
    def shape(self) -> Shape:
        return np.broadcast_shapes(*(a.shape[: self.axes] for a in jax.tree.leaves(self.tree)))


def stacked(tree: Any, axes: int) -> Any:
    """`Stacked`, or with no such axes the tree itself."""
    return Stacked(tree, axes) if axes and jax.tree.leaves(tree) else tree


def stacked_unless_equal(tree: Any, axes: int) -> Any:
    """`stacked`, or its first entry if all are known to equal that one."""
    if not axes or is_traced(tree) or not all(map(np.size, jax.tree.leaves(tree))):
        return stacked(tree, axes)
    on_host = jax.tree.map(np.asarray, tree)
    first = jax.tree.map(lambda leaf: np.asarray(leaf[(0,) * axes]), on_host)
    same = jax.tree.all(jax.tree.map(lambda whole, one: (whole == one).all(), on_host, first))
    return first if same else Stacked(tree, axes)


def is_stacked(node: Any) -> bool:
    return isinstance(node, Stacked)


def broadcasts(own: Shape, shape: Shape, *, either: bool = False) -> bool:
    """Whether `own` broadcasts to `shape`. With `either`, axes of length 1 in that may grow too."""
    pairs = zip(own[::-1], shape[::-1], strict=False)
    return len(own) <= len(shape) and all(a in (1, b) or (either and b == 1) for a, b in pairs)


def shape_of(*trees: Any) -> Shape:
    """The batch that the `Stacked` parts of `trees` make together."""
    nodes = jax.tree.leaves(trees, is_leaf=is_stacked)
    return np.broadcast_shapes(*(node.shape for node in nodes if is_stacked(node)))


def map_stacked(function: Callable[[Any, int], Any], tree: Any) -> Any:
    """`function(leaf, axes)` for the `Stacked` leaves of `tree`, which stay stacked."""

    def visit(node: Any) -> Any:
        if not is_stacked(node):
            return node
        return Stacked(jax.tree.map(lambda leaf: function(leaf, node.axes), node.tree), node.axes)

    return jax.tree.map(visit, tree, is_leaf=is_stacked)


def _unwrapped(tree: Any) -> Any:
    return jax.tree.map(lambda n: n.tree if is_stacked(n) else n, tree, is_leaf=is_stacked)


def one_of(tree: Any, index: Shape) -> Any:
    """What `tree` holds for the problem at `index`."""

    def entry(leaf: Any, axes: int) -> Any:
        own = zip(index[len(index) - axes :], leaf.shape, strict=False)
        return leaf[(*(place % size for place, size in own), ...)]

    return _unwrapped(map_stacked(entry, tree))


def broadcast(tree: Any, shape: Shape) -> Any:
    """`tree` with these leading axes on every leaf, as `vmap` would return it."""

    def whole(leaf: Any, axes: int) -> Any:
        full = shape + np.shape(leaf)[axes:]
        if isinstance(leaf, jax.Array):
            return jnp.broadcast_to(leaf, full)
        return np.broadcast_to(leaf, full).copy()

    def visit(node: Any) -> Any:
        part, axes = (node.tree, node.axes) if is_stacked(node) else (node, 0)
        return jax.tree.map(lambda leaf: whole(leaf, axes), part)

    return jax.tree.map(visit, tree, is_leaf=is_stacked) if shape else tree


def over_axes(function: Callable[..., Any], shape: Shape, *arguments: Any) -> Any:
    """`function` for each problem of a batch of this `shape`. Nothing that is shared is copied."""
    if not shape:
        return function(*arguments)
    leaves, leads = [], []

    def note(leaf: Any, axes: int) -> Any:
        leaves.append(leaf.reshape(math.prod(leaf.shape[:axes]), *leaf.shape[axes:]))
        leads.append((1,) * (len(shape) - axes) + leaf.shape[:axes])
        return leaf

    def single(own: list[Any]) -> Any:
        each = iter(own)
        return function(*_unwrapped(map_stacked(lambda *_: next(each), arguments)))

    map_stacked(note, arguments)
    # Neighbouring axes that the same arguments have are one axis, so that solvers see all of it.
    runs = itertools.groupby(range(len(shape)), lambda k: [lead[k] != 1 for lead in leads])
    merged = [(owners, math.prod(shape[k] for k in axes)) for owners, axes in runs]
    mapped: Callable[..., Any] = single
    for owners, size in reversed(merged):
        mapped = jax.vmap(mapped, ([0 if owns else None for owns in owners],), axis_size=size)
    sizes = [[size for owners, size in merged if owners[i]] for i in range(len(leaves))]
    results = mapped([a.reshape((*s, *a.shape[1:])) for a, s in zip(leaves, sizes, strict=True)])
    return jax.tree.map(lambda leaf: leaf.reshape(shape + leaf.shape[len(merged) :]), results)


def places_of(shape: Shape, index: Any) -> Any:
    """The flat positions that a NumPy `index` picks from a batch."""
    arrays: Any = jnp if is_traced(index) else np
    return arrays.arange(math.prod(shape), dtype=np.int32).reshape(shape)[index]


def picked(results: Any, places: Any, axes: int) -> Any:
    """The entries at `places_of` the first `axes` axes. Host arrays stay on the host."""

    def pick(leaf: Any) -> Any:
        if isinstance(leaf, jax.Array) or is_traced(places):
            return _pick(leaf, places, axes)
        entries = _pick.__wrapped__(leaf, np.asarray(places), axes)  # type: ignore[attr-defined]
        return entries if entries.dtype == np.float64 else np.asarray(entries)

    return jax.tree.map(pick, results)


@functools.partial(jax.jit, static_argnums=2)
def _pick(leaf: Any, places: Any, axes: int) -> Any:
    return leaf.reshape(math.prod(leaf.shape[:axes]), *leaf.shape[axes:])[places]
