"""Times sketchjax and its peers on one problem, checks every answer and prints the ratios."""

import ctypes
import dataclasses
import functools
import gc
import re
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
_TIME_BUDGET = 1.5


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
    """The answer of a peer that runs in another language, with the time that it measured."""

    answer: Any
    seconds: float


@dataclasses.dataclass
class Measurement:
    seconds: float
    first_call: float
    megabytes: float | None
    error: float


def _resident(field: str) -> float:
    status = Path("/proc/self/status").read_text()
    return int(re.findall(rf"{field}:\s+(\d+)", status)[0]) / 1024


def _timed(call: Callable[[], Any]) -> tuple[float, Any]:
    start = time.perf_counter()
    answer = jax.block_until_ready(call())
    return time.perf_counter() - start, answer


def _timed_with_memory(call: Callable[[], Any]) -> tuple[float, float | None]:
    """One call's time, and how far it raises the resident memory (on Linux, for CPU runs)."""
    if sys.platform != "linux" or jax.default_backend() != "cpu":
        return _timed(call)[0], None
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    before = _resident("VmRSS")
    return _timed(call)[0], _resident("VmHWM") - before


@functools.lru_cache(maxsize=3)
def measure(call: Callable[[], Any], error: Callable[[Any], float]) -> Measurement:
    """The best of up to ten warm calls. A call that takes over ten seconds runs only once.

    Rows that follow each other and share a peer share its measurement.
    """
    first_call, answer = _timed(call)
    if isinstance(answer, TimedElsewhere):
        return Measurement(answer.seconds, answer.seconds, None, float(error(answer.answer)))
    score = float(error(answer))
    del answer
    if first_call > 10:
        return Measurement(first_call, first_call, None, score)
    # BLAS threads keep spinning for a moment after the check.
    time.sleep(0.2)
    seconds, megabytes = _timed_with_memory(call)
    repeats = min(9, int(_TIME_BUDGET / seconds))
    seconds = min([seconds] + [_timed(call)[0] for _ in range(repeats)])
    return Measurement(seconds, first_call, megabytes, score)


def _duration(seconds: float) -> str:
    return f"{seconds:.3g} s" if seconds >= 1 else f"{seconds * 1e3:.3g} ms"


def _memory(megabytes: float | None) -> str:
    return "" if megabytes is None else f"{megabytes:.0f} MB"


def run(comparison: Comparison) -> bool:
    """Print a Markdown row for each peer. Returns whether our answer was accurate enough."""
    ours = measure(comparison.ours, comparison.error)
    if ours.seconds == ours.first_call:
        ours.seconds, ours.megabytes = _timed_with_memory(comparison.ours)
    accurate = ours.error <= comparison.tolerance
    left = [
        comparison.name,
        _duration(ours.seconds),
        f"{max(ours.first_call - ours.seconds, 0):.1f} s",
        _memory(ours.megabytes),
        f"{ours.error:.0e}" + ("" if accurate else " INACCURATE"),
    ]
    for name, call in comparison.peers.items():
        peer = measure(call, comparison.error)
        target = comparison.targets.get(name)
        right = [name, _duration(peer.seconds), _memory(peer.megabytes), f"{peer.error:.0e}"]
        right += [f"{peer.seconds / ours.seconds:.3g}×", f"{target:g}×" if target else ""]
        print("| " + " | ".join(left + right) + " |", flush=True)
        left = [""] * len(left)
    if not comparison.peers:
        print("| " + " | ".join(left + [""] * 6) + " |", flush=True)
    return accurate
