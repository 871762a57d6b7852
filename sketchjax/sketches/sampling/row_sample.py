"""Weighted samples of rows, and how they are drawn."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, Literal, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from sketchjax.arguments.data import as_key, as_size, compute_dtype, numeric
from sketchjax.core.boundary import public
from sketchjax.core.hashing import below, counter, random_bits, seed_of
from sketchjax.core.internals import is_traced
from sketchjax.core.sharding import running_total
from sketchjax.core.transfer import on_device, private_copy
from sketchjax.operators.sparse import Sparse
from sketchjax.sketches.base import Sketch

T = TypeVar("T")

_MAX_ROWS = 2**31 - 1
# Not an attribute, which `functools.wraps` would copy to a sampler that does something else.
_CHANCES: dict[Any, str] = {}


@dataclasses.dataclass(frozen=True, eq=False)
class RowSample(Sketch):
    """The rows at `indices` out of n, unscaled. The samplers return one.

    Σ weights·M(S @ r) estimates Σ M(r) without bias, for any loss and any fixed r. A row can appear
    more than once.
    """

    indices: jax.Array
    row_weights: jax.Array
    n: int

    power, signed, weighted = None, False, True

    def __post_init__(self) -> None:
        indices, weights = numeric(self.indices, "indices"), numeric(self.row_weights, "weights")
        n = as_size(self.n, "n")
        if indices.ndim != 1 or weights.shape != indices.shape:
            shapes = f"{indices.shape} and {weights.shape}"
            raise ValueError(f"indices and weights must be vectors of one length, got {shapes}")
        if not is_traced(indices) and not np.all(
            ((rows := jax.device_get(indices)) >= 0) & (rows < n)
        ):
            raise ValueError(f"indices must lie from 0 to n − 1 = {n - 1}")
        indices, weights = (
            v if isinstance(v, jax.Array) else jax.device_put(private_copy(v))
            for v in (indices, weights)
        )
        vars(self).update(indices=indices, row_weights=weights, n=n)

    @property
    def shape(self) -> tuple[int, int]:
        return self.indices.shape[-1], self.n

    @property
    def weights(self) -> jax.Array:
        return self.row_weights

    @property
    def sampled_rows(self) -> jax.Array:
        return self.indices

    def _within(self, take: Any, count: int, start: jax.Array | None) -> jax.Array:
        if start is None:
            return take(self.indices)
        local = self.indices - start.astype(self.indices.dtype)
        inside = (local >= 0) & (local < count)
        return jnp.where(inside[:, None], take(jnp.where(inside, local, 0)), 0)

    def _multiply(self, operand: Any, start: Any) -> jax.Array:
        """From a NumPy array, only the sampled rows go to the device."""
        if start is not None or not isinstance(operand, np.ndarray) or is_traced(self.indices):
            return super()._multiply(operand, start)
        return on_device(operand[np.asarray(self.indices)], compute_dtype(operand))

    def apply_dense(self, block: jax.Array, start: jax.Array | None) -> jax.Array:
        return self._within(block.__getitem__, len(block), start)

    def apply_sparse(self, block: Sparse, start: jax.Array | None) -> jax.Array:
        return self._within(block.take, block.shape[0], start)


def draws_by(chances: Literal["row", "sensitivity"]) -> Callable[[T], T]:
    """State what a sampler's chances follow, so that a fit can allow for its own weights."""

    def mark(sampler: T) -> T:
        _CHANCES[sampler] = chances
        return sampler

    return mark


def chances_of(family: Any) -> str | None:
    """What `draws_by` has stated, if anything."""
    return next((chances for sampler, chances in _CHANCES.items() if sampler is family), None)


@draws_by("row")
@public
def uniform_sample(key: jax.Array, m: int, n: int) -> RowSample:
    """m of n rows, each equally likely, with weights n/m.

    One row comes from each of m stretches of the data, so none repeats unless m > n. It reads no
    data, and therefore misses features that live in few rows.
    """
    if as_size(n, "n") > _MAX_ROWS:
        raise ValueError(f"n must be below 2³¹ for a sample, got {n}")
    return _uniform_sample(as_key(key), as_size(m, "m"), int(n))


@functools.partial(jax.jit, static_argnums=(1, 2))
def _uniform_sample(key: jax.Array, m: int, n: int) -> RowSample:
    edges = (np.arange(m + 1, dtype=np.int64) * n // m).astype(np.uint32)
    bits = random_bits(seed_of(key, "uniform", m), counter(m + 1))
    # One random rotation evens out strata of unequal length.
    indices = (edges[:-1] + below(bits[:m], np.diff(edges)) + below(bits[m], n)) % n
    return RowSample(jnp.asarray(indices, jnp.int32), jnp.full(m, n / m, float), n)


@functools.partial(jax.jit, static_argnums=1)
def draw(key: jax.Array, m: int, scores: jax.Array) -> RowSample:
    """m rows in proportion to non-negative `scores`: one from each m-th of their total."""
    # Whole tickets add up exactly, where a float32 running sum would skip rows.
    total = scores.sum()
    tickets = jnp.where(scores > 0, jnp.ceil(scores / total * 2.0**30), 0).astype(jnp.uint32)
    tickets = jnp.maximum(tickets, scores > 0)
    ends = running_total(tickets)
    width, spare = jnp.divmod(ends[-1], jnp.uint32(m))
    strata = counter(m)
    bits = random_bits(seed_of(key, "draw", m), strata)
    drawn = strata * width + jnp.minimum(strata, spare) + below(bits, width + (strata < spare))
    indices = jnp.minimum(jnp.searchsorted(ends, drawn, side="right"), len(scores) - 1)
    weights = ends[-1].astype(scores.dtype) / m / jnp.maximum(tickets[indices], 1)
    return RowSample(indices, jnp.where(jnp.isfinite(total), weights, jnp.nan), len(scores))
