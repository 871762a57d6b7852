"""Synthetic regressions, and the costs that score their answers."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

HUBER_C = 1.345


def regression(
    n: int, d: int, *, condition: float = 1.0, outliers: float = 0.1, seed: int = 0
) -> tuple[np.ndarray, np.ndarray]:
    """Gaussian rows whose singular values fall evenly in the logarithm, unit noise, and a share
    of targets with noise a hundred times as large. The columns are mixed, so that scaling them
    does not lower the condition number."""
    rng = np.random.default_rng(seed)
    A = rng.standard_normal((n, d))
    if condition > 1:
        rotation = np.linalg.qr(rng.standard_normal((d, d)))[0]
        A = A @ (np.geomspace(1, 1 / condition, d)[:, None] * rotation)
    b = A @ rng.standard_normal(d) + rng.standard_normal(n)
    bad = rng.random(n) < outliers
    b[bad] += 100 * rng.standard_normal(bad.sum())
    return A, b


@functools.partial(jax.jit, static_argnames=("shape", "condition"))
def regression_on_device(
    shape: tuple[int, ...], condition: float = 1.0
) -> tuple[jax.Array, jax.Array]:
    """`regression` in float32, with any leading batch axes."""
    keys, d = jax.random.split(jax.random.key(1), 4), shape[-1]
    A = jax.random.normal(keys[0], shape, jnp.float32)
    if condition > 1:
        rotation = np.linalg.qr(np.random.default_rng(0).standard_normal((d, d)))[0]
        mixing = np.geomspace(1, 1 / condition, d)[:, None] * rotation
        A = jnp.matmul(A, mixing.astype(np.float32), precision="highest")
    x = jax.random.normal(keys[1], (*shape[:-2], 1, d), jnp.float32)
    noise = jax.random.normal(keys[2], shape[:-1], jnp.float32)
    bad = jax.random.uniform(keys[3], shape[:-1], jnp.float32) < 0.1
    return A, (A * x).sum(-1) + jnp.where(bad, 100 * noise, noise)


def huber_cost(r: np.ndarray) -> float:
    psi = np.clip(r, -HUBER_C, HUBER_C)
    return float(psi @ (r - psi / 2))


def check_cost(r: np.ndarray, tau: float) -> float:
    return float(r @ (tau - (r < 0)))


def excess(cost: Callable[[np.ndarray], float], optimum: np.ndarray) -> Callable[..., float]:
    """How far an answer's cost lies above that of `optimum`, as a share of it."""
    least = cost(optimum)
    return lambda answer: max(cost(np.asarray(answer, float)) / least - 1, 0)
