"""Differentiable sketching, robust regression and low-rank approximation in JAX."""

from sketchjax import losses, stream
from sketchjax.core import pickles as _pickles
from sketchjax.lowrank.entrywise.api import LowRank, robust_low_rank
from sketchjax.lowrank.entrywise.columns import Columns, select_columns
from sketchjax.lowrank.subspace.api import Subspace, robust_subspace
from sketchjax.lowrank.subspace.coreset import weak_coreset
from sketchjax.lowrank.svd.api import SVD, svd
from sketchjax.regression import Fit, Summary, lstsq, regress, summarize
from sketchjax.sketches import (
    SRHT,
    CountSketch,
    Gaussian,
    MSketch,
    RowSample,
    Sketch,
    SparseSign,
    Stable,
    fwht,
    leverage_sample,
    leverage_scores,
    lewis_sample,
    lewis_weights,
    residual_sample,
    sensitivity_sample,
    sketch_size,
    tree_sketch,
    tree_unsketch,
    uniform_sample,
)
from sketchjax.status import ConvergenceWarning, Status

__all__ = [
    "Fit",
    "Summary",
    "summarize",
    "lstsq",
    "regress",
    "Columns",
    "ConvergenceWarning",
    "CountSketch",
    "Gaussian",
    "LowRank",
    "MSketch",
    "RowSample",
    "SRHT",
    "SVD",
    "Sketch",
    "SparseSign",
    "Stable",
    "Status",
    "Subspace",
    "fwht",
    "leverage_sample",
    "leverage_scores",
    "lewis_sample",
    "lewis_weights",
    "losses",
    "residual_sample",
    "robust_low_rank",
    "robust_subspace",
    "select_columns",
    "sensitivity_sample",
    "sketch_size",
    "stream",
    "svd",
    "tree_sketch",
    "tree_unsketch",
    "uniform_sample",
    "weak_coreset",
]

_pickles.export_classes(__name__)
_pickles.restore_old_paths(__name__)
