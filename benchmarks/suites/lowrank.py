"""The sketched SVD, robust subspaces and entrywise robust PCA."""

import contextlib
import functools

import jax
import jax.numpy as jnp
import numpy as np
import scipy.linalg
import scipy.sparse

import sketchjax as sj
from benchmarks.harness import Comparison

KEY = jax.random.key(0)
RANDOMIZED_SVD = "scikit-learn randomized_svd"
SVD_TOL = 5e-3


def _cheapest(call, error, tolerance, settings):
    """The peer at the first of `settings` that is accurate enough, and that setting."""
    setting = next((s for s in settings if error(call(s)) <= tolerance), settings[-1])
    return functools.partial(call, setting), setting


def _decaying(n, d, power):
    """Singular values near j^-power, with random singular vectors."""
    rng = np.random.default_rng(0)
    long, short = max(n, d), min(n, d)
    mix = np.linalg.qr(rng.normal(size=(short, short)))[0] * np.arange(1, short + 1) ** -power
    A = rng.standard_normal((long, short), np.float32) @ mix.T.astype(np.float32)
    return A if n >= d else np.ascontiguousarray(A.T)


def _randomized_svd(A, rank, error, oversamples):
    """The peer at the fewest iterations that are accurate enough, and its label."""
    from sklearn.utils.extmath import randomized_svd

    def call(n_iter):
        return randomized_svd(A, rank, n_iter=n_iter, n_oversamples=oversamples, random_state=0)

    peer, n_iter = _cheapest(call, error, SVD_TOL, (*range(8), *range(8, 20, 2), *range(20, 99, 5)))
    return f"{RANDOMIZED_SVD}, n_iter={n_iter}, n_oversamples={oversamples}", peer


def _svd_comparison(name, A, ours, values, target):
    """Against the peer's default oversampling, and two wider ones that need fewer iterations."""
    rank = len(values)

    def error(result):
        """The largest relative error in a singular value."""
        return np.abs(np.sort(result[1])[::-1] / values - 1).max()

    peers = dict(_randomized_svd(A, rank, error, extra) for extra in (10, 30, 60))
    targets = dict.fromkeys(peers, target)
    return Comparison(name, lambda: tuple(sj.svd(KEY, ours, rank)), peers, error, SVD_TOL, targets)


def _dense_svd(n, d, rank, power, target):
    A = _decaying(n, d, power)
    energies = np.linalg.eigvalsh((A.T @ A if n >= d else A @ A.T).astype(float))
    spectrum = f"σⱼ = j^−{power:g}" if power else "pure noise"
    name = f"rank-{rank} SVD, {n:,}×{d:,} float32, {spectrum}"
    return _svd_comparison(name, A, jnp.asarray(A), energies[::-1][:rank] ** 0.5, target)


def svd():
    for power in (1.0, 0.5):
        yield _dense_svd(100_000, 1000, 20, power, 2.5)
    yield _dense_svd(20_000, 1000, 10, 0.0, 2.5)


def svd_shapes():
    yield _dense_svd(1000, 50_000, 20, 0.75, 2)
    yield _dense_svd(5000, 5000, 50, 0.75, 2)
    yield _dense_svd(500_000, 60, 5, 0.75, 2)
    yield _dense_svd(1000, 200, 10, 0.75, 2)


def svd_sparse():
    from jax.experimental.sparse import BCSR
    from scipy.sparse.linalg import svds

    n, d, rank, rng = 10**6, 10**4, 20, np.random.default_rng(0)
    A = scipy.sparse.random_array((n, d), density=1e-3, format="csr", dtype=np.float32, rng=rng)
    A.data = rng.standard_normal(A.nnz, np.float32) * (A.indices + 1).astype(np.float32) ** -0.5
    values = np.sort(svds(A, rank, tol=1e-4, return_singular_vectors=False))[::-1]
    name = f"rank-{rank} SVD, sparse {n:,}×{d:,}, {A.nnz:.0e} nonzeros"
    case = _svd_comparison(name, A, BCSR.from_scipy_sparse(A), values, 2)
    case.peers["SciPy svds"], _ = _cheapest(
        lambda tol: svds(A, rank, tol=tol, rng=0), case.error, SVD_TOL, (0.9, 0.5, 0.1, 0.01)
    )
    case.targets["SciPy svds"] = 2
    yield case


def _entrywise(n, d, rank, dtype, target):
    from rpca import RobustPCA

    rng = np.random.default_rng(0)
    clean = rng.normal(size=(n, rank)) @ rng.normal(size=(rank, d))
    clean -= clean.mean(0)
    errors = (rng.random((n, d)) < 0.1) * rng.uniform(-1, 1, (n, d)) * 5 * rank**0.5
    # rpca subtracts the column means, so the errors have none: its rank is then the same as ours.
    errors -= (errors != 0) * errors.sum(0) / np.maximum((errors != 0).sum(0), 1)
    A = (clean + errors).astype(dtype)
    ours = jnp.asarray(A)

    def error(product):
        return np.linalg.norm(product - clean) / np.linalg.norm(clean)

    def rpca(tol):
        with contextlib.redirect_stdout(None):
            return RobustPCA(rank, tol=tol, verbose=False).fit(A).low_rank_

    peer, _ = _cheapest(rpca, error, 1e-5, (1e-5, 3e-6, 1e-6))
    return Comparison(
        f"entrywise L1, {n:,}×{d:,} {np.dtype(dtype)}, rank {rank}, 10% gross errors",
        lambda: sj.robust_low_rank(KEY, ours, rank).reconstruct(),
        {"rpca": peer},
        error,
        1e-5,
        {"rpca": target},
    )


def entrywise():
    yield _entrywise(4000, 1000, 10, np.float32, 5)
    yield _entrywise(4000, 1000, 10, np.float64, 5)


def entrywise_shapes():
    yield _entrywise(300, 200, 3, np.float32, 2)
    yield _entrywise(200, 20_000, 5, np.float32, 2)
    yield _entrywise(1500, 1500, 30, np.float32, 2)


def _subspace(n, d, rank, target):
    from sklearn.utils.extmath import randomized_svd

    rng = np.random.default_rng(0)
    planted, other = (np.linalg.qr(rng.normal(size=(d, rank)))[0] for _ in range(2))
    coordinates, outlying = rng.normal(size=(n, rank)), rng.random((n, 1)) < 0.15
    A = np.where(outlying, 3 * coordinates @ other.T, coordinates @ planted.T).astype(np.float32)
    A += 0.01 * rng.standard_normal((n, d), np.float32)
    ours, lengths = jnp.asarray(A), np.einsum("ij,ij->i", A, A)

    def distances(basis):
        return np.sqrt(np.maximum(lengths - ((A @ np.asarray(basis)) ** 2).sum(1), 1e-12))

    def irls(rounds, n_iter):
        weights = lengths**-0.5  # from equal weights it would stay at the outliers' subspace
        for _ in range(rounds):
            weighted = A * np.sqrt(weights)[:, None]
            basis = randomized_svd(weighted, rank, n_iter=n_iter, random_state=0)[2].T
            weights = 1 / distances(basis)
        return basis

    best = distances(planted.astype(np.float32)).sum(dtype=float)

    def error(basis):
        """The cost over that of the planted subspace, less one."""
        return distances(basis).sum(dtype=float) / best - 1

    peers = {}
    for n_iter in ("auto", 1):
        peer, rounds = _cheapest(functools.partial(irls, n_iter=n_iter), error, 1e-3, range(1, 7))
        peers[f"NumPy IRLS, {rounds} rounds of randomized_svd with n_iter={n_iter}"] = peer
    # The default goes well past 1.001. With tol² = 0.001 it stops there, as the peers do.
    for tol in (None, 0.03):
        yield Comparison(
            f"L1 subspace, {n:,}×{d:,} float32, rank {rank}, 15% outlying rows, {tol=}",
            lambda tol=tol: sj.robust_subspace(KEY, ours, rank, tol=tol).basis,
            peers,
            error,
            1e-3,
            dict.fromkeys(peers, target),
        )


def subspace():
    yield from _subspace(100_000, 500, 10, 5)


def subspace_shapes():
    yield from _subspace(1000, 50, 3, 2)
    yield from _subspace(2000, 5000, 5, 2)


def huber_blocks(n, rank):
    """Song, Woodruff and Zhong's test: signs, a Gaussian block and spikes, each of this rank."""
    rng = np.random.default_rng(n)
    side, small = int(0.8 * n) // rank * rank, int(n**0.6)
    signs = np.tile(rng.choice([-5, 5], (side, rank)) / n**0.5, side // rank)
    gaussian = rng.normal(size=(small, rank)) @ rng.normal(size=(rank, small)) / rank**0.5
    A = scipy.linalg.block_diag(signs, gaussian, 1.25 * n**0.8 * np.eye(rank))
    return np.pad(A, (0, n - len(A)))


def blocks():
    """Huber costs beside the published ones. The `error` column is ours over the SVD's."""
    loss = sj.losses.Huber(1.0)
    # The published selection keeps more columns than the rank that its baselines get.
    for n, rank, baselines, columns, selection in [
        (200, 12, (1733, 1966), 12, 1510),
        (300, 12, (2767, 2679), 20, 1297),
        (400, 14, (3498, 4086), 30, 1351),
        (500, 14, (4631, 5851), 40, 1259),
    ]:
        A = huber_blocks(n, rank)
        published = {rank: "SVD {}, Cauchy {}".format(*baselines)}
        published[columns] = f"{published.get(columns, '')} selection {selection}".strip()
        for k, figures in published.items():
            ours = functools.partial(sj.robust_low_rank, KEY, A, k, loss, scale=1.0)
            plain = loss(A - sj.svd(KEY, A, k).reconstruct()).sum()
            name = f"Huber blocks, n = {n}, rank {k}: cost {ours().objective:.0f}, SVD {plain:.0f}"
            yield Comparison(
                f"{name}; published: {figures}", ours, {}, lambda f, c=plain: f.objective / c, 1.0
            )


CASES = [
    svd,
    svd_shapes,
    svd_sparse,
    entrywise,
    entrywise_shapes,
    subspace,
    subspace_shapes,
    blocks,
]
