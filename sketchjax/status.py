"""How a solve ended, and how that reaches the caller.

Inside a program a problem fails alone: it gets a status, NaN results and zero gradients.
"""

import enum
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from sketchjax.core.internals import is_eager, is_traced
from sketchjax.core.tracing import warn

__all__ = ["ConvergenceWarning", "Status"]

T = TypeVar("T")


class ConvergenceWarning(UserWarning):
    """A solver stopped before it reached its tolerance."""


class Status(enum.IntEnum):
    """The outcome of a solve. It prints as a sentence that says what to do.

    Batched and traced results hold an integer array, which compares equal to these members. The
    first two count as converged. From `NONFINITE` on, the results are NaN.

    Attributes:
        CONVERGED: The optimality conditions hold, to the tolerance.
        EXACT_FIT: The same, and the estimated scale is 0.
        MAX_STEPS: The steps or passes ran out first.
        NONFINITE: A row that counts holds NaN or infinity, or the loss overflowed.
        NEGATIVE_WEIGHTS: A weight is negative or not finite.
        NO_DATA: All weights are zero.
        BAD_PARAMETER: `scale`, `ridge`, `tol` or a parameter of the loss is out of range.
        UNEVEN_ROWS: A few rows are so large that they hide the others.
    """

    CONVERGED = 0
    EXACT_FIT = 1
    MAX_STEPS = 2
    NONFINITE = 3
    NEGATIVE_WEIGHTS = 4
    NO_DATA = 5
    BAD_PARAMETER = 6
    UNEVEN_ROWS = 7

    def __str__(self) -> str:
        return _ADVICE[self]

    def __format__(self, spec: str) -> str:
        return format(str(self), spec)


_ADVICE = {
    Status.CONVERGED: "converged",
    Status.EXACT_FIT: (
        "converged with scale 0, because most of the data fit exactly; "
        "for one-hot or mostly zero targets, pass a fixed scale"
    ),
    Status.MAX_STEPS: "stopped before converging; raise max_steps (svd: passes) or loosen tol",
    Status.NONFINITE: (
        "the data or the loss gave NaN or infinity; remove such values or give them weight 0"
    ),
    Status.NEGATIVE_WEIGHTS: "weights must be finite and not negative (with an MSketch, 0 or 1)",
    Status.NO_DATA: "there is nothing to fit, because all weights are zero",
    Status.BAD_PARAMETER: "scale, ridge, tol or a parameter of the loss is out of range",
    Status.UNEVEN_ROWS: (
        "a few rows, or their weights, are so large that they hide the others; "
        "fit in memory and outside transformations, or remove those rows"
    ),
}


class HasStatus:
    """Gives `status` and `converged` to a result that stores an integer array `status_code`."""

    status_code: jax.Array

    @property
    @jax.transfer_guard("allow")
    def status(self) -> Status | jax.Array:
        """A `Status` for one finished problem, otherwise the integer array of them."""
        if is_traced(self.status_code) or np.ndim(self.status_code):
            return self.status_code
        return Status(int(self.status_code))

    @property
    @jax.transfer_guard("allow")
    def converged(self) -> jax.Array:
        """Whether the solver reached its tolerance."""
        return self.status_code <= int(Status.EXACT_FIT)

    @jax.transfer_guard("allow")
    def describe_status(self) -> str:
        """The status in words; for a batch, how many problems have each."""
        if not np.ndim(self.status_code):
            return str(self.status)
        codes, counts = np.unique(np.asarray(self.status_code), return_counts=True)
        return "; ".join(f"{n} × {Status(code)}" for code, n in zip(codes, counts, strict=True))


def _target(index: tuple[int, ...]) -> str:
    return f"target {index[0]}"


def report(
    status_code: Any,
    caller: str,
    *,
    throw: bool,
    explain: Callable[[tuple[int, ...]], str | None] = lambda _: None,
    name: Callable[[tuple[int, ...]], str] = _target,
) -> None:
    """Outside transformations, raise on bad values (if `throw`) and warn if not converged.

    From the index of a status, `explain` may describe the bad value more exactly, and `name` says
    whose it is.
    """
    if is_traced(status_code) or not is_eager():
        return
    codes = np.asarray(status_code)

    def first(status: Status) -> tuple[tuple[int, ...], str]:
        index = tuple(map(int, np.unravel_index(np.argmax(codes == status), codes.shape)))
        return index, f"{caller} ({name(index)}): {status}" if index else f"{caller}: {status}"

    if throw and codes.max(initial=0) >= Status.NONFINITE:
        index, message = first(Status(codes.max()))
        raise ValueError(explain(index) or message)
    if (codes == int(Status.MAX_STEPS)).any():
        warn(first(Status.MAX_STEPS)[1], ConvergenceWarning)


def status_of(*failures: tuple[Any, Any]) -> jax.Array:
    """The code of the first failure that happened, or of `CONVERGED`."""
    code = jnp.int32(Status.CONVERGED)
    for happened, status in reversed(failures):
        code = jnp.where(happened, jnp.asarray(status, jnp.int32), code)
    return code


def weight_failures(weights: jax.Array) -> list[tuple[jax.Array, Status]]:
    """What can be wrong with weights, for `status_of`."""
    return [
        (~jnp.all((weights >= 0) & (weights < jnp.inf)), Status.NEGATIVE_WEIGHTS),
        (jnp.all(weights == 0), Status.NO_DATA),
    ]


def nan_if_failed(status_code: jax.Array, arrays: T) -> T:
    """The arrays, or NaN in their place."""
    failed = status_code >= int(Status.NONFINITE)
    return jax.tree.map(lambda array: jnp.where(failed, jnp.nan, array), arrays)


def gated(sound: jax.Array, inputs: T) -> T:
    """`inputs` unchanged, but a problem that is not `sound` adds zero to their gradients."""

    def gate(leaf: Any) -> Any:
        moves = is_traced(leaf) and jnp.issubdtype(leaf.dtype, jnp.floating)
        return jnp.where(sound, leaf, jax.lax.stop_gradient(leaf)) if moves else leaf

    return jax.tree.map(gate, inputs)
