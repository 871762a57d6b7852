"""Compiles calls, and releases the programs before they exhaust the process.

A compiled solver holds hundreds of memory maps, and a Linux process crashes when it has none left.
"""

import functools
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax

from sketchjax.core.sharding import with_automatic_axes

_PACKAGE = __name__.partition(".")[0]
_COMPILE_EVENT = "/jax/core/compile/backend_compile_duration"
_MAPS = Path("/proc/self/maps")
# Linux's default for vm.max_map_count. Where it is raised, this still bounds the programs' memory.
_MOST_MAPS = 65_530


def jit_on_any_mesh(*static: int) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """`jax.jit` with these static arguments, `with_automatic_axes` and replicated results."""

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def placed(*arguments: Any) -> Any:
            def call(traced: dict[int, Any]) -> Any:
                return function(*(traced.get(i, fixed) for i, fixed in enumerate(arguments)))

            traced = {i: value for i, value in enumerate(arguments) if i not in static}
            return with_automatic_axes(call, traced)

        return jax.jit(placed, static_argnums=static)

    return decorate


class _Room:
    """Lets the process use half of the maps that were free after the last release."""

    def __init__(self) -> None:
        self.ceiling, self.compiled = _MOST_MAPS // 2, False

    def notice(self, event: str, duration_secs: float, **kwargs: str | int) -> None:
        self.compiled |= event == _COMPILE_EVENT

    def make(self) -> None:
        """Release the library's programs if maps run short. Counting them takes milliseconds."""
        if not self.compiled:
            return
        self.compiled = False
        if count_maps() > self.ceiling:
            release()
            self.ceiling = (count_maps() + _MOST_MAPS) // 2


def count_maps() -> int:
    """The memory maps of this process."""
    return _MAPS.read_bytes().count(b"\n")


def release() -> None:
    """Drop every program that the library has compiled, and none of the caller's.

    That includes those that an eager `vmap` or `grad` derived from them.
    """
    for function in _jitted_functions():
        function.clear_cache()


def _jitted_functions() -> Iterator[Any]:
    def is_ours(name: Any) -> bool:
        return str(name).partition(".")[0] == _PACKAGE

    for module in [module for name, module in sys.modules.copy().items() if is_ours(name)]:
        for value in vars(module).copy().values():
            for member in vars(value).values() if isinstance(value, type) else [value]:
                if isinstance(member, _JITTED) and is_ours(getattr(member, "__module__", None)):
                    yield member


_JITTED = type(jax.jit(count_maps))
_room = _Room()
make_room = _room.make
if _MAPS.exists():
    jax.monitoring.register_event_duration_secs_listener(_room.notice)
