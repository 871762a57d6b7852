import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sketchjax.linalg.quantiles import signed_quantile, weighted_median

median, quantile = jax.jit(weighted_median), jax.jit(signed_quantile)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@given(
    seed=st.integers(0, 999), digits=st.integers(0, 6), guess=st.sampled_from([0, 1e-20, 1, 1e20])
)
def test_weighted_median_is_that_of_the_repeated_values(dtype, seed, digits, guess):
    rng = np.random.default_rng(seed)
    values = np.abs(rng.standard_cauchy(40)).round(digits).astype(dtype)
    counts = rng.integers(0, 4, 40)
    for weights in (counts, counts / counts.sum()):
        found = median(values, weights.astype(dtype), dtype(guess))
        np.testing.assert_allclose(found, np.median(np.repeat(values, counts)), rtol=1e-6)
    np.testing.assert_allclose(median(values, None, dtype(guess)), np.median(values), rtol=1e-6)


@given(seed=st.integers(0, 999), level=st.floats(0, 1))
def test_signed_quantile_is_that_of_numpy(seed, level):
    values = np.random.default_rng(seed).standard_normal(31).round(1)
    found = quantile(values, None, 31.0, level)
    np.testing.assert_allclose(found, np.quantile(values, level), atol=1e-12)
