"""Sketches that add each row, with a random sign, into a few random buckets."""

import jax
import jax.numpy as jnp
import numpy as np

from sketchjax.inputs import as_size
from sketchjax.linalg.sparse import Sparse
from sketchjax.sketches.base import Oblivious, checked_pytree
from sketchjax.sketches.hashing import as_sign, random_bits, seed_of


class Hashed(Oblivious):
    """A row's slot is 2·bucket + sign bit, so that adding rows up needs no multiplication."""

    def _slots(self, positions: jax.Array) -> list[jax.Array]:
        """For each nonzero of a column of S, the slots of the rows at `positions`."""
        raise NotImplementedError

    def _slot_in(self, low: int, high: int, positions: jax.Array) -> jax.Array:
        bits = random_bits(seed_of(self.key, "slot", low, high), positions)
        return (2 * low + bits % (2 * (high - low))).astype(jnp.int32)

    def _apply(self, block: jax.Array, start: jax.Array | None) -> jax.Array:
        slots = self._slots(self._positions(len(block), start))
        sums = sum(jax.ops.segment_sum(block, slot, 2 * self.m) for slot in slots)
        return (sums[::2] - sums[1::2]) * len(slots) ** -0.5

    def _apply_sparse(self, block: Sparse, start: jax.Array | None) -> jax.Array:
        slots = self._slots(self._positions(block.rows, start))
        total = jnp.zeros((self.m, block.shape[1]), block.dtype)
        for slot in slots:
            total = total.at[slot >> 1, block.columns].add(
                as_sign(slot, block.dtype) * block.values
            )
        return total * len(slots) ** -0.5

    def _transposed(self, y: jax.Array) -> jax.Array:
        slots = self._slots(self._positions(self.n))
        table = jnp.stack([y, -y], 1).reshape(2 * self.m, -1) * len(slots) ** -0.5
        return sum(table[slot] for slot in slots)


@checked_pytree
class CountSketch(Hashed):
    """Each row goes to one of m buckets with a random sign. `S @ A` costs one pass over A."""

    def _slots(self, positions: jax.Array) -> list[jax.Array]:
        return [self._slot_in(0, self.m, positions)]


@checked_pytree
class SparseSign(Hashed):
    """A stack of `nnz_per_column` CountSketches, scaled so that columns have length one."""

    nnz_per_column: int = 8

    def __post_init__(self) -> None:
        super().__post_init__()
        count = as_size(self.nnz_per_column, "nnz_per_column")
        vars(self).update(nnz_per_column=min(count, self.m))

    def _slots(self, positions: jax.Array) -> list[jax.Array]:
        edges = [self.m * k // self.nnz_per_column for k in range(self.nnz_per_column + 1)]
        return [self._slot_in(*edges[k : k + 2], positions) for k in range(self.nnz_per_column)]


@checked_pytree
class MSketch(Hashed):
    """Clarkson and Woodruff's sketch for every nice loss."""

    weighted = True

    def _levels(self) -> tuple[list[int], np.ndarray]:
        count = min(3, self.m)
        edges = [-(-self.m * level // count) for level in range(count + 1)]
        branching = max(self.n * count / self.m, 4) ** 0.5
        rates = branching ** -np.arange(count, dtype=float)
        return edges, rates / rates.sum()

    @property
    def weights(self) -> jax.Array:
        edges, shares = self._levels()
        return jnp.asarray(np.repeat(1 / shares, np.diff(edges)))

    def _slots(self, positions: jax.Array) -> list[jax.Array]:
        edges, shares = self._levels()
        draw = random_bits(seed_of(self.key, "level", self.m), positions)
        slot = self._slot_in(*edges[:2], positions)
        for level in range(1, len(shares)):
            reached = draw < np.uint32(shares[level:].sum() * 2**32)
            slot = jnp.where(reached, self._slot_in(*edges[level : level + 2], positions), slot)
        return [slot]
