"""A start that the caller gives."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from sketchjax.arguments.data import numeric
from sketchjax.core.stacking import Shape, broadcasts, stacked
from sketchjax.core.transfer import for_jit
from sketchjax.linalg.quantiles import signed_quantile
from sketchjax.regression.fit import Fit, Start
from sketchjax.regression.problem import RegressionProblem


def as_start(init: Any, shape: Shape, batch: Shape, dtype: np.dtype) -> Any:
    """A `Start` from an earlier fit or from coefficients of this `shape`, for one or for each."""
    if init is None:
        return None
    values = (init.coef, init.intercept, init.scale) if isinstance(init, Fit) else (init,)
    try:
        coef, *others = (numeric(value, "init") for value in values)
    except TypeError:
        kinds = "an earlier result of regress, or an array of coefficients"
        raise TypeError(f"init must be {kinds}, got {type(init).__name__}") from None
    axes = coef.ndim - len(shape)
    if axes < 0 or not broadcasts(coef.shape[:axes], batch) or coef.shape[axes:] != shape:
        wanted = f"{shape} or {batch + shape}" if batch else shape
        raise ValueError(
            f"init has coefficients of shape {coef.shape}, but this fit needs {wanted}"
        )
    return stacked(Start(*(for_jit(value, dtype) for value in (coef, *others))), axes)


def completed(start: Start, problem: RegressionProblem) -> Start:
    """For coefficients alone, the median residual as the intercept, and a guess at the scale."""
    if start.intercept is not None:
        return start
    problem, coef = lax.stop_gradient((problem, start.coef))
    residual = problem.b - problem.matrix.times(coef)
    residual = jnp.where(problem.weigh(jnp.isfinite(residual)) > 0, residual, 0)
    intercept: jax.Array = jnp.zeros((), coef.dtype)
    if problem.intercept:
        intercept = signed_quantile(residual, problem.weights, problem.observations, 0.5)
    return Start(coef, intercept, problem.mean(jnp.abs(residual - intercept)))
