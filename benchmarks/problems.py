"""Synthetic regressions, and the costs that score their answers."""

from collections.abc import Callable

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


def huber_cost(r: np.ndarray) -> float:
    psi = np.clip(r, -HUBER_C, HUBER_C)
    return float(psi @ (r - psi / 2))


def check_cost(r: np.ndarray, tau: float) -> float:
    return float(r @ (tau - (r < 0)))


def excess(cost: Callable[[np.ndarray], float], optimum: np.ndarray) -> Callable[..., float]:
    """How far an answer's cost lies above that of `optimum`, as a share of it."""
    least = cost(optimum)
    return lambda answer: max(cost(np.asarray(answer, float)) / least - 1, 0)
