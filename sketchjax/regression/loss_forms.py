"""The caller's loss, checked, and the forms of it that solvers minimise."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from sketchjax.arguments.options import as_loss
from sketchjax.arguments.probing import SLACK, unexplained_change, with_traits
from sketchjax.core.internals import is_traced
from sketchjax.core.stacking import Stacked, broadcast, is_stacked
from sketchjax.core.transfer import for_jit
from sketchjax.losses import L1, Huber, Loss, Traits, traits_of

_UNIT_HUBER = Huber(1.0)


def checked_loss(loss: Any, dtype: np.dtype) -> Loss:
    """`loss` with parameters of type `dtype`, and with its traits known."""
    loss = with_traits(as_loss(loss, dtype), dtype)
    traits = traits_of(loss)
    if traits.counting:
        raise ValueError("the loss L0 is for low-rank approximation only; try Tukey() or L1()")
    if traits.power is None or is_traced(loss):
        return loss
    if traits.power < 1:
        raise ValueError(f"regression needs Lp with p ≥ 1, got p = {traits.power}")
    return L1() if traits.power == 1 else loss


def checked_losses(loss: Any, dtype: np.dtype, trailing: int = 0) -> Any:
    """`checked_loss`, or `Stacked` losses if it is that or its parameters are arrays.

    Their axes are followed by so many `trailing` ones of length 1.
    """
    if isinstance(loss, Loss) and loss.traits() is not None:
        shape = np.broadcast_shapes(*map(np.shape, jax.tree.leaves(loss)))
        if shape:
            spread = jax.tree.map(lambda leaf: Stacked(leaf, np.ndim(leaf)), loss)
            loss = Stacked(broadcast(spread, shape), len(shape))
    if not is_stacked(loss):
        return checked_loss(loss, dtype)
    leaves, axes = jax.tree.leaves(loss), loss.axes

    def prepared(leaf: Any) -> Any:
        leaf = leaf.reshape(leaf.shape[:axes] + (1,) * trailing + leaf.shape[axes:])
        return for_jit(leaf, dtype) if leaf.dtype.kind not in "iub" or declared else leaf

    # What is known of all of them is what is known of one with traced parameters.
    one = jax.tree.map(
        lambda a: jax.ShapeDtypeStruct(a.shape[axes:], jax.typeof(a).dtype), loss.tree
    )
    declared = type(loss.tree).traits is not Loss.traits
    structure = jax.tree.structure(jax.eval_shape(lambda one: checked_loss(one, dtype), one))
    return Stacked(jax.tree.unflatten(structure, map(prepared, leaves)), axes + trailing)


def is_linear_program(loss: Loss) -> bool:
    """Whether the fit is a linear program (or, with a ridge, a quadratic one)."""
    check = traits_of(loss).check
    return check is not None and check.width is None


def quantile_level(loss: Loss) -> Any:
    """The tau of a check loss, and one half for any other."""
    check = traits_of(loss).check
    return 0.5 if check is None else check.tau


def kink_width(dtype: Any) -> float:
    """In units of the scale. It balances the bias against the rounding of a secant."""
    return float(jnp.finfo(dtype).eps) ** 0.45


class RoundedKinks(Loss):
    """Any loss, averaged over ±`width` where that window holds a kink."""

    def __init__(self, formula: Loss, width: Any) -> None:
        self.formula, self.width = formula, width

    @property
    def convex(self) -> bool:  # type: ignore[override]
        return self.formula.convex

    def traits(self) -> Traits:
        return Traits(kinked=True)

    def _window(self, r: ArrayLike) -> tuple[jax.Array, jax.Array, jax.Array, jax.Array]:
        """Whether it holds a kink, its two ends, and a length that is safe to divide by."""
        low, high = jnp.asarray(r - self.width), jnp.asarray(r + self.width)
        slack = SLACK * jnp.abs(self.formula.psi(high))
        kink = unexplained_change(self.formula, low, high) > slack
        return kink, low, high, jnp.where(kink, high - low, 1)

    def __call__(self, r: ArrayLike) -> jax.Array:
        return self.formula(r)

    def psi(self, r: ArrayLike) -> jax.Array:
        kink, low, high, length = self._window(r)
        secant = (self.formula(high) - self.formula(low)) / length
        return jnp.where(kink, secant, self.formula.psi(jnp.where(kink, high, r)))

    def curvature(self, r: ArrayLike) -> jax.Array:
        kink, low, high, length = self._window(r)
        secant = (self.formula.psi(high) - self.formula.psi(low)) / length
        return jnp.where(kink, secant, self.formula.curvature(jnp.where(kink, high, r)))

    def weight(self, r: ArrayLike) -> jax.Array:
        """That of the symmetric part, since ψ need not vanish at 0."""
        size = jnp.maximum(jnp.abs(r), self.width)
        return (self.formula.psi(size) - self.formula.psi(-size)) / (2 * size)


class RoundedCheck(Loss):
    """The check loss averaged over [−1, 1], which moves its minimiser only to second order."""

    convex = True

    def __init__(self, tau: Any) -> None:
        self.tau = tau

    def traits(self) -> Traits:
        return Traits(linear=True)

    def __call__(self, r: ArrayLike) -> jax.Array:
        return _UNIT_HUBER(r) / 2 + (self.tau - 0.5) * r

    def psi(self, r: ArrayLike) -> jax.Array:
        return _UNIT_HUBER.psi(r) / 2 + (self.tau - 0.5)

    def weight(self, r: ArrayLike) -> jax.Array:
        """That of the symmetric part, since a linear term has no curvature to bound."""
        return _UNIT_HUBER.weight(r) / 2


class RoundedPower(Loss):
    """|v|ᵖ, with the point at 0 rounded over a width of 1 where p < 2."""

    convex = True

    def __init__(self, p: Any) -> None:
        self.p = p

    def traits(self) -> Traits:
        return Traits(power=self.p)

    def _square(self, v: ArrayLike) -> jax.Array:
        dtype = jnp.result_type(v)
        rounding = jnp.where(self.p < 2, 1, 1e-30).astype(dtype)
        return jnp.minimum(jnp.square(v) + rounding, jnp.finfo(dtype).max)

    def __call__(self, r: ArrayLike) -> jax.Array:
        return self.weight(r) * self._square(r) / self.p

    def weight(self, r: ArrayLike) -> jax.Array:
        # Unlike a power, these two are vectorised on a CPU.
        return self.p * jnp.exp((self.p / 2 - 1) * jnp.log(self._square(r)))

    def psi(self, r: ArrayLike) -> jax.Array:
        return self.weight(r) * r

    def curvature(self, r: ArrayLike) -> jax.Array:
        rounded = jnp.where(self.p < 2, 1 / self._square(r), 0)
        return self.weight(r) * (self.p - 1 + (2 - self.p) * rounded)
