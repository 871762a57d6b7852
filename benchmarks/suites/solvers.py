"""Least squares, quantile regression and MM-estimates, in float64."""

import shutil

import jax
import jax.numpy as jnp
import numpy as np
import scipy.linalg

import sketchjax as sj
from benchmarks import peers
from benchmarks.harness import Comparison
from benchmarks.problems import check_cost, excess, regression
from sketchjax.losses import L2, Huber, Quantile, Tukey

KEY = jax.random.key(0)
LMROB = """
y <- data[, 1]; x <- data[, -1]; library(robustbase); set.seed(1)
seconds <- system.time(fit <- lmrob(y ~ x, cov = "none"))[["elapsed"]]
cat(format(c(seconds, coef(fit)[-1]), digits = 17))
"""


def least_squares():
    """The error is the distance of the fitted values from those of QR, over their size."""
    for n, d, condition, target in [
        (10**6, 64, 1e6, 10),
        (10**5, 1000, 1e6, 3),
        (500_000, 100, 1e10, 2.5),
    ]:
        A, b = regression(n, d, condition=condition, outliers=0)
        data = jnp.asarray(A), jnp.asarray(b)
        fitted = A @ scipy.linalg.solve_triangular(*scipy.linalg.qr_multiply(A, b)[::-1])
        yield Comparison(
            f"lstsq {n:,}×{d}, condition {condition:.0e}",
            lambda data=data: sj.lstsq(KEY, *data).coef,
            {"NumPy": lambda A=A, b=b: np.linalg.lstsq(A, b, rcond=1e-15)[0]},
            lambda x, A=A, fitted=fitted: np.linalg.norm(A @ x - fitted) / np.linalg.norm(fitted),
            1e-15 * condition,
            {"NumPy": target},
        )


def quantile():
    """The error is the excess cost."""
    from pinball import QuantileRegressor
    from pyqreg import QuantReg

    A, b = regression(10**6, 20)
    A[:, 0] = 1
    data = jnp.asarray(A), jnp.asarray(b)
    for tau in (0.5, 0.9):
        model = QuantileRegressor(tau=tau, method="pfn", fit_intercept=False)
        rivals = {
            "pinball-qr": lambda model=model: model.fit(A, b).coef_,
            "pyqreg2": lambda tau=tau: QuantReg(b, A).fit(tau).params,
        }
        yield Comparison(
            f"quantile {tau}, 10⁶×20",
            lambda tau=tau: sj.regress(KEY, *data, Quantile(tau)).coef,
            rivals,
            excess(lambda x, tau=tau: check_cost(b - A @ x, tau), rivals["pyqreg2"]()),
            1e-12,
            dict.fromkeys(rivals, 4),
        )


def tukey():
    """The error is the largest difference from lmrob's slopes. It needs R with robustbase."""
    if shutil.which("Rscript"):
        A, b = regression(200_000, 20)
        data, reference = (jnp.asarray(A), jnp.asarray(b)), peers.in_r(LMROB, A, b)
        yield Comparison(
            "Tukey MM 200,000×20",
            lambda: sj.regress(KEY, *data, Tukey(4.685061), intercept=True).coef,
            {"R lmrob": lambda: peers.in_r(LMROB, A, b)},
            lambda x: np.abs(x - reference.answer).max(),
            1e-5,
            {"R lmrob": 10},
        )


def growth():
    """Ten times the rows. The ratio is the time for 10⁶ rows over that for 10⁷, ideally 0.1."""
    large = tuple(map(jnp.asarray, regression(10**7, 20)))
    small = tuple(array[: 10**6] for array in large)
    for loss in (L2(), Huber(), Quantile(0.9), Tukey()):
        yield Comparison(
            f"{loss!r}, 10⁷×20",
            lambda loss=loss: sj.regress(KEY, *large, loss, intercept=True),
            {"itself at 10⁶×20": lambda loss=loss: sj.regress(KEY, *small, loss, intercept=True)},
            lambda fit: float(not fit.converged),
            0,
        )


CASES = [least_squares, quantile, tukey, growth]
