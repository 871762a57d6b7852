"""Every way in, on NumPy float64 data of sizes and kinds that nothing was tuned on."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse

import sketchjax as sj
from benchmarks import peers
from benchmarks.harness import Comparison
from benchmarks.problems import check_cost, excess, huber_cost, regression
from sketchjax.estimators import RobustRegressor, SketchedSVD
from sketchjax.losses import Quantile

KEY = jax.random.key(0)


def data_sets():
    rng = np.random.default_rng(7)
    yield "100×3", *regression(100, 3)
    A = rng.standard_t(2, (7001, 13))
    yield "7,001×13, heavy tails", A, A.sum(1) + rng.standard_cauchy(len(A))
    yield "61,000×130, condition 10⁵", *regression(61_000, 130, condition=1e5)
    A, b = regression(230_007, 7)
    levels = np.minimum(rng.geometric(0.3, len(b)), 31)
    A = np.column_stack([A, levels[:, None] == np.unique(levels)[1:]])
    yield f"230,007×{A.shape[1]}, rare dummies", A, b + levels


def _huber_error(A, b):
    """The excess cost of the slopes and intercept, at the converged scale."""
    best = sj.regress(KEY, A, b, intercept=True, tol=1e-13)
    scale = float(best.scale)
    return excess(lambda x: huber_cost((b - A @ x[:-1] - x[-1]) / scale), _joined(best))


def _joined(fit):
    if hasattr(fit, "coef_"):
        return np.append(fit.coef_, fit.intercept_)
    return np.append(fit.coef, fit.intercept)


def _huber_cases(name, A, b):
    from sklearn.linear_model import HuberRegressor

    error, model = _huber_error(A, b), HuberRegressor(epsilon=1.345, alpha=0, max_iter=1000)
    rival = {"scikit-learn": lambda: _joined(model.fit(A, b))}
    jitted = jax.jit(lambda A, b: sj.regress(KEY, A, b, intercept=True))
    on_device = jnp.asarray(A), jnp.asarray(b)
    blocks = [(A[i : i + 50_000], b[i : i + 50_000]) for i in range(0, len(b), 50_000)]
    ways = {
        "eager": lambda: sj.regress(KEY, A, b, intercept=True),
        "jitted": lambda: jitted(*on_device),
        "estimator": lambda: RobustRegressor().fit(A, b),
    }
    # A shorter stream is solved in memory after one pass.
    if len(blocks) > 2:
        ways["streamed"] = lambda: sj.stream.regress(KEY, blocks, intercept=True)
    for way, fit in ways.items():
        yield Comparison(
            f"Huber, {way}, {name}", lambda fit=fit: _joined(fit()), rival, error, 1e-9
        )


def huber():
    for data in data_sets():
        yield from _huber_cases(*data)


def least_squares():
    for name, A, b in data_sets():
        yield Comparison(
            f"lstsq, eager, {name}",
            lambda A=A, b=b: sj.lstsq(KEY, A, b).coef,
            {"NumPy": lambda A=A, b=b: np.linalg.lstsq(A, b)[0]},
            excess(lambda x, A=A, b=b: np.sum((b - A @ x) ** 2), np.linalg.lstsq(A, b)[0]),
            1e-12,
        )


def quantile():
    from pyqreg import QuantReg

    # The peer fails on the last set, whose rare dummies its subsample misses.
    for name, A, b in itertools.islice(data_sets(), 3):
        A = np.column_stack([A, np.ones(len(b))])

        def rival(A=A, b=b):
            return QuantReg(b, A).fit(0.8).params

        yield Comparison(
            f"quantile 0.8, eager, {name}",
            lambda A=A, b=b: sj.regress(KEY, A, b, Quantile(0.8)).coef,
            {"pyqreg2": rival},
            excess(lambda x, A=A, b=b: check_cost(b - A @ x, 0.8), rival()),
            1e-12,
        )


def standard_errors():
    """The error is the largest relative difference from statsmodels."""
    import statsmodels.api as sm

    for name, A, b in data_sets():

        def rival(A=A, b=b):
            return sm.OLS(b, A).fit(cov_type="HC1").bse

        expected = rival()
        yield Comparison(
            f"lstsq and sandwich errors, {name}",
            lambda A=A, b=b: sj.summarize(sj.lstsq(KEY, A, b), A, b).stderr,
            {"statsmodels": rival},
            lambda found, expected=expected: np.abs(found / expected - 1).max(),
            1e-6,
        )


def sparse():
    from sklearn.linear_model import HuberRegressor

    rng = np.random.default_rng(8)
    for n, d, density in [(3001, 40, 0.1), (90_000, 1200, 0.004)]:
        A = scipy.sparse.random_array((n, d), density=density, format="csr", rng=rng)
        b = A @ rng.standard_normal(d) + rng.standard_t(2, n)
        model = HuberRegressor(epsilon=1.345, alpha=0, max_iter=1000)
        yield Comparison(
            f"Huber, sparse, {n:,}×{d:,} at {density:.1%}",
            lambda A=A, b=b: _joined(sj.regress(KEY, A, b, intercept=True)),
            {"scikit-learn": lambda A=A, b=b, model=model: _joined(model.fit(A, b))},
            _huber_error(A, b),
            1e-9,
        )


def differentiated():
    """The gradient in A. The error is relative to a long unrolled IRLS."""
    for n, d in [(100, 3), (7001, 13), (120_000, 33)]:
        A, b = map(jnp.asarray, regression(n, d))
        ours = jax.jit(jax.grad(lambda A, b: sj.regress(KEY, A, b, scale=1.0).coef.sum()))
        unrolled = jax.jit(jax.grad(lambda *data: peers.jax_irls(*data).sum()), static_argnums=2)
        expected = unrolled(A, b, 40)
        yield Comparison(
            f"Huber, gradient in A, {n:,}×{d}",
            lambda A=A, b=b, ours=ours: ours(A, b),
            {"15 unrolled IRLS steps": lambda A=A, b=b, unrolled=unrolled: unrolled(A, b, 15)},
            lambda g, expected=expected: jnp.linalg.norm(g - expected) / jnp.linalg.norm(expected),
            1e-6,
        )


def svd():
    """The error is the excess of the Frobenius error."""
    from sklearn.decomposition import TruncatedSVD
    from sklearn.utils.extmath import randomized_svd

    rng = np.random.default_rng(9)
    for n, d, rank in [(200, 10, 2), (5003, 110, 7), (41_000, 700, 12)]:
        A = rng.standard_t(3, (n, d)) / np.arange(1, d + 1) ** 0.7
        best = np.linalg.eigh(A.T @ A)[1][:, -rank:].T
        error = excess(lambda Vt, A=A: np.linalg.norm(A - A @ Vt.T @ Vt), best)
        ways = {
            "eager": (
                lambda A=A, k=rank: sj.svd(KEY, A, k).Vt,
                {"randomized_svd": lambda A=A, k=rank: randomized_svd(A, k, random_state=0)[2]},
            ),
            "estimator": (
                lambda A=A, k=rank: SketchedSVD(k).fit(A).components_,
                {"TruncatedSVD": lambda A=A, k=rank: TruncatedSVD(k).fit(A).components_},
            ),
        }
        for way, (ours, rival) in ways.items():
            yield Comparison(f"SVD, {way}, {n:,}×{d}, rank {rank}", ours, rival, error, 1e-3)


CASES = [huber, least_squares, quantile, standard_errors, sparse, differentiated, svd]
