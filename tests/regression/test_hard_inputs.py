"""Inputs that break other tools, and the properties that every fit has, for each solver.

All cases share one shape and one set of options, so each loss compiles once.
"""

import jax
import numpy as np
import pytest
import scipy.sparse
from hypothesis import given
from hypothesis import strategies as st

import sketchjax as sj
from sketchjax.losses import L2, Huber, Quantile, Tukey
from tests.references import (
    SOLVER_LOSSES,
    check_cost,
    contaminated,
    linear_program,
    parameters,
    with_ones,
)

N, D = 120, 6
KEY = jax.random.key(0)
every_loss = pytest.mark.parametrize("loss", SOLVER_LOSSES, ids=repr)


def fit(A, b, loss, weights=None):
    """The fit, with A padded to N rows by rows of weight zero that hold NaN."""
    weights = np.ones(len(b)) if weights is None else weights
    A = np.pad(np.asarray(A, float), ((0, N - len(b)), (0, 0)), constant_values=np.nan)
    b, weights = (
        np.pad(b, (0, N - len(b)), constant_values=np.nan),
        np.pad(weights, (0, N - len(b))),
    )
    result = sj.regress(KEY, A, b, loss, weights=weights, intercept=True)
    assert result.converged and np.isfinite(parameters(result)).all()
    return result


@every_loss
@pytest.mark.slow
def test_exact_data_gives_the_exact_coefficients(loss):
    A = contaminated(80, D)[0]
    line = np.arange(7.0)
    b = with_ones(A) @ line
    np.testing.assert_allclose(parameters(fit(A, b, loss)), line, atol=1e-12)
    for level in (0.0, 3.0):
        constant = fit(A, np.full(80, level), loss)
        np.testing.assert_allclose(parameters(constant), np.eye(7)[0] * level, atol=1e-13)


@pytest.mark.parametrize("loss", [Huber(), Quantile(0.3), Tukey()], ids=repr)
@pytest.mark.parametrize("outlier", [50, 1e15])
def test_one_outlier_leaves_an_exact_line(loss, outlier):
    A = contaminated(80, D)[0]
    b = with_ones(A) @ np.arange(7.0) + outlier * (np.arange(80) == 3)
    result = fit(A, b, loss)
    np.testing.assert_allclose(parameters(result), np.arange(7.0), atol=1e-11)
    if not loss.scale_free:
        assert result.status == sj.Status.EXACT_FIT and result.scale == 0


def test_mostly_zero_targets_give_the_limit_not_the_zero_fit():
    groups = np.eye(D + 1)[np.minimum(np.arange(N) % 20, D)][:, :D]
    b = 5.0 * groups[:, 0]
    b[-1] = 1
    result = fit(groups, b, Huber())
    assert result.status == sj.Status.EXACT_FIT
    np.testing.assert_allclose(parameters(result), 5 * np.eye(7)[1], atol=1e-12)


@every_loss
@given(seed=st.integers(0, 999), factor=st.sampled_from([1e-8, 1e8, 1e-100, 1e100]))
def test_units_and_origins_do_not_matter(loss, seed, factor):
    A, b = contaminated(N, D, seed)
    rng = np.random.default_rng(seed)
    units, origins, tilt = 10.0 ** rng.integers(-30, 30, D), 1e3 * rng.random(D), rng.random(D)
    plain = fit(A, b, loss)
    moved = fit((A + origins) * units, factor * (b + A @ tilt), loss)
    np.testing.assert_allclose(moved.coef * units / factor - tilt, plain.coef, atol=1e-8)
    np.testing.assert_allclose(moved.scale, plain.scale * (1 if loss.scale_free else factor), 1e-8)


@pytest.mark.parametrize("loss", [L2(), Huber(), Tukey()], ids=repr)
@given(seed=st.integers(0, 999))
def test_the_gradient_vanishes(loss, seed):
    A, b = contaminated(N, D, seed, outliers=0.25)
    result = fit(A, b, loss)
    psi = loss.psi((b - result.predict(A)) / result.scale)
    assert np.abs(psi @ with_ones(A)).max() < 1e-9 * np.abs(psi).sum()


@given(seed=st.integers(0, 999), tau=st.sampled_from([0.02, 0.3, 0.5, 0.99]), ties=st.booleans())
@pytest.mark.lenient
def test_quantile_fits_cost_as_much_as_the_linear_program(seed, tau, ties):
    A, b = contaminated(N, D, seed)
    A, b = (A.round(), (b / 4).round()) if ties else (A, b)
    weights = np.random.default_rng(seed).integers(0, 4, N)
    result = fit(A, b, Quantile(tau), weights)
    least = linear_program(with_ones(A), b, tau, weights)
    np.testing.assert_allclose(check_cost(b - result.predict(A), tau, weights), least, rtol=1e-10)
    np.testing.assert_allclose(result.objective, least, rtol=1e-10)


@every_loss
def test_collinear_columns_give_the_least_norm_fit(loss):
    A, b = contaminated(N, 3)
    zero_padded = fit(np.pad(A, ((0, 0), (0, 3))), b, loss)
    repeated = fit(np.column_stack([A, 1e3 * A[:, 0], np.full(N, 0.1), np.zeros(N)]), b, loss)
    assert zero_padded.rank == repeated.rank == 4
    first, second, third = zero_padded.coef[:3]
    expected = [first / 2, second, third, first / 2e3, 0, 0]
    np.testing.assert_allclose(repeated.coef, expected, atol=1e-9)

    levels = np.column_stack([A, np.eye(3)[np.arange(N) % 3]])
    every_level, one_dropped = fit(levels, b, loss), fit(levels * (np.arange(D) < 5), b, loss)
    assert every_level.rank == one_dropped.rank == 6
    np.testing.assert_allclose(every_level.objective, one_dropped.objective, rtol=1e-9)


@every_loss
def test_weights_count_rows(loss):
    A, b = contaminated(50, D)
    counts = np.random.default_rng(1).integers(0, 4, 50)
    repeated = fit(np.repeat(A, counts, 0), np.repeat(b, counts), loss)
    A[counts == 0], b[counts == 0] = np.inf, np.nan
    weighted = fit(A, b, loss, counts)
    np.testing.assert_allclose(parameters(weighted), parameters(repeated), atol=1e-8)
    np.testing.assert_allclose(weighted.scale, repeated.scale, rtol=1e-8)


@every_loss
def test_weights_that_sum_to_one_are_relative(loss):
    A, b = contaminated(N, D)
    plain, shares = fit(A, b, loss), fit(A, b, loss, np.full(N, 1 / N))
    np.testing.assert_allclose(parameters(shares), parameters(plain), atol=1e-8)
    np.testing.assert_allclose(shares.scale, plain.scale, rtol=1e-8)


@every_loss
@pytest.mark.parametrize("rows", [1, 3, D + 1])
def test_few_rows_are_fitted_exactly(loss, rows):
    A, b = contaminated(rows, D)
    result = fit(A, b, loss)
    assert result.rank == rows
    np.testing.assert_allclose(result.predict(A), b, atol=1e-10)


@every_loss
@pytest.mark.slow
def test_sparse_data_gives_the_dense_fit(loss):
    A, b = contaminated(N, D)
    A *= np.abs(A) > 0.8
    A[:, 4], A[:, 5] = 1.7e9 + np.arange(N), A[:, 0]
    weights = np.arange(N) % 3.0
    dense = fit(A, b, loss, weights)
    A[weights == 0, 0] = np.nan
    sparse = sj.regress(KEY, scipy.sparse.csr_array(A), b, loss, weights=weights, intercept=True)
    assert sparse.converged and sparse.rank == dense.rank == D
    np.testing.assert_allclose(sparse.coef, dense.coef, atol=1e-6)
    # Chasing rounding errors takes many steps on a CPU, and never ends where sums vary in order.
    assert sparse.steps <= dense.steps + 5


@every_loss
@pytest.mark.slow
def test_single_row_dummies_are_fitted_under_a_poor_sketch(loss):
    A, b = contaminated(6000, 2)
    A = np.column_stack([A, np.eye(6000, 10)])
    b[:10] += 1e4 * np.arange(10)
    result = sj.regress(KEY, A, b, loss, sketch=sj.CountSketch, sketch_size=14)
    assert result.converged and result.rank == 12
    np.testing.assert_allclose(result.predict(A[:10]), b[:10], atol=1e-6)


@pytest.mark.parametrize("loss", [L2(), Huber()], ids=repr)
@pytest.mark.optimised
def test_float32_counting_column_keeps_its_intercept(loss):
    n = 3_000_000
    A = np.column_stack([np.ones(n), np.arange(n)]).astype(np.float32)
    b = (3 + 1e-5 * np.arange(n) + np.random.default_rng(0).standard_normal(n)).astype(np.float32)
    result = sj.regress(KEY, A, b, loss)
    exact = np.linalg.lstsq(A.astype(float), b.astype(float))[0]
    assert result.converged and result.rank == 2
    np.testing.assert_allclose(result.coef, exact, rtol=1e-5 if isinstance(loss, L2) else 5e-4)


@pytest.mark.parametrize("loss", [L2(), Huber(), Quantile(0.3)], ids=repr)
def test_float32_neither_overflows_nor_underflows(loss):
    A, b = contaminated(N, D)
    expected = fit(A, b, loss).coef
    for size in (1e-25, 1, 1e25):
        result = sj.regress(KEY, np.float32(A * size), np.float32(b * size), loss, intercept=True)
        assert result.converged
        np.testing.assert_allclose(result.coef, expected, rtol=2e-5)


@pytest.mark.parametrize(
    ("dtype", "huge"), [(np.float64, 1e14), (np.float32, 1e7), (np.float32, 1e30)]
)
@pytest.mark.lenient
@pytest.mark.slow
def test_tukey_ignores_huge_entries(dtype, huge):
    A, b = contaminated(N, D)
    for rows, columns in [(5, 0), (slice(12), slice(None))]:
        spoilt = A.copy()
        spoilt[rows, columns] = huge
        result = sj.regress(KEY, spoilt.astype(dtype), b.astype(dtype), Tukey(), intercept=True)
        assert np.abs(result.coef - np.arange(1, 7)).max() < 0.4


@pytest.mark.optimised
@pytest.mark.slow
def test_large_fits_do_not_depend_on_the_key():
    A, b = contaminated(100_000, 8, outliers=0)
    shifted, spiked = A.copy(), A.copy()
    shifted[:20_000, 0] += 30
    spiked[5, 0] = 1e8
    costs = []
    for key in map(jax.random.key, range(6)):
        assert abs(sj.regress(key, shifted, b, Tukey(), intercept=True).coef[0] - 1) < 0.05
        costs.append(sj.regress(key, spiked, b, Quantile(0.5), intercept=True).objective)
    np.testing.assert_allclose(costs, costs[0], rtol=1e-12)
    mostly_zero = b * (np.arange(len(b)) % 5 == 0)
    assert sj.regress(KEY, A, mostly_zero, Tukey(), intercept=True).status == sj.Status.EXACT_FIT


def test_a_nearly_flat_valley_is_followed_to_its_end():
    rng = np.random.default_rng(6601)
    A = rng.standard_t(1.5, (150, 5))
    b = A.sum(1) + rng.standard_normal(150) + 50 * (rng.random(150) < 0.2)
    orders = rng.permuted(np.tile(np.arange(150), (50, 1)), axis=1)
    solve = jax.vmap(lambda A, b: sj.regress(KEY, A, b, scale=1e-5, intercept=True, max_steps=150))
    assert jax.jit(solve)(A[orders].astype("f"), b[orders].astype("f")).converged.all()
