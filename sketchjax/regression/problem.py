"""One regression: as the caller states it, in standardised columns, or on a few of its rows."""

from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import lax

from sketchjax.core.batching import over_targets
from sketchjax.core.products import summed
from sketchjax.core.stacking import is_stacked
from sketchjax.core.tracing import filled, pytree, static
from sketchjax.linalg.whitening import in_basis
from sketchjax.losses import Loss, Quantile, traits_of
from sketchjax.operators.dense import Dense
from sketchjax.operators.dense_design import formed
from sketchjax.operators.design import SMALL_ENTRIES, Design
from sketchjax.penalties import Ridge
from sketchjax.problem import Problem
from sketchjax.regression.loss_forms import RoundedKinks, RoundedPower, kink_width
from sketchjax.regression.rounding import Rounding
from sketchjax.status import Status, status_of, weight_failures


@pytree
class RegressionProblem(Problem):
    """Minimise Σ weights·sᵖ·M(r/s) + penalty(coef), where r = b − A @ coef − intercept.

    p is the loss's `degree`, which is 2 if it has a scale. Solvers work with v = r/s, so that no
    unit of b can overflow, and with means over the rows. For a batch, fields may be `Stacked`
    until `over_axes` has taken it apart.
    """

    matrix: Any  # a LinearOperator, n×d
    b: jax.Array  # (n,), or (n, t) before `for_each_target`
    weights: jax.Array | None  # None means ones
    penalty: Ridge | None
    intercept: bool = static()
    #: These two are known once it is `standardised`. A part of the rows may keep the whole's total.
    known_rounding: Rounding | None = None
    known_total: jax.Array | None = None

    @property
    def shape(self) -> tuple[int, int]:
        """The rows, and the unknowns."""
        return self.matrix.shape[0], self.matrix.shape[1] + self.intercept

    @property
    def is_wide(self) -> bool:
        """Whether it is solved in its row space."""
        return self.matrix.shape[0] < self.matrix.shape[1] and self.has_isotropic_penalty

    @property
    def is_small(self) -> bool:
        """As `Design.is_small`."""
        small = self.shape[0] * self.shape[1] <= SMALL_ENTRIES
        return small and self.matrix.has_cheap_rows and not self.matrix.sharded

    @property
    def has_own_rows(self) -> bool:
        """Whether it stands for a batch of problems that do not share all their data."""
        return any(map(is_stacked, (self.matrix, self.b, self.weights)))

    @property
    def eps(self) -> float:
        return float(jnp.finfo(self.b.dtype).eps)

    @property
    def quadratic(self) -> bool:
        return traits_of(self.loss).quadratic

    @property
    def degree(self) -> Any:
        return traits_of(self.loss).degree

    @property
    def has_isotropic_penalty(self) -> bool:
        return self.penalty is None or self.penalty.isotropic

    @property
    def design(self) -> Design:
        """The matrix with its column of ones, and without the rows of weight zero."""
        if self.known_rounding is not None:
            return self.matrix
        live = None if self.weights is None else self.weights > 0
        return self.matrix.design(live, self.intercept)

    @property
    def rounding(self) -> Rounding:
        assert self.known_rounding is not None
        return self.known_rounding

    @property
    def total(self) -> jax.Array:
        """The sum of the weights."""
        if self.known_total is not None:
            return self.known_total
        count = jnp.asarray(len(self.b), self.b.dtype)
        return count if self.weights is None else self.weights.sum()

    @property
    def observations(self) -> jax.Array:
        """How many the weights stand for. Weights of mean under 1 are only relative."""
        if self.weights is None:
            return self.total
        return jnp.maximum(self.total, (self.weights > 0).sum(dtype=self.b.dtype))

    # Checks.

    def in_range(self) -> jax.Array:
        valid, power = super().in_range(), traits_of(self.loss).power
        valid = valid if power is None else valid & (power >= 1)
        return valid if self.penalty is None else valid & self.penalty.in_range()

    def input_status(self, *, scan_matrix: bool) -> jax.Array:
        """What is wrong with the values, or `CONVERGED` if nothing is."""
        finite = jnp.isfinite(self.b)
        if scan_matrix:
            finite &= self.design.finite_rows()
        failures = [(~self.in_range(), Status.BAD_PARAMETER)]
        if self.weights is not None:
            finite |= self.weights == 0
            failures += weight_failures(self.weights)
        return status_of(*failures, (~jnp.all(finite), Status.NONFINITE))

    def usable_rows(self) -> jax.Array:
        """The rows that count, and the finite ones of weight zero, whose weights have slopes."""
        if self.weights is None:
            return jnp.ones((), bool)
        moderate = jnp.abs(self.b) < jnp.finfo(self.b.dtype).max ** 0.5
        return (self.weights > 0) | (lax.stop_gradient(self).design.finite_rows() & moderate)

    # Problems made from this one.

    def for_each_target(self, solve: Callable[[Self, Any], Any], extra: Any, **blocks: Any) -> Any:
        """`solve(problem, extra)` for one column of b at a time, joined along a last axis."""
        if self.b.ndim == 1:
            return solve(self, extra)
        own = {"b": self.b}
        if self.weights is not None and self.weights.ndim == 2:
            own["weights"] = self.weights
        if self.scale is not None and self.scale.ndim == 1:
            own["scale"] = self.scale

        def one(column: Any) -> Any:
            return solve(self.replace(**column[0]), column[1])

        return over_targets(one, (own, extra), self.shape, **blocks)

    def harmless(self, usable: jax.Array) -> Self:
        """Finite stand-ins if it failed, whose NaNs would otherwise enter shared gradients."""
        parts = {name: getattr(self, name) for name in ("weights", "loss", "penalty", "scale")}
        return self.replace(b=filled(usable, self.b, 0), **filled(usable, parts, 0.5))

    def standardised(self, design: Design) -> Self:
        """The same problem in the columns of `design`, and with the loss as solvers take it."""
        b = self.b if design.live is None else jnp.where(design.live, self.b, 0)
        (loss, height), total = _solver_form(self.loss, b.dtype), self.total
        penalty = self.penalty and self.penalty.in_columns(design.gain, design.intercept, total)
        return self.replace(
            loss=loss,
            matrix=design,
            b=b,
            penalty=penalty and penalty.times(1 / height),
            intercept=False,
            known_rounding=Rounding.of(design, b, self.weights),
            known_total=total,
        )

    def on_rows(self, rows: jax.Array, b: jax.Array, weights: jax.Array | None) -> Self:
        """The same loss and penalty on other rows of a standardised problem."""
        design = formed(Dense(rows).design())
        other = self.replace(matrix=design, b=b, weights=weights, known_total=None)
        return other.replace(known_total=other.total)

    # The objective.

    def objective(self, residual: jax.Array, coef: jax.Array, scale: jax.Array) -> jax.Array:
        """The cost that `regress` documents."""
        cost = summed(self.weigh(self.loss(residual if self.loss.scale_free else residual / scale)))
        cost = cost if self.loss.scale_free else cost * scale * scale
        return cost if self.penalty is None else cost + self.penalty(coef)

    def loss_slopes(
        self, residual: jax.Array, scale: jax.Array, dual: jax.Array | None
    ) -> jax.Array:
        """The objective's slope in each residual. On a kink, the `dual` values say what it is."""
        loss, weights = self.loss, self.weigh(jnp.ones_like(residual))
        if (check := traits_of(loss).check) is not None and dual is not None:
            return weights * jnp.where(weights > 0, check.height * dual, loss.psi(residual))
        if loss.scale_free:
            return weights * loss.psi(residual)
        return weights * scale * loss.psi(residual / jnp.where(scale > 0, scale, 1))

    def weigh(self, values: jax.Array) -> jax.Array:
        return values if self.weights is None else self.weights * values

    def mean(self, values: jax.Array) -> jax.Array:
        """The weighted mean of one value per row."""
        return summed(self.weigh(values * (1 / self.total)))

    # What solvers ask of a standardised problem, whose matrix is Z and whose unknowns are x.

    def residual(self, x: jax.Array) -> jax.Array:
        """b − Z @ x. A huge row that x fits as well as rounding lets it has none."""
        return self.rounding.flushed(self.b - self.design.times(x), self.b, x)

    def stiffness(self, scale: jax.Array) -> jax.Array | None:
        """The penalty's Hessian beside that of mean(M(v))."""
        if self.penalty is None:
            return None
        mean = self.penalty.over(self.total)
        if self.degree is None:
            return mean
        return mean * jnp.minimum(scale ** (2 - self.degree), jnp.finfo(scale.dtype).max)

    def downhill_from(self, score: jax.Array, x: jax.Array, scale: jax.Array) -> jax.Array:
        """The downhill gradient in x/s, from `score` = Zᵀ(weights·ψ(v))."""
        stiffness = self.stiffness(scale)
        return score / self.total - (0 if stiffness is None else stiffness * (x / scale))

    def downhill(self, x: jax.Array, residual: jax.Array, scale: jax.Array) -> jax.Array:
        """Minus the gradient in x/s, over s^degree."""
        psi = self.weigh(self.loss.psi(residual / scale))
        return self.downhill_from(self.design.transposed_times(psi), x, scale)

    def psi_size(self, residual: jax.Array, scale: jax.Array, level: jax.Array) -> jax.Array:
        """The root mean square of ψ, with residuals at no less than the `level` of rounding."""
        psi = self.loss.psi(residual / scale)
        return jnp.sqrt(self.mean(psi**2) + self.loss.psi(level / scale) ** 2)

    def penalised(self, gram: jax.Array, basis: jax.Array, scale: jax.Array) -> jax.Array:
        """The Hessian in `basis`, from the weighted Gram matrix in that basis."""
        stiffness = self.stiffness(scale)
        return gram / self.total + (0 if stiffness is None else in_basis(stiffness, basis))


def _solver_form(loss: Loss, dtype: Any) -> tuple[Loss, Any]:
    """A loss with the same minimiser, and how many times as high `loss` is."""
    traits = traits_of(loss)
    if traits.power is not None:
        return RoundedPower(traits.power), 1
    if traits.check is not None:
        tau, height, width = traits.check
        # A rounded check loss is its width times that of width 1, at r over the width.
        return Quantile(jnp.asarray(tau, dtype), None if width is None else 1.0), height
    if traits.kinked:
        return RoundedKinks(loss, jnp.asarray(kink_width(dtype), dtype)), 1
    return loss, 1
