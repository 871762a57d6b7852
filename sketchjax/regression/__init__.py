"""Robust regression: sketch, solve the small problem, then refine on the full data."""

from sketchjax.regression.api import lstsq, regress
from sketchjax.regression.fit import Fit

__all__ = ["Fit", "lstsq", "regress"]
