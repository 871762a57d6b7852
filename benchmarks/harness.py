"""Times sketchjax and its peers on one problem, checks every answer and prints the ratios."""

import ctypes
import dataclasses
import functools
import gc
import re
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax

HEADER = (
    "| case | sketchjax | compile | peak memory | error | peer | its time | its memory | its error "
    "| ratio | target |\n" + "|---" * 11 + "|"
)
_FEWEST_ROUNDS, _MOST_ROUNDS = 3, 9
# In seconds.
_TIME_BUDGET, _SLOW_PEER, _SHORT_TURN = 3.0, 10.0, 0.05
# BLAS threads keep spinning for this long after a call, and would slow the next side.
_BLAS_SPIN = 0.15


@dataclasses.dataclass
class Comparison:
    """One problem. `error` scores any side's answer, and ours must be within `tolerance`.

    `targets` maps a peer's name to the speed-up that we aim for.
    """

    name: str
    ours: Callable[[], Any]
    peers: dict[str, Callable[[], Any]]
    error: Callable[[Any], float]
    tolerance: float
    targets: dict[str, float] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass
class TimedElsewhere:
    """The answer of a side that runs in another process, with the time that it measured."""

    answer: Any
    seconds: float


@dataclasses.dataclass
class Measurement:
    """One side of a comparison. `times` are those of its warm calls."""

    call: Callable[[], Any]
    first_call: float
    error: float
    elsewhere: bool
    megabytes: float | None = None
    times: list[float] = dataclasses.field(default_factory=list)

    @property
    def seconds(self) -> float:
        return statistics.median(self.times or [self.first_call])


def _resident(field: str) -> float:
    status = Path("/proc/self/status").read_text()
    return int(re.findall(rf"{field}:\s+(\d+)", status)[0]) / 1024


def _timed(call: Callable[[], Any]) -> tuple[float, Any]:
    start = time.perf_counter()
    answer = jax.block_until_ready(call())
    return time.perf_counter() - start, answer


def _peak_memory(call: Callable[[], Any]) -> float | None:
    """How far one call raises the resident memory, in megabytes (on Linux, for CPU runs)."""
    if sys.platform != "linux" or jax.default_backend() != "cpu":
        return None
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    before = _resident("VmRSS")
    _timed(call)
    return _resident("VmHWM") - before


@functools.lru_cache(maxsize=3)
def _first_call(
    call: Callable[[], Any], error: Callable[[Any], float]
) -> tuple[float, float, bool]:
    """Its time, its error and whether it ran elsewhere. Neighbouring rows share a peer's."""
    seconds, answer = _timed(call)
    if elsewhere := isinstance(answer, TimedElsewhere):
        seconds, answer = answer.seconds, answer.answer
    return seconds, float(error(answer)), elsewhere


def _turn(call: Callable[[], Any]) -> float:
    """One side's time in one round. A short call is repeated, since its first run starts cold."""
    time.sleep(_BLAS_SPIN)
    seconds, answer = _timed(call)
    if isinstance(answer, TimedElsewhere):
        return answer.seconds
    repeats = min(int(_SHORT_TURN / seconds), 25)
    return statistics.median([seconds] + [_timed(call)[0] for _ in range(repeats)])


def measure(comparison: Comparison) -> list[Measurement]:
    """Ours and then each peer, in interleaved rounds. A very slow peer runs only once."""
    calls = [comparison.ours, *comparison.peers.values()]
    ours, *peers = sides = [Measurement(c, *_first_call(c, comparison.error)) for c in calls]
    timed = [ours, *(peer for peer in peers if peer.first_call < _SLOW_PEER)]
    for side in timed:
        side.megabytes = None if side.elsewhere else _peak_memory(side.call)
    start = time.perf_counter()
    for rounds in range(_MOST_ROUNDS):
        if rounds >= _FEWEST_ROUNDS and time.perf_counter() - start > _TIME_BUDGET:
            break
        for side in timed:
            side.times.append(_turn(side.call))
    return sides


def _duration(seconds: float) -> str:
    return f"{seconds:.3g} s" if seconds >= 1 else f"{seconds * 1e3:.3g} ms"


def _memory(megabytes: float | None) -> str:
    return "" if megabytes is None else f"{megabytes:.0f} MB"


def run(comparison: Comparison) -> bool:
    """Print a Markdown row for each peer. Returns whether our answer was accurate enough."""
    ours, *peers = measure(comparison)
    accurate = ours.error <= comparison.tolerance
    left = [
        comparison.name,
        _duration(ours.seconds),
        "" if ours.elsewhere else f"{max(ours.first_call - ours.seconds, 0):.1f} s",
        _memory(ours.megabytes),
        f"{ours.error:.0e}" + ("" if accurate else " INACCURATE"),
    ]
    for name, peer in zip(comparison.peers, peers, strict=True):
        target = comparison.targets.get(name)
        right = [name, _duration(peer.seconds), _memory(peer.megabytes), f"{peer.error:.0e}"]
        right += [f"{peer.seconds / ours.seconds:.3g}×", f"{target:g}×" if target else ""]
        print("| " + " | ".join(left + right) + " |", flush=True)
        left = [""] * len(left)
    if not comparison.peers:
        print("| " + " | ".join(left + [""] * 6) + " |", flush=True)
    return accurate
