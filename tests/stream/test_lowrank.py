import numpy as np
import pandas as pd
import pytest
import scipy.sparse

import sketchjax as sj


def matrix(n, d, decay):
    rng = np.random.default_rng(0)
    turn = np.linalg.qr(rng.normal(size=(d, d)))[0]
    return rng.normal(size=(n, d)) * np.arange(1.0, d + 1) ** -decay @ turn


def excess(A, Vt):
    tail = np.linalg.eigvalsh(A.T @ A)[: -len(Vt)].sum() ** 0.5
    return np.linalg.norm(A - A @ Vt.T @ Vt) / tail - 1


@pytest.mark.parametrize("unit", [1.0, 1e200])
def test_narrow_rows_are_exact_in_one_pass(key, unit, x64_off):
    A = matrix(40_000, 12, 1) * np.geomspace(1e-2, 1, 40_000)[:, None] + 1e6
    result = sj.stream.svd(key, iter(np.split(A * unit, [5, 5, 900])), 5, center=True, refine=False)
    U, s, Vt = np.linalg.svd(A - A.mean(0), full_matrices=False)
    assert result.s.dtype == np.float64 and result.passes == 1
    np.testing.assert_allclose(result.s / unit, s[:5], rtol=1e-8)
    np.testing.assert_allclose(np.abs(result.Vt), np.abs(Vt[:5]), atol=1e-7)
    np.testing.assert_allclose(
        np.abs(result.transform(A * unit) / result.s), abs(U[:, :5]), atol=1e-7
    )


def test_tiny_singular_values_get_a_second_pass(key):
    A = matrix(1000, 12, 10)
    result = sj.stream.svd(key, [A], 5, center=True)
    assert result.passes == 2
    np.testing.assert_allclose(result.s, np.linalg.svd(A - A.mean(0))[1][:5], rtol=1e-7)


@pytest.mark.parametrize("decay", [1, 0.2])
@pytest.mark.parametrize("kind", [np.float32, scipy.sparse.csr_array])
def test_wide_rows_reach_the_tolerance(key, decay, kind):
    A = matrix(1500, 300, decay) + 3
    blocks = [kind(part) for part in np.split(A, [7, 800])]
    s, Vt = result = sj.stream.svd(key, blocks, 5, center=True)
    assert result.converged and result.passes <= 10 and s.dtype == blocks[0].dtype
    assert excess(A - A.mean(0), np.asarray(Vt)) < 1e-3
    np.testing.assert_allclose(result.center, A.mean(0), rtol=1e-6)


def test_one_wide_pass_recovers_a_low_rank(key):
    rng = np.random.default_rng(1)
    A = rng.normal(size=(1500, 5)) @ rng.normal(size=(5, 300))
    result = sj.stream.svd(key, iter([A]), 5, passes=1)
    np.testing.assert_allclose(result.s, np.linalg.svd(A, compute_uv=False)[:5], rtol=1e-9)
    flipped = sj.stream.RightSVD(result.s, -result.Vt, result.center, 1, 0)
    again = sj.stream.svd(key, [A], 5, refine=False, init=flipped)
    np.testing.assert_allclose(again.Vt, flipped.Vt, atol=1e-9)


def test_bad_input(key):
    A = matrix(20, 12, 1)
    with pytest.raises(ValueError, match="block 1"):
        sj.stream.svd(key, [A, A * np.nan], 5, center=True)
    failed = sj.stream.svd(key, [A, A * np.nan], 5, center=True, throw=False)
    assert failed.status == sj.Status.NONFINITE and np.isnan(failed.s).all()
    with pytest.raises(TypeError, match="not a tuple"):
        sj.stream.svd(key, [(A, A[:, 0])], 5)
    named = sj.stream.svd(key, [pd.DataFrame(A)], 5, center=True)
    with pytest.raises(ValueError, match="where the fit has"):
        named.transform(pd.DataFrame(A).iloc[:, ::-1])
    for blocks in [A[:, :4]], [A[:4]]:
        with pytest.raises(ValueError, match="rank must be at most"):
            sj.stream.svd(key, blocks, 5, center=True)
