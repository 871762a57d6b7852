"""The hand-written solvers that sketchjax is compared with."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.linalg
import scipy.optimize

from benchmarks.problems import HUBER_C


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
    steps = next((s for s in range(first, 60) if error(solve(s)) <= tolerance), 60)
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
