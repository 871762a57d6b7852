"""Random matrices that shrink tall problems, and samplers that pick their important rows."""

from sketchjax.sketches.base import Sketch
from sketchjax.sketches.generated import Gaussian, Stable
from sketchjax.sketches.hadamard import fwht
from sketchjax.sketches.hashed import CountSketch, MSketch, SparseSign
from sketchjax.sketches.sampling.leverage import leverage_scores, lewis_weights
from sketchjax.sketches.sampling.row_sample import RowSample, uniform_sample
from sketchjax.sketches.sampling.samplers import (
    leverage_sample,
    lewis_sample,
    residual_sample,
    sensitivity_sample,
)
from sketchjax.sketches.sizes import sketch_size
from sketchjax.sketches.srht import SRHT
from sketchjax.sketches.trees import tree_sketch, tree_unsketch

__all__ = [
    "SRHT",
    "CountSketch",
    "Gaussian",
    "MSketch",
    "RowSample",
    "Sketch",
    "SparseSign",
    "Stable",
    "fwht",
    "leverage_sample",
    "leverage_scores",
    "lewis_sample",
    "lewis_weights",
    "residual_sample",
    "sensitivity_sample",
    "sketch_size",
    "tree_sketch",
    "tree_unsketch",
    "uniform_sample",
]
