"""The one derivative rule for every solver: the implicit function theorem."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero

from sketchjax.core.internals import standard_promotion

Root = TypeVar("Root")


def attach_derivative(
    equations: Callable[[Root, Any], Any],
    solve_linear: Callable[[Root, Any, Any], Root],
    root: Root,
    parameters: Any,
) -> Root:
    """`root`, given the derivatives of the solution of `equations(root, parameters) = 0`.

    Find `root` by any means from `stop_gradient(parameters)`. `solve_linear(root, parameters, e)`
    must return J⁻¹e, where J is the Jacobian of `equations` in `root`, and be linear in e. Where
    both functions can be differentiated, so can the result, to any order and in both modes. They
    must not close over traced values, and they cost nothing unless a derivative is taken.
    """
    return _identity(equations, solve_linear, root, parameters)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _identity(equations: Any, solve_linear: Any, root: Any, parameters: Any) -> Any:
    return root


@standard_promotion()
def _identity_jvp(equations: Any, solve_linear: Any, primals: Any, tangents: Any) -> Any:
    root, parameters = _identity(equations, solve_linear, *primals), primals[1]
    change = _partial_jvp(lambda values: equations(root, values), parameters, tangents[1])
    return root, jax.tree.map(jnp.negative, solve_linear(root, parameters, change))


_identity.defjvp(_identity_jvp, symbolic_zeros=True)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def known_value(function: Callable[[Any], Any], value: Any, parameters: Any) -> Any:
    """`function(parameters)`, where a solver has computed that `value` already."""
    return value


@standard_promotion()
def _known_value_jvp(function: Any, primals: Any, tangents: Any) -> Any:
    return known_value(function, *primals), _partial_jvp(function, primals[1], tangents[1])


known_value.defjvp(_known_value_jvp, symbolic_zeros=True)


def _partial_jvp(function: Callable[[Any], Any], primals: Any, tangents: Any) -> Any:
    """The tangent of `function`. Leaves that stay put get none, which saves a zero copy of A."""
    structure: Any
    leaves, structure = jax.tree.flatten(primals)
    moving = {
        index: tangent
        for index, tangent in enumerate(structure.flatten_up_to(tangents))
        if not isinstance(tangent, SymbolicZero)
    }

    def of_moving(values: dict[int, jax.Array]) -> Any:
        return function(structure.unflatten([values.get(i, x) for i, x in enumerate(leaves)]))

    return jax.jvp(of_moving, ({index: leaves[index] for index in moving},), (moving,))[1]
