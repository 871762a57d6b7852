"""Keeps rows with huge entries from setting the units of a fit that will reject them."""

import jax
import jax.numpy as jnp
from jax import lax

from sketchjax.regression.problem import RegressionProblem
from sketchjax.regression.reduction import row_norms
from sketchjax.sketches.sampling.row_sample import draw

_SAMPLE_ROWS = 255
# Rows up to this many typical deviations from the median keep their full weight.
_ORDINARY = 20


def tamed_weights(problem: RegressionProblem) -> jax.Array | None:
    """The weights to whiten with: the problem's own for a convex loss, which feels every row."""
    if problem.loss.convex:
        return problem.weights
    design, key = problem.design, jax.random.key(0)
    weights = jnp.ones_like(problem.b) if problem.weights is None else problem.weights
    # Without the barrier, XLA would work out the sample from constant weights as it compiles.
    rows = design.matrix.take(draw(key, _SAMPLE_ROWS, lax.optimization_barrier(weights)).indices)
    centre = jnp.median(rows, axis=0) if problem.intercept else design.shift
    # Zeros are left out, or a dummy column would have no typical deviation.
    typical = jnp.nanmedian(jnp.where(rows == centre, jnp.nan, jnp.abs(rows - centre)), axis=0)
    design = design.replace(shift=centre, gain=jnp.where(typical > 0, 1 / typical, 0))
    size = row_norms(key, design, jnp.eye(design.shape[1], dtype=design.dtype))
    return weights * jnp.where(size < jnp.inf, jnp.minimum(_ORDINARY / size, 1) ** 2, 0)
