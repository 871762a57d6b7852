"""Sketches, transforms and samplers. Both sides get the same row-major data."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import scipy.linalg
import scipy.sparse

import sketchjax as sj
from benchmarks.harness import Comparison
from sketchjax.losses import L1, Huber

ROWS = 2000


def _normal(shape, dtype=np.float64):
    return np.random.default_rng(0).standard_normal(shape, dtype)


def _sparse(n, d=500, density=0.01):
    rng = np.random.default_rng(0)
    starts = np.r_[0, np.cumsum(rng.binomial(d, density, n))].astype(np.int32)
    columns = rng.integers(d, size=starts[-1], dtype=np.int32)
    matrix = scipy.sparse.csr_array((rng.standard_normal(starts[-1]), columns, starts), (n, d))
    matrix.sum_duplicates()
    return matrix


def _distortion(values):
    """How far a sketch's squared Frobenius norm is from that of the matrix with these values."""
    expected = np.einsum("i,i", values.ravel(), values.ravel(), dtype=np.float64)

    def error(sketched):
        entries = sketched.data if scipy.sparse.issparse(sketched) else np.asarray(sketched)
        return abs(np.square(entries, dtype=np.float64).sum() / expected - 1)

    return error


def _against_scipy(name, ours, host, values, target=None):
    key = jax.random.key(0)
    return Comparison(
        name,
        lambda: sj.CountSketch(key, ROWS, host.shape[0]) @ ours,
        {"SciPy": lambda: scipy.linalg.clarkson_woodruff_transform(host, ROWS, 0)},
        _distortion(values),
        tolerance=0.05,
        targets={"SciPy": target} if target else {},
    )


def countsketch():
    """The target is 2.5× in the geometric mean, and never slower."""
    for dtype in (np.float32, np.float64):
        for n, d in ((2_000_000, 10), (500_000, 50), (200_000, 128), (100_000, 500)):
            A, name = _normal((n, d), dtype), f"CountSketch {n}×{d} {dtype.__name__}"
            yield _against_scipy(name, jnp.asarray(A), A, A)
            yield _against_scipy(f"{name}, from NumPy", A, A, A)


def sparse():
    """Two sizes, to show that time and memory follow the nonzeros."""
    for n, target in ((1_000_000, 2.5), (10_000_000, None)):
        A = _sparse(n)
        yield _against_scipy(f"CountSketch, {A.nnz:.0e} nonzeros", A, A, A.data, target)


def _fht(x, axis, **options):
    import fht_cpu

    with warnings.catch_warnings(action="ignore"):  # about its own transposed copy
        return fht_cpu.fht(x, axis=axis, **options)


def srht():
    key, n = jax.random.key(0), 1 << 19
    for dtype in (np.float32, np.float64):
        A = _normal((n, 48), dtype)
        placed = jnp.asarray(A)

        def peer(A=A):
            rng = np.random.default_rng(0)
            signs = (2 * rng.integers(2, size=(n, 1)) - 1).astype(A.dtype)
            return _fht(A * signs, 0)[rng.choice(n, ROWS, replace=False)] / ROWS**0.5

        yield Comparison(
            f"SRHT 2¹⁹×48 {dtype.__name__}",
            lambda placed=placed: sj.SRHT(key, ROWS, n) @ placed,
            {"fht-cpu": peer},
            _distortion(A),
            tolerance=0.05,
            targets={"fht-cpu": 3},
        )


def fwht():
    cases = [((1 << 19, 48), 0, 1.5), ((1 << 18, 64), 0, 1.5)]
    cases += [((1024, 2048), 1, 0.7), ((8192, 2048), 1, 0.7)]
    for shape, axis, target in cases:
        x = _normal(shape, np.float32)
        placed, expected = jnp.asarray(x), _fht(x.astype(np.float64), axis)

        def error(result, expected=expected):
            # fht-cpu does not normalise, and is not charged for it.
            result = np.asarray(result) * np.abs(expected).max() / np.abs(result).max()
            return np.abs(result - expected).max() / np.abs(expected).max()

        yield Comparison(
            f"fwht {shape[0]}×{shape[1]} float32, axis {axis}",
            lambda placed=placed, axis=axis: sj.fwht(placed, axis),
            {"fht-cpu": lambda x=x, axis=axis: _fht(x, axis, inplace=False)},
            error,
            tolerance=1e-5,
            targets={"fht-cpu": target},
        )


def transposes():
    """Each transpose against its allowance: two forward products and writing the result."""
    key, A = jax.random.key(0), jnp.asarray(_normal((500_000, 48), np.float32))
    write = jax.jit(lambda row: jnp.broadcast_to(row, A.shape))
    sizes = {sj.CountSketch: ROWS, sj.SparseSign: ROWS, sj.SRHT: ROWS, sj.Gaussian: 100}
    for family, m in sizes.items():
        S = family(key, m, len(A))
        Y = S @ A
        expected = np.square(Y, dtype=np.float64).sum()

        def allowance(S=S):
            jax.block_until_ready([S @ A, S @ A, write(A[0])])

        def error(result, expected=expected):
            if result is None:
                return 0.0
            return abs(np.einsum("ij,ij", result, A, dtype=np.float64) / expected - 1)

        yield Comparison(
            f"{family.__name__} transpose, m = {m}, 500000×48 float32",
            lambda S=S, Y=Y: S.T @ Y,
            {"allowance": allowance},
            error,
            tolerance=1e-4,
            targets={"allowance": 1},
        )


def samplers():
    """The peer draws by exact leverage scores from a Cholesky factor."""
    key, A = jax.random.key(0), _normal((500_000, 50))
    placed, b, basis = jnp.asarray(A), jnp.asarray(A.sum(1)), np.eye(50, 5)
    costs = np.abs(A[:, 0])

    def scores():
        U = A @ np.linalg.inv(np.linalg.cholesky(A.T @ A)).T
        return np.einsum("ij,ij->i", U, U)

    def peer():
        chances = scores() / 50
        rows = np.random.default_rng(0).choice(len(A), ROWS, p=chances)
        return sj.RowSample(rows, 1 / (ROWS * chances[rows]), len(A))

    def error(S):
        return abs(np.asarray(S.weights) @ costs[S.indices] / costs.sum() - 1)

    calls = {
        "leverage_sample": lambda: sj.leverage_sample(key, ROWS, placed),
        "lewis_sample": lambda: sj.lewis_sample(key, ROWS, placed),
        "sensitivity_sample": lambda: sj.sensitivity_sample(key, ROWS, placed, b, Huber()),
        "residual_sample": lambda: sj.residual_sample(key, ROWS, placed, basis, L1()),
    }
    for name, call in calls.items():
        peers = {"NumPy": peer} if name == "leverage_sample" else {}
        yield Comparison(f"{name} 500000×50", call, peers, error, tolerance=0.1)
    exact = scores()
    yield Comparison(
        "leverage_scores 500000×50",
        lambda: sj.leverage_scores(key, placed),
        {"NumPy Cholesky": scores, "NumPy QR": lambda: (np.linalg.qr(A)[0] ** 2).sum(1)},
        lambda result: np.abs(result / exact - 1).max(),
        tolerance=1e-10,
    )


def mapped():
    """The peer is the same sketch of one matrix. The error is the change in the squared norm."""
    n, key = 1 << 20, jax.random.key(0)
    V = jnp.asarray(_normal((32, n), np.float32))
    sizes = np.unique(np.geomspace(10, n // 11, 120).astype(int))
    tree = jnp.split(V, np.cumsum(sizes)[np.cumsum(sizes) < n], axis=1)
    size = float((V.astype(float) ** 2).sum())
    as_matrix = jax.jit(lambda S, V: V @ S.T)
    each = jax.jit(jax.vmap(lambda S, v: S @ v, (None, 0)))
    trees = jax.jit(jax.vmap(lambda tree: sj.tree_sketch(key, tree, ROWS)))
    count = sj.CountSketch(key, ROWS, n)
    cases = [(f"tree_sketch of {len(tree)} leaves", lambda: trees(tree), count)]
    for S in (count, sj.SparseSign(key, ROWS, n), sj.SRHT(key, ROWS, n), sj.Gaussian(key, 100, n)):
        cases.append((type(S).__name__, lambda S=S: each(S, V), S))
    for name, ours, S in cases:
        yield Comparison(
            f"vmap over 32×2²⁰, {name}",
            ours,
            {"V @ S.T": lambda S=S: as_matrix(S, V)},
            lambda Y: abs(float((Y.astype(float) ** 2).sum()) / size - 1),
            0.1,
            {"V @ S.T": 0.8},
        )


CASES = [mapped, countsketch, sparse, srht, fwht, transposes, samplers]
