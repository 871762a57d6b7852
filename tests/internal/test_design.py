import jax
import numpy as np
import pytest
import scipy.sparse

import sketchjax as sj
from sketchjax.arguments.data import as_matrix
from sketchjax.core import tuning
from sketchjax.core.internals import standard_promotion
from sketchjax.core.tracing import pytree
from sketchjax.linalg.whitening import whiten
from sketchjax.operators.base import LinearOperator
from sketchjax.operators.dense_design import FormedDesign, formed
from sketchjax.operators.design import Design, about_the_mean


@pytest.fixture
def small_blocks(monkeypatch):
    for name in ("_CPU_BLOCK_BYTES", "_ACCELERATOR_BLOCK_BYTES"):
        monkeypatch.setattr(tuning, name, 1000)


@pytest.mark.parametrize("kind", ["blocks", "formed", "sparse"])
def test_operations_match_the_explicit_matrix(kind, request):
    if kind != "formed":
        request.getfixturevalue("small_blocks")
    layout = scipy.sparse.csr_array if kind == "sparse" else np.asarray
    rng = np.random.default_rng(0)
    A = rng.standard_normal((101, 4)) * (rng.random((101, 4)) < 0.6)
    shift, gain, x = rng.random(4), rng.random(4), rng.random(5)
    live, y, basis = rng.random(101) < 0.8, rng.random(101), rng.random((5, 5))
    Z = np.column_stack([(A - shift) * gain, np.ones(101)]) * live[:, None]
    A[~live] = np.nan

    @jax.jit
    def operations(matrix, live, shift, gain, x, y, basis):
        design = matrix.design(live, True)
        design = (design if kind == "blocks" else formed(design)).replace(shift=shift, gain=gain)
        assert isinstance(design, FormedDesign) == (kind == "formed")
        there_and_back = design.round_trip(x, lambda u, y: u * y, y)
        return (
            *there_and_back,
            design.gram(y, basis),
            design.squared_norms(basis)[:, 0],
            design.times(x),
        )

    found = operations(as_matrix(layout(A)), live, shift, gain, x, y, basis)
    product, back, gram, norms, forward = found
    np.testing.assert_allclose(forward, Z @ x, atol=1e-13)
    np.testing.assert_allclose(product, Z @ x, atol=1e-13)
    np.testing.assert_allclose(back, Z.T @ (y * (Z @ x)))
    np.testing.assert_allclose(gram, (Z @ basis).T @ (y[:, None] * (Z @ basis)))
    np.testing.assert_allclose(norms, ((Z @ basis) ** 2).sum(1), atol=1e-13)


def test_blocked_products_have_the_right_gradient(small_blocks):
    rng = np.random.default_rng(1)
    A, x, y = rng.random((101, 4)), rng.random(4), rng.random(101)

    def bilinear(A, x, y):
        design = as_matrix(A).design()
        assert design._length() < len(A)
        return design.times(x) @ y + design.transposed_times(y) @ x

    found = jax.jit(jax.grad(bilinear, (0, 1, 2)))(A, x, y)
    for gradient, expected in zip(found, (np.outer(y, x), y @ A, A @ x), strict=True):
        np.testing.assert_allclose(gradient, 2 * expected)


def test_a_wide_gram_matrix_is_put_together_from_panels():
    rng = np.random.default_rng(3)
    A, weights = rng.random((50, 601)), rng.random(50)
    gram = jax.jit(lambda A: as_matrix(A).design().gram(weights))(A)
    np.testing.assert_allclose(gram, A.T * weights @ A)


def test_rank_counts_rows_that_thinning_skips(small_blocks):
    A = np.random.default_rng(2).standard_normal((20_000, 3))
    A[:, 2] = np.arange(20_000) == 70
    white = jax.jit(lambda A: whiten(as_matrix(A).design(), None))(A)
    assert white.kept.all()
    Y = (A * white.gain) @ white.basis
    np.testing.assert_allclose(Y.T @ Y / len(A), np.eye(3), atol=1e-12)


@pytree
class Product(LinearOperator):
    """left @ right, which defines nothing but its products."""

    left: jax.Array
    right: jax.Array

    shape = property(lambda self: (len(self.left), self.right.shape[1]))
    dtype = property(lambda self: self.left.dtype)

    def times(self, x):
        return self.left @ (self.right @ x)

    def transposed_times(self, y):
        return self.right.T @ (self.left.T @ y)

    def design(self, live=None, intercept=False):
        return Design.of(self, live, intercept)


@pytest.mark.parametrize("kind", ["dense", "sparse", "products"])
def test_every_storage_gives_the_same_centred_matrix(kind, small_blocks, key):
    rng = np.random.default_rng(4)
    left, right = rng.random((701, 3)) * (rng.random((701, 3)) < 0.3), rng.random((3, 5))
    A, x, y = left @ right, rng.random((5, 2)), rng.random((701, 2))
    A[:, 0], left, right = 9 + A[:, 0], np.c_[left, np.ones(701)], np.r_[right, 9 * np.eye(1, 5)]
    stored = {"dense": A, "sparse": scipy.sparse.csr_array(A)}
    matrix = as_matrix(stored[kind]) if kind in stored else Product(left, right)
    S, R, Z = sj.SRHT(key, 6, 701), sj.CountSketch(key, 3, 5), (A - A.mean(0)) / 4

    @jax.jit
    @standard_promotion()
    def operations(matrix, x, y, rows):
        view = about_the_mean(matrix).over(4.0)
        products = view.times(x), view.T.times(y), *view.gram_products(x)[:2], view.gram(y[:, 0])
        return *products, view.take(rows), view.block(7, 3), view.sketched(S), view.T.sketched(R)

    products = Z @ x, Z.T @ y, x.T @ Z.T @ Z @ x, Z.T @ Z @ x, Z.T * y[:, 0] @ Z
    expected = *products, Z[[9, 2]], Z[7:10], S @ Z, R @ Z.T
    for found, value in zip(operations(matrix, x, y, np.array([9, 2])), expected, strict=True):
        np.testing.assert_allclose(found, value, atol=1e-11)
