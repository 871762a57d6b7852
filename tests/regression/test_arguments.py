"""Data as users hold it, and errors that name their cause."""

import pickle
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import scipy.sparse

import sketchjax as sj
from sketchjax.losses import L0, Huber, Loss, Lp
from tests.references import contaminated

KEY = jax.random.key(0)
A, B = contaminated()
A = (4 * A).round()


@pytest.mark.parametrize(
    "convert",
    [
        np.ndarray.tolist,
        np.asfortranarray,
        jnp.asarray,
        pd.DataFrame,
        lambda A: pytest.importorskip("polars").DataFrame(A),
        lambda A: A.astype(np.int8),
        lambda A: A.astype(">f8"),
        lambda A: A.astype(object),
        lambda A: np.repeat(A, 2, axis=1)[:, ::2],
        lambda A: pd.DataFrame(A).astype({0: "Int64", 1: "float32"}),
    ],
)
def test_other_containers_give_the_same_fit(convert):
    found = sj.regress(jax.random.PRNGKey(0), convert(A), B.tolist())
    np.testing.assert_array_equal(found.coef, sj.regress(KEY, A, B).coef)


def test_boolean_columns_count_as_zero_and_one():
    np.testing.assert_array_equal(
        sj.regress(KEY, A > 0, B).coef, sj.regress(KEY, 1.0 * (A > 0), B).coef
    )


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16, jnp.float16])
def test_low_precision_is_computed_in_float32(dtype):
    b = jnp.asarray(B, dtype)
    fit = sj.regress(KEY, jnp.asarray(A, dtype), b)
    assert fit.coef.dtype == fit.predict(jnp.asarray(A, dtype)).dtype == np.float32
    np.testing.assert_allclose(fit.coef, sj.regress(KEY, A, b.astype(float)).coef, rtol=1e-5)


@pytest.mark.parametrize("dtype", [np.float64, np.int64])
def test_timestamps_survive_with_x64_off(x64_off, dtype):
    seconds = (1_700_000_000 + np.arange(60)).astype(dtype)[:, None]
    b = 0.5 * np.arange(60) + 1e-3 * np.cos(np.arange(60))
    fit = sj.regress(KEY, seconds, b, intercept=True)
    predictions, summary = fit.predict(seconds), sj.summarize(fit, seconds, b)
    for result in (fit.coef, predictions, summary.stderr, summary.conf_int()):
        assert type(result) is np.ndarray and result.dtype == np.float64
    np.testing.assert_allclose(fit.coef, 0.5, rtol=1e-4)
    np.testing.assert_allclose(predictions, b, atol=2e-3)
    assert not jax.enable_x64.value


def test_inside_jit_the_rule_of_jax_stands(x64_off):
    assert jax.jit(lambda: sj.regress(KEY, A, B).coef)().dtype == np.float32


def test_importing_changes_no_setting_and_needs_no_scikit_learn():
    program = (
        "import jax, sys; before = dict(jax.config.values); import sketchjax;"
        "assert all(jax.config.values[k] == v for k, v in before.items());"
        "assert 'sklearn' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", program], check=True)


class Undeclared(Loss):
    def __call__(self, r):
        return r**2


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"key": 0}, TypeError, "key"),
        ({"A": B}, ValueError, "A must be two-dimensional"),
        ({"A": A[:0], "b": B[:0]}, ValueError, "no rows"),
        ({"A": A * 1j}, TypeError, "complex"),
        ({"A": pd.DataFrame({"city": ["a"] * 60})}, TypeError, "'city'"),
        ({"A": scipy.sparse.eye_array(20_000)}, ValueError, "at most 16384"),
        ({"b": B[:5]}, ValueError, "b must have shape"),
        ({"weights": B[:5]}, ValueError, "weights must have shape"),
        ({"loss": Huber}, TypeError, r"Huber\(\)"),
        ({"loss": "huber"}, TypeError, "loss must be"),
        ({"loss": L0()}, ValueError, "low-rank"),
        ({"loss": Lp(0.5)}, ValueError, "p ≥ 1"),
        ({"loss": Undeclared()}, TypeError, "convex"),
        ({"ridge": [1.0, 2.0]}, ValueError, "ridge"),
        ({"intercept": 1.0}, TypeError, "intercept"),
        ({"sketch": sj.CountSketch(KEY, 9, 61)}, ValueError, "n = 61"),
        ({"sketch_size": 0}, ValueError, "sketch_size"),
        ({"solver": "adam"}, TypeError, "optax"),
        ({"init": "warm"}, TypeError, "init"),
        ({"init": B}, ValueError, "init has coefficients of shape"),
        ({"max_steps": -1}, ValueError, "max_steps"),
    ],
)
def test_a_wrong_argument_raises_also_under_jit(changes, error, message):
    arguments = {"key": KEY, "A": A, "b": B} | changes
    with pytest.raises(error, match=message):
        sj.regress(**arguments)
    with pytest.raises(error, match=message):
        jax.jit(lambda: sj.regress(**arguments))()


@pytest.mark.parametrize(
    ("changes", "status", "message"),
    [
        ({"A": np.where(np.arange(60)[:, None] == 7, np.nan, A)}, "NONFINITE", "A holds.*row 7"),
        ({"A": np.where(np.arange(60)[:, None] == 7, np.inf, A)}, "NONFINITE", "A holds.*row 7"),
        ({"b": np.where(np.arange(60) == 9, np.inf, B)}, "NONFINITE", "b holds.*row 9"),
        ({"weights": np.arange(60.0) - 1}, "NEGATIVE_WEIGHTS", "row 0 has -1"),
        ({"weights": np.zeros(60)}, "NO_DATA", "all weights are zero"),
        ({"scale": 0.0}, "BAD_PARAMETER", "scale must be positive"),
        ({"tol": -1.0}, "BAD_PARAMETER", "tol must be"),
        ({"ridge": -1.0}, "BAD_PARAMETER", "ridge must be"),
    ],
)
def test_a_bad_value_raises_or_sets_the_status(changes, status, message):
    arguments = {"key": KEY, "A": A, "b": B} | changes
    with pytest.raises(ValueError, match=message):
        sj.regress(**arguments)
    fit = sj.regress(**arguments, throw=False)
    assert fit.status is sj.Status[status] and not fit.converged and np.isnan(fit.coef).all()


def test_stopping_early_warns_and_says_what_to_do():
    with pytest.warns(sj.ConvergenceWarning):
        fit = sj.regress(KEY, A, B, max_steps=1)
    assert fit.steps == 1 and not fit.converged and "raise max_steps" in f"{fit.status}"


def test_a_fit_prints_pickles_and_checks_new_columns():
    frame = pd.DataFrame(A, columns=list("xyz"))
    fit = pickle.loads(pickle.dumps(sj.regress(KEY, frame, B)))
    assert "Huber(c=1.345): converged" in repr(fit)
    np.testing.assert_allclose(fit.predict(A[0]), A[0] @ fit.coef)
    with pytest.raises(ValueError, match="columns"):
        fit.predict(frame[list("zyx")])
    with pytest.raises(ValueError, match="2 columns"):
        fit.predict(A[:, :2])


def test_integer_timestamps_in_a_sparse_matrix_are_not_rounded(x64_off):
    seconds = scipy.sparse.csr_array(1_700_000_000 + np.arange(64)[:, None])
    fit = sj.lstsq(KEY, seconds, np.arange(64, dtype="float32"), intercept=True)
    np.testing.assert_allclose(fit.coef, 1, rtol=1e-6)
