"""Regression, standard errors and the SVD for data that arrives in blocks of rows."""

from sketchjax.core import pickles as _pickles
from sketchjax.stream.inference import summarize
from sketchjax.stream.lowrank import RightSVD, svd
from sketchjax.stream.regression import regress

__all__ = ["RightSVD", "regress", "summarize", "svd"]

_pickles.export_classes(__name__)
