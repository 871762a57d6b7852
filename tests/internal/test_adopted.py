import jax
import numpy as np
import pytest

import sketchjax as sj
from sketchjax.core import tuning
from sketchjax.operators import adopted
from tests.references import contaminated

pytestmark = pytest.mark.skipif(not tuning.reads_host_memory(), reason="a GPU needs a copy")


@pytest.fixture
def after_header(monkeypatch):
    """Places an array 16 bytes past a multiple of 64, behind NaNs."""
    monkeypatch.setattr(adopted, "_SMALLEST_BYTES", 0)
    monkeypatch.setattr(tuning, "_CPU_BLOCK_BYTES", 5000)

    def placed(array):
        buffer = np.full(array.size + 64, np.nan, array.dtype)
        start = (-buffer.ctypes.data % 64 + 16) // array.itemsize
        buffer[start : start + array.size] = array.ravel()
        return buffer[start : start + array.size].reshape(array.shape)

    return placed


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_the_matrix_is_read_in_place(after_header, dtype):
    A = after_header(contaminated(1001, 3)[0].astype(dtype))
    matrix, rows = adopted.from_host(A, A.dtype), np.array([[0, 1000], [7, 7]])
    assert matrix.values.unsafe_buffer_pointer() == A.ctypes.data - 16
    np.testing.assert_array_equal(matrix.todense(), A)
    np.testing.assert_array_equal(matrix.take(rows), A[rows])
    np.testing.assert_allclose(matrix.times(np.ones(3, dtype)), A.sum(1), atol=1e-5)


def test_a_fit_equals_that_of_a_copy(after_header, key):
    A, b = contaminated(1001, 3)
    weights = np.arange(1001) % 3.0
    A[0, 0] = np.nan
    fits = [
        sj.regress(key, matrix, b, weights=weights, intercept=True)
        for matrix in (after_header(A), jax.numpy.asarray(A))
    ]
    np.testing.assert_allclose(fits[0].coef, fits[1].coef, rtol=1e-12)
    A[1000, 2] = np.inf
    with pytest.raises(ValueError, match="row 1000"):
        sj.regress(key, after_header(A), b, weights=weights, intercept=True)


def test_samplers_see_the_same_rows(after_header, key):
    A = after_header(contaminated(1001, 3)[0])
    found = sj.leverage_sample(key, 50, adopted.from_host(A, A.dtype))
    np.testing.assert_array_equal(found.indices, sj.leverage_sample(key, 50, A).indices)


@pytest.mark.parametrize("family", [sj.CountSketch, sj.SparseSign, sj.SRHT, sj.Gaussian])
@pytest.mark.parametrize("width", [5, 8])
def test_sketches_equal_those_of_a_copy(after_header, key, family, width, monkeypatch):
    monkeypatch.setattr(adopted, "_SMALLEST_PRODUCT_BYTES", 0)
    A, S = contaminated(1001, width)[0], family(key, 12, 1200)
    expected = S.apply(jax.numpy.asarray(A), 100)
    np.testing.assert_allclose(S.apply(after_header(A), 100), expected, atol=1e-11)
