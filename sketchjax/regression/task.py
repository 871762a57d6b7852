"""One regression in the caller's units, its checks, and its translation into a `Problem`."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import lax

from sketchjax.arguments.data import Matrix
from sketchjax.core.batching import over_targets
from sketchjax.core.tracing import pytree, select, static
from sketchjax.linalg.whitening import Whitening, raw_design
from sketchjax.losses import Loss, Quantile, traits_of
from sketchjax.operators.design import Design
from sketchjax.regression.coordinates import Coordinates, coordinates
from sketchjax.regression.loss_forms import RoundedKinks, RoundedPower, kink_width
from sketchjax.regression.problem import Problem, Rounding
from sketchjax.status import Status, nan_if_failed, status_of, weight_failures


@pytree
class Task:
    """Minimise s²·Σ w·M(r/s) + ½·Σ ridge·coef². A `ridge` or `scale` of None is absent."""

    matrix: Matrix
    b: jax.Array
    weights: jax.Array | None
    loss: Loss
    ridge: jax.Array | None
    scale: jax.Array | None
    intercept: bool = static()

    def replace(self, **changes: Any) -> Self:
        return dataclasses.replace(self, **changes)

    @property
    def shape(self) -> tuple[int, int]:
        """The rows, and the unknowns."""
        return self.matrix.shape[0], self.matrix.shape[1] + self.intercept

    @property
    def estimates_scale(self) -> bool:
        return self.scale is None and not self.loss.scale_free

    @property
    def has_one_ridge(self) -> bool:
        """Whether a rotation of the columns leaves the penalty as it is."""
        return self.ridge is None or self.ridge.ndim == 0

    @property
    def total(self) -> jax.Array:
        """The sum of the weights."""
        return (
            jnp.asarray(len(self.b), self.b.dtype) if self.weights is None else self.weights.sum()
        )

    def for_each_target(self, solve: Callable[["Task", Any], Any], extra: Any) -> Any:
        """`solve(task, extra)` for one column of b at a time, joined along a last axis."""
        if self.b.ndim == 1:
            return solve(self, extra)
        own = self.weights if self.weights is not None and self.weights.ndim == 2 else None

        def one(column: Any) -> Any:
            b, weights, extra = column
            return solve(self.replace(b=b, weights=self.weights if own is None else weights), extra)

        return over_targets(one, (self.b, own, extra), self.shape)

    def harmless(self, usable: jax.Array) -> "Task":
        """Finite stand-ins if it failed, whose NaNs would otherwise enter shared gradients."""
        parts = {name: getattr(self, name) for name in ("weights", "loss", "ridge", "scale")}
        return self.replace(b=filled(usable, self.b, 0), **filled(usable, parts, 0.5))

    def design(self) -> Design:
        """The design before standardising, without the rows of weight zero."""
        live = None if self.weights is None else self.weights > 0
        return raw_design(self.matrix, live, self.intercept)


class Start(NamedTuple):
    """An earlier fit."""

    coef: jax.Array
    intercept: jax.Array
    scale: jax.Array


class Estimate(NamedTuple):
    """The answer to a `Task`."""

    coef: jax.Array
    intercept: jax.Array
    scale: jax.Array
    objective: jax.Array
    rank: jax.Array
    steps: jax.Array
    status: jax.Array

    def flagged(self, status: jax.Array) -> "Estimate":
        """With the worse of the two statuses, and NaN results if that one is a failure."""
        status = jnp.where(status >= int(Status.NONFINITE), status, self.status)
        usable = status < int(Status.NONFINITE)
        coef, intercept, scale, objective = nan_if_failed(status, self[:4])
        return Estimate(coef, intercept, scale, objective, self.rank * usable, self.steps, status)


def filled(usable: jax.Array, tree: Any, value: float) -> Any:
    """`tree` if it is `usable`, and otherwise `value` throughout."""
    return select(usable, tree, jax.tree.map(lambda leaf: jnp.full_like(leaf, value), tree))


def input_status(task: Task, *, scan_matrix: bool) -> jax.Array:
    """What is wrong with the values in `task`, or `CONVERGED` if nothing is."""
    valid = jnp.all(jnp.asarray(task.loss.in_range()))
    if (power := traits_of(task.loss).power) is not None:
        valid &= power >= 1
    if task.ridge is not None:
        valid &= jnp.all((task.ridge >= 0) & (task.ridge < jnp.inf))
    if task.scale is not None:
        valid &= (task.scale > 0) & (task.scale < jnp.inf)
    finite = jnp.isfinite(task.b)
    if scan_matrix:
        finite &= task.design().finite_rows()
    failures = [(~valid, Status.BAD_PARAMETER)]
    if task.weights is not None:
        finite |= task.weights == 0
        failures += weight_failures(task.weights)
    return status_of(*failures, (~jnp.all(finite), Status.NONFINITE))


def pose(task: Task, design: Design) -> Problem:
    """`task` on `design`, with the loss in the form that solvers minimise."""
    dtype = task.b.dtype
    b = task.b if design.live is None else jnp.where(design.live, task.b, 0)
    total = task.total
    penalty = None
    if task.ridge is not None:
        penalty = jnp.minimum(task.ridge / total * design.gain * design.gain, jnp.finfo(dtype).max)
        penalty = jnp.pad(penalty, (0, int(task.intercept)))
    loss, traits, degree = task.loss, traits_of(task.loss), None
    if traits.power is not None:
        loss, degree = RoundedPower(traits.power), traits.power
    elif traits.check is not None:
        tau, height, width = traits.check
        # A rounded check loss is its width times that of width 1, at r over the width.
        loss = Quantile(jnp.asarray(tau, dtype), None if width is None else 1.0)
        degree = jnp.ones((), dtype)
        penalty = None if penalty is None else penalty / jnp.asarray(height, dtype)
    elif traits.kinked:
        loss = RoundedKinks(loss, jnp.asarray(kink_width(dtype), dtype))
    rounding = Rounding.of(design, b, task.weights)
    return Problem(design, b, task.weights, total, loss, penalty, degree, rounding)


def coordinates_for(task: Task, white: Whitening, scale: jax.Array) -> Coordinates:
    """The coordinates that suit residuals of about this `scale`."""
    if task.ridge is None:
        return coordinates(white, None)
    traits, root = traits_of(task.loss), jnp.sqrt(task.ridge / task.total)
    if traits.check is not None:
        root *= jnp.sqrt(scale / traits.check.height).astype(root.dtype)
    elif traits.power is not None:
        # A high power of the scale would overflow. Reweighting makes up for what is left out.
        root *= scale ** jnp.maximum(1 - traits.power / 2, 0)
    return coordinates(white, root * white.gain)


def usable_rows(task: Task) -> jax.Array:
    """The rows that count, and the finite ones of weight zero, whose weights have derivatives."""
    if task.weights is None:
        return jnp.ones((), bool)
    moderate = jnp.abs(task.b) < jnp.finfo(task.b.dtype).max ** 0.5
    return (task.weights > 0) | (lax.stop_gradient(task).design().finite_rows() & moderate)


def loss_slopes(
    task: Task, residual: jax.Array, scale: jax.Array, dual: jax.Array | None
) -> jax.Array:
    """The objective's slope in each residual. On a kink, the `dual` values say what it is."""
    loss, weights = task.loss, jnp.ones_like(residual) if task.weights is None else task.weights
    if (check := traits_of(loss).check) is not None and dual is not None:
        return weights * jnp.where(weights > 0, check.height * dual, loss.psi(residual))
    if loss.scale_free:
        return weights * loss.psi(residual)
    return weights * scale * loss.psi(residual / jnp.where(scale > 0, scale, 1))


def objective(task: Task, residual: jax.Array, coef: jax.Array, scale: jax.Array) -> jax.Array:
    """The cost that `regress` documents."""
    cost = task.loss(residual if task.loss.scale_free else residual / scale)
    cost = (cost if task.weights is None else task.weights * cost).sum()
    cost = cost if task.loss.scale_free else cost * scale * scale
    return cost if task.ridge is None else cost + (task.ridge * coef * coef).sum() / 2


def row_count(weights: jax.Array | None, rows: int, dtype: Any) -> jax.Array:
    """How many observations the weights stand for. Weights of mean under 1 are only relative."""
    if weights is None:
        return jnp.asarray(rows, dtype)
    present = (weights > 0).sum(dtype=dtype)
    return jnp.where(weights.sum() >= present, weights.sum(), present)
