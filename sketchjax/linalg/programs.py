"""Compiles a call that has no use for explicit mesh axes."""

import functools
from collections.abc import Callable
from typing import Any

import jax

from sketchjax.linalg.sharding import with_automatic_axes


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
