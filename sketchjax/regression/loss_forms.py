"""The caller's loss, checked, and the forms of it that solvers minimise."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from sketchjax.losses import L1, Check, Huber, Loss, Traits
from sketchjax.options import as_loss
from sketchjax.tracing import is_traced

_UNIT_HUBER = Huber(1.0)
# Steps of 3% from 1e-5 to 1e5, on both sides of zero.
_GRID = np.geomspace(1e-5, 1e5, 800)
_GRID = np.concatenate([-_GRID[::-1], _GRID])
# ψ jumps where it changes by this many times what its curvature at either end explains.
_JUMP = 1.5
# The error allowed in a user's ψ, as a share of its size.
_SLACK = 1e-4


def checked_loss(loss: Any, dtype: np.dtype) -> Loss:
    """`loss` with parameters of type `dtype`, and with its traits known."""
    loss = as_loss(loss, dtype)
    if not hasattr(loss, "convex"):
        raise TypeError(f"the loss {type(loss).__name__} must declare convex = True or False")
    if loss.traits() is None:
        return Probed.of(loss, dtype)
    traits = traits_of(loss)
    if traits.counting:
        raise ValueError("the loss L0 is for low-rank approximation only; try Tukey() or L1()")
    if traits.power is None or is_traced(loss):
        return loss
    if traits.power < 1:
        raise ValueError(f"regression needs Lp with p ≥ 1, got p = {traits.power}")
    return L1() if traits.power == 1 else loss


def traits_of(loss: Loss) -> Traits:
    """The traits of a loss that `checked_loss` has passed."""
    return loss.traits() or Traits()


def as_given(loss: Loss) -> Loss:
    """The caller's own loss, from the result of `checked_loss`."""
    return loss.formula if isinstance(loss, Probed) else loss


def is_linear_program(loss: Loss) -> bool:
    """Whether the fit is a linear program (or, with a ridge, a quadratic one)."""
    check = traits_of(loss).check
    return check is not None and check.width is None


def quantile_level(loss: Loss) -> Any:
    """The tau of a check loss, and one half for any other."""
    check = traits_of(loss).check
    return 0.5 if check is None else check.tau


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
    slack = _SLACK * jnp.abs(psi) + _SLACK * jnp.abs(loss.psi(jnp.ones_like(psi)))
    slack = jnp.maximum(slack[1:], slack[:-1])
    ends = jnp.where(grid < 0, psi[0], psi[-1])
    level = jnp.abs(psi - ends) <= 4 * jnp.finfo(grid.dtype).eps * jnp.abs(ends)
    return jnp.stack(
        [
            ~(jnp.diff(psi) < -slack).any(),
            (_unexplained_change(loss, grid[:-1], grid[1:]) > slack).any(),
            level.all() & (psi[0] < 0) & (psi[-1] > 0),
        ]
    )


def _unexplained_change(loss: Loss, low: jax.Array, high: jax.Array) -> jax.Array:
    """How much more ψ changes from `low` to `high` than its curvature allows."""
    curvature = jnp.maximum(jnp.abs(loss.curvature(low)), jnp.abs(loss.curvature(high)))
    return jnp.abs(loss.psi(high) - loss.psi(low)) - _JUMP * curvature * (high - low)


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
        slack = _SLACK * jnp.abs(self.formula.psi(high))
        kink = _unexplained_change(self.formula, low, high) > slack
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
