import functools
import tracemalloc

import jax
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import statsmodels.api as sm

import sketchjax as sj
from sketchjax.losses import L2, Cauchy, Fair, Lp, Quantile, Tukey
from tests.references import check_cost, linear_program, with_ones

regress = functools.partial(sj.stream.regress, jax.random.key(0), intercept=True, sketch_size=4096)


def standardised(A):
    return with_ones((A - A.mean(0)) / A.std(0))


def assert_huber_optimum(fit, A, b, atol=1e-7):
    """The scale is the median's, and the gradient vanishes."""
    r = b - (A @ np.asarray(fit.coef) + float(fit.intercept))
    np.testing.assert_allclose(fit.scale, np.median(np.abs(r)) / 0.6744897501960817, rtol=atol)
    psi = np.clip(r / float(fit.scale), -1.345, 1.345)
    np.testing.assert_allclose(psi @ standardised(A) / len(b), 0, atol=atol)
    assert fit.converged and fit.steps < 10


def test_huber_matches_statsmodels_on_drifting_rows(drifting, split):
    A, b = drifting
    fit, reference = regress(split(A, b)), sm.RLM(b, standardised(A)).fit(conv="coefs", tol=1e-11)
    assert_huber_optimum(fit, A, b)
    np.testing.assert_allclose(fit.predict(A), reference.fittedvalues, atol=1e-6)
    cost = fit.scale**2 * reference.model.M(reference.sresid).sum()
    np.testing.assert_allclose(fit.objective, cost, rtol=1e-7)
    assert fit.rank == 5 and regress(split(A, b), init=fit).steps == 1


def test_the_answer_ignores_the_blocking_and_compiles_once(drifting, split, caplog):
    A, b = drifting
    fit = regress(split(A, b))
    with jax.log_compiles():
        again = regress([(A[i : i + 777], b[i : i + 777]) for i in range(0, len(b), 777)])
    assert not caplog.records
    # Only a CPU promises to add in the same order each time.
    np.testing.assert_allclose(fit.coef, again.coef, 0 if jax.default_backend() == "cpu" else 1e-7)


def test_quantile_is_a_certified_vertex(drifting, split):
    A, b = drifting
    fit = regress(split(A, b), Quantile(0.3))
    Z, r = standardised(A), b - np.asarray(fit.predict(A))
    on = np.abs(r) < 1e-8
    dual = np.linalg.solve(Z[on].T, -(0.3 - (r[~on] < 0)) @ Z[~on])
    assert (dual >= -0.7).all() and (dual <= 0.3).all() and fit.steps < 10
    np.testing.assert_allclose(fit.objective, check_cost(r, 0.3), rtol=1e-10)


def test_quantiles_with_more_ties_than_the_sample_holds(split):
    rng = np.random.default_rng(1)
    A = rng.integers(0, 3, (40_000, 4)).astype(float)
    b = rng.poisson(2 + A @ [1, 0.3, 0, 0.5]).astype(float)
    cells, counts = np.unique(np.column_stack([A, b]), axis=0, return_counts=True)
    for tau in np.linspace(0.7, 0.85, 8):
        fit = regress(split(A, b), Quantile(tau))
        least = linear_program(with_ones(cells[:, :-1]), cells[:, -1], tau, counts)
        np.testing.assert_allclose(
            check_cost(b - np.asarray(fit.predict(A)), tau), least, rtol=1e-10
        )
        assert fit.steps < 10


def test_power_loss_is_stationary(drifting, split):
    A, b = drifting
    fit = regress(split(A, b), Lp(1.5))
    r = b - np.asarray(fit.predict(A))
    np.testing.assert_allclose(r / np.abs(r) ** 0.5 @ standardised(A) / len(b), 0, atol=1e-7)
    assert fit.steps < 10


@pytest.mark.parametrize("hopping", [False, True])
@pytest.mark.slow
def test_tukey_is_the_mm_estimate_under_bad_leverage(split, monkeypatch, hopping):
    if hopping:
        monkeypatch.setattr("sketchjax.stream.refinement.has_changed_optimum", lambda *_: True)
    rng = np.random.default_rng(2)
    A = rng.normal(size=(40_000, 4))
    b = A @ [1.0, 2, 3, 4] + rng.normal(size=len(A))
    A[:10_000] += 10
    Z, x, scale = with_ones(A), np.arange(5.0), 1.5
    for c in [1.54764] * 80 + [4.685] * 20:
        r = b - Z @ x
        slack = np.maximum(1 - (r / (c * scale)) ** 2, 0)
        x += np.linalg.solve(Z.T * slack**2 @ Z, slack**2 * r @ Z)
        scale *= ((1 - slack**3).sum() / ((len(b) - 5) / 2)) ** 0.5 if c < 2 else 1
    fit = regress(split(A, b), Tukey())
    np.testing.assert_allclose(fit.coef, [1, 2, 3, 4], atol=0.05)
    np.testing.assert_allclose(fit.coef, x[1:], atol=1e-6)
    np.testing.assert_allclose(fit.scale, scale, rtol=1e-6)
    assert fit.steps < 10


def test_rows_of_very_different_sizes_take_few_passes(split):
    rng = np.random.default_rng(6)
    A, size = rng.normal(size=(40_000, 4)), np.geomspace(1, 1e4, 40_000)
    A, b = A * size[:, None], (A.sum(1) + rng.standard_t(2, len(A))) * size
    assert_huber_optimum(regress(split(A, b)), A, b)


def test_ridge_least_squares_with_missing_targets(drifting, split):
    A, b = drifting
    w = np.random.default_rng(3).integers(0, 3, (len(b), 2))
    B = np.where(w > 0, np.column_stack([b, b**2]), np.nan)
    fit = regress(split(A, B, w), L2(), ridge=3.0)
    for j in range(2):
        root = np.sqrt(w[:, j])
        rows = np.vstack([with_ones(A - A.mean(0)) * root[:, None], 3**0.5 * np.eye(5)[1:]])
        x, squares, *_ = np.linalg.lstsq(rows, np.pad(np.nan_to_num(B[:, j]) * root, (0, 4)))
        np.testing.assert_allclose(fit.coef[:, j], x[1:], rtol=1e-9)
        np.testing.assert_allclose(fit.objective[j], squares / 2, rtol=1e-10)


def test_weights_count_rows_and_a_bad_target_fails_alone(drifting, split):
    A, b = drifting
    w = np.random.default_rng(4).integers(0, 3, len(b))
    w[-9:] = 1
    B = np.column_stack([b, b])
    B[-1, 1] = np.nan
    fit = regress(split(np.where(w[:, None] > 0, A, np.nan), B, w), throw=False)
    assert list(fit.status) == [sj.Status.CONVERGED, sj.Status.NONFINITE]
    assert np.isnan(fit.coef[:, 1]).all()
    first = jax.tree.map(lambda leaf: leaf[..., 0] if leaf.ndim else leaf, fit)
    assert_huber_optimum(first, np.repeat(A, w, 0), np.repeat(b, w))


@pytest.mark.slow
def test_fixed_scale_and_ridge_on_sparse_blocks(split):
    rng = np.random.default_rng(5)
    A = scipy.sparse.csr_array(rng.normal(size=(40_000, 6)) * (rng.random((40_000, 6)) < 0.2))
    b = A @ np.arange(6.0) + rng.standard_cauchy(A.shape[0])
    blocks = split(A, b)
    blocks[2] = blocks[2][0].toarray(), blocks[2][1]
    fit = regress(blocks, scale=2.0, ridge=50.0)
    psi = np.clip(b - np.asarray(fit.predict(A)), -2 * 1.345, 2 * 1.345)
    np.testing.assert_allclose(
        np.append(psi @ A - 50 * np.asarray(fit.coef), psi.sum()) / len(b), 0, atol=1e-7
    )
    assert fit.scale == 2 and fit.steps < 10


def test_collinear_float32_columns_get_the_least_norm(drifting, split):
    A, b = (array.astype(np.float32) for array in drifting)
    A[:, 2] = 3 * A[:, 0] - A[:, 1]
    fit = regress(split(A, b))
    assert fit.coef.dtype == np.float32 and fit.rank == 4
    assert_huber_optimum(fit, A.astype(float), b, atol=1e-5)
    scaled = np.asarray(fit.coef) * A.var(0, dtype=float)
    np.testing.assert_allclose(scaled @ np.array([3, -1, -1, 0]), 0, atol=1e-5)


def test_exact_fit(drifting, split):
    A, b = drifting
    line = A[:, :2] @ [1.0, 2] + 3
    fit = regress(split(A, np.where(np.arange(len(b)) % 9 == 0, b, line)))
    assert fit.status == sj.Status.EXACT_FIT and fit.scale == 0
    np.testing.assert_allclose(fit.predict(A), line, atol=1e-9)


def test_one_pass_keeps_a_rare_late_column(drifting, split):
    A, b = drifting
    A = A * [1, 1, 1, 1e-20]
    rough, exact = regress(iter(split(A, b)), refine=False), regress(split(A, b))
    assert rough.rank == 5 and not rough.refined
    assert np.abs(rough.predict(A) - exact.predict(A)).max() < 0.3


def test_too_few_steps_warn(drifting, split):
    with pytest.warns(sj.ConvergenceWarning):
        assert regress(split(*drifting), max_steps=1).status == sj.Status.MAX_STEPS


def test_frames_stay_float64_with_x64_off(drifting, split, x64_off):
    A, b = drifting

    def blocks():
        for rows, targets in split(A, b):
            assert not jax.enable_x64.value
            yield pd.DataFrame(rows, columns=list("wxyz")), pd.Series(targets)

    fit = regress(blocks)
    assert isinstance(fit.coef, np.ndarray) and fit.names == tuple("wxyz")
    assert_huber_optimum(fit, A, b)

    row = pd.Series(A[0], list("wxyz"))
    assert fit.predict(row) == fit.predict(pd.Series(A[0])) == fit.predict(A[0])
    with pytest.raises(ValueError, match="the fit was made on"):
        fit.predict(row[::-1])


def test_a_memmap_is_read_in_pieces(drifting, tmp_path):
    A, b = drifting
    table = np.memmap(tmp_path / "rows", float, "w+", shape=(20 * len(b), 5))
    table.reshape(20, -1, 5)[:] = np.column_stack([A, b])
    expected = regress([(A, b)], L2())
    tracemalloc.start()
    fit = regress([(table[:, :4], table[:, 4])], L2())
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    np.testing.assert_allclose(fit.coef, expected.coef, rtol=1e-10)
    assert peak < table.nbytes / 3


def test_a_short_stream_takes_one_pass(drifting):
    A, b, passes = drifting[0][:50, :2], drifting[1][:50], []
    blocks = [(A[:20], b[:20]), (A[20:], b[20:])]
    fit = regress(lambda: passes.append(1) or blocks, L2())
    reference = sm.OLS(b, with_ones(A)).fit(cov_type="HC1")
    assert len(passes) == 1
    np.testing.assert_allclose(fit.coef, reference.params[1:])
    np.testing.assert_allclose(sj.stream.summarize(fit, blocks).stderr, reference.bse[1:])


@pytest.mark.parametrize("loss", [Fair(), Cauchy()], ids=repr)
@pytest.mark.slow
def test_other_losses_give_the_fit_in_memory(drifting, split, loss):
    A, b = drifting
    expected = sj.regress(jax.random.key(0), A, b, loss, intercept=True)
    fit = regress(split(A, b), loss)
    np.testing.assert_allclose(fit.predict(A), expected.predict(A), atol=1e-5)
    assert fit.steps <= 10


@pytest.mark.parametrize("rows", [300, None], ids=["kept whole", "in passes"])
@pytest.mark.slow
def test_several_quantiles_share_the_passes(drifting, split, rows):
    A, b = (values[:rows] for values in drifting)
    Y, taus, reads = np.column_stack([b, -b]), [0.1, 0.9], []

    def blocks():
        reads.append(None)
        return iter(split(A, Y))

    fits = regress(blocks, Quantile(taus))
    assert fits.coef.shape == (2, 4, 2) and fits.loss.tau.tolist() == taus and fits.converged.all()
    assert len(reads) == (1 if rows else 1 + fits.steps.max())
    exact = sj.regress(jax.random.key(0), A, b, Quantile(0.9), intercept=True)
    # The 0.1 quantile of −b is minus the 0.9 quantile of b.
    residuals = Y - np.asarray(fits.predict(A))
    for r in (residuals[1, :, 0], -residuals[0, :, 1]):
        np.testing.assert_allclose(check_cost(r, 0.9), exact.objective, rtol=1e-8)
    errors = sj.stream.summarize(fits, blocks).stderr
    np.testing.assert_allclose(errors[1, :2, 0], sj.summarize(exact, A, b).stderr[:2], rtol=1e-2)


def test_each_target_may_have_its_own_scale_and_start(drifting, split):
    A, b = drifting
    fit = regress(split(A, np.column_stack([b, 9 * b])), scale=[1, 9], init=np.zeros((4, 2)))
    np.testing.assert_allclose(fit.scale, [1, 9])
    np.testing.assert_allclose(9 * fit.coef[:, 0], fit.coef[:, 1], rtol=1e-5)
