import jax
import numpy as np
import pytest
import scipy.sparse

from sketchjax.arguments.data import as_matrix
from sketchjax.core import tuning
from sketchjax.linalg.whitening import raw_design, whiten
from sketchjax.operators.dense_design import FormedDesign, formed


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
        design = formed(raw_design(matrix, live, True)).replace(shift=shift, gain=gain)
        assert isinstance(design, FormedDesign) == (kind == "formed")
        there_and_back = design.round_trip(x, lambda u, y: u * y, y)
        return *there_and_back, design.gram(y, basis), design.squared_norms(basis), design.times(x)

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
        design = raw_design(as_matrix(A), None, False)
        assert design.blocks > 1
        return design.times(x) @ y + design.transposed_times(y) @ x

    found = jax.jit(jax.grad(bilinear, (0, 1, 2)))(A, x, y)
    for gradient, expected in zip(found, (np.outer(y, x), y @ A, A @ x), strict=True):
        np.testing.assert_allclose(gradient, 2 * expected)


def test_a_wide_gram_matrix_is_put_together_from_panels():
    rng = np.random.default_rng(3)
    A, weights = rng.random((50, 601)), rng.random(50)
    gram = jax.jit(lambda A: raw_design(as_matrix(A), None, False).gram(weights))(A)
    np.testing.assert_allclose(gram, A.T * weights @ A)


def test_rank_counts_rows_that_thinning_skips(small_blocks):
    A = np.random.default_rng(2).standard_normal((20_000, 3))
    A[:, 2] = np.arange(20_000) == 70
    white = jax.jit(lambda A: whiten(raw_design(as_matrix(A), None, False), None))(A)
    assert white.kept.all()
    Y = (A * white.gain) @ white.basis
    np.testing.assert_allclose(Y.T @ Y / len(A), np.eye(3), atol=1e-12)
