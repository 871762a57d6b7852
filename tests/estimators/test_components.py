import numpy as np
import pytest
import scipy.sparse
from sklearn.decomposition import PCA, TruncatedSVD

from sketchjax.estimators import RobustPCA, SketchedSVD

RNG = np.random.default_rng(0)
CLEAN = RNG.normal(size=(140, 2)) @ RNG.normal(size=(2, 20))
NOISY = CLEAN + 0.01 * RNG.normal(size=CLEAN.shape)


def assert_same_decomposition(ours, theirs, X, rtol):
    for name in ("singular_values_", "explained_variance_", "explained_variance_ratio_"):
        np.testing.assert_allclose(getattr(ours, name), getattr(theirs, name), rtol)
    np.testing.assert_allclose(ours.components_, theirs.components_, atol=rtol)
    np.testing.assert_allclose(ours.transform(X), theirs.transform(X), atol=100 * rtol)


@pytest.mark.parametrize("center", [False, True])
def test_weighted_svd_matches_scikit_learn_on_repeated_rows(center, x64_off):
    X, weights = NOISY + 3, np.arange(len(NOISY)) % 3
    reference = PCA(2, svd_solver="full") if center else TruncatedSVD(2, algorithm="arpack")
    reference.fit(X.repeat(weights, axis=0))
    model = SketchedSVD(center=center).fit(X, sample_weight=weights)
    assert_same_decomposition(model, reference, X, 1e-9)


@pytest.mark.parametrize(("kind", "offset"), [(np.float32, 1e3), (scipy.sparse.csr_array, 1e9)])
@pytest.mark.parametrize("center", [False, True])
def test_explained_variance_survives_an_offset(kind, offset, center, x64_off):
    X = kind(NOISY + offset * np.eye(20)[0])
    dense = X.astype(float) if kind is np.float32 else X.toarray()
    model, centred = SketchedSVD(center=center).fit(X), dense - dense.mean(0)
    expected = (centred @ model.components_.T).var(0) / centred.var(0).sum()
    np.testing.assert_allclose(model.explained_variance_ratio_, expected, rtol=1e-3)


def test_large_sparse_data_is_centred_without_a_dense_copy():
    X = scipy.sparse.random_array((30_000, 40), density=0.05, format="csr", rng=0)
    X = X @ scipy.sparse.diags_array(0.7 ** np.arange(40))
    model = SketchedSVD(center=True, tol=1e-12, random_state=0).fit(X)
    assert_same_decomposition(model, PCA(2, svd_solver="arpack").fit(X), X, 1e-5)
    with pytest.raises(ValueError, match="dense"):
        model.fit(X, sample_weight=np.ones(30_000))


@pytest.mark.parametrize("model", [SketchedSVD(), RobustPCA()], ids=repr)
def test_components_stay_orthonormal_above_the_rank_of_the_data(model, x64_off):
    X = np.outer(np.arange(30.0), [1, 2, 2])
    np.testing.assert_allclose(model.fit(X).components_ @ model.components_.T, np.eye(2), atol=1e-9)
    np.testing.assert_allclose(model.inverse_transform(model.transform(X)), X, atol=1e-6)


def test_corrupt_and_missing_entries_are_repaired_in_new_rows_too(x64_off):
    draws = np.random.default_rng(1).random(CLEAN.shape)
    X = np.where(draws > 0.95, np.nan, CLEAN + 30 * (draws < 0.05))
    model = RobustPCA(random_state=0).fit(X[:100])
    np.testing.assert_allclose(model.inverse_transform(model.transform(X)), CLEAN, atol=1e-6)
    np.testing.assert_array_equal(model.outliers(X), draws < 0.05)


def test_outlying_rows_are_flagged_and_leave_the_subspace_alone():
    X = NOISY + 5
    X[:14] = 5 + np.random.default_rng(1).normal(size=(14, 20))
    model = RobustPCA(corruption="rows", random_state=0).fit(X)
    assert np.flatnonzero(model.outliers(X)).tolist() == list(range(14))
    np.testing.assert_allclose(
        model.inverse_transform(model.transform(CLEAN + 5)), CLEAN + 5, atol=0.02
    )


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (RobustPCA(corruption="columns"), "corruption"),
        (RobustPCA(center=True), "add a component"),
        (RobustPCA(21), "n_features=20"),
        (SketchedSVD(21), "n_features=20"),
        (SketchedSVD(0), "n_components"),
    ],
    ids=str,
)
def test_bad_options_are_named(model, message):
    with pytest.raises(ValueError, match=message):
        model.fit(NOISY)
