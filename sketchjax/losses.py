"""Loss functions M(r), elementwise in the residual r."""

import math
import numbers
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from sketchjax.core.internals import is_traced
from sketchjax.core.tracing import attributes_of, register_attributes, reset_overridden

__all__ = ["L0", "L1", "L1L2", "L2", "Cauchy", "Fair", "Huber", "Loss", "Lp", "Quantile", "Tukey"]

# So many cut-offs hide a 1 in float64, and their square is finite in float32.
_FAR = 1e18
# What a subclass loses when it overrides the formula, unless it states them again.
_OF_THE_FORMULA = ("psi", "curvature", "weight", "traits", "symmetric", "scale_free")


class Check(NamedTuple):
    """`height` times the check loss at `tau`, rounded over `width` unless that is None."""

    tau: Any
    height: Any = 1.0
    width: Any = None


class Traits(NamedTuple):
    """What a formula is known to be, which selects its solver. The default is a smooth loss."""

    quadratic: bool = False  # M = r²/2
    power: Any = None  # the p of M = |r|ᵖ
    check: Check | None = None
    counting: bool = False  # M = [r ≠ 0]
    kinked: bool = False  # none of those, and ψ jumps
    subquadratic: bool = False  # smooth, and ψ(r)/r never grows with |r|
    linear: bool = False  # a check loss that is rounded over the scale

    @property
    def degree(self) -> Any:
        """The p for which a fit minimises Σ sᵖ·M(r/s), or None for 2."""
        return 1 if self.linear or self.check is not None else self.power


class Loss:
    """The base of every loss.

    For a loss of your own, define `__call__` elementwise and set `convex`. The derivatives follow
    by automatic differentiation. Numeric attributes are pytree leaves, so they can be
    differentiated and vmapped. A subclass that overrides `__call__` keeps only its parent's
    parameters and `convex`. Losses of one class with the same parameters are equal.

    >>> class LogCosh(Loss):
    ...     convex = True
    ...     def __call__(self, r):
    ...         return jnp.logaddexp(r, -r) - jnp.log(2.0)
    >>> round(float(LogCosh().psi(100.0)), 6)
    1.0
    """

    convex: ClassVar[bool]
    #: True where rescaling r only rescales M, so that a fit has no scale to estimate.
    scale_free: ClassVar[bool] = False

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        reset_overridden(cls, Loss, "__call__", _OF_THE_FORMULA)
        register_attributes(cls, _is_structure)

    def __call__(self, r: ArrayLike) -> jax.Array:
        """M(r)."""
        raise NotImplementedError(f"{type(self).__name__} must define __call__")

    def psi(self, r: ArrayLike) -> jax.Array:
        """M′(r)."""
        return _slope(self, r)

    def curvature(self, r: ArrayLike) -> jax.Array:
        """M″(r)."""
        return _slope(self.psi, r)

    def weight(self, r: ArrayLike) -> jax.Array:
        """M′(r)/r, the weight of reweighted least squares. It is finite at 0."""
        r = _floating(r)
        nonzero = jnp.where(r == 0, jnp.finfo(r.dtype).eps, r)
        return self.psi(nonzero) / nonzero

    def traits(self) -> Traits | None:
        """What the formula is known to be. With None, a fit finds that from its values."""
        return None

    def in_range(self) -> ArrayLike:
        """Whether the parameters are valid. Solvers ask, since traced values cannot raise."""
        return True

    @property
    def symmetric(self) -> bool:
        """Whether M(−r) = M(r) is known to hold."""
        if is_traced(self):
            return False
        with jax.ensure_compile_time_eval():
            probe = jnp.geomspace(1e-3, 1e3, 13)
            return bool(np.allclose(self(probe), self(-probe), rtol=1e-4))

    def __eq__(self, other: object) -> bool:
        return self._identity() == other._identity() if isinstance(other, Loss) else NotImplemented

    def __hash__(self) -> int:
        return hash(self._identity())

    def _identity(self) -> tuple[Any, ...]:
        """A traced parameter has no value to compare, so it equals only itself."""
        leaves, structure = jax.tree.flatten(self)
        return structure, *(
            id(leaf) if is_traced(leaf) else (np.shape(leaf), *np.ravel(leaf).tolist())
            for leaf in leaves
        )

    def __repr__(self) -> str:
        fields = ", ".join(f"{k}={v}" for k, v in attributes_of(self).items() if v is not None)
        return f"{type(self).__name__}({fields})"

    def _require(self, rule: str) -> None:
        """Check the parameters. A list becomes an array, with one loss for each entry."""
        for name, value in attributes_of(self).items():
            if not isinstance(value, numbers.Real | jax.Array | None):
                value = jnp.asarray(value) if is_traced(value) else np.array(value)
                if not (value.size and jnp.issubdtype(value.dtype, jnp.number)):
                    raise TypeError(f"{self!r}: {name} must be a number, or an array of numbers")
                setattr(self, name, value)
        if is_traced(self):
            return
        with jax.ensure_compile_time_eval():
            if not np.all(self.in_range()):
                raise ValueError(f"{self!r}: {rule}")


def traits_of(loss: Loss) -> Traits:
    """The traits that `loss` declares, or else those of any smooth loss."""
    return loss.traits() or Traits()


def _is_structure(value: Any) -> bool:
    return isinstance(value, str | bool) or (callable(value) and not isinstance(value, Loss))


def _floating(r: ArrayLike) -> jax.Array:
    r = jnp.asarray(r)
    return r if jnp.issubdtype(r.dtype, jnp.inexact) else r.astype(float)


def _slope(function: Callable[[jax.Array], jax.Array], r: ArrayLike) -> jax.Array:
    r = _floating(r)
    return jax.jvp(function, (r,), (jnp.ones_like(r),))[1]


def _clip(r: jax.Array, low: Any, high: Any) -> jax.Array:
    # Unlike jnp.clip, the derivative is 0 or 1 at the bounds too, and needs no division.
    return jnp.where(r < low, low, jnp.where(r > high, high, r))


def _magnitude(r: jax.Array) -> jax.Array:
    return jnp.where(r < 0, -r, r)


class _Symmetric(Loss):
    symmetric = True


class L2(_Symmetric):
    """Least squares: r²/2."""

    convex = True
    scale_free = True

    def traits(self) -> Traits:
        return Traits(quadratic=True)

    def __call__(self, r: ArrayLike) -> jax.Array:
        return _floating(r) ** 2 / 2

    def psi(self, r: ArrayLike) -> jax.Array:
        return _floating(r)


class L1(_Symmetric):
    """Least absolute deviations: |r|."""

    convex = True
    scale_free = True

    def traits(self) -> Traits:
        return Traits(check=Check(0.5, 2.0))

    def __call__(self, r: ArrayLike) -> jax.Array:
        r = _floating(r)
        return r * jnp.sign(r)

    def psi(self, r: ArrayLike) -> jax.Array:
        return jnp.sign(_floating(r))


class Lp(_Symmetric):
    """|r|ᵖ for p > 0. It is convex for p ≥ 1, which regression needs."""

    convex = True
    scale_free = True

    def __init__(self, p: Any) -> None:
        self.p = p
        self._require("p must be positive and finite")

    def in_range(self) -> ArrayLike:
        return (self.p > 0) & (self.p < math.inf)

    def traits(self) -> Traits:
        return Traits(power=self.p)

    def __call__(self, r: ArrayLike) -> jax.Array:
        r = _floating(r)
        power = jnp.abs(jnp.where(r == 0, 1, r)) ** self.p
        # Only the square has a curvature at 0 that is finite and not zero.
        return jnp.where(r == 0, jnp.where((r == 0) & (self.p == 2), r, 0) ** 2, power)


class Quantile(Loss):
    """The check loss r·(tau − [r < 0]), whose minimiser is the tau-quantile.

    With several values of `tau`, `regress` gives one fit for each.

    `smooth`, in the units of r, rounds the kink: M′(r) becomes r/smooth clipped to
    [tau − 1, tau]. Every row near the fit then has a gradient, not only the rows on it.
    """

    convex = True
    scale_free = True

    def __init__(self, tau: Any = 0.5, smooth: Any = None) -> None:
        self.tau = tau
        self.smooth = smooth
        self._require("tau must lie strictly between 0 and 1, and smooth must be positive")

    def in_range(self) -> ArrayLike:
        width = 1.0 if self.smooth is None else self.smooth
        return (self.tau > 0) & (self.tau < 1) & (width > 0) & (width < math.inf)

    @property
    def symmetric(self) -> bool:
        return not is_traced(self.tau) and bool(np.all(np.asarray(self.tau) == 0.5))

    def traits(self) -> Traits:
        return Traits(check=Check(self.tau, width=self.smooth))

    def __call__(self, r: ArrayLike) -> jax.Array:
        r = _floating(r)
        psi = Quantile.psi(self, r)
        return psi * (r if self.smooth is None else r - self.smooth * psi / 2)

    def psi(self, r: ArrayLike) -> jax.Array:
        r = _floating(r)
        if self.smooth is None:
            return jnp.abs(jnp.sign(r)) * (self.tau - (r < 0).astype(r.dtype))
        return _clip(r / self.smooth, self.tau - 1, self.tau)


class _WithCutoff(_Symmetric):
    def __init__(self, c: Any) -> None:
        self.c = c
        self._require("c must be positive and finite")

    def in_range(self) -> ArrayLike:
        return (self.c > 0) & (self.c < math.inf)

    def traits(self) -> Traits:
        return Traits(subquadratic=True)

    def _bounded(self, r: ArrayLike) -> jax.Array:
        """Past this bound ψ has reached its limit, and r times its weight could be ∞·0."""
        return _clip(_floating(r), -_FAR * self.c, _FAR * self.c)


class Huber(_WithCutoff):
    """r²/2 up to c, then c·|r| − c²/2."""

    convex = True

    def __init__(self, c: Any = 1.345) -> None:
        super().__init__(c)

    def __call__(self, r: ArrayLike) -> jax.Array:
        psi = Huber.psi(self, r)
        return psi * (_floating(r) - psi / 2)

    def psi(self, r: ArrayLike) -> jax.Array:
        return _clip(_floating(r), -self.c, self.c)

    def weight(self, r: ArrayLike) -> jax.Array:
        size = jnp.abs(_floating(r))
        return self.c / jnp.where(size > self.c, size, self.c)


class L1L2(_WithCutoff):
    """The pseudo-Huber loss c²(√(1 + (r/c)²) − 1)."""

    convex = True

    def __init__(self, c: Any = 2**0.5) -> None:
        super().__init__(c)

    def __call__(self, r: ArrayLike) -> jax.Array:
        near = self._bounded(r)
        weight = L1L2.weight(self, near)
        return _floating(r) * (near * weight) / (1 + weight)

    def psi(self, r: ArrayLike) -> jax.Array:
        near = self._bounded(r)
        return near * self.weight(near)

    def curvature(self, r: ArrayLike) -> jax.Array:
        return self.weight(r) ** 3

    def weight(self, r: ArrayLike) -> jax.Array:
        t = _floating(r) / self.c
        # Past 1e9 the root equals |t| to the last bit, and squaring could overflow.
        far = jnp.abs(t) > 1e9
        return 1 / jnp.where(far, jnp.abs(t), jnp.sqrt(1 + jnp.where(far, 0, t) ** 2))


class Fair(_WithCutoff):
    """c²(|r|/c − log(1 + |r|/c))."""

    convex = True

    def __init__(self, c: Any = 1.3998) -> None:
        super().__init__(c)

    def __call__(self, r: ArrayLike) -> jax.Array:
        t = _magnitude(_floating(r)) / self.c
        # Near 0 the difference cancels. With y = t/(2 + t), log(1 + t) = 2·atanh(y).
        y = jnp.minimum(t, 0.2) / (2 + t)
        series = sum(y ** (2 * k) / (2 * k + 3) for k in range(8))
        large = t - jnp.log1p(jnp.minimum(t, _FAR))
        return self.c**2 * jnp.where(t < 0.1, t * y - 2 * y**3 * series, large)

    def psi(self, r: ArrayLike) -> jax.Array:
        near = self._bounded(r)
        return near * self.weight(near)

    def curvature(self, r: ArrayLike) -> jax.Array:
        return self.weight(r) ** 2

    def weight(self, r: ArrayLike) -> jax.Array:
        return 1 / (1 + _magnitude(_floating(r)) / self.c)


class Tukey(_WithCutoff):
    """The bisquare (c²/6)(1 − (1 − (r/c)²)³) up to c, then c²/6."""

    convex = False

    def __init__(self, c: Any = 4.685) -> None:
        super().__init__(c)

    def _ratio(self, r: ArrayLike) -> jax.Array:
        return _clip(_floating(r) / self.c, -1, 1)

    def __call__(self, r: ArrayLike) -> jax.Array:
        square = self._ratio(r) ** 2
        return self.c**2 / 6 * square * (3 + square * (square - 3))

    def psi(self, r: ArrayLike) -> jax.Array:
        return self.c * self._ratio(r) * self.weight(r)

    def weight(self, r: ArrayLike) -> jax.Array:
        return (1 - self._ratio(r) ** 2) ** 2


class Cauchy(_WithCutoff):
    """(c²/2)·log(1 + (r/c)²)."""

    convex = False

    def __init__(self, c: Any = 2.3849) -> None:
        super().__init__(c)

    def __call__(self, r: ArrayLike) -> jax.Array:
        t = _floating(r) / self.c
        far = jnp.abs(t) > 1e9
        near = jnp.log1p(jnp.where(far, 0, t) ** 2) / 2
        return self.c**2 * jnp.where(far, jnp.log(jnp.where(far, jnp.abs(t), 1)), near)

    def psi(self, r: ArrayLike) -> jax.Array:
        return self._bounded(r) * self.weight(r)

    def curvature(self, r: ArrayLike) -> jax.Array:
        weight = self.weight(r)
        return weight * (2 * weight - 1)

    def weight(self, r: ArrayLike) -> jax.Array:
        return 1 / (1 + _clip(_floating(r) / self.c, -_FAR, _FAR) ** 2)


class L0(_Symmetric):
    """The count of nonzero residuals, for low-rank approximation only."""

    convex = False
    scale_free = True

    def traits(self) -> Traits:
        return Traits(counting=True)

    def __call__(self, r: ArrayLike) -> jax.Array:
        r = _floating(r)
        return (r != 0).astype(r.dtype)

    def psi(self, r: ArrayLike) -> jax.Array:
        return jnp.zeros_like(_floating(r))
