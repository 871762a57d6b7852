"""How much work goes into one block: the only place that tells platforms apart."""

from typing import Any

import jax
import numpy as np

# A CPU block stays in cache. An accelerator block only bounds the temporaries.
_CPU_BLOCK_BYTES = 3 << 20
_ACCELERATOR_BLOCK_BYTES = 1 << 30


def on_cpu() -> bool:
    """Whether programs run on a CPU by default."""
    return jax.default_backend() == "cpu"


def is_sharded(array: Any) -> bool:
    """Whether the array, or the tracer that stands for it, lives on a mesh of several devices."""
    return jax.typeof(array).sharding.mesh.size > 1


def block_length(count: int, item_size: int, dtype: Any, *, at_least: int = 1) -> int:
    """How many of `count` items, each of `item_size` numbers, to work on at once.

    The blocks are of nearly equal length, so the last one is short by fewer items than there are
    blocks.
    """
    budget = _CPU_BLOCK_BYTES if on_cpu() else _ACCELERATOR_BLOCK_BYTES
    longest = max(budget // max(item_size * np.dtype(dtype).itemsize, 1), at_least)
    blocks = max(-(-count // longest), 1)
    return max(-(-count // blocks), 1)
