import jax
import numpy as np
import pytest
import scipy.linalg
from numpy.testing import assert_allclose

import sketchjax as sj


def reference(x, axis):
    n = x.shape[axis]
    return np.moveaxis(np.tensordot(scipy.linalg.hadamard(n) / n**0.5, x, (1, axis)), 0, axis)


@pytest.mark.parametrize(
    ("shape", "axis", "dtype"),
    [
        ((1,), 0, np.float64),
        ((2, 3), 0, np.float64),
        ((2048,), -1, np.float32),
        ((7, 1024), -1, np.float64),
        ((512, 5), 0, np.float32),
        ((3, 256, 7), 1, np.float64),
    ],
)
@pytest.mark.parametrize("small_blocks", [False, True])
def test_equals_the_hadamard_matrix(shape, axis, dtype, small_blocks, monkeypatch):
    if small_blocks:
        monkeypatch.setattr("sketchjax.core.tuning._CPU_BLOCK_BYTES", 3000)
        shape = (5, *shape)
        axis += axis >= 0
    x = np.random.default_rng(0).standard_normal(shape).astype(dtype)
    result = sj.fwht(x, axis)
    assert result.dtype == dtype
    assert_allclose(result, reference(x, axis), atol=100 * np.finfo(dtype).eps)


def test_transformations():
    x, y = np.random.default_rng(0).standard_normal((2, 3, 128))
    gradient = jax.vmap(jax.grad(lambda x, y: (sj.fwht(x) * y).sum()))(x, y)
    assert_allclose(gradient, reference(y, 1), atol=1e-13)
    assert_allclose(
        jax.hessian(lambda x: (sj.fwht(x) ** 2).sum())(x[0]), 2 * np.eye(128), atol=1e-13
    )


def test_bad_lengths_and_axes_are_named():
    with pytest.raises(ValueError, match="power of two, but axis 1 has 12"):
        sj.fwht(np.ones((4, 12)))
    with pytest.raises(ValueError, match="axis 2"):
        sj.fwht(np.ones((4, 4)), 2)
