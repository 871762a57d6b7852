"""Once a call returns, the caller may overwrite or free whatever it passed."""

import dataclasses
import gc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose

import sketchjax as sj
from sketchjax.core.transfer import aligned_empty
from sketchjax.losses import Huber

KEY = jax.random.key(0)
rng = np.random.default_rng(0)
#: Large enough for JAX to read in place, and to run a program on another thread.
LARGE = rng.normal(size=(1 << 17, 9))
A, B = rng.normal(size=(40, 9)), rng.normal(size=40)


def aligned(array):
    """JAX copies any other buffer."""
    array = np.asarray(array)
    buffer = aligned_empty(array.shape, array.dtype)
    buffer[...] = array
    return buffer


@pytest.fixture(scope="module")
def fit():
    return sj.lstsq(KEY, A, B)


@pytest.fixture(scope="module")
def uses(fit):
    S, svd = sj.CountSketch(KEY, 8, len(LARGE)), sj.svd(KEY, A, 2)
    pattern = scipy.sparse.csr_array(LARGE)

    def sparse(values):
        matrix = scipy.sparse.csr_array(LARGE.shape)
        matrix.data, matrix.indices, matrix.indptr = values.ravel(), pattern.indices, pattern.indptr
        return matrix

    return {
        "predict": fit.predict,
        "sparse predict": lambda X: fit.predict(sparse(X)),
        "transform": svd.transform,
        "tree_sketch": lambda X: sj.tree_sketch(KEY, {"w": X}, 8),
        "tree_unsketch": lambda X: sj.tree_unsketch(KEY, X.ravel(), X),
        "product": lambda X: S @ X,
        "sparse product": lambda X: S @ sparse(X),
        "fwht": lambda X: sj.fwht(X, 0),
    }


@pytest.mark.parametrize(
    "name",
    ["predict", "sparse predict", "transform", "tree_sketch", "tree_unsketch", "product"]
    + ["sparse product", "fwht"],
)
def test_a_buffer_may_be_refilled_at_once(uses, name):
    expected, buffer = np.array(uses[name](LARGE.copy())), aligned(LARGE)
    for _ in range(3):
        buffer[:] = LARGE
        result = uses[name](buffer)
        assert result.is_ready()
        buffer[::-1] = np.nan
        assert_allclose(result, expected, atol=1e-9)


def test_a_fit_holds_copies_of_its_options():
    c, ridge = aligned(1.5), aligned(0.5)
    fit = sj.regress(KEY, A, B, Huber(c), ridge=ridge)
    c[...] = ridge[...] = np.nan
    assert fit.loss.c == 1.5 and fit.ridge == 0.5


@pytest.mark.parametrize("transform", [lambda function: function, jax.jit])
def test_a_sketch_holds_copies_of_its_arrays(transform):
    def made():
        indices, weights, key = aligned([3, 1]), aligned([2.0, 4.0]), aligned(np.uint32([0, 5]))
        sketches = sj.RowSample(indices, weights, 40), sj.CountSketch(key, 8, 40)
        indices[:] = weights[:] = key[:] = 0
        return sketches

    sample, S = transform(made)()
    assert_allclose(sample.scaled() @ A, A[[3, 1]] * np.sqrt([[2], [4]]))
    assert_allclose(S @ A, sj.CountSketch(jax.random.key(5), 8, 40) @ A)


@pytest.mark.parametrize("X", [A, LARGE], ids=["small", "large"])
def test_a_backward_pass_does_not_read_the_callers_arrays(fit, X):
    buffer, coef = aligned(X), aligned(fit.coef)
    _, by_coef = jax.vjp(lambda c: dataclasses.replace(fit, coef=c).predict(buffer), fit.coef)
    _, by_rows = jax.vjp(dataclasses.replace(fit, coef=coef).predict, jnp.asarray(X))
    buffer[:] = coef[:] = np.nan
    assert_allclose(by_coef(np.ones(len(X)))[0], X.sum(0))
    assert_allclose(by_rows(np.ones(len(X)))[0][-1], fit.coef)


@pytest.mark.slow
def test_a_gradient_of_a_fit_does_not_read_the_callers_arrays():
    matrix, weights = aligned(A), aligned(np.ones(40))
    _, pull_back = jax.vjp(lambda b: sj.lstsq(KEY, matrix, b, weights=weights).coef[0], B.copy())
    matrix[:] = weights[:] = np.nan
    assert_allclose(pull_back(1.0)[0], np.linalg.pinv(A)[0], atol=1e-12)


@pytest.mark.parametrize("transform", [jax.jit, jax.vmap])
def test_a_buffer_may_be_refilled_inside_a_transformation(fit, transform):
    def twice(coef):
        own, buffer = dataclasses.replace(fit, coef=coef.ravel()), aligned(LARGE)
        first = own.predict(buffer)
        buffer[::-1] = 0
        return first + own.predict(buffer)

    assert_allclose(transform(twice)(fit.coef[None]).ravel(), LARGE @ fit.coef, atol=1e-12)


@pytest.mark.parametrize("X", [A, LARGE], ids=["small", "large"])
def test_a_fit_does_not_keep_its_data_alive(X):
    gc.disable()
    try:
        matrix, b = aligned(X), aligned(X[:, 0] ** 2)
        references = weakref.ref(matrix.base), weakref.ref(b.base)
        fit = sj.lstsq(KEY, matrix, b)
        del matrix, b
        assert fit.converged and all(reference() is None for reference in references)
    finally:
        gc.enable()


def test_calls_on_jax_arrays_do_not_wait(uses, monkeypatch):
    waits, X = [], jnp.asarray(LARGE)
    monkeypatch.setattr(jax, "block_until_ready", waits.append)
    for name in ("predict", "transform", "tree_sketch", "product", "fwht"):
        uses[name](X)
    assert not waits
