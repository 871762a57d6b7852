"""What is typical of a matrix, judged from a few rows, so that no huge row can set it."""

import jax
import jax.numpy as jnp
import numpy as np

from sketchjax.core.sharding import running_total

# Rows are taken at its multiples, which no period in the data can keep in step with.
_GOLDEN_RATIO = 0.6180339887498949
# Whole tickets add up exactly, where a float32 running sum would land on rows of weight zero.
_TICKETS = 2.0**30


def typical_indices(count: int, weights: jax.Array | None, size: int = 9) -> jax.Array:
    """`size` rows that are spread over the weight."""
    places = (np.arange(1, size + 1) * _GOLDEN_RATIO) % 1
    if weights is None:
        return jnp.asarray((places * count).astype(np.int32))
    tickets = jnp.where(weights > 0, jnp.ceil(weights / weights.sum() * _TICKETS), 0)
    ends = running_total(tickets.astype(jnp.uint32))
    drawn = (ends[-1] * places.astype(np.float32)).astype(jnp.uint32)
    return jnp.minimum((ends <= drawn[:, None]).sum(1, dtype=jnp.int32), count - 1)


def middle_of(x: jax.Array, y: jax.Array, z: jax.Array) -> jax.Array:
    """The median of three."""
    return jnp.clip(z, jnp.minimum(x, y), jnp.maximum(x, y))


def ninther(values: jax.Array) -> jax.Array:
    """Tukey's median of three medians of three, along a first axis of nine. It needs no sort."""
    return middle_of(*middle_of(values[:3], values[3:6], values[6:]))


def dominated(sizes: jax.Array) -> jax.Array:
    """In which columns many entries keep under half of their digits beside an entry of size 1."""
    small = (sizes > 0) & (sizes < jnp.finfo(sizes.dtype).eps ** 0.5)
    return 8 * small.sum(0) > (sizes > 0).sum(0)
