"""Robust regression: sketch, solve the small problem, then refine on the full data."""

from sketchjax.regression.api import lstsq, regress
from sketchjax.regression.fit import Fit
from sketchjax.regression.inference.api import summarize
from sketchjax.regression.inference.summary import Summary

__all__ = ["Fit", "Summary", "lstsq", "regress", "summarize"]
