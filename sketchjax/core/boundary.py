"""What every public call does on the way in and out, to leave the caller's process as it was."""

import contextlib
import contextvars
import functools
import gc
from collections.abc import Callable, Iterator
from typing import Any, ParamSpec, TypeVar

import jax
import numpy as np

from sketchjax.core.internals import is_eager
from sketchjax.core.programs import make_room
from sketchjax.core.transfer import LARGE_BYTES, private_copy

P = ParamSpec("P")
T = TypeVar("T")

# These settings catch accidents in the caller's own code. The library mixes dtypes and ranks, and
# moves arguments and statuses between host and device, on purpose.
_LIBRARY_SETTINGS: dict[Any, Any] = {
    jax.numpy_rank_promotion: "allow",
    jax.numpy_dtype_promotion: "standard",
    jax.transfer_guard_host_to_device: "allow",
    jax.transfer_guard_device_to_host: "allow",
    jax.transfer_guard_device_to_device: "allow",
}
_NO_BUFFER = (float, int, str, np.generic, jax.Array)
_callers_settings = contextvars.ContextVar[dict[Any, Any]]("callers_settings")


def public(function: Callable[P, T]) -> Callable[P, T]:
    """Make `function` a public call.

    It runs under the library's JAX settings, with room for the programs that it may compile. Once
    it returns, nothing reads the host arrays that it was given.
    """

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        make_room()
        token = _callers_settings.set({setting: setting.value for setting in _LIBRARY_SETTINGS})
        try:
            with under(_LIBRARY_SETTINGS):
                if is_eager():
                    return _finished(function(*args, **kwargs), _host_buffers(args, kwargs))
                options = {name: _detached(value) for name, value in kwargs.items()}
                return function(*map(_detached, args), **options)  # type: ignore[arg-type]
        finally:
            _callers_settings.reset(token)

    return call


def callers_settings() -> dict[Any, Any]:
    """The settings that this public call has replaced, for running the caller's own code."""
    return _callers_settings.get({})


@contextlib.contextmanager
def under(settings: dict[Any, Any]) -> Iterator[None]:
    """Give each of these JAX settings its value."""
    with contextlib.ExitStack() as stack:
        for setting, value in settings.items():
            stack.enter_context(setting(value))
        yield


def _finished(result: T, on_host: list[Any]) -> T:
    """JAX may read a host buffer in place, at any time until the result is ready."""
    if on_host:
        jax.block_until_ready(result)
    if any(getattr(leaf, "nbytes", LARGE_BYTES) >= LARGE_BYTES for leaf in on_host):
        # JAX lets go of such a buffer only when Python's collector next runs.
        gc.collect(0)
    return result


def _leaves(arguments: Any) -> list[Any]:
    """JAX warns of an iterator, such as a stream's, unless it is named as a leaf."""
    return jax.tree.leaves(arguments, is_leaf=lambda node: isinstance(node, Iterator))


def _host_buffers(args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    """The single numbers in a method's own fit are left out, or `predict` would always wait."""
    own = [leaf for leaf in _leaves(args[:1]) if getattr(leaf, "ndim", 1)]
    leaves = own + _leaves((args[1:], kwargs))
    return [leaf for leaf in leaves if not (isinstance(leaf, _NO_BUFFER) or callable(leaf))]


def _detached(argument: Any) -> Any:
    """A transformation leaves nothing to wait for, and a gradient reads its inputs again later.

    So the NumPy leaves of fits, losses and sketches are copied. `on_device` copies the data.
    """
    if isinstance(argument, np.ndarray) and argument.ndim:
        return argument
    if not any(type(leaf) is np.ndarray for leaf in _leaves(argument)):
        return argument
    return jax.tree.map(lambda x: private_copy(x) if type(x) is np.ndarray else x, argument)
