"""scikit-learn estimators over `regress`, `svd`, `robust_low_rank` and `robust_subspace`."""

import importlib.util

if importlib.util.find_spec("sklearn") is None:
    raise ImportError('sketchjax.estimators needs scikit-learn: pip install "sketchjax[sklearn]"')

from sketchjax.core import pickles as _pickles
from sketchjax.estimators.pca import RobustPCA
from sketchjax.estimators.regressor import RobustRegressor
from sketchjax.estimators.svd import SketchedSVD

__all__ = ["RobustRegressor", "SketchedSVD", "RobustPCA"]

_pickles.export_classes(__name__)
