"""How much work goes into one block: the only place that tells platforms apart."""

from typing import Any

import jax
import numpy as np

# A CPU block stays in cache. An accelerator block only bounds the temporaries.
_CPU_BLOCK_BYTES = 3 << 20
_ACCELERATOR_BLOCK_BYTES = 1 << 29
_ACCELERATOR_TABLE_SIZE = 1 << 21
_TRANSPOSED_BYTES = 1 << 18
# Fewer runs than this would be split again, and more would make their sums a pass of their own.
_FEWEST_RUNS, _MOST_RUNS, _SHORTEST_RUN = 32, 1024, 1024
_UNCOPIED_ENTRIES = 1 << 24


def on_cpu() -> bool:
    """Whether programs run on a CPU by default."""
    return jax.default_backend() == "cpu"


def is_sharded(array: Any) -> bool:
    """Whether the array, or the tracer that stands for it, may be spread over several devices.

    Inside `shard_map` it is one device's own, but block loops fail the check of varying axes.
    """
    kind = jax.typeof(array)
    mesh = kind.sharding.mesh
    spread = (size > 1 for axis, size in mesh.shape.items() if axis not in mesh.manual_axes)
    return any(spread) or bool(kind.manual_axis_type.varying)


def block_length(count: int, item_size: int, dtype: Any, *, at_least: int = 1) -> int:
    """How many of `count` items, each of `item_size` numbers, to work on at once.

    The blocks are of nearly equal length, so the last one is short by fewer items than there are
    blocks.
    """
    budget = _CPU_BLOCK_BYTES if on_cpu() else _ACCELERATOR_BLOCK_BYTES
    longest = max(budget // max(item_size * np.dtype(dtype).itemsize, 1), at_least)
    blocks = max(-(-count // longest), 1)
    return max(-(-count // blocks), 1)


def group_length(count: int, problem_size: int, dtype: Any, at_least: int, times: int) -> int:
    """How many of `count` problems, each of `problem_size` numbers, to solve at once.

    A CPU's cache must hold three copies of each, or of one in so many `times`, but XLA is slow on
    a group of one. On an accelerator, each group pays to launch every kernel of every step.
    """
    if not on_cpu():
        return block_length(count, -(-problem_size // 4), dtype, at_least=at_least)
    at_least = max(at_least, block_length(2, problem_size, dtype))
    return block_length(count, -(-3 * problem_size // times), dtype, at_least=at_least)


def scatter_copies(updates: int, slots: int, item_size: int) -> int:
    """Into how many copies of a table of `slots` items to spread `updates` additions.

    An accelerator's threads queue up for a small table. A CPU adds one item at a time.
    """
    if on_cpu():
        return 1
    return max(min(_ACCELERATOR_TABLE_SIZE // (slots * item_size), updates // (16 * slots)), 1)


def hadamard_radix() -> int:
    """The largest Hadamard factor to multiply by at once.

    In a CPU's cache arithmetic is the cost. On an accelerator each factor is a pass over memory.
    """
    return 16 if on_cpu() else 64


def scatter_lanes(updates: int, slots: int) -> int:
    """Into how many separate scatters to split `updates` additions to a table of `slots` items.

    A CPU runs each scatter on one core. Separate ones run side by side.
    """
    return 2 if on_cpu() and updates >= max(32 * slots, 1 << 16) else 1


def fuses_reductions() -> bool:
    """Whether a product with a few vectors is faster written as a sum, which needs no temporary."""
    return not on_cpu()


def equal_runs(count: int, size: int) -> int:
    """Into how many equal runs to split the sums down a large matrix of `count` rows, or 1.

    An accelerator's compiler splits them itself, but copies the matrix to make the runs equal.
    """
    if on_cpu() or size < _UNCOPIED_ENTRIES:
        return 1
    most = min(count // _SHORTEST_RUN, _MOST_RUNS)
    return next((runs for runs in range(most, _FEWEST_RUNS, -1) if count % runs == 0), 1)


def launches_kernels() -> bool:
    """Whether each kernel costs so much to start that a short loop is better written out."""
    return not on_cpu()


def avoids_lapack(width: int) -> bool:
    """Whether to factor a matrix of this width without LAPACK.

    From 32 columns on it starts its own threads, which then spin for a tenth of a second and halve
    the speed of the passes that follow. For wide matrices its speed is worth that.
    """
    return on_cpu() and 32 <= width <= 160


def avoids_tall_lapack(size: int) -> bool:
    """The same for the QR or SVD of a tall matrix with this many entries."""
    return on_cpu() and size > 8192


def has_cache_blocks() -> bool:
    """Whether several steps on one block cost only one pass over memory."""
    return on_cpu()


def reads_host_memory() -> bool:
    """Whether a program can read an aligned NumPy array in place."""
    return on_cpu()


def worth_transposing(shape: tuple[int, int], dtype: Any) -> bool:
    """Whether a matrix is so small that a transposed copy costs less than its products save."""
    return shape[0] * shape[1] * np.dtype(dtype).itemsize <= _TRANSPOSED_BYTES
