"""Huber regression, in float64 with 10% gross outliers. The error is the excess cost."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse

import sketchjax as sj
from benchmarks import peers
from benchmarks.harness import Comparison
from benchmarks.problems import excess, huber_cost, regression

KEY = jax.random.key(0)
N, D = 1_000_003, 50
TOLERANCE = 1e-9


def _fixed_scale(label, condition, peer_name, peer, target):
    A, b = regression(N, D, condition=condition)
    data = jnp.asarray(A), jnp.asarray(b)
    error = excess(lambda x: huber_cost(b - A @ x), peers.numpy_irls(A, b, 9))
    # The peer is told how many steps reach the tolerance, and takes no more.
    stopped = peers.fewest_steps(functools.partial(peer, A, b), error, TOLERANCE, first=3)
    for name, tol in [("tol=1e-4", 1e-4), ("default tol", None)]:
        yield Comparison(
            f"Huber 10⁶×50, fixed scale, {label}, {name}",
            lambda tol=tol: sj.regress(KEY, *data, scale=1.0, tol=tol).coef,
            {peer_name: stopped},
            error,
            TOLERANCE,
            {peer_name: target} if tol else {},
        )


def ill_conditioned():
    yield from _fixed_scale("condition 10³", 1e3, "NumPy IRLS", peers.numpy_irls, 8)


def well_conditioned():
    yield from _fixed_scale("condition 1", 1, "SciPy L-BFGS-B", peers.scipy_lbfgs, 2.5)


def _scaled_error(A, b):
    """The excess cost at the converged scale. scikit-learn's own scale differs a little."""
    best = sj.regress(KEY, A, b, tol=1e-13)
    return excess(lambda x: huber_cost((b - A @ x) / float(best.scale)), np.asarray(best.coef))


def _scikit_learn(A, b):
    from sklearn.linear_model import HuberRegressor

    return lambda: HuberRegressor(epsilon=1.345, alpha=0, fit_intercept=False).fit(A, b).coef_


def default_call():
    import statsmodels.api as sm

    A, b = regression(N, D)
    data, error = (jnp.asarray(A), jnp.asarray(b)), _scaled_error(A, b)
    yield Comparison(
        "Huber 10⁶×50, default call",
        lambda: sj.regress(KEY, *data).coef,
        {"scikit-learn": _scikit_learn(A, b), "statsmodels": lambda: sm.RLM(b, A).fit().params},
        error,
        TOLERANCE,
        {"scikit-learn": 8, "statsmodels": 100},
    )


def gradient():
    A, b = map(jnp.asarray, regression(N, D))
    for label, scale in [("fixed", 1.0), ("estimated", None)]:

        def total(b, A, scale=scale):
            return sj.regress(KEY, A, b, scale=scale).coef.sum()

        alone, both = jax.jit(total), jax.jit(jax.value_and_grad(total))
        yield Comparison(
            f"Huber 10⁶×50, value and gradient in b, {label} scale",
            lambda both=both: both(b, A)[0],
            {"the fit alone": lambda alone=alone: alone(b, A)},
            lambda value, alone=alone: abs(value / alone(b, A) - 1),
            TOLERANCE,
            {"the fit alone": 0.5},
        )


def from_numpy():
    from sklearn.linear_model import HuberRegressor

    A, b = regression(N, D, seed=1)

    def ours():
        with jax.enable_x64(False):
            return sj.regress(KEY, A, b, intercept=True).coef

    yield Comparison(
        "Huber 10⁶×50, NumPy in, x64 off, intercept",
        ours,
        {"scikit-learn": lambda: HuberRegressor(epsilon=1.345, alpha=0).fit(A, b).coef_},
        _scaled_error(A, b),
        1e-6,
        {"scikit-learn": 5},
    )


def sparse():
    rng = np.random.default_rng(0)
    A = scipy.sparse.random_array(
        (10**6, 500), density=0.01, format="csr", rng=rng, data_sampler=rng.standard_normal
    )
    b = A @ rng.standard_normal(500) + regression(10**6, 0)[1]
    yield Comparison(
        "Huber, sparse 10⁶×500 at 1%",
        lambda: sj.regress(KEY, A, b).coef,
        {"scikit-learn": _scikit_learn(A, b)},
        _scaled_error(A, b),
        TOLERANCE,
        {"scikit-learn": 5},
    )


CASES = [ill_conditioned, well_conditioned, default_call, gradient, from_numpy, sparse]
