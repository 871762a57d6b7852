"""The hand-written solvers that sketchjax is compared with."""

import functools
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.linalg
import scipy.optimize

from benchmarks.harness import TimedElsewhere
from benchmarks.problems import HUBER_C

_MOST_STEPS = 60
_READ = 'data <- matrix(readBin("{}", "double", {}), {}, byrow = TRUE)\n'


def numpy_irls(A: np.ndarray, b: np.ndarray, steps: int) -> np.ndarray:
    """Huber IRLS at scale 1 from the least-squares fit, with a Cholesky solve for each step."""
    x = scipy.linalg.cho_solve(scipy.linalg.cho_factor(A.T @ A), b @ A)
    for _ in range(steps):
        root = np.sqrt(HUBER_C / np.maximum(np.abs(b - A @ x), HUBER_C))
        weighted = A * root[:, None]
        factor = scipy.linalg.cho_factor(weighted.T @ weighted)
        x = scipy.linalg.cho_solve(factor, (root * b) @ weighted)
    return x


def scipy_lbfgs(A: np.ndarray, b: np.ndarray, steps: int) -> np.ndarray:
    """L-BFGS-B on the Huber cost at scale 1, with its exact gradient."""

    def cost(x: np.ndarray) -> tuple[float, np.ndarray]:
        r = b - A @ x
        psi = np.clip(r, -HUBER_C, HUBER_C)
        return psi @ (r - psi / 2) / len(b), -(psi @ A) / len(b)

    options = {"maxiter": steps, "ftol": 0, "gtol": 0}
    start = np.zeros(A.shape[1])
    return scipy.optimize.minimize(cost, start, jac=True, method="L-BFGS-B", options=options).x


def fewest_steps(
    solve: Callable[[int], Any], error: Callable[[Any], float], tolerance: float, first: int = 1
) -> Callable[[], Any]:
    """`solve` at the least step count that is accurate enough, so that it wastes no step."""
    counts = [*range(first, 20), *range(20, _MOST_STEPS, 4)]
    steps = next((s for s in counts if error(solve(s)) <= tolerance), _MOST_STEPS)
    return lambda: solve(steps)


def jax_irls(A: jax.Array, b: jax.Array, steps: int) -> jax.Array:
    """`numpy_irls` in JAX, for `jit` and `vmap`."""

    def fit(weights: jax.Array) -> jax.Array:
        weighted = A * weights[:, None]
        gram = jnp.matmul(weighted.T, A, precision="highest")
        pulled = jnp.matmul(b, weighted, precision="highest")
        return jax.scipy.linalg.cho_solve(jax.scipy.linalg.cho_factor(gram), pulled)

    def step(_: int, x: jax.Array) -> jax.Array:
        size = jnp.abs(b - jnp.matmul(A, x, precision="highest"))
        return fit(HUBER_C / jnp.maximum(size, HUBER_C))

    return jax.lax.fori_loop(0, steps, step, fit(jnp.ones_like(b)))


@functools.cache
def numba_newton() -> Callable[[np.ndarray, np.ndarray], np.ndarray]:
    """Huber fits at scale 1 on all cores, each by damped Newton steps until it has converged."""
    import numba

    @numba.njit(fastmath=True)
    def solve_in_place(table: np.ndarray) -> None:
        for j in range(len(table)):
            for i in range(len(table)):
                factor = table[i, j] / table[j, j] * (i != j)
                for k in range(j, len(table) + 1):
                    table[i, k] -= factor * table[j, k]

    @numba.njit(parallel=True, fastmath=True)
    def fit(As: np.ndarray, bs: np.ndarray) -> np.ndarray:
        (count, n, d), c = As.shape, np.float32(HUBER_C)
        xs = np.zeros((count, d), np.float32)
        for p in numba.prange(count):
            columns, r, table = As[p].T.copy(), bs[p].copy(), np.empty((d, d + 1), np.float32)
            w, psi, damping = np.ones(n, np.float32), r.copy(), np.float32(1)
            for step in range(_MOST_STEPS):
                for i in range(d):
                    for j in range(i + 1):
                        total = np.float32(0)
                        for k in range(n):
                            total += w[k] * columns[i, k] * columns[j, k]
                        table[i, j] = table[j, i] = total
                    total = np.float32(0)
                    for k in range(n):
                        total += psi[k] * columns[i, k]
                    table[i, d] = total
                size = np.sqrt((table[:, d] ** 2).sum()) / n
                solve_in_place(table)
                for i in range(d):
                    move = table[i, d] / table[i, i]
                    xs[p, i] += move
                    for k in range(n):
                        r[k] -= move * columns[i, k]
                if size < 1e-4:
                    break
                damping = np.float32(min(size, 1) if step else 1)
                for k in range(n):
                    psi[k] = min(max(r[k], -c), c)
                    w[k] = damping * c / abs(r[k]) if abs(r[k]) > c else np.float32(1)
        return xs

    return fit


def in_r(script: str, A: np.ndarray, b: np.ndarray) -> TimedElsewhere:
    """Run an R script on `data` = [b, A]. It prints its own seconds, and then its answer."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "data")
        np.column_stack([b, A]).tofile(path)
        script = _READ.format(path, A.size + b.size, len(b)) + script
        output = subprocess.check_output(["Rscript", "-e", script], text=True)
    seconds, *answer = map(float, output.split())
    return TimedElsewhere(np.array(answer), seconds)
