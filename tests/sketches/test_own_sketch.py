"""A user's own sketch, written with public names alone, works wherever one of ours does."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose

import sketchjax as sj

N, M = 600, 150
rng = np.random.default_rng(0)
A = rng.normal(size=(N, 11)) * (rng.random((N, 11)) < 0.4)
B = A.sum(1) + rng.standard_t(3, N)


class Folded(sj.Sketch):
    """Row i goes to bucket i mod m, with a random sign."""

    def __init__(self, key, m, n):
        self.key, self.m, self.n = key, m, n

    @property
    def shape(self):
        return self.m, self.n

    def apply_dense(self, block, start):
        rows = jnp.arange(len(block), dtype=jnp.uint32) + (0 if start is None else start)
        signs = jax.random.rademacher(self.key, (self.n,), block.dtype)[rows]
        return jax.ops.segment_sum(signs[:, None] * block, rows % self.m, self.m)


class Strided(Folded):
    """Every (n/m)-th row."""

    power, signed, weighted = None, False, True

    @property
    def weights(self):
        return jnp.full(self.m, self.n / self.m)

    def apply_dense(self, block, start):
        rows = jnp.arange(len(block), dtype=jnp.uint32) + (0 if start is None else start)
        bucket, offset = jnp.divmod(rows, self.n // self.m)
        return jax.ops.segment_sum(block * (offset == 0)[:, None], bucket, self.m)


def test_every_product_follows_from_one_hook(key):
    S, signs = Folded(key, M, N), np.asarray(jax.random.rademacher(key, (N,), float))
    matrix = (np.arange(N) % M == np.arange(M)[:, None]) * signs
    assert_allclose(S.todense(), matrix)
    for found in (
        S @ A,
        S @ scipy.sparse.csr_array(A),
        (A.T @ S.T).T,
        S.apply(A[:77], 0) + S.apply(scipy.sparse.csr_array(A[77:]), 77),
        jax.jit(jax.vmap(lambda S, column: S @ column, (None, 1), 1))(S, A),
    ):
        assert_allclose(found, matrix @ A, atol=1e-12)
    assert_allclose(jax.grad(lambda b: (S @ b) @ B[:M])(B), B[:M] @ matrix)
    outer = sj.Gaussian(key, 5, M)
    assert_allclose((outer @ S) @ A, outer @ (matrix @ A), atol=1e-12)


def test_it_stands_in_for_least_squares_and_no_other_loss(key):
    S = Folded(key, M, N)
    fit = sj.lstsq(key, A, B, sketch=Folded, sketch_size=M, refine=False)
    assert_allclose(fit.coef, np.linalg.lstsq(S @ A, S @ B)[0])
    with pytest.raises(ValueError, match="sums of squares"):
        sj.regress(key, A, B, sketch=S, refine=False)


def test_what_it_states_selects_the_losses(key):
    loss = sj.losses.Quantile(0.8, smooth=0.5)
    fit = sj.regress(key, A, B, loss, sketch=Strided(key, M, N), refine=False)
    assert np.abs(np.asarray(loss.psi(B - A @ np.asarray(fit.coef)))[::4] @ A[::4]).max() < 1e-8


def test_it_starts_an_svd(key):
    found = sj.svd(key, A, 2, sketch=Folded(key, M, N), passes=2, center=True)
    assert_allclose(found.s, np.linalg.svd(A - A.mean(0), compute_uv=False)[:2])


def test_overriding_the_product_of_a_family_changes_every_product(key):
    class EvenRows(sj.CountSketch):
        def apply_dense(self, block, start):
            rows = jnp.arange(len(block), dtype=jnp.uint32) + (0 if start is None else start)
            return super().apply_dense(jnp.where((rows % 2 == 0)[:, None], block, 0), start)

    A, S = np.random.default_rng(0).normal(size=(600, 3)), EvenRows(key, 50, 600)
    np.testing.assert_allclose(S @ scipy.sparse.csr_array(A), S @ A, atol=1e-12)
    np.testing.assert_allclose(
        sj.lstsq(key, A, A @ [1, 2, 3], sketch=S, refine=False).coef, [1, 2, 3]
    )


def test_a_wrapper_of_a_sampler_is_called(key):
    @functools.wraps(sj.sensitivity_sample)
    def first_rows(key, m, A, b, loss):
        return sj.RowSample(np.arange(m), np.ones(m), A.shape[0])

    A, b = np.ones((300, 1)), np.arange(300.0)
    fit = sj.lstsq(key, A, b, sketch=first_rows, sketch_size=11, refine=False)
    np.testing.assert_allclose(fit.coef, 5)
