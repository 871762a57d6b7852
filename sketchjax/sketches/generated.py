"""Dense sketches, whose entries are generated one block at a time."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from sketchjax.core.hashing import (
    counter,
    normal_entries,
    seed_of,
    uniform_entries,
)
from sketchjax.core.internals import is_traced
from sketchjax.core.loops import accumulate
from sketchjax.core.products import transposed_dot
from sketchjax.core.tuning import block_length
from sketchjax.operators.sparse import Sparse
from sketchjax.sketches.base import Oblivious


class Generated(Oblivious):
    """A sketch with a formula for each entry."""

    def _entries(self, positions: jax.Array, outputs: jax.Array, dtype: np.dtype) -> jax.Array:
        """The block of Sᵀ with rows `positions` and columns `outputs`."""
        raise NotImplementedError

    def apply_dense(self, block: jax.Array, start: jax.Array | None) -> jax.Array:
        length = block_length(len(block), self.m + block.shape[1], block.dtype, at_least=256)
        return accumulate(_add_rows, (self.m, block.shape[1]), length, (self, start), block)

    def apply_sparse(self, block: Sparse, start: jax.Array | None) -> jax.Array:
        """A few rows of S at a time, each of which costs one pass over the entries."""
        count, d = len(block.values), block.shape[1]
        positions = self._positions(block.rows if count < block.shape[0] else block.shape[0], start)
        if count < block.shape[0]:
            # Most rows are empty, so each entry stands as a row of its own.
            block = Sparse(block.values, jnp.arange(count), block.columns, (count, d))
        height = block_length(self.m, len(positions), block.dtype, at_least=16)

        @jax.checkpoint
        def slab(outputs: jax.Array) -> jax.Array:
            return block.transposed_times(self._entries(positions, outputs, block.dtype)).T

        outputs = counter(self.m + -self.m % height).reshape(-1, height)
        return lax.map(slab, outputs).reshape(-1, d)[: self.m]

    def _todense(self, dtype: np.dtype) -> jax.Array:
        return self._entries(self._positions(self.n), counter(self.m), dtype).T


def _add_rows(context: Any, total: jax.Array, block: jax.Array, offset: jax.Array) -> jax.Array:
    sketch, start = context
    positions = sketch._positions(len(block), start, offset)
    return total + transposed_dot(sketch._entries(positions, counter(sketch.m), block.dtype), block)


@dataclasses.dataclass(frozen=True, eq=False)
class Gaussian(Generated):
    """Independent N(0, 1/m) entries, so that E[SᵀS] = I.

    It needs the fewest rows of any embedding, about d/ε², and is the slowest to apply: m
    multiplications for each number of A. Entries have 24 random bits and stop at 5.4 standard
    deviations.
    """

    def _entries(self, positions: jax.Array, outputs: jax.Array, dtype: np.dtype) -> jax.Array:
        return normal_entries(self.key, self.m, positions, outputs, dtype)


@dataclasses.dataclass(frozen=True, eq=False)
class Stable(Generated):
    """Independent standard symmetric p-stable entries, for 0 < p ≤ 2.

    Each entry of `S @ x` is ‖x‖ₚ times such a variable, whose characteristic function is
    exp(−|t|ᵖ). p = 1 is Cauchy, where median |S @ x| estimates ‖x‖₁, and p = 2 is N(0, 2). `p` may
    be traced, but counts as a constant in derivatives. Under p = 0.25, use float64: the largest
    entries overflow float32.
    """

    p: Any = 1.0

    unbiased = False

    @property
    def power(self) -> float:  # type: ignore[override]
        return self.p

    def __post_init__(self) -> None:
        super().__post_init__()
        if not is_traced(self.p):
            vars(self).update(p=float(self.p))
            if not 0 < self.p <= 2:
                raise ValueError(f"p must lie in (0, 2], got {self.p}")

    def _entries(self, positions: jax.Array, outputs: jax.Array, dtype: np.dtype) -> jax.Array:
        """Chambers, Mallows and Stuck's formula, from an angle and an exponential variable."""

        def uniforms(use: str) -> jax.Array:
            return uniform_entries(seed_of(self.key, use, self.m), positions, outputs, dtype)

        turn = uniforms("angle")
        cosine = _sine(1 - jnp.abs(turn))
        if isinstance(self.p, float) and self.p == 1:
            return _sine(turn) / cosine
        p = lax.stop_gradient(jnp.asarray(self.p, dtype))
        p = jnp.where((p > 0) & (p <= 2), p, jnp.nan)
        waiting = -jnp.log1p((uniforms("waiting") - 1) / 2)
        spread = _sine(1 - jnp.abs((1 - p) * turn)) / (waiting * cosine)
        angle = jnp.abs(p * turn)
        sine = jnp.sign(turn) * _sine(jnp.minimum(angle, 2 - angle))
        return sine / cosine * jnp.exp(jnp.log(spread) * ((1 - p) / p))


def _sine(turn: jax.Array) -> jax.Array:
    """sin(turn·π/2) on [−1, 1] by its series, which vectorises where XLA's sine does not."""
    total = jnp.zeros_like(turn)
    for power in range(21 if turn.dtype == jnp.float64 else 13, 0, -2):
        total = (math.pi / 2) ** power / math.factorial(power) - total * turn**2
    return total * turn
