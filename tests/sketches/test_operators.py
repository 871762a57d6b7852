"""Every sketch acts as its own dense matrix, through every interface."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
from jax.experimental.sparse import BCOO, BCSR
from numpy.testing import assert_allclose

import sketchjax as sj

M, N = 22, 301
FAMILIES = {
    "count": sj.CountSketch,
    "sign": sj.SparseSign,
    "levels": sj.MSketch,
    "gaussian": sj.Gaussian,
    "stable": functools.partial(sj.Stable, p=1.5),
    "srht": sj.SRHT,
    "sample": sj.uniform_sample,
    "composed": lambda key, m, n: sj.Gaussian(key, m, 50) @ sj.MSketch(key, 50, n).scaled(),
}
each_family = pytest.mark.parametrize("family", FAMILIES.values(), ids=FAMILIES)
rng = np.random.default_rng(0)
A, Y = rng.standard_normal((N, 3)), rng.standard_normal((M, 3))


def assert_close(actual, expected, digits=12):
    assert actual.shape == expected.shape
    assert_allclose(actual, expected, rtol=0, atol=10.0**-digits * np.abs(expected).max())


@each_family
def test_products_match_the_dense_matrix(key, family):
    S = family(key, M, N)
    dense = np.asarray(S.todense())
    assert S.shape == dense.shape == S.T.shape[::-1]
    assert_close(S @ A, dense @ A)
    assert_close(S.T @ Y, dense.T @ Y)
    assert_close(A.T @ S.T, A.T @ dense.T)
    single = S @ A[:, 0].astype(np.float32)
    assert single.dtype == np.float32
    assert_close(single, dense @ A[:, 0], digits=5)
    sparse = scipy.sparse.csr_array(A * (A > 0))
    assert_close(S @ sparse, dense @ sparse)


@each_family
def test_parts_add_up_and_have_gradients(key, family):
    S = family(key, M, N)
    dense = np.asarray(S.todense())

    def projection(block, start):
        part = S.apply(block, start)
        return (part * Y).sum(), part

    both = jax.jit(jax.vmap(jax.grad(projection, has_aux=True)))
    gradients, parts = both(A.reshape(7, 43, 3), jnp.arange(7) * 43)
    assert_close(parts.sum(0), dense @ A)
    assert_close(gradients.reshape(N, 3), dense.T @ Y)


@pytest.mark.parametrize("family", [sj.SparseSign, sj.Gaussian, sj.SRHT])
def test_block_loops_with_a_ragged_end(key, family, monkeypatch):
    monkeypatch.setattr("sketchjax.core.tuning._CPU_BLOCK_BYTES", 2000)
    monkeypatch.setattr("sketchjax.core.tuning._ACCELERATOR_BLOCK_BYTES", 2000)
    S, tall = family(key, M, 1003), rng.standard_normal((1003, 3))
    dense = np.asarray(S.todense())
    result, pull_back = jax.vjp(lambda block: S.apply(block, 6), tall[6:])
    assert_close(result, dense[:, 6:] @ tall[6:])
    assert_close(pull_back(Y)[0], dense[:, 6:].T @ Y)
    assert_close(S.T @ Y, dense.T @ Y)
    assert_close(S.apply(scipy.sparse.csr_array(tall[6:]), 6), dense[:, 6:] @ tall[6:])


def test_a_wide_matrix_in_blocks_of_columns(key, monkeypatch):
    monkeypatch.setattr("sketchjax.core.tuning._CPU_BLOCK_BYTES", 2000)
    S, wide = sj.SparseSign(key, M, 1003), rng.standard_normal((3, 1003))
    dense = np.asarray(S.todense())
    result, pull_back = jax.vjp(lambda wide: wide @ S.T, wide)
    assert_close(result, wide @ dense.T)
    assert_close(pull_back(Y.T)[0], Y.T @ dense)


@pytest.mark.parametrize("family", [sj.CountSketch, sj.Gaussian, sj.uniform_sample])
def test_gradient_in_stored_values(key, family):
    S, sparse = family(key, M, N), BCOO.from_scipy_sparse(scipy.sparse.coo_array(A * (A > 1)))
    rows, columns = np.asarray(sparse.indices).T

    def projection(values):
        return (S @ BCOO((values, sparse.indices), shape=A.shape) * Y).sum()

    assert_close(
        jax.jit(jax.grad(projection))(sparse.data), (np.asarray(S.todense()).T @ Y)[rows, columns]
    )


def test_other_operands(key):
    S, sparse = sj.CountSketch(key, M, N), scipy.sparse.csr_array(A * (A > 0))
    dense = np.asarray(S.todense())
    for form in (sparse.tocsc(), sparse.tocoo(), sparse.tolil(), BCSR.from_scipy_sparse(sparse)):
        assert_close(S @ form, dense @ sparse)
    wide = scipy.sparse.csr_matrix(sparse.T)
    for left in (sparse.T, wide, jnp.asarray(wide.toarray())):
        assert_close(left @ S.T, (dense @ sparse).T)
    assert_close(Y.T @ S, Y.T @ dense)
    assert_close(S.T @ scipy.sparse.csr_array(Y), dense.T @ Y)
    assert_close(S @ list(range(N)), dense @ np.arange(N))
    assert (S @ jnp.ones(N, jnp.bfloat16)).dtype == np.float32
    assert not (S @ scipy.sparse.csr_array((N, 3))).any()
    assert not S.apply(A[:0], N).any()


@pytest.mark.parametrize(("d", "offset"), [(10, 16), (64, 16), (64, 0)])
def test_large_numpy_arrays_at_any_alignment(key, d, offset):
    n = 700_001 // d
    buffer = rng.standard_normal(n * d + 16)
    skip = (offset - buffer.ctypes.data) % 64 // 8
    tall = buffer[skip : skip + n * d].reshape(n, d)
    S = sj.CountSketch(key, M, n + 5)
    assert_close(S.apply(tall, 5), np.asarray(S.todense())[:, 5:] @ tall)


def test_long_float32_sums_keep_their_digits(key):
    S, column = sj.CountSketch(key, 2, 1 << 21), jnp.full(1 << 21, 1.1, jnp.float32)
    assert_close(S @ column, S @ column.astype(float), digits=3)


@pytest.mark.parametrize("name", ["sign", "srht", "stable", "sample"])
def test_vmap_over_keys(key, name):
    keys = jax.random.split(key, 2)
    batch = jax.vmap(lambda key: FAMILIES[name](key, M, N))(keys)
    assert_close(jax.vmap(lambda S: S @ A)(batch)[1], FAMILIES[name](keys[1], M, N) @ A)


@pytest.mark.parametrize("family", [sj.CountSketch, sj.Gaussian, sj.SRHT])
def test_positions_do_not_wrap(key, family):
    S = family(key, 1000, 2**34)
    columns = np.array([S.apply(np.ones(1), 5 + far) for far in (0, 2**31, 2**32, 2**33)])
    assert np.abs(columns @ columns.T - np.eye(4)).max() < 0.25


def test_x64_mode_does_not_change_the_sketch(key):
    expected = sj.SRHT(key, M, 2**32).apply(A, 2**32 - N)
    with jax.enable_x64(False):
        assert_close(np.asarray(sj.SRHT(key, M, 2**32).apply(A, 2**32 - N)), expected, digits=5)
        with pytest.raises(ValueError, match="x64"):
            sj.CountSketch(key, M, 2**33).apply(A, 0)


def test_a_dense_sketch_is_never_formed(key):
    S, tall = sj.Gaussian(key, 1000, 10**7), jax.ShapeDtypeStruct((10**7, 2), np.float32)
    gradient = jax.jit(jax.grad(lambda A: ((S @ A) ** 2).sum()))
    assert gradient.lower(tall).compile().memory_analysis().temp_size_in_bytes < 4e10 / 10


def test_weights_and_flags(key):
    levels, sample = sj.MSketch(key, M, N), sj.uniform_sample(key, 5, M)
    assert_close(levels.scaled() @ A, np.sqrt(levels.weights)[:, None] * (levels @ A))
    assert (levels.scaled().weights == 1).all()
    composed = sample @ sj.CountSketch(key, M, N)
    assert composed.weighted and composed.signed and not sample.scaled().signed
    assert_allclose(composed.weights, M / 5)
    with pytest.raises(AttributeError):
        levels.m = 3


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda key: sj.CountSketch(key, 0, N), "m must be at least 1"),
        (lambda key: sj.SRHT(key, M, 2.5), "n must be an integer"),
        (lambda key: sj.Gaussian(0, M, N), "key must be"),
        (lambda key: sj.SparseSign(key, M, N, 0), "nnz_per_column"),
        (lambda key: sj.Stable(key, M, N, 2.5), "p must lie"),
        (lambda key: sj.CountSketch(key, M, 300) @ A, "n = 300 rows"),
        (lambda key: jax.jit(lambda A: sj.CountSketch(key, M, N).T @ A)(A), "m = 22 rows"),
        (lambda key: sj.CountSketch(key, M, N) @ (A * 1j), "complex"),
        (lambda key: sj.CountSketch(key, M, N).apply(A, 1), "rows 1:302"),
        (lambda key: sj.CountSketch(key, M, N).apply(A, -1), "start"),
        (lambda key: sj.Gaussian(key, 5, M) @ sj.MSketch(key, M, N), "weighted"),
        (lambda key: sj.Gaussian(key, 5, 6) @ sj.SRHT(key, M, N), "cannot compose"),
        (lambda key: sj.SRHT(key, M, N) @ sj.SRHT(key, M, N).T, "no transpose"),
        (lambda key: sj.SRHT(key, M, N).T @ sj.SRHT(key, M, N), "no transpose"),
        (lambda key: sj.sketch_size(sj.MSketch, 5), "got MSketch"),
        (lambda key: sj.sketch_size(sj.SRHT, 5, eps=0), "eps"),
    ],
)
def test_bad_arguments_are_named(key, call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call(key)
