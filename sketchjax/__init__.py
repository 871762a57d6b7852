"""Differentiable sketching, robust regression and low-rank approximation in JAX."""

from sketchjax import losses
from sketchjax.status import ConvergenceWarning, Status

__all__ = [
    "ConvergenceWarning",
    "Status",
    "losses",
]
