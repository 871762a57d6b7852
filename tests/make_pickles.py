"""Objects of every kind that users store, and the outputs that they must keep.

`tests/old_pickles.pkl` holds those of commit 7faff99 under JAX 0.10. To write such a file, run
`python tests/make_pickles.py PATH` with that version of the package on the path.
"""

import pickle
import sys

import jax
import numpy as np
import pandas as pd

import sketchjax as sj
from sketchjax.estimators import RobustPCA, RobustRegressor, SketchedSVD
from sketchjax.losses import Huber, Quantile

ROWS = 24


def sketches():
    key = jax.random.key(7)
    families = sj.CountSketch, sj.SparseSign, sj.Gaussian, sj.SRHT, sj.Stable, sj.MSketch
    made = {family.__name__: family(key, 9, ROWS) for family in families}
    return made | {
        "Stable(1.5)": sj.Stable(key, 9, ROWS, 1.5),
        "uniform_sample": sj.uniform_sample(key, 9, ROWS),
        "composed": sj.Gaussian(key, 4, 9) @ made["MSketch"].scaled(),
    }


def results(A, b):
    key, frame = jax.random.key(0), pd.DataFrame(A, columns=list("wxyz"))
    fit = sj.regress(key, frame, b, Huber(1.5), intercept=True, ridge=0.5)
    return {
        "fit": fit,
        "float64 fit": sj.regress(key, A.astype(float), np.c_[b, -b], Quantile(0.3)),
        "summary": sj.summarize(fit, A, b),
        "svd": sj.svd(key, frame, 2, center=True),
        "stream.svd": sj.stream.svd(key, [A], 2),
        "subspace": sj.robust_subspace(key, A, 2),
        "low rank": sj.robust_low_rank(key, A, 1, Huber()),
        "columns": sj.select_columns(key, A, 1, size=2),
        "RobustRegressor": RobustRegressor(random_state=0).fit(A, b),
        "SketchedSVD": SketchedSVD(random_state=0).fit(A),
        "RobustPCA": RobustPCA(1, loss=Huber(), random_state=0).fit(A),
    }


def outputs(value, A, b):
    """What each method of `value` gives, as NumPy arrays."""
    uses = {
        "predict": lambda: value.predict(A),
        "transform": lambda: value.transform(A),
        "distance": lambda: value.distance(A),
        "reconstruct": lambda: value.reconstruct(),
        "conf_int": lambda: value.conf_int(),
        "summary": lambda: value.summary(A, b).stderr,
        "apply": lambda: value @ A,
        "weights": lambda: value.weights,
        "indices": lambda: value.indices,
        "coef": lambda: value.coef,
        "converged": lambda: value.converged,
    }
    return {name: np.asarray(use()) for name, use in uses.items() if hasattr(value, name)}


if __name__ == "__main__":
    rng = np.random.default_rng(0)
    A = (rng.normal(size=(ROWS, 4)) * [8, 3, 1, 0.5]).astype(np.float32)
    b = A.sum(1) + rng.standard_t(2, ROWS).astype(np.float32)
    stored = {
        name: (pickle.dumps(value), outputs(value, A, b))
        for name, value in (sketches() | results(A, b)).items()
    }
    with open(sys.argv[1], "wb") as file:
        pickle.dump((A, b, stored), file)
