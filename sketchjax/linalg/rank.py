"""The rank rule: which differences, and which directions, are only rounding errors."""

import jax
import jax.numpy as jnp
from jax import lax

#: In scaled columns, a singular value under this many roundings of the largest counts as zero.
RANK_ROUNDINGS = 64
# Columns that a solver has made orthogonal, and Gram matrices of whitened rows, hold fewer errors.
_COMPUTED_ROUNDINGS = 16
# Rounding is never taken for more than this share of a column that varies.
_MOST_ROUNDING = 0.25


def is_resolved(
    sizes: jax.Array, noise: jax.Array | float = 0.0, *, data: bool = False
) -> jax.Array:
    """Which singular values, or lengths of orthogonal columns, stand above rounding and `noise`.

    The caller's `data` gets the wider margin, since it may have been through any computation.
    """
    roundings = RANK_ROUNDINGS if data else _COMPUTED_ROUNDINGS
    return sizes > jnp.maximum(roundings * jnp.finfo(sizes.dtype).eps * sizes.max(), noise)


def blur_of(values: jax.Array) -> jax.Array:
    """How far apart two computations of the same values can be, at most."""
    return jnp.abs(values) * (jnp.finfo(values.dtype).eps * (8 if values.itemsize == 4 else 32))


def mean_blur_of(values: jax.Array) -> jax.Array:
    """The same on average. Float32 counters and timestamps can vary by only a few roundings."""
    return jnp.abs(values) * (jnp.finfo(values.dtype).eps * (1.5 if values.itemsize == 4 else 32))


def data_rounding(shift: jax.Array, gain: jax.Array) -> jax.Array:
    """The data was rounded before it was centred, so a large shift leaves fewer digits."""
    return jnp.minimum(jnp.finfo(shift.dtype).eps * jnp.abs(shift * gain), _MOST_ROUNDING)


def unit_near(size: jax.Array) -> jax.Array:
    """A power of two near `size`, so that dividing by it rounds nothing. It is 1 for 0 and NaN."""
    size = lax.stop_gradient(size)
    exponent = jnp.frexp(jnp.where(jnp.isfinite(size) & (size > 0), size, 1))[1]
    limit = jnp.finfo(size.dtype).maxexp - 3
    return jnp.ldexp(jnp.ones_like(size), jnp.clip(exponent - 1, -limit, limit))


def positive_or(value: jax.Array, default: jax.Array | float) -> jax.Array:
    return jnp.where(value > 0, value, default)


def is_in_range(squares: jax.Array) -> jax.Array:
    """Whether sums of squares are so far from underflow and overflow that they lost no digits."""
    info = jnp.finfo(squares.dtype)
    return (squares > info.tiny / info.eps**2) & (squares < info.max * info.eps**2)
