"""Every singular value is within 0.5%, in float32 and with XLA's optimisations, as users run it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
from jax.experimental.sparse import BCOO
from numpy.testing import assert_allclose
from sklearn import datasets

import sketchjax as sj
from sketchjax.estimators import SketchedSVD
from sketchjax.losses import L1, L2

pytestmark = [pytest.mark.optimised, pytest.mark.usefixtures("x64_off")]

TOL = 5e-3


def assert_leading_values(found, A, tol=TOL):
    exact = np.linalg.svd(np.asarray(A, float), compute_uv=False)
    assert_values(found, exact, tol)


def assert_values(found, exact, tol=TOL):
    """Each within `tol`, or within a few roundings of the largest."""
    found, exact = np.asarray(found), exact[..., : found.shape[-1]]
    allowed = tol * exact + 4 * np.finfo(found.dtype).eps * exact[..., :1]
    wrong = ~(np.abs(found - exact) <= allowed)
    assert not wrong.any(), (np.argwhere(wrong), found[wrong], exact[wrong])


def assert_orthonormal(columns):
    columns = np.asarray(columns, float)
    assert np.abs(columns.mT @ columns - np.eye(columns.shape[-1])).max() < 2e-5


def hard_spectrum(rng, d, rank):
    """A slope, an edge, a plateau or a cliff, under a few values that barely stand out or tower."""
    j = np.arange(1.0, d + 1)
    plateau = j <= rank * (d / rank) ** rng.random()
    values = [
        j ** -rng.uniform(0.1, 3),
        1 - rng.choice([1, 0.3, 0.03, 0]) * (j / d) ** rng.choice([0.5, 2 / 3, 1, 2]),
        np.where(plateau, 1 - rng.choice([0, 0.003, 0.03]) * j / d, rng.random() * (1 - j / d)),
        rng.uniform(0.1, 1) ** j * (j <= rng.integers(0, 3 * rank)),
    ][rng.integers(4)]
    count = rng.integers(min(rank + 2, d))
    values[:count] *= 1 + 0.007 * rng.choice([3, 100, 1e7]) ** rng.random(count)
    return np.sort(values)[::-1]


@pytest.mark.parametrize(("d", "rank", "count"), [(800, 1, 60), (300, 10, 32)])
@pytest.mark.slow
def test_hard_spectra_on_a_sparse_diagonal(key, rng, d, rank, count):
    exact = np.stack([hard_spectrum(rng, d, rank) for _ in range(count)])
    exact *= 10.0 ** rng.uniform(-20, 25, (count, 1))
    places = np.c_[rng.permutation(d), rng.permutation(d)]

    def solve(problem):
        return sj.svd(problem[0], BCOO((problem[1], places), shape=(d, d)), rank)

    problems = jax.random.split(key, count), exact.astype(np.float32)
    found = jax.jit(lambda problems: jax.lax.map(solve, problems, batch_size=4))(problems)
    assert found.converged.all()
    assert_values(found.s, exact)
    assert_orthonormal(found.U)
    assert_orthonormal(found.Vt.mT)


@pytest.mark.parametrize(
    ("shape", "center", "dtype"),
    [((300, 20), True, "f4"), ((80, 80), False, "f8"), ((50, 700), True, "f4")],
)
@pytest.mark.slow
def test_dense_batches_with_offsets_and_degenerate_rows(
    key, rng, with_spectrum, shape, center, dtype
):
    def problem():
        A = with_spectrum(*shape, hard_spectrum(rng, min(shape), 4))
        for side in A, A.T:
            side[rng.integers(len(side), size=rng.integers(4))] = side[0] * rng.integers(2)
            side[rng.integers(len(side), size=rng.integers(2))] = A.std()
        offsets = rng.choice([0, 1, 1e3]) * A.std() * rng.normal(size=shape[1])
        return (A + offsets) * 10.0 ** rng.uniform(-20, 20)

    A = np.stack([problem() for _ in range(40)]).astype(dtype)
    with jax.enable_x64(dtype == "f8"):
        solve = jax.vmap(lambda key, A: sj.svd(key, A, 4, center=center))
        found = jax.device_get(jax.jit(solve)(jax.random.split(key, len(A)), A))
    assert found.converged.all() and found.s.dtype == dtype
    assert_leading_values(found.s, A.astype(float) - center * A.mean(1, float, keepdims=True))
    assert_orthonormal(found.U)
    assert_orthonormal(found.Vt.mT)


@pytest.mark.slow
def test_one_large_entry_of_a_sparse_diagonal(key):
    A = scipy.sparse.diags_array(np.r_[2.0, np.linspace(1, 0, 19_999)]).tocsr()
    assert_allclose(sj.svd(key, A, 1).s, 2, rtol=TOL)
    assert abs(sj.robust_subspace(key, A.astype(np.float32), 1, L2()).basis[0, 0]) > 0.999


@pytest.mark.slow
def test_a_spike_barely_above_the_noise(key, rng, with_spectrum):
    A = rng.standard_normal((900, 450), np.float32)
    A += with_spectrum(900, 450, np.array([32.0])).astype(np.float32)
    centred = A - A.mean(0, float)
    fitted = SketchedSVD(2, center=True, random_state=0).fit(A)
    assert_leading_values(fitted.singular_values_, centred)
    assert_leading_values(sj.stream.svd(key, np.split(A, 3), 2, center=True).s, centred)
    # A loose tol stops the refinement at once, so this is the start.
    left = sj.robust_low_rank(key, A, 2, L2(), tol=0.1).left
    assert_leading_values(np.linalg.norm(left, axis=0), A)


def test_a_start_that_lacks_the_top_components(key):
    """The old vectors are exact singular vectors of the new matrix, so their residuals vanish."""
    rank, values = 10, np.r_[np.full(40, 1.02), np.ones(10), np.linspace(0.5, 0, 250)]
    A = np.diag(values).astype(np.float32)
    old = sj.SVD(None, None, np.eye(rank, 300, 40, np.float32), None, None, None)
    assert_values(sj.svd(key, A, rank, init=old).s, values)


def test_three_passes_are_enough_where_the_values_fall(key, with_spectrum):
    values = 1 / np.arange(1.0, 201)
    found = sj.svd(key, with_spectrum(10_000, 200, values).astype(np.float32), 10, passes=3)
    assert found.passes == 3
    assert_values(found.s, values, 1e-3)


def test_real_data_in_mixed_units(key):
    A = datasets.load_breast_cancer().data.astype(np.float32)
    assert_leading_values(sj.svd(key, A, 8).s, A)


def test_millions_of_rows(key, rng):
    A = (200 + rng.integers(0, 8, (1_500_007, 3))).astype(np.float32)
    exact = np.linalg.eigvalsh(A.T.astype(float) @ A)[::-1] ** 0.5
    U, s, _ = sj.svd(key, A, 2)
    assert_values(s, exact, 1e-4)
    assert_orthonormal(U)
    assert_allclose(sj.leverage_scores(key, A).sum(), 3, rtol=1e-4)


def test_the_estimators_moments_beside_a_far_first_row(rng):
    A = rng.standard_normal((300_000, 2), np.float32)
    A[0] = 3e3
    fitted = SketchedSVD(2, center=True, random_state=0).fit(A)
    assert_allclose(fitted.mean_, A.mean(0, float), rtol=1e-5)
    assert_allclose(fitted.explained_variance_ratio_.sum(), 1, rtol=1e-4)


def with_offset_columns(rng, n=1600, d=60):
    """Sparse, but for a column near 10⁶, a huge constant one, and one with gaps."""
    A = rng.normal(size=(n, d)) * (rng.random((n, d)) < 0.1) / np.arange(1, d + 1) ** 0.5
    A[:, 3], A[:, 9], A[5:, 20] = 1e6 + rng.normal(size=n), 1.7e9, 100 + rng.normal(size=n - 5)
    return A.astype(np.float32)


@pytest.mark.slow
def test_sparse_centring_matches_dense(key, rng):
    A = with_offset_columns(rng)
    sparse, centred = scipy.sparse.csr_array(A), A - A.mean(0, float)
    found = sj.svd(key, sparse, 4, center=True)
    assert_leading_values(found.s, centred)
    assert_allclose(found.center, A.mean(0, float), rtol=1e-6, atol=1e-7)
    assert_allclose(found.transform(sparse), found.transform(A), atol=1e-4)
    assert_leading_values(
        sj.stream.svd(key, [sparse[:900], sparse[900:]], 4, center=True).s, centred
    )
    fitted = SketchedSVD(4, center=True, passes=9, random_state=0).fit(sparse)
    assert_leading_values(fitted.singular_values_, centred)


def test_centring_survives_repeated_and_padded_entries(rng):
    A = with_offset_columns(rng, 320, 24)
    center, x = A.mean(0, float).astype(np.float32), rng.standard_normal((24, 2), np.float32)
    entries = BCOO.fromdense(A, nse=np.count_nonzero(A) + 50)
    indices = jnp.concatenate([entries.indices] * 2)
    fit = sj.SVD(None, None, x.T, center, None, None)

    def coordinates(halves):
        return fit.transform(BCOO((halves, indices), shape=A.shape))

    found, pull_back = jax.vjp(jax.jit(coordinates), jnp.tile(entries.data / 2, 2))
    assert_allclose(found, (A.astype(float) - center) @ x, atol=1e-4)
    stored = np.asarray(indices[:, 1]) < 24
    gradient = np.asarray(pull_back(jnp.ones_like(found))[0])
    assert_allclose(gradient[stored], x.sum(1)[np.asarray(indices)[stored, 1]], rtol=1e-5)


@pytest.mark.parametrize("kind", [np.asarray, scipy.sparse.csr_array])
@pytest.mark.slow
def test_an_offset_column_hides_no_outlying_row(key, rng, kind):
    A = with_offset_columns(rng)
    A[:10, 30:] = 3 * rng.normal(size=(10, 30))
    found = sj.robust_subspace(key, kind(A), 2, L1(), center=True)
    assert found.outliers(kind(A))[:10].all()
    centred = A - A.mean(0, float)
    plane = np.linalg.svd(centred, full_matrices=False)[2][:2]
    assert found.objective < np.linalg.norm(centred - centred @ plane.T @ plane, axis=1).sum()
    moved = A - np.asarray(found.center, float)
    basis = np.asarray(found.basis, float)
    expected = np.linalg.norm(moved - moved @ basis @ basis.T, axis=1)
    assert_allclose(found.distances, expected, atol=0.04)
