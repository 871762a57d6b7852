"""Finds the traits of a user's own loss from its values."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from sketchjax.core.internals import is_traced
from sketchjax.losses import Check, Loss, Traits

# Steps of 3% from 1e-5 to 1e5, on both sides of zero.
_GRID = np.geomspace(1e-5, 1e5, 800)
_GRID = np.concatenate([-_GRID[::-1], _GRID])
# ψ jumps where it changes by this many times what its curvature at either end explains.
_JUMP = 1.5
#: The error allowed in a user's ψ, as a share of its size.
SLACK = 1e-4


def with_traits(loss: Loss, dtype: np.dtype) -> Loss:
    """`loss` itself if it declares its traits, and otherwise a loss with its formula that does."""
    if not hasattr(loss, "convex"):
        raise TypeError(f"the loss {type(loss).__name__} must declare convex = True or False")
    return Probed.of(loss, dtype) if loss.traits() is None else loss


def as_given(loss: Loss) -> Loss:
    """The caller's own loss, from the result of `with_traits`."""
    return loss.formula if isinstance(loss, Probed) else loss


def findings_of(loss: Loss) -> tuple[bool, bool, bool] | None:
    """The other arguments of `Probed`, for a result of `with_traits` that is one."""
    return (loss.monotone, loss.jumps, loss.two_slopes) if isinstance(loss, Probed) else None


class Probed(Loss):
    """A user's formula, with the traits that its values on a grid show."""

    def __init__(self, formula: Loss, monotone: bool, jumps: bool, two_slopes: bool) -> None:
        self.formula, self.monotone, self.jumps = formula, monotone, jumps
        self.two_slopes = two_slopes

    @classmethod
    def of(cls, formula: Loss, dtype: np.dtype) -> "Probed":
        """A traced parameter has no value yet, so an arbitrary one in (0, 1) stands in for it."""
        rng = np.random.default_rng(0)

        def known(leaf: Any) -> Any:
            if not is_traced(leaf):
                return leaf
            return np.sort(rng.uniform(0.2, 0.8, leaf.size)).reshape(leaf.shape).astype(leaf.dtype)

        with jax.ensure_compile_time_eval():
            found = _probe(jax.tree.map(known, formula), _GRID.astype(dtype))
        # A formula that closes over a traced value gets the solver that suits any loss.
        monotone, jumps, two_slopes = (True, True, False) if is_traced(found) else found.tolist()
        return cls(formula, monotone, jumps, two_slopes)

    @property
    def convex(self) -> bool:  # type: ignore[override]
        return self.formula.convex and self.monotone

    @property
    def scale_free(self) -> bool:  # type: ignore[override]
        return self.formula.scale_free or self.two_slopes

    @property
    def symmetric(self) -> bool:
        return self.formula.symmetric

    def traits(self) -> Traits:
        if not self.two_slopes:
            return Traits(kinked=self.jumps)
        dtypes = [leaf.dtype for leaf in jax.tree.leaves(self.formula)]
        left, right = self.psi(jnp.array([-1, 1], jnp.result_type(float, *dtypes)))
        return Traits(check=Check(right / (right - left), right - left))

    def in_range(self) -> ArrayLike:
        check = self.traits().check
        valid = self.formula.in_range()
        return valid if check is None else valid & (check.tau > 0) & (check.tau < 1)

    def __call__(self, r: ArrayLike) -> jax.Array:
        return self.formula(r)

    def psi(self, r: ArrayLike) -> jax.Array:
        return self.formula.psi(r)

    def curvature(self, r: ArrayLike) -> jax.Array:
        return self.formula.curvature(r)

    def weight(self, r: ArrayLike) -> jax.Array:
        return self.formula.weight(r)

    def __repr__(self) -> str:
        return repr(self.formula)


@jax.jit
def _probe(loss: Loss, grid: jax.Array) -> jax.Array:
    """Whether ψ never falls, whether it jumps, and whether it has one value on each side of 0."""
    psi = loss.psi(grid)
    # A formula such as log-cosh has errors near 0 of the size of a rounding of its slope at 1.
    slack = SLACK * jnp.abs(psi) + SLACK * jnp.abs(loss.psi(jnp.ones_like(psi)))
    slack = jnp.maximum(slack[1:], slack[:-1])
    ends = jnp.where(grid < 0, psi[0], psi[-1])
    level = jnp.abs(psi - ends) <= 4 * jnp.finfo(grid.dtype).eps * jnp.abs(ends)
    return jnp.stack(
        [
            ~(jnp.diff(psi) < -slack).any(),
            (unexplained_change(loss, grid[:-1], grid[1:]) > slack).any(),
            level.all() & (psi[0] < 0) & (psi[-1] > 0),
        ]
    )


def unexplained_change(loss: Loss, low: jax.Array, high: jax.Array) -> jax.Array:
    """How much more ψ changes from `low` to `high` than its curvature allows."""
    curvature = jnp.maximum(jnp.abs(loss.curvature(low)), jnp.abs(loss.curvature(high)))
    return jnp.abs(loss.psi(high) - loss.psi(low)) - _JUMP * curvature * (high - low)
