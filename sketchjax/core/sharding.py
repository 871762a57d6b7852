"""Keeps rows on their devices, on meshes of automatic and of explicit axes."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp


def with_automatic_axes(function: Callable[..., Any], *arguments: Any, layout: Any = None) -> Any:
    """`function(*arguments)`, with the compiler placing every intermediate array.

    On explicit axes each gather and factorisation would need a sharding of its own. The results
    follow `layout`, a pytree of partition specs, or else are replicated.
    """
    meshes = [jax.typeof(leaf).sharding.mesh for leaf in jax.tree.leaves(arguments)]
    mesh = next((mesh for mesh in meshes if mesh.explicit_axes), None)
    if mesh is None:
        return function(*arguments)
    with jax.sharding.use_abstract_mesh(mesh):
        out = jax.P() if layout is None else layout
        return jax.sharding.auto_axes(function, axes=mesh.explicit_axes, out_sharding=out)(
            *arguments
        )


def row_parts(array: jax.Array) -> int:
    """Into how many equal parts to split the rows so that each lies on one device."""
    mesh = jax.typeof(array).sharding.mesh
    manual = math.prod(mesh.shape[axis] for axis in mesh.manual_axes)
    return math.gcd(len(array), max(mesh.size, 1) // manual)


def running_total(values: jax.Array) -> jax.Array:
    """`jnp.cumsum`, which would gather a sharded vector, from each device's own sums."""
    sums = jnp.cumsum(values.reshape(row_parts(values), -1), axis=1, dtype=values.dtype)
    before = jnp.cumsum(sums[:, -1], dtype=values.dtype) - sums[:, -1]
    return (sums + before[:, None]).ravel()
