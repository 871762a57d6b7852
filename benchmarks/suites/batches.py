"""Many problems at once, in float32. The error is the largest excess cost of any problem."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

import sketchjax as sj
from benchmarks import peers
from benchmarks.harness import Comparison
from benchmarks.problems import regression_on_device
from sketchjax.losses import Huber

KEY = jax.random.key(0)
TOLERANCE = 1e-6


def worst_excess(A, b, best, scale=1.0):
    @jax.jit
    def costs(x, A, b):
        residual = b - (A.astype(float) * x[..., None, :]).sum(-1)
        return Huber()(residual / jnp.asarray(scale)[..., None]).sum(-1)

    least = costs(best, A, b)
    return lambda x: max(float((costs(jnp.asarray(x), A, b) / least).max()) - 1, 0)


def against_irls(count, n, d, target):
    A, b = regression_on_device((count, n, d))
    irls = functools.partial(jax.jit(jax.vmap(peers.jax_irls, (0, 0, None))), A, b)
    error = worst_excess(A, b, irls(40))
    stopped = peers.fewest_steps(irls, error, TOLERANCE, first=4)
    fit = jax.jit(
        jax.vmap(lambda A, b, tol: sj.regress(KEY, A, b, scale=1.0, tol=tol).coef, (0, 0, None))
    )
    for name, tol in [("tol=5e-4", 5e-4), ("default tol", None)]:
        yield Comparison(
            f"{count:,} Huber fits of {n}×{d}, fixed scale, {name}",
            functools.partial(fit, A, b, tol),
            {"vmapped IRLS": stopped},
            error,
            TOLERANCE,
            {"vmapped IRLS": target} if tol else {},
        )


def small():
    yield from against_irls(10_000, 256, 8, 4)


def middling():
    yield from against_irls(500, 8192, 16, 4)


def estimated_scale():
    from sklearn.linear_model import HuberRegressor

    A, b = regression_on_device((10_000, 256, 8))
    fit = jax.jit(jax.vmap(lambda A, b: sj.regress(KEY, A, b)))
    best = fit(A.astype(float), b.astype(float))
    model, pairs = (
        HuberRegressor(epsilon=1.345, alpha=0, fit_intercept=False),
        zip(*map(np.asarray, (A, b)), strict=True),
    )
    pairs = list(pairs)
    yield Comparison(
        "10,000 Huber fits of 256×8, estimated scale",
        lambda: fit(A, b).coef,
        {"scikit-learn loop": lambda: np.array([model.fit(*pair).coef_ for pair in pairs])},
        worst_excess(A, b, best.coef, best.scale),
        TOLERANCE,
        {"scikit-learn loop": 50},
    )


def shared_design():
    """float64. The error is the share of fits that failed; the inputs take 540 MB more."""
    rng = np.random.default_rng(0)
    A, b = rng.standard_normal((300, 20)), rng.standard_t(3, (300, 200_000))
    present = rng.random(b.shape, np.float32) < 0.9
    b[~present] = np.nan

    def fit_with_errors():
        return sj.summarize(sj.regress(KEY, A, b, weights=present), A, b, weights=present)

    yield Comparison(
        "300×20 design, 200,000 targets with gaps, with errors",
        fit_with_errors,
        {},
        lambda summary: 1 - np.mean(summary.fit.converged & np.isfinite(summary.stderr)),
        0,
    )


CASES = [small, middling, estimated_scale, shared_design]
