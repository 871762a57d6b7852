"""The sketches have the distributions that their guarantees need.

Each check is sized so that a correct sketch would fail it for under one seed in 10,000.
"""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
import scipy.stats

import sketchjax as sj
from sketchjax.core.hashing import below, counter, random_bits, seed_of, shuffled
from sketchjax.losses import L1L2, Fair, Huber

FAILURE = 1e-4
EMBEDDINGS = [sj.CountSketch, sj.SparseSign, sj.Gaussian, sj.SRHT]


def trials(function, count):
    """Consecutive seeds are the hardest keys for a hash."""
    keys = jax.vmap(jax.random.key)(jnp.arange(count))
    return np.asarray(jax.jit(lambda keys: jax.lax.map(function, keys))(keys))


def assert_mean(samples, expected):
    limit = scipy.stats.norm.isf(FAILURE / 2 / np.size(expected))
    error = samples.std(0) / np.sqrt(len(samples))
    assert (np.abs(samples.mean(0) - expected) <= limit * error + 1e-12).all()


def assert_rare(failures, rate):
    assert failures.sum() <= scipy.stats.binom.isf(FAILURE, len(failures), rate)


def test_hash_bits_are_uniform_and_pairwise_independent():
    bits = trials(lambda key: random_bits(seed_of(key), counter(4096)), 256)
    pairs = [
        (bits[:, ::2], bits[:, 1::2]),
        (bits[:, :2048], bits[:, 2048:]),
        (bits[::2], bits[1::2]),
    ]
    for first, second in pairs:
        for shift in (0, 13, 27):
            cells = (first >> shift & 31) * 32 + (second >> shift & 31)
            assert scipy.stats.chisquare(np.bincount(cells.ravel())).pvalue > FAILURE / 9


@pytest.mark.lenient
def test_integer_helpers_are_exact(key):
    bits, bounds = np.random.default_rng(0).integers(2**32, size=(2, 1000), dtype=np.uint32)
    assert (below(jnp.asarray(bits), bounds) == bits.astype(np.uint64) * bounds >> 32).all()
    for width in (0, 1, 7):
        assert sorted(shuffled(seed_of(key), counter(2**width), width).tolist()) == list(
            range(2**width)
        )


@pytest.mark.parametrize("family", [*EMBEDDINGS, sj.uniform_sample])
def test_expected_gram_is_the_identity(family):
    S = trials(lambda key: family(key, 9, 13).scaled().todense(), 4000)
    assert_mean(S.transpose(0, 2, 1) @ S, np.eye(13))


@pytest.mark.parametrize("family", [*EMBEDDINGS, sj.leverage_sample])
def test_embedding_holds_at_the_advised_size(family):
    # A Gaussian sketch is slow, and its errors do not depend on n.
    n, d, eps, delta = 64 if family is sj.Gaussian else 2048, 4, 0.25, 0.05
    m = sj.sketch_size(family, d, eps, delta)
    generic = np.linalg.qr(np.random.default_rng(0).standard_normal((n, d)))[0]
    identity, waves = np.eye(n), scipy.linalg.hadamard(n) / n**0.5
    bases = np.stack([generic, identity[:, :d], identity[:, :: n // d], waves[:, :d]])

    def sketched(key):
        if family is sj.leverage_sample:
            return jax.vmap(lambda U: family(key, m, U).scaled() @ U)(bases)
        return jax.vmap(family(key, m, n).__matmul__)(bases)

    errors = np.abs(np.linalg.svd(trials(sketched, 200), compute_uv=False) - 1).max(-1)
    for column in errors.T:
        assert_rare(column > eps, delta)


def test_countsketch_matrix_products():
    U = np.linalg.qr(np.random.default_rng(0).standard_cauchy((300, 5)))[0]
    m, d, delta = 40, 5, 0.1
    SU = trials(lambda key: sj.CountSketch(key, m, 300) @ U, 4000)
    errors = ((SU.transpose(0, 2, 1) @ SU - np.eye(d)) ** 2).sum((1, 2))
    assert_mean(errors, (d * d + d - 2 * ((U**2).sum(1) ** 2).sum()) / m)
    assert_rare(errors > 6 / (delta * m) * d * d, delta)


def test_gaussian_sketch_and_solve_ratio():
    data, m, d = np.random.default_rng(0).standard_normal((100, 6)), 20, 5
    A, b = data[:, :d], data[:, d]
    small = trials(lambda key: sj.Gaussian(key, m, 100) @ data, 3000)
    solutions = (np.linalg.pinv(small[..., :d]) @ small[..., d:])[..., 0]
    ratios = ((b - solutions @ A.T) ** 2).sum(1) / np.linalg.lstsq(A, b)[1]
    assert_mean(ratios, 1 + d / (m - d - 1))


@pytest.mark.parametrize("p", [0.5, 1.0, 1.5, 2.0])
def test_stable_characteristic_function(key, p):
    x, t = np.array([0.5, -1.0, 0.25]), np.array([0.2, 0.6, 1.5])
    draws = np.asarray(sj.Stable(key, 50_000, 3, p) @ x)[:, None] / np.linalg.norm(x, p)
    assert_mean(np.cos(draws * t), np.exp(-(t**p)))
    assert_mean(np.sin(draws * t), np.zeros(3))


def test_traced_p_gives_the_same_sketch(key):
    traced = jax.jit(lambda p: sj.Stable(key, 20, 30, p).todense())(1.0)
    np.testing.assert_allclose(traced, sj.Stable(key, 20, 30).todense(), rtol=1e-10)


def test_srht_rows_are_orthogonal(key):
    S = np.asarray(sj.SRHT(key, 50, 256).todense())
    np.testing.assert_allclose(S @ S.T, 256 / 50 * np.eye(50), atol=1e-12)


def test_msketch_counts_squares_once_for_each_level():
    r = np.random.default_rng(0).standard_normal(2000)

    def cost(key):
        S = sj.MSketch(key, 61, 2000)
        return (S.weights * (S @ r) ** 2).sum()

    assert_mean(trials(cost, 2000), 3 * (r**2).sum())


def test_one_msketch_serves_every_nice_loss(key):
    rng = np.random.default_rng(0)
    A = rng.standard_normal((300_000, 12))
    A[3:, 0] = 0
    A[:3, 0] = 1000
    b = A @ np.full(12, 100.0) + rng.standard_normal(len(A))
    b += 100 * rng.standard_normal(len(A)) * (rng.random(len(A)) < 0.05)
    S = sj.MSketch(key, 3000, len(A))

    weight = jax.jit(lambda loss, r: loss.weight(r))

    def solve(A, b, weights, loss, x):
        for _ in range(30 if len(A) == 3000 else 5):
            scaled = A.T * (weights * np.asarray(weight(loss, b - A @ x)))
            x = np.linalg.solve(scaled @ A, scaled @ b)
        return x

    small = jax.device_get((S @ A, S @ b, S.weights))
    for loss in (Huber(), L1L2(), Fair()):
        rough = solve(*small, loss, np.zeros(12))
        best = solve(A, b, 1.0, loss, np.full(12, 100.0))
        assert loss(b - A @ rough).sum() < 1.02 * loss(b - A @ best).sum()
