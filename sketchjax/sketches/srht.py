"""The subsampled randomised Hadamard transform."""

import jax
import numpy as np
from jax import lax

from sketchjax.sketches.base import checked_pytree
from sketchjax.sketches.generated import Generated
from sketchjax.sketches.hashing import as_sign, random_bits, seed_of, shuffled


@checked_pytree
class SRHT(Generated):
    """Random signs, the Hadamard transform, then m of its rows."""

    def _columns(self, positions: jax.Array, dtype: np.dtype) -> jax.Array:
        width = (self.n - 1).bit_length()
        kept = shuffled(seed_of(self.key, "kept"), self._positions(self.m), width)
        flips = random_bits(seed_of(self.key, "flip", self.m), positions)[:, None]
        parity = lax.population_count(positions[:, None] & kept[None]) + flips
        return as_sign(parity, dtype) * self.m**-0.5
