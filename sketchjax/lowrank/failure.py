"""Inside a program a problem fails alone: it gets a status, NaN results and zero gradients."""

from typing import Any, TypeVar

import jax
import jax.numpy as jnp

from sketchjax.status import Status
from sketchjax.tracing import standard_promotion

T = TypeVar("T")


def status_of(*failures: tuple[Any, Any]) -> jax.Array:
    """The code of the first failure that happened, or of `CONVERGED`."""
    code = jnp.int32(Status.CONVERGED)
    for happened, status in reversed(failures):
        code = jnp.where(happened, jnp.asarray(status, jnp.int32), code)
    return code


def nan_if_failed(status_code: jax.Array, arrays: T) -> T:
    """The arrays, or NaN in their place."""
    failed = status_code >= int(Status.NONFINITE)
    return jax.tree.map(lambda array: jnp.where(failed, jnp.nan, array), arrays)


@jax.custom_jvp
def gated(sound: jax.Array, inputs: T) -> T:
    """`inputs` unchanged, but a problem that is not `sound` adds zero to their gradients."""
    return inputs


@gated.defjvp
@standard_promotion()
def _gated_jvp(primals: Any, tangents: Any) -> Any:
    def gate(tangent: jax.Array) -> jax.Array:
        if tangent.dtype == jax.dtypes.float0:
            return tangent
        return jnp.where(primals[0], tangent, 0)

    return gated(*primals), jax.tree.map(gate, tangents[1])
