"""What `stream.regress` and `stream.summarize` both make of their arguments."""

from typing import Any

import jax
import numpy as np

from sketchjax.linalg.whitening import Whitening
from sketchjax.regression.arguments import make_problem
from sketchjax.regression.fit import Fit
from sketchjax.regression.problem import RegressionProblem
from sketchjax.stream.pilot import Pilot
from sketchjax.stream.rows import DOUBLE
from sketchjax.stream.source import Source


def make_model(
    loss: Any, intercept: Any, ridge: Any, scale: Any, throw: bool = False
) -> RegressionProblem:
    """The checked options, as a problem on one placeholder row."""
    A, b = np.zeros((1, 1)), np.zeros(1)
    return make_problem(A, b, loss, None, intercept, ridge, scale, DOUBLE, throw=throw)


def as_in_memory(source: Source, pilot: Pilot) -> tuple[Any, Any, Any]:
    """A, b and the weights of a stream that the first pass has kept whole."""
    A, b, w = (pilot.rows[name].astype(source.dtype, copy=False) for name in "Abw")
    w = w if source.target_shape and (w != w[:, :1]).any() else w[:, 0]
    return A, b.reshape(-1, *source.target_shape), None if (w == 1).all() else w


def check_layout(fit: Fit, source: Source, name: str) -> None:
    """Raise unless `fit` was made on blocks like these."""
    if fit.coef.shape != (shape := (source.width, *source.target_shape)):
        raise ValueError(
            f"{name} has coefficients of shape {fit.coef.shape}, but the blocks call for {shape}"
        )
    if None not in (fit.names, source.names) and fit.names != source.names:
        raise ValueError(f"A has the columns {source.names}, but {name} was made on {fit.names}")


def standardised(fit: Fit, white: Whitening, intercept: bool) -> np.ndarray:
    """The (t, k) coefficients of `fit` in standardised columns."""
    coef = np.asarray(fit.coef, DOUBLE).reshape(len(fit.coef), np.size(fit.intercept)).T
    shift, gain = jax.device_get(white[:2])
    offset = np.ravel(fit.intercept) + coef @ shift
    return np.column_stack([coef / gain, offset]) if intercept else coef / gain
