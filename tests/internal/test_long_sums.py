"""Added in turn, a million float32 terms of one sign keep only two digits."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose

from sketchjax.arguments.data import as_matrix
from sketchjax.core.products import dot, transposed_dot

pytestmark = [pytest.mark.optimised, pytest.mark.usefixtures("x64_off")]

N = 600_011


def offset_rows(*shape):
    return (200 + np.random.default_rng(0).integers(0, 8, shape)).astype(np.float32)


@pytest.mark.parametrize("sides", [((3,), (3,)), ((9,), ()), ((), (2,)), ((), ()), ((9,), (2,))])
def test_dense_products_and_their_gradients(sides):
    A, B = offset_rows(N, *sides[0]), offset_rows(N, *sides[1])

    @jax.jit
    def sums(A, B):
        tall, small = A.reshape(N, -1), jnp.ones((A.size // N, *sides[1]))
        by_right = jax.vjp(lambda x: dot(tall, x), small)[1](B)[0]
        by_left = jax.vjp(lambda x: transposed_dot(x, tall.T), small)[1](B.T)[0]
        return transposed_dot(A, B), dot(A.T, B), by_right, by_left

    for found in sums(A, B):
        assert_allclose(found.ravel(), np.ravel(A.T.astype(float) @ B), rtol=5e-5)


def test_split_sums_have_the_derivatives_of_a_product():
    A, B = np.random.default_rng(0).standard_normal((2, 2, 5001, 3), np.float32)

    def derivatives(product):
        def cubes(A, B):
            return (product(A, B) ** 3).sum() + (product(A[:, 0], B) ** 2).sum()

        def curvature(A, B):
            return jax.jvp(jax.grad(cubes, (0, 1)), (A, B), (B, A))

        return jax.tree.leaves(jax.jit(jax.vmap(curvature))(A, B))

    expected = derivatives(lambda a, b: jnp.matmul(a.T, b, precision="highest"))
    for product in transposed_dot, lambda a, b: dot(a.T, b):
        for found, wanted in zip(derivatives(product), expected, strict=True):
            assert_allclose(found, wanted, atol=1e-4 * np.abs(wanted).max())


def test_short_sums_stay_one_product():
    A = jnp.ones((4096, 3))
    assert len(jax.make_jaxpr(transposed_dot)(A, A).eqns) == 1


@pytest.mark.parametrize("d", [3, 300, 50_000])
def test_sparse_products_with_a_full_column(d):
    rng = np.random.default_rng(0)
    columns = np.c_[np.zeros(N, int), rng.integers(1, d, N)].ravel()
    A = scipy.sparse.csr_array((offset_rows(2 * N), columns, np.arange(0, 2 * N + 1, 2)), (N, d))
    y, exact = offset_rows(N, 2), A.astype(float)
    assert_allclose(as_matrix(A).transposed_times(y), exact.T @ y, rtol=5e-5)
    wide = as_matrix(A.T)
    assert_allclose(wide.times(y[:, 0]), exact.T @ y[:, 0], rtol=5e-5)
    if d == 300:
        assert_allclose(wide.squared_row_lengths(), (exact**2).sum(0), rtol=5e-5)
        assert_allclose(as_matrix(A).gram(), (exact.T @ exact).toarray(), rtol=5e-5)
