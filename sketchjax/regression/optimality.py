"""Checks in the caller's own columns, which a solver that works in a basis cannot make."""

import jax
import jax.numpy as jnp

from sketchjax.core.products import dot, row_sums
from sketchjax.core.tracing import when
from sketchjax.linalg.whitening import Whitening, blur_of, data_rounding
from sketchjax.operators.design import Design
from sketchjax.operators.typical import typical_indices
from sketchjax.regression.problem import Problem, positive_or

#: The step after the last pass is trusted to shrink the gradient by at most this factor.
LAST_STEP_GAIN = 1e3
# A direction is strained if rounding changes it by this share.
_STRAINED = 1e-3
# One row in so many must show a lost direction. A lone one may be a zero that rounding has blurred.
_WITNESSES = 8


def gross_error(eps: float) -> float:
    """A gradient that only a wrong basis leaves, whatever the conditioning."""
    return eps ** (1 / 3)


def imbalance_of(
    problem: Problem,
    gradient: jax.Array,
    x: jax.Array,
    residual: jax.Array,
    scale: jax.Array,
    tol: jax.Array | float,
) -> jax.Array:
    """For each column, a smooth loss's gradient over what `tol` and rounding allow."""
    level = problem.rounding.level(x)
    psi_size = positive_or(problem.psi_size(residual, scale, level), 1)
    allowed = (tol + level / (scale * psi_size)) * LAST_STEP_GAIN + gross_error(problem.eps)
    return jnp.abs(gradient) / (psi_size * allowed)


def is_stationary(imbalance: jax.Array, white: Whitening) -> jax.Array:
    """Whether the gradient vanishes in every column. A dropped direction may keep its rounding."""
    rounding = row_sums(data_rounding(white.shift, white.gain)) * ~white.kept.all()
    return (imbalance <= 1 + rounding / gross_error(float(jnp.finfo(imbalance.dtype).eps))).all()


def hides_rank(
    design: Design, weights: jax.Array | None, white: Whitening, strict: jax.Array | bool = False
) -> jax.Array:
    """Whether a few rows are so large that a direction which the others determine is lost.

    The gradient along such a direction is tiny in scaled columns. But the direction does not cancel
    on ordinary rows, as one of collinear columns would. If `strict`, a direction is lost once half
    of its digits are.
    """
    (count, width), eps = design.matrix.shape, float(jnp.finfo(design.dtype).eps)
    limit = jnp.where(strict, 1 / eps, (_STRAINED / eps) ** 2)
    strained = ~white.kept | (row_sums(white.basis.T**2) > limit)

    def judge(_: jax.Array) -> jax.Array:
        mass = jnp.ones(count, design.dtype) if weights is None else weights
        live = None if weights is None else jnp.sign(weights)
        indices = jnp.arange(count) if design.is_small else typical_indices(count, live)
        heft = jnp.sqrt(mass[indices, None] / mass.max())
        rows = design.replace(shift=white.shift, gain=white.gain).take(indices)[:, :width]
        blur = blur_of(jnp.abs(rows) + jnp.abs(white.shift * white.gain))
        if design.intercept:
            # Differences leave it out.
            least = jnp.argmin(jnp.where(heft[:, 0] > 0, jnp.abs(rows).sum(1), jnp.inf))
            rows, blur = rows - rows[least], blur + blur[least]
        directions = white.basis[:width] * strained
        directions /= positive_or(jnp.abs(directions).max(0), 1)
        # Small entries may be rounding errors, which would swamp those rows' tiny values.
        directions *= jnp.abs(directions) > eps**0.5
        allowed = dot(_STRAINED * jnp.abs(rows) + blur, jnp.abs(directions))
        sizes = jnp.abs(rows) * heft
        tiny = ((sizes > 0) & (sizes < eps**0.25)).astype(rows.dtype)
        seen = (jnp.abs(dot(rows, directions)) > allowed) & (
            dot(tiny, jnp.sign(directions) ** 2) > 1
        )
        return (_WITNESSES * seen.sum(0) > (heft > 0).sum()).any()

    return when(strained.any(), judge, jnp.zeros((), bool))
