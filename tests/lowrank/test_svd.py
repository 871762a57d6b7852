import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from numpy.testing import assert_allclose
from sklearn.datasets import load_digits

import sketchjax as sj
from sketchjax.lowrank.svd.frobenius import default_sketch

# The references mix float32 results with float64 data.
pytestmark = pytest.mark.lenient
N, D, RANK = 900, 120, 5
J = np.arange(1.0, D + 1)


def error_ratio(A, result):
    A = np.asarray(A, float)
    best = np.linalg.norm(np.linalg.svd(A, compute_uv=False)[len(result.s) :])
    return np.linalg.norm(A - result.reconstruct()) / best


def assert_orthonormal(result, atol):
    U, s, Vt = jax.device_get(result)
    assert_allclose(U.T @ U, np.eye(len(s)), atol=atol)
    assert_allclose(Vt @ Vt.T, np.eye(len(s)), atol=atol)


@pytest.mark.parametrize(
    "values",
    [1 / J, J**-0.25, 0.8**J, 2 - J / D, 1 + 0.3 * (J <= RANK), 1e20 / J, 1e-20 / J],
    ids=["1/j", "slow", "geometric", "flat", "step", "huge", "tiny"],
)
def test_default_is_within_a_thousandth(key, with_spectrum, values):
    A = with_spectrum(N, D, values).astype(np.float32)
    result = sj.svd(key, A, RANK)
    assert result.status == sj.Status.CONVERGED and result.s.dtype == np.float32
    assert error_ratio(A, result) <= 1.001
    assert_orthonormal(result, 1e-5)


def test_heavy_rows_survive_the_sketch():
    A = (np.eye(N, D) * (1 + 9 * (J <= RANK))).astype(np.float32)
    assert max(error_ratio(A, sj.svd(jax.random.key(i), A, RANK)) for i in range(60)) <= 1.001


@pytest.mark.parametrize("passes", [None, 1, 2])
def test_low_rank_comes_back_exactly(key, with_spectrum, passes):
    for values in ([1, 1, 1, 1, 1], 0.1 ** J[:RANK], [1e20, 1e19], [1e-20], [0.0]):
        A = with_spectrum(N, D, np.array(values)).astype(np.float32)
        result = sj.svd(key, A, RANK, passes=passes)
        assert np.abs(result.reconstruct() - A).max() <= 2e-5 * np.abs(A).max()
        assert_orthonormal(result, 1e-5)


@pytest.mark.parametrize("passes", [1, 2])
def test_sketched_algorithms_are_near_the_best(key, with_spectrum, passes):
    A = with_spectrum(N, D, 1 / J).astype(np.float32)
    result = sj.svd(key, A, RANK, passes=passes)
    assert result.passes == passes and error_ratio(A, result) < 1.1


def test_sketched_algorithms_match_their_formulas(key, rng):
    def truncated(M):
        U, s, Vt = np.linalg.svd(M, full_matrices=False)
        return U[:, :2] * s[:2] @ Vt[:2]

    A, S = rng.normal(size=(60, 90)), sj.Gaussian(key, 8, 60)
    SA = np.asarray(S.todense()) @ A
    Q = np.linalg.qr(SA.T)[0]
    found = sj.svd(key, A, 2, passes=2, sketch=S).reconstruct()
    assert_allclose(found, truncated(A @ Q) @ Q.T, atol=1e-10)
    R = np.asarray(default_sketch(jax.random.split(key)[1], 32, 90, 2).todense()).T
    U, s, Vt = np.linalg.svd(SA @ R, full_matrices=False)
    found = sj.svd(key, A, 2, passes=1, sketch=S).reconstruct()
    assert_allclose(found, truncated(A @ R @ Vt.T) / s @ U.T @ SA, atol=1e-10)


@pytest.mark.slow
def test_centred_digits_with_signs_and_a_warm_start(key):
    A = load_digits().data + 1e6
    _, s, Vt = np.linalg.svd(A - A.mean(0), full_matrices=False)
    Vt = Vt[:RANK] * np.sign(Vt[range(RANK), np.abs(Vt[:RANK]).argmax(1)])[:, None]
    cold = sj.svd(key, A, RANK, center=True, tol=1e-12)
    assert_allclose(cold.s, s[:RANK], rtol=1e-9)
    assert_allclose(cold.Vt, Vt, atol=1e-5)
    assert_allclose(cold.transform(A), cold.U * cold.s, atol=1e-3)

    flipped = jax.tree.map(lambda a: -a if a.ndim == 2 else a, cold)
    warm = sj.svd(key, A, RANK, center=True, tol=1e-12, init=flipped)
    assert warm.passes == 3 < cold.passes
    assert_allclose(warm.Vt, -Vt, atol=1e-5)


@pytest.mark.parametrize("shape", [(401, D), (D, 401)])
def test_centring_in_float32_loses_nothing_to_a_huge_column(key, with_spectrum, shape, monkeypatch):
    monkeypatch.setattr("sketchjax.core.tuning._CPU_BLOCK_BYTES", 50_000)
    A = with_spectrum(*shape, 1 / J).astype(np.float32)
    A[:, 3] = 1.7e9
    U, s, Vt = jax.device_get(sj.svd(key, A, RANK, center=True))
    centred = A - A.mean(0, dtype=float)
    best = np.linalg.norm(np.linalg.svd(centred, compute_uv=False)[RANK:])
    assert np.linalg.norm(centred - U * s @ Vt) <= 1.001 * best


def test_a_wide_matrix_is_not_copied(key, monkeypatch):
    monkeypatch.setattr("sketchjax.core.tuning._ACCELERATOR_BLOCK_BYTES", 1 << 22)
    wide = jax.ShapeDtypeStruct((1000, 50_000), np.float32)
    product = jax.jit(lambda A: A @ default_sketch(key, 200, 50_000, RANK).T)
    assert product.lower(wide).compile().memory_analysis().temp_size_in_bytes < wide.size


def test_a_float64_frame_keeps_its_digits_and_its_labels(key, x64_off):
    frame = pd.DataFrame(load_digits().data + 1e12).add_prefix("x")
    A = load_digits().data - load_digits().data.mean(0)
    result = sj.svd(key, frame, RANK, center=True, tol=1e-12)
    assert isinstance(result.s, np.ndarray)
    assert_allclose(result.s, np.linalg.svd(A, compute_uv=False)[:RANK], rtol=1e-8)
    assert_allclose(result.transform(frame), A @ result.Vt.T, atol=1e-3)
    assert_allclose(result.transform(frame.to_numpy()[7]), A[7] @ result.Vt.T, atol=1e-3)
    assert_allclose(
        result.reconstruct() - 1e12 - load_digits().data.mean(0),
        A @ result.Vt.T @ result.Vt,
        atol=0.01,
    )
    with pytest.raises(ValueError, match="the column 'x63' where the fit has 'x0'"):
        result.transform(frame.iloc[:, ::-1])


def test_wide_sparse_and_centred(key, rng):
    A = scipy.sparse.random_array((150, 3000), density=0.05, rng=rng).tocsr()
    result, dense = sj.svd(key, A, RANK, center=True), A.toarray()
    best = np.linalg.norm(np.linalg.svd(dense - dense.mean(0), compute_uv=False)[RANK:])
    assert np.linalg.norm(dense - result.reconstruct()) <= 1.001 * best


def test_a_poor_sketch_of_the_callers_is_repaired(key, with_spectrum):
    A = with_spectrum(N, D, 1 / J).astype(np.float32)
    A[:, -2:] = 0
    A[[5, 7], [-1, -2]] = 3.0
    assert error_ratio(A, sj.svd(key, A, RANK, sketch=sj.uniform_sample(key, RANK, N))) <= 1.001


def summaries(rng, shape, **options):
    G, H = rng.normal(size=shape), rng.normal(size=(shape[1],) * 2)

    def function(A):
        U, s, Vt = sj.svd(jax.random.key(0), A, 3, **options)
        return jnp.array([(U * s @ Vt * G).sum(), (Vt.T @ Vt * H).sum(), s.sum()])

    return function


def test_gradients_with_ties_and_zeros(rng, with_spectrum, derivatives):
    slopes = derivatives(summaries(rng, (40, 20)))
    for values in ([5, 4, 3, 2, 1], [3, 3, 3, 1], [4, 3, 2, 1, 1, 1], [2, 2, 1]):
        assert_allclose(*slopes(with_spectrum(40, 20, np.array(values))), rtol=1e-5)
    for A in (with_spectrum(40, 20, np.ones(1)), np.zeros((40, 20)), np.eye(40, 20)):
        assert np.isfinite(slopes(A)[0]).all()


def test_gradient_of_the_one_pass_algorithm(rng, derivatives):
    slopes = derivatives(summaries(rng, (40, 120), passes=1, center=True))
    assert_allclose(*slopes(rng.normal(size=(40, 120))), rtol=1e-5)


def test_second_derivative_through_centred_blocks(key, rng, monkeypatch):
    monkeypatch.setattr("sketchjax.core.tuning._CPU_BLOCK_BYTES", 1000)

    def curvature(svd):
        def cubes(t):
            U, s, Vt = svd(A + t * E)
            return ((U[:, :2] * s[:2] @ Vt[:2]) ** 3).sum()

        return jax.jit(jax.jacfwd(jax.grad(cubes)))(0.0)

    A, E = rng.normal(size=(2, 131, 6))
    expected = curvature(lambda A: jnp.linalg.svd(A - A.mean(0), full_matrices=False))
    assert_allclose(curvature(lambda A: sj.svd(key, A, 2, center=True)), expected, rtol=1e-8)


def test_one_bad_problem_in_a_batch(key, rng):
    def total(shared, own):
        result = jax.vmap(lambda A: sj.svd(key, A + shared, 2))(own)
        return jnp.nansum(result.s), result

    own = rng.normal(size=(2, 12, 6))
    own[1, 3, 3] = np.nan
    gradient, result = jax.jit(jax.grad(total, has_aux=True))(np.zeros((12, 6)), own)
    assert result.status.tolist() == [sj.Status.CONVERGED, sj.Status.NONFINITE]
    assert np.isnan(result.U[1]).all() and "SVD(2 × 12 × 6, rank=2" in repr(result)
    assert_allclose(gradient, result.U[0] @ result.Vt[0], atol=1e-10)
    with pytest.raises(ValueError, match="batch of fits"):
        result.transform(own[0])


def test_bad_input(key):
    A = np.ones((N, D), np.float32)
    for error, match, rank, options in [
        (ValueError, "rank must be at least 1", 0, {}),
        (ValueError, "rank must be at most 120", 121, {}),
        (TypeError, "rank must be an integer", 2.0, {}),
        (ValueError, "tol must be positive", 2, {"tol": -1.0}),
        (ValueError, "cannot meet tol", 2, {"tol": 0.1, "passes": 2}),
        (ValueError, "sketch has shape", 2, {"sketch": sj.CountSketch(key, 9, 10)}),
        (TypeError, "init must be an earlier result", 2, {"init": A}),
        (TypeError, "center must be True or False", 2, {"center": A[0]}),
    ]:
        with pytest.raises(error, match=match):
            sj.svd(key, A, rank, **options)
    with pytest.warns(sj.ConvergenceWarning, match="more passes"):
        noise = np.random.default_rng(0).standard_normal((N, D), np.float32)
        assert "max_steps" not in repr(sj.svd(key, noise, RANK, passes=3, tol=1e-6))
    A[17, 3] = np.inf
    with pytest.raises(ValueError, match="NaN or infinity"):
        sj.svd(key, A, RANK)
    assert sj.svd(key, A, RANK, throw=False).status == sj.Status.NONFINITE


SHARDED = """
import re, jax, numpy as np
jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_enable_x64", True)
jax.config.update("jax_disable_most_optimizations", True)
import sketchjax as sj
from jax.sharding import AxisType, NamedSharding, PartitionSpec

n, key = 40_000, jax.random.key(0)
A = np.random.default_rng(0).normal(size=(n, 20)) / np.arange(1, 21) + 1
call = lambda A: sj.svd(key, A, 2, center=True, passes=12)
U, s, Vt = np.linalg.svd(A - A.mean(0), full_matrices=False)
signs = np.sign(Vt[:2, :2].diagonal())
expected = U[:, :2] * signs, s[:2], Vt[:2] * signs[:, None]
for kind in (AxisType.Auto, AxisType.Explicit):
    rows = NamedSharding(jax.make_mesh((4,), ("rows",), (kind,)), PartitionSpec("rows"))
    spread = jax.device_put(A, rows)
    program = jax.jit(call).lower(spread).compile()
    found = program(spread)
    for a, b in zip(found, expected):
        np.testing.assert_allclose(a, b, atol=1e-9)
    assert found.U.sharding.is_equivalent_to(rows, 2)
    moved = re.findall(r"= (.*) (?:all-[a-z-]*|collective-[a-z-]*)\\(", program.as_text())
    sides = [int(side) for side in re.findall(r"[\\[,](\\d+)", " ".join(moved))]
    assert sides and max(sides) < n // 4, moved

    # In float32 each device splits its own long sums.
    tall = (200 + np.random.default_rng(0).integers(0, 8, (400_004, 3))).astype(np.float32)
    spread = jax.device_put(tall, rows)
    program = jax.jit(lambda A: sj.svd(key, A, 2).s).lower(spread).compile()
    exact = np.linalg.svd(tall.astype(float), compute_uv=False)[:2]
    np.testing.assert_allclose(program(spread), exact, rtol=1e-4)
    moved = re.findall(r"= (.*) (?:all-[a-z-]*|collective-[a-z-]*)\\(", program.as_text())
    assert max(map(int, re.findall(r"[\\[,](\\d+)", " ".join(moved)))) < 100, moved
"""


@pytest.mark.slow
def test_sharded_rows_exchange_only_small_arrays():
    done = subprocess.run([sys.executable, "-c", SHARDED], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_the_gradient_of_a_batch_of_keys_on_one_matrix(key, rng):
    A = rng.normal(size=(12, 6))
    total = lambda A: jax.vmap(lambda k: sj.svd(k, A, 1).s)(jax.random.split(key, 2)).sum()  # noqa: E731
    U, _, Vt = np.linalg.svd(A)
    assert_allclose(jax.jit(jax.grad(total))(A), 2 * np.outer(U[:, 0], Vt[0]), atol=1e-9)
