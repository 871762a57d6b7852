import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
from jax.experimental.sparse import BCOO, BCSR
from numpy.testing import assert_allclose

from sketchjax.arguments.data import as_matrix

rng = np.random.default_rng(0)
DENSE = rng.standard_normal((60, 9)) * (rng.random((60, 9)) < 0.3)
DENSE[[0, 30, 31]], DENSE[-1] = 0, 1


def shuffled_with_duplicates(dense):
    entries = scipy.sparse.coo_array(dense)
    order = rng.permutation(2 * entries.nnz)
    indices = np.tile(np.stack(entries.coords, 1), (2, 1))[order]
    values = np.r_[entries.data / 4, entries.data * 3 / 4][order]
    padding = np.tile(dense.shape, (40, 1))
    return BCOO((np.r_[values, np.full(40, np.nan)], np.r_[indices, padding]), shape=dense.shape)


def batched(dense):
    columns = np.argsort(dense == 0, axis=1, kind="stable").astype(np.int32)
    return BCOO((np.take_along_axis(dense, columns, 1), columns[..., None]), shape=dense.shape)


def padded(dense):
    csr = scipy.sparse.csr_array(dense)
    spare = np.full(40, dense.shape[1], np.int32)
    return BCSR(
        (np.r_[csr.data, 0 * spare], np.r_[csr.indices, spare], csr.indptr), shape=csr.shape
    )


FORMS = {
    "csr": scipy.sparse.csr_array,
    "csc": scipy.sparse.csc_matrix,
    "bcoo": shuffled_with_duplicates,
    "batched bcoo": batched,
    "padded bcsr": padded,
    "empty": lambda dense: scipy.sparse.csr_array(dense.shape),
}


def operations(A, x, y, weights):
    indices = jnp.array([59, 3, 0, 3])
    if isinstance(A, jax.Array | np.ndarray):
        return A @ x, A.T @ y, A[indices], A.T @ (weights[:, None] * A)
    return A.times(x), A.transposed_times(y), A.take(indices), A.gram(weights)


def assert_same(actual, expected, tolerance=1e-11):
    for a, e in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert_allclose(a, e, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("name", FORMS)
def test_operations_match_dense(name):
    operands = rng.standard_normal((9, 2)), rng.standard_normal(60), rng.standard_normal(60)
    expected = operations(DENSE * (name != "empty"), *operands)
    assert_same(operations(as_matrix(FORMS[name](DENSE)), *operands), expected)


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float64, 1e-10), (np.float32, 1e-3)])
def test_many_blocks_and_rows_longer_than_one(dtype, tolerance):
    dense = rng.standard_normal((301, 1100)) * (rng.random((301, 1100)) < 0.2)
    dense[[5, -1]] = 1
    operands = [rng.standard_normal(shape) for shape in (1100, (301, 3), 301)]
    A = as_matrix(scipy.sparse.csr_array(dense.astype(dtype)))
    actual = operations(A, *(operand.astype(dtype) for operand in operands))
    assert all(result.dtype == dtype for result in actual)
    assert_same(actual, operations(dense, *operands), tolerance)


def test_first_and_second_derivatives_of_a_traced_matrix():
    pattern = shuffled_with_duplicates(DENSE)
    sizes = np.cumsum([pattern.nse, 9, 60, 60])

    def derivatives(convert):
        def objective(point):
            values, *operands = jnp.split(point, sizes[:-1])
            A = convert(BCOO((values, pattern.indices), shape=pattern.shape))
            return sum(jnp.sin(r + jnp.arange(r.shape[-1])).sum() for r in operations(A, *operands))

        def along(direction):
            return jax.jvp(jax.grad(objective), (point,), (direction,))

        return jax.jit(jax.vmap(along))(directions)

    point, *directions = rng.standard_normal((3, sizes[-1]))
    directions = np.array(directions)
    expected = derivatives(lambda A: jnp.zeros(A.shape).at[tuple(A.indices.T)].add(A.data))
    assert_same(derivatives(as_matrix), expected, 1e-9)


def test_products_hold_no_array_over_entries_and_columns():
    A = as_matrix(scipy.sparse.csr_array(np.ones((2000, 500))))
    program = jax.jit(lambda A, x: A.times(x)).lower(A, jax.ShapeDtypeStruct((500, 1000), float))
    assert program.compile().memory_analysis().temp_size_in_bytes < A.values.nbytes * 1000 / 4
