"""Fits to blocks: against streamed IRLS and IncrementalPCA, and the memory for 10 GB."""

import functools
import json
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator

import jax
import numpy as np

import sketchjax as sj
from benchmarks import problems
from benchmarks.harness import Comparison

_MEMORY_LIMIT = 1.5e9
_BLOCK_ROWS, _WIDTH, _BLOCKS = 50_000, 49, 500


def streamed_irls(blocks: Callable, width: int) -> np.ndarray:
    """Huber regression at scale 1, with one pass for each reweighted least-squares fit."""
    x = np.zeros(width)
    for _ in range(100):
        gram, pulled, squares = 0, 0, 0
        for A, b in blocks():
            r = b - A @ x
            w = problems.HUBER_C / np.maximum(np.abs(r), problems.HUBER_C)
            gram, pulled = gram + (A.T * w) @ A, pulled + (w * r) @ A
            squares += (w * r) @ (w * r)
        step = np.linalg.solve(gram, pulled)
        x += step
        if step @ pulled < 2e-7**2 * squares:
            break
    return x


def huber() -> Iterator[Comparison]:
    """Blocks in memory cost nothing to read, so there the saved passes count for least."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    A, b = problems.regression(1_000_000, 50, condition=1e3)
    held = list(zip(np.array_split(A, 23), np.array_split(b, 23), strict=True))
    key = jax.random.key(0)
    optimum = np.asarray(sj.regress(key, A, b, scale=1.0).coef)
    with tempfile.TemporaryDirectory() as folder:
        path = f"{folder}/rows.parquet"
        table = pa.table([*A.T, b], [f"x{j}" for j in range(51)])
        pq.write_table(table, path, row_group_size=1 << 16, use_dictionary=False)

        def read() -> Iterator[tuple[np.ndarray, np.ndarray]]:
            with pq.ParquetFile(path) as file:
                for batch in file.iter_batches():
                    columns = np.stack([column.to_numpy() for column in batch.columns])
                    yield columns[:-1].T, columns[-1]

        sources = {
            "10⁶×50, in memory": lambda: held,
            "10⁶×50, from Parquet": read,
            "10⁷×50, the same blocks ten times over": lambda: held * 10,
        }
        for name, blocks in sources.items():
            yield Comparison(
                f"stream Huber, {name}",
                lambda blocks=blocks: sj.stream.regress(key, blocks, scale=1.0).coef,
                {"streamed NumPy IRLS": functools.partial(streamed_irls, blocks, 50)},
                lambda x: float(np.std(A @ (np.asarray(x) - optimum))),
                1e-6,
            )


def svd() -> Iterator[Comparison]:
    from sklearn.decomposition import IncrementalPCA

    rank, rng = 10, np.random.default_rng(0)
    for n, d in (200_000, 100), (20_000, 600):
        A = rng.standard_normal((n, d)) / np.arange(1, d + 1)
        blocks, gram = np.array_split(A, 10), np.cov(A.T)
        least = np.linalg.eigvalsh(gram)[:-rank].sum()

        def incremental(blocks: list[np.ndarray] = blocks) -> np.ndarray:
            return functools.reduce(
                IncrementalPCA.partial_fit, blocks, IncrementalPCA(rank)
            ).components_

        def excess(Vt: np.ndarray, gram: np.ndarray = gram, least: float = least) -> float:
            Vt = np.asarray(Vt)
            return abs(((np.trace(gram) - np.trace(Vt @ gram @ Vt.T)) / least) ** 0.5 - 1)

        ours = functools.partial(sj.stream.svd, jax.random.key(0), blocks, rank, center=True)
        peers = {"IncrementalPCA": incremental}
        yield Comparison(f"stream PCA, {n}×{d}", lambda ours=ours: ours().Vt, peers, excess, 1e-3)


def memory() -> Iterator[Comparison]:
    """The peak of a fresh process, with JAX and its compiler included. It has no peer."""
    output = subprocess.run([sys.executable, "-m", __name__], check=True, stdout=subprocess.PIPE)
    seconds, peak, passes, error = json.loads(output.stdout)
    name = f"stream Huber, 10 GB in {passes} passes, whole process"
    print(f"| {name} | {seconds:.3g} s | | {peak / 1e6:.0f} MB | {error:.0e} |" + " |" * 6)
    if peak > _MEMORY_LIMIT or error > 5e-3:
        sys.exit("The 10 GB stream took over 1.5 GB, or missed the true coefficients.")
    yield from ()


def _fit_ten_gigabytes() -> None:
    """Each block is new: a window of stored normal numbers at a random offset, and fresh noise."""
    pool = np.random.default_rng(0).standard_normal(4 * _BLOCK_ROWS * _WIDTH)
    truth = np.linspace(-1, 1, _WIDTH)

    def blocks() -> Iterator[tuple[np.ndarray, np.ndarray]]:
        rng = np.random.default_rng(1)
        for start in rng.integers(3 * _BLOCK_ROWS * _WIDTH, size=_BLOCKS):
            A = pool[start:][: _BLOCK_ROWS * _WIDTH].reshape(-1, _WIDTH).copy()
            noise = rng.standard_normal(len(A)) * np.where(rng.random(len(A)) < 0.1, 100, 1)
            yield A, np.einsum("ij,j", A, truth) + noise

    start = time.perf_counter()
    fit = sj.stream.regress(jax.random.key(0), blocks, intercept=True)
    seconds = time.perf_counter() - start
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (
        1 if sys.platform == "darwin" else 1024
    )
    error = np.abs(fit.coef - truth).max() if fit.converged else np.inf
    print(json.dumps([seconds, peak, int(fit.steps) + 1, float(error)]))


CASES = [memory, huber, svd]

if __name__ == "__main__":
    _fit_ten_gigabytes()
