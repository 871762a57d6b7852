"""What scikit-learn and its users expect of all three estimators."""

import pickle
import subprocess
import sys

import numpy as np
import pytest
from sklearn.base import clone
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.utils import estimator_checks

from sketchjax.estimators import RobustPCA, RobustRegressor, SketchedSVD
from sketchjax.losses import Huber

each_estimator = pytest.mark.parametrize(
    "estimator", [RobustRegressor(), SketchedSVD(), RobustPCA()], ids=repr
)
each_library = pytest.mark.parametrize("library", ["pandas", "polars"])
X = np.random.default_rng(0).normal(size=(50, 3))
COLUMNS = dict(zip("abc", X.T, strict=True))


@each_estimator
@pytest.mark.filterwarnings("ignore:Skipping check check_array_api_input")
@pytest.mark.slow
def test_check_estimator_passes(estimator, x64_off):
    results = estimator_checks.check_estimator(estimator)
    # scikit-learn itself skips this one unless SciPy was imported with SCIPY_ARRAY_API set.
    assert {r["check_name"] for r in results if r["status"] != "passed"} <= {
        "check_array_api_input"
    }
    estimator_checks.check_dataframe_column_names_consistency(repr(estimator), estimator)


@each_estimator
@each_library
def test_column_names_are_kept_and_checked(estimator, library, x64_off):
    frame = pytest.importorskip(library).DataFrame
    model = clone(estimator).fit(frame(COLUMNS), X.sum(1))
    assert list(model.feature_names_in_) == ["a", "b", "c"]
    use = model.predict if hasattr(model, "predict") else model.transform
    with pytest.raises(ValueError, match="same order"):
        use(frame(COLUMNS)[["b", "a", "c"]])
    if hasattr(model, "transform"):
        output = model.set_output(transform=library).transform(frame(COLUMNS))
        assert list(output.columns) == [f"{type(model).__name__.lower()}{j}" for j in range(2)]
    assert not hasattr(model.fit(X, X.sum(1)), "feature_names_in_")


@each_estimator
@each_library
def test_a_text_or_categorical_column_is_named(estimator, library):
    frames = pytest.importorskip(library)
    words, kind = ["1", "2"] * 25, "category" if library == "pandas" else frames.Categorical
    codes = frames.Series([1, 2] * 25 if library == "pandas" else words, dtype=kind)
    for frame in (frames.DataFrame({**COLUMNS, "city": column}) for column in (words, codes)):
        with pytest.raises(TypeError, match="column 'city' of X"):
            clone(estimator).fit(frame, X[:, 0])


def test_grid_search_over_a_pipeline_pickles(key, x64_off):
    y = X @ [1, 2, 3] + np.where(np.arange(50) % 9 == 0, 100, 0)
    pipeline = make_pipeline(SketchedSVD(random_state=0), RobustRegressor(random_state=key))
    grid = {"sketchedsvd__n_components": [2, 3], "robustregressor__loss": [Huber(1e3), Huber()]}
    search = GridSearchCV(pipeline, grid, cv=3, scoring="neg_median_absolute_error").fit(X, y)
    assert search.best_params_["robustregressor__loss"] == Huber()
    np.testing.assert_allclose(pickle.loads(pickle.dumps(search)).predict(X), X @ [1, 2, 3], 1e-8)


def test_importing_the_package_leaves_scikit_learn_out():
    code = "import sys, sketchjax; assert 'sklearn' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)
