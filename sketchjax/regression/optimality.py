"""Checks in the caller's own columns, which a solver that works in a basis cannot make."""

import jax
import jax.numpy as jnp
import numpy as np

from sketchjax.core.products import dot, row_sums
from sketchjax.core.tracing import when
from sketchjax.linalg.rank import blur_of, data_rounding, positive_or
from sketchjax.linalg.whitening import Whitening
from sketchjax.operators.design import Design
from sketchjax.operators.typical import typical_indices
from sketchjax.regression.problem import RegressionProblem

#: The step after the last pass is trusted to shrink the gradient by at most this factor.
LAST_STEP_GAIN = 1e3
# A direction that is kept counts as lost if rounding changes it by this share.
_LOST_SHARE = 1e-3
# A row sees a direction if its terms along it keep this share of their size when they are added.
_UNCANCELLED = 1e-3
# One row in so many must show a lost direction. A lone one may be a zero that rounding has blurred.
_WITNESSES = 8
# A large matrix is judged from this many rows.
_JUDGED_ROWS = 512
# A lost direction matters if it predicts the signs of the residuals by this many standard errors.
_SIGNIFICANT = 5
# It can be followed if the largest row's terms then stay within this many times its target.
_CANCELLATION = 64


def gross_error(eps: float) -> float:
    """A gradient that only a wrong basis leaves, whatever the conditioning."""
    return eps ** (1 / 3)


def imbalance_of(
    problem: RegressionProblem,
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
    design: Design,
    weights: jax.Array | None,
    white: Whitening,
    fit: tuple[jax.Array, jax.Array] | None = None,
) -> jax.Array:
    """Whether a few rows may be so large that a direction which the others determine is lost.

    The gradient along such a direction is tiny in scaled columns. But the direction does not cancel
    on ordinary rows, as one of collinear columns would.

    A polynomial basis looks the same near zero, so that is only a suspicion. Given the targets and
    the residuals of a `fit`, the answer is whether following the direction would improve it.
    """
    (count, width), eps = design.matrix.shape, float(jnp.finfo(design.dtype).eps)
    # A direction is suspect once it has lost half of its digits, but lost only with nearly all.
    limit = 1 / eps if fit is None else (_LOST_SHARE / eps) ** 2
    strained = ~white.kept | (row_sums(white.basis.T**2) > limit)

    def judge(_: jax.Array) -> jax.Array:
        hefts = (
            jnp.ones(count, design.dtype) if weights is None else jnp.sqrt(weights / weights.max())
        )
        indices = typical_indices(count, None, _JUDGED_ROWS)
        indices = jnp.arange(count) if design.is_small or count <= _JUDGED_ROWS else indices
        heft, scaled = hefts[indices, None], design.replace(shift=white.shift, gain=white.gain)
        rows = scaled.take(indices)[:, :width]
        blur = blur_of(jnp.abs(rows) + jnp.abs(white.shift * white.gain))
        if design.intercept:
            # Differences leave it out.
            least = jnp.argmin(jnp.where(heft[:, 0] > 0, jnp.abs(rows).sum(1), jnp.inf))
            rows, blur = rows - rows[least], blur + blur[least]
        directions = white.basis[:width] * strained
        directions /= positive_or(jnp.abs(directions).max(0), 1)
        # Small entries may be rounding errors, which would swamp those rows' tiny values.
        directions *= jnp.abs(directions) > eps**0.5
        allowed = dot(_UNCANCELLED * jnp.abs(rows) + blur, jnp.abs(directions))
        sizes, moves = jnp.abs(rows) * heft, dot(rows, directions)
        tiny = ((sizes > 0) & (sizes < eps**0.25)).astype(rows.dtype)
        seen = (jnp.abs(moves) > allowed) & (dot(tiny, jnp.sign(directions) ** 2) > 1)
        lost = _WITNESSES * seen.sum(0) > (heft > 0).sum()
        if fit is None:
            return lost.any()
        b, residual = fit
        significant, length = _regress_signs(moves, seen, residual[indices, None])
        size, target = _largest_row(scaled, b, hefts)
        return (lost & significant & (length * size <= _CANCELLATION * target)).any()

    return when(strained.any(), judge, jnp.zeros((), bool))


def _regress_signs(
    moves: jax.Array, seen: jax.Array, residual: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """For each column of `moves`, whether it predicts the rows `seen`, and roughly its slope."""
    count = seen.sum(0, dtype=moves.dtype)
    moves, residual = (jnp.where(seen, values, 0) for values in (moves, residual))
    centred = jnp.where(seen, moves - moves.sum(0) / count, 0)
    agreement = jnp.abs((jnp.sign(centred) * jnp.sign(residual - residual.sum(0) / count)).sum(0))
    # A few rows can never reach the full level.
    significant = agreement**2 > count * jnp.minimum(_SIGNIFICANT**2, count / 4)
    return significant, agreement / count * jnp.abs(residual).sum(0) / jnp.abs(centred).sum(0)


def _largest_row(design: Design, b: jax.Array, hefts: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Its size and its target's. One product with an irregular vector ranks rows well enough."""
    probe = np.sqrt(np.arange(2, design.shape[1] + 2))
    sizes = jnp.abs(design.times(jnp.asarray(probe / np.linalg.norm(probe), design.dtype)))
    largest = (sizes * hefts == (sizes * hefts).max()) & (hefts > 0)
    return jnp.where(largest, sizes, 0).max(), jnp.where(largest, jnp.abs(b), 0).max()
