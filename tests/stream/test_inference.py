import functools

import jax
import numpy as np
import pytest
import statsmodels.api as sm

import sketchjax as sj
from sketchjax.losses import L2, Huber, Quantile
from tests.references import with_ones

regress = functools.partial(sj.stream.regress, jax.random.key(0), intercept=True, sketch_size=4096)
summarize = functools.partial(sj.stream.summarize, sketch_size=4096)


@pytest.mark.slow
def test_iid_errors_match_statsmodels(drifting, split):
    A, b = drifting
    reference = sm.RLM(b, with_ones(A - A.mean(0))).fit(conv="coefs", tol=1e-10)
    summary = summarize(regress(split(A, b), Huber()), split(A, b), kind="iid")
    np.testing.assert_allclose(summary.stderr, reference.bse[1:], rtol=1e-6)


def test_sandwich_and_clusters_match_statsmodels(drifting, split):
    A, b = drifting
    fit, model = regress(split(A, b), L2()), sm.OLS(b, with_ones(A - A.mean(0)))
    expected = model.fit(cov_type="HC1").bse[1:]
    np.testing.assert_allclose(summarize(fit, split(A, b)).stderr, expected, rtol=1e-8)
    rough = summarize(fit, iter(split(A, b)), refine=False)
    np.testing.assert_allclose(rough.stderr, expected, rtol=0.15)

    groups = np.arange(len(b)) % 30 + np.arange(len(b)) // 15_000 * 20
    labels = [part.astype(str) for (part,) in split(groups)]
    expected = model.fit(cov_type="cluster", cov_kwds={"groups": groups}).bse[1:]
    np.testing.assert_allclose(summarize(fit, split(A, b), clusters=labels).stderr, expected, 1e-8)
    with pytest.raises(ValueError, match="clusters for block 4"):
        summarize(fit, split(A, b), clusters=labels[:-1])


@pytest.mark.slow
def test_weighted_quantile_errors_match_memory(drifting, split):
    A, b = drifting
    w = 1 + np.arange(len(b)) % 3
    fit = regress(split(A, b, w), Quantile(0.3))
    found, expected = summarize(fit, split(A, b, w)), sj.summarize(fit, A, b, weights=w)
    np.testing.assert_allclose(found.covariance, expected.covariance, rtol=1e-5)
    np.testing.assert_allclose(found.intercept_conf_int(), expected.intercept_conf_int(), rtol=1e-6)
    with pytest.raises(ValueError, match="made with weights"):
        summarize(fit, split(A, b))
    with pytest.raises(ValueError, match="the blocks call for"):
        summarize(fit, split(A[:, :2], b, w))


def test_unidentified_float32_coefficients_have_nan_errors(drifting, split):
    A, b = (array.astype(np.float32) for array in drifting)
    A[:, 2] = 3 * A[:, 0]
    B = np.column_stack([b, 2 * b])
    stderr = summarize(regress(split(A, B), L2()), split(A, B)).stderr
    expected = sm.OLS(b, with_ones(A[:, [0, 1, 3]])).fit(cov_type="HC1").bse[2:]
    assert stderr.dtype == np.float32 and np.isnan(stderr[::2]).all()
    np.testing.assert_allclose(stderr[1::2], np.outer(expected, [1, 2]), rtol=1e-4)
