"""From a tall problem to a small one."""

import jax
import jax.numpy as jnp

from sketchjax.core.hashing import probes
from sketchjax.core.products import dot
from sketchjax.operators.design import Design
from sketchjax.regression.problem import RegressionProblem
from sketchjax.sketches import Sketch

_PROJECTIONS = 8


def sketch_rows(
    sketch: Sketch, design: Design, b: jax.Array, weights: jax.Array | None
) -> tuple[jax.Array, jax.Array, jax.Array | None]:
    """The rows, targets and weights of the sketched problem."""
    own = sketch.weights.astype(b.dtype) if sketch.weighted else None
    if (chosen := sketch.sampled_rows) is not None:
        shares = sketch.weights.astype(b.dtype) * (1 if weights is None else weights[chosen])
        return design.take(chosen), b[chosen], shares
    # Mixing rows is right for least squares with √weights, and for any loss with weights 0 and 1.
    scale = None
    if weights is not None:
        scale = jnp.where(weights > 0, jnp.sqrt(jnp.where(weights > 0, weights, 1)), 0)
    rows = design.sketch_weighted(sketch, scale)
    return rows, sketch @ (b if scale is None else b * scale), own


def sketched(problem: RegressionProblem, sketch: Sketch) -> RegressionProblem:
    """The small problem, in the same columns."""
    return problem.on_rows(*sketch_rows(sketch, problem.design, problem.b, problem.weights))


def row_norms(key: jax.Array, design: Design, basis: jax.Array) -> jax.Array:
    """The norms of the rows of Z @ basis, each to within a small factor. Their mean square is 1."""
    width = basis.shape[1]
    thin = basis if width <= _PROJECTIONS else dot(basis, probes(key, basis, _PROJECTIONS))
    return jnp.sqrt(design.squared_norms(thin)[:, 0] / width)
