"""Labelled, masked, nullable and categorical data, in every call that takes data."""

import jax
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import sketchjax as sj
from sketchjax.arguments.data import numeric
from sketchjax.estimators import RobustPCA, RobustRegressor, SketchedSVD
from sketchjax.losses import L2

KEY = jax.random.key(0)
rng = np.random.default_rng(0)
X = pd.DataFrame(rng.normal(size=(30, 3)), columns=list("abc"))
Y = X.sum(axis=1) + rng.normal(size=30)
ONES, GROUPS = pd.Series(np.ones(30)), pd.Series(np.arange(30) % 5)


@pytest.fixture(scope="module")
def fit():
    return sj.lstsq(KEY, X, Y)


@pytest.fixture(scope="module")
def model():
    return RobustRegressor(L2()).fit(X, Y)


REORDERED = {
    "b": lambda fit, model: sj.lstsq(KEY, X, Y.sort_values()),
    "weights": lambda fit, model: sj.regress(KEY, X.to_numpy(), Y, weights=ONES[::-1]),
    "target columns": lambda fit, model: sj.regress(KEY, X, X, weights=X.abs()[list("cba")]),
    "summarize": lambda fit, model: sj.summarize(fit, X, Y[::-1]),
    "clusters": lambda fit, model: sj.summarize(fit, X, Y, clusters=GROUPS[::-1]),
    "stream": lambda fit, model: sj.stream.regress(KEY, [(X, Y), (X, Y, ONES[::-1])]),
    "stream clusters": lambda fit, model: sj.stream.summarize(
        fit, [(X, Y)], clusters=[GROUPS[::-1]]
    ),
    "sampler": lambda fit, model: sj.sensitivity_sample(KEY, 9, X, Y[::-1], L2()),
    "entry rows": lambda fit, model: sj.robust_low_rank(KEY, X, 1, weights=X.abs()[::-1]),
    "entry columns": lambda fit, model: sj.robust_low_rank(KEY, X, 1, weights=X.abs()[list("cba")]),
    "regressor": lambda fit, model: RobustRegressor().fit(X, Y[::-1]),
    "summary": lambda fit, model: model.summary(clusters=GROUPS[::-1]),
    "sample_weight": lambda fit, model: SketchedSVD().fit(X, sample_weight=ONES[::-1]),
}


@pytest.mark.parametrize("name", REORDERED)
def test_the_same_labels_in_another_order_raise(fit, model, name):
    with pytest.raises(ValueError, match="same (row|column) labels in different orders"):
        REORDERED[name](fit, model)


def test_other_labels_pair_rows_by_position(fit):
    shifted, nested = Y.set_axis(range(1, 31)), Y.set_axis(pd.MultiIndex.from_arrays([Y, GROUPS]))
    for b in (shifted, nested, Y.set_axis([f"r{i}" for i in range(30)]), Y.to_numpy()):
        assert_array_equal(sj.lstsq(KEY, X, b).coef, fit.coef)
    assert_allclose(sj.lstsq(KEY, X[::-1], Y[::-1]).coef, fit.coef)


def test_a_labelled_row_must_be_in_the_order_of_the_fit(fit):
    for use in (fit.predict, sj.svd(KEY, X, 2).transform):
        assert_allclose(use(X.iloc[4]), use(X)[4])
        assert_allclose(use(pd.Series(X.iloc[4].to_numpy())), use(X)[4])
        with pytest.raises(ValueError, match="'c' where the fit has 'a'"):
            use(X.iloc[4][::-1])


def test_labels_are_not_taken_for_attributes(fit):
    frame = X.set_axis(["columns", "column_names", "type"], axis=1)
    named = sj.lstsq(KEY, frame, Y)
    assert_allclose(named.predict(frame.iloc[0]), fit.predict(X)[0])


CODES = pa.array(np.arange(30) % 3).dictionary_encode()
WORDS = ["1", "2", "3"] * 10
CATEGORICAL_COLUMNS = [
    GROUPS.astype("category"),
    pd.Categorical(GROUPS),
    pd.Series(CODES, dtype=pd.ArrowDtype(CODES.type)),
    pl.Series(WORDS, dtype=pl.Categorical),
    pl.Series(WORDS, dtype=pl.Enum(["1", "2", "3"])),
    CODES,
    pa.chunked_array([CODES]),
]


@pytest.mark.parametrize("column", CATEGORICAL_COLUMNS, ids=lambda column: type(column).__name__)
def test_a_categorical_column_is_refused_by_name(column):
    with pytest.raises(TypeError, match="b is categorical"):
        sj.lstsq(KEY, X, column)
    with pytest.raises(TypeError, match="y is categorical"):
        RobustRegressor().fit(X, column)
    with pytest.raises(TypeError, match="sample_weight is categorical"):
        RobustRegressor().fit(X, Y, column)


@pytest.mark.parametrize("container", [pa.table, pa.record_batch])
def test_a_categorical_column_of_a_table_is_refused_by_name(container):
    table = container({"x": X["a"].to_numpy(), "city": CODES})
    for call in (lambda: sj.svd(KEY, table, 1), lambda: RobustRegressor().fit(table, Y)):
        with pytest.raises(TypeError, match="column 'city' of [AX] is categorical"):
            call()


def test_arrow_tables_are_frames_and_categories_can_be_clusters(fit):
    table = pa.Table.from_pandas(X)
    assert sj.lstsq(KEY, table, pa.array(Y)).names == ("a", "b", "c")
    expected = sj.summarize(fit, X, Y, clusters=np.arange(30) % 3).stderr
    for clusters in (CODES, CATEGORICAL_COLUMNS[3], pd.Series(WORDS, dtype="category")):
        assert_allclose(sj.summarize(fit, table, Y, clusters=clusters).stderr, expected)


MISSING = {
    "Int64": pd.array([1, None, 0], "Int64"),
    "Float32": pd.array([1, None, 0], "Float32"),
    "boolean": pd.array([True, None, False], "boolean"),
    "Series": pd.Series([1, None, 0], dtype="int64[pyarrow]"),
    "objects": np.array([1, pd.NA, 0], object),
    "list": [1, pd.NA, 0],
    "polars": pl.Series([True, None, False]),
    "Arrow": pa.array([1, None, 0]),
    "masked": np.ma.array([1, 7, 0], np.int8, mask=[0, 1, 0]),
    "masked objects": np.ma.array([1, "?", 0], object, mask=[0, 1, 0]),
}


@pytest.mark.parametrize("name", MISSING)
def test_a_missing_value_is_nan_and_no_cluster(name):
    assert_array_equal(numeric(MISSING[name], "b"), [1, np.nan, 0])
    fit = sj.lstsq(KEY, np.eye(3), np.ones(3))
    with pytest.raises(ValueError, match="clusters has missing labels"):
        sj.summarize(fit, np.eye(3), np.ones(3), clusters=MISSING[name])


def test_a_list_of_masked_rows_keeps_its_masks():
    assert_array_equal(numeric([MISSING["masked"]] * 2, "A"), [[1, np.nan, 0]] * 2)


def test_estimators_do_not_fit_the_values_under_a_mask(model):
    hidden = np.ma.array(X.to_numpy(), mask=np.eye(30, 3))
    for call in (
        lambda: RobustRegressor().fit(hidden, Y),
        lambda: RobustRegressor().fit(X, hidden[:, 0]),
        lambda: RobustRegressor().fit(X, Y, abs(hidden[:, 0])),
        lambda: RobustRegressor(L2()).fit(X.to_numpy(), Y).predict(hidden),
        lambda: SketchedSVD().fit(hidden),
        lambda: RobustPCA(corruption="rows").fit(hidden),
    ):
        with pytest.raises(ValueError, match="NaN"):
            call()


def test_indices_beyond_32_bits_do_not_wrap_into_range(x64_off):
    with pytest.raises(ValueError, match="indices must lie"):
        sj.RowSample(np.array([2**32 + 1]), np.ones(1), 5)
