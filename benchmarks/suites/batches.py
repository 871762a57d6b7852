"""Many robust fits at once, in float32. The error is the largest excess cost of any problem."""

import functools
import importlib.util

import jax
import jax.numpy as jnp
import numpy as np

import sketchjax as sj
from benchmarks import peers
from benchmarks.harness import Comparison
from benchmarks.problems import regression_on_device
from sketchjax.losses import Huber, Tukey

KEY = jax.random.key(0)
TOLERANCE = 1e-6
# The tolerance at which sketchjax is as accurate as that.
LIKE_TOL = 2e-4


def excess_costs(A, b, best, scale=1.0):
    @jax.jit
    def costs(x, A, b):
        residual = b - (A.astype(float) * x[..., None, :]).sum(-1)
        return Huber()(residual / jnp.asarray(scale)[..., None]).sum(-1)

    least = costs(best, A, b)
    return lambda x: costs(jnp.asarray(x), A, b) / least - 1


def worst_excess(A, b, best, scale=1.0):
    excess = excess_costs(A, b, best, scale)
    return lambda x: max(float(excess(x).max()), 0)


def against_irls(count, n, d, target, estimated_target=None):
    """With an estimated scale, each side is scored on the problem that it solves."""
    A, b = regression_on_device((count, n, d))
    irls = functools.partial(jax.jit(jax.vmap(peers.jax_irls, (0, 0, None))), A, b)
    fixed = worst_excess(A, b, irls(200 if n < 100 else 40))
    stopped = peers.fewest_steps(irls, fixed, TOLERANCE, first=4)
    rivals = {"vmapped IRLS": stopped}
    if importlib.util.find_spec("numba") and jax.default_backend() == "cpu":
        rivals["Numba loop"] = functools.partial(peers.numba_newton(), *map(np.asarray, (A, b)))
    fit = jax.jit(lambda A, b, scale, tol: sj.regress(KEY, A, b, scale=scale, tol=tol))
    name = f"{count:,} Huber fits of {n}×{d}"
    yield Comparison(
        f"{name}, fixed scale, tol={LIKE_TOL}",
        lambda: fit(A, b, 1.0, LIKE_TOL).coef,
        rivals,
        fixed,
        TOLERANCE,
        {"vmapped IRLS": target},
    )
    yield Comparison(
        f"{name}, fixed scale, default tol",
        lambda: fit(A, b, 1.0, None).coef,
        {"vmapped IRLS": stopped},
        fixed,
        TOLERANCE,
    )

    def error(answer):
        if not isinstance(answer, sj.Fit):
            return fixed(answer)
        best = fit(A, b, answer.scale, None)
        return worst_excess(A, b, best.coef, answer.scale)(answer.coef)

    yield Comparison(
        f"{name}, estimated scale",
        lambda: fit(A, b, None, None),
        {"vmapped IRLS, fixed scale": stopped},
        error,
        TOLERANCE,
        {"vmapped IRLS, fixed scale": estimated_target},
    )


def small():
    yield from against_irls(10_000, 256, 8, 10, 5)


def tiny():
    yield from against_irls(100_000, 32, 3, 10, 5)


def middling():
    yield from against_irls(500, 8192, 16, 4)


def patches():
    """A quadratic surface for the 7×7 window around every other pixel of a photograph.

    IRLS gets the mean of our scales, and the steps that bring 99% of the windows to the tolerance.
    The error is the share of windows that are not there, or for sketchjax have not converged.
    """
    from sklearn.datasets import load_sample_image

    image = load_sample_image("china.jpg").mean(2, dtype=np.float32)
    b = np.lib.stride_tricks.sliding_window_view(image, (7, 7))[::2, ::2].reshape(-1, 49)
    x, y = np.mgrid[-1:1:7j, -1:1:7j].reshape(2, -1)
    A = jnp.asarray(np.column_stack([x**0, x, y, x * x, x * y, y * y]), np.float32)
    fit, targets = jax.jit(lambda A, b: sj.regress(KEY, A, b)), jnp.asarray(b.T)
    b = jnp.asarray(b) / fit(A, targets).scale.mean()
    irls = functools.partial(jax.jit(jax.vmap(peers.jax_irls, (None, 0, None))), A, b)
    excess = excess_costs(A, b, irls(100))

    def error(answer):
        return np.mean(~answer.converged if isinstance(answer, sj.Fit) else excess(answer) > 1e-4)

    yield Comparison(
        f"{len(b):,} image patches of 49×6, estimated scale",
        lambda: fit(A, targets),
        {"vmapped IRLS, fixed scale": peers.fewest_steps(irls, error, 0.01, first=4)},
        error,
        0.01,
        {"vmapped IRLS, fixed scale": 5},
    )


def tukey():
    """A fifth of the rows are outliers in A and b. The error is the share of fits misled.

    In about 2% of the problems the outliers are so tight that they do have the least S-scale.
    """
    A, b = map(np.array, regression_on_device((1000, 256, 8)))
    clean = sj.regress(KEY, A, b).coef
    A[:, :50] = 0.3 * A[:, :50] + 5
    b[:, :50] = 40
    A, b, fit = jnp.asarray(A), jnp.asarray(b), jax.jit(lambda A, b: sj.regress(KEY, A, b, Tukey()))
    yield Comparison(
        "1,000 Tukey fits of 256×8",
        lambda: fit(A, b).coef,
        {},
        lambda x: np.mean(np.abs(x - clean).max(1) > 0.5),
        0.03,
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


CASES = [small, tiny, middling, patches, tukey, shared_design]
