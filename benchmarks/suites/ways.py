"""Each call through each way in, beside its own eager call, whose peers the other suites time.

The error is 1 if a result is not finite. A batch holds four problems, and so has four eager calls
as its peer. The sparse matrix has the same entries, of which 5% are not zero.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse

import sketchjax as sj
from benchmarks.harness import Comparison
from sketchjax.estimators import RobustPCA, RobustRegressor, SketchedSVD
from sketchjax.losses import L2, Huber, Quantile, Tukey

KEY = jax.random.key(0)
RANK = 4


def _not_finite(result):
    return float(not np.isfinite(result).all())


def _ways(name, call, A, b, *, differentiable=True, **others):
    data, sparse = (jnp.asarray(A), jnp.asarray(b)), scipy.sparse.csr_array(A)
    batch = [jnp.stack([jnp.roll(array, shift, 0) for shift in range(4)]) for array in data]
    eager = {"eager": functools.partial(call, A, b)}
    ways = {
        "jitted": functools.partial(jax.jit(call), *data),
        "sparse": functools.partial(call, sparse, b),
        **others,
    }
    if differentiable:
        gradient = jax.jit(jax.grad(lambda A, b: (call(A, b) ** 2).sum()))
        ways["gradient in A"] = functools.partial(gradient, *data)
    for way, ours in ways.items():
        yield Comparison(f"{name}, {way}", ours, eager, _not_finite, 0)
    vmapped = functools.partial(jax.jit(jax.vmap(call)), *batch)
    four = {"four eager calls": lambda: [np.asarray(call(A, b)) for _ in range(4)]}
    yield Comparison(f"{name}, vmapped", vmapped, four, _not_finite, 0)


def _tall():
    rng = np.random.default_rng(11)
    A = rng.standard_t(3, (190_001, 27)) * (rng.random((190_001, 27)) < 0.05)
    return A, A.sum(1) + rng.standard_t(2, len(A))


def regressions():
    A, b = _tall()
    blocks = list(zip(np.array_split(A, 7), np.array_split(b, 7), strict=True))
    for loss in L2(), Huber(), Quantile(0.8), Tukey():
        yield from _ways(
            f"{loss!r}, 190,001×27",
            lambda A, b, loss=loss: sj.regress(KEY, A, b, loss, intercept=True).coef,
            A,
            b,
            estimator=lambda loss=loss: RobustRegressor(loss).fit(A, b).coef_,
            streamed=lambda loss=loss: sj.stream.regress(KEY, blocks, loss, intercept=True).coef,
        )


def sketches():
    A, b = _tall()
    for family in sj.CountSketch, sj.SRHT:
        sketch = family(KEY, 700, len(b))
        yield from _ways(f"{family.__name__}, 190,001×27", lambda A, _, S=sketch: S @ A, A, b)
    scores = lambda A, _: sj.leverage_scores(KEY, A)  # noqa: E731
    yield from _ways("leverage_scores, 190,001×27", scores, A, b, differentiable=False)


def low_rank():
    rng = np.random.default_rng(12)
    left, right = rng.standard_normal((3001, RANK)), rng.standard_normal((RANK, 170))
    A = (left * (rng.random(left.shape) < 0.1)) @ (right * (rng.random(right.shape) < 0.1))
    A += rng.standard_t(2, A.shape) * (rng.random(A.shape) < 0.01)
    unused, blocks = np.zeros(len(A)), np.array_split(A, 7)
    yield from _ways(
        "svd, 3,001×170",
        lambda A, _: sj.svd(KEY, A, RANK).s,
        A,
        unused,
        estimator=lambda: SketchedSVD(RANK).fit(A).singular_values_,
        streamed=lambda: sj.stream.svd(KEY, blocks, RANK).s,
    )
    for call, corruption in (sj.robust_subspace, "rows"), (sj.robust_low_rank, "entries"):
        model = RobustPCA(RANK, corruption=corruption, center=False)
        yield from _ways(
            f"{call.__name__}, 3,001×170",
            lambda A, _, call=call: call(KEY, A, RANK).objective,
            A,
            unused,
            estimator=lambda model=model: model.fit(A).components_,
        )
    columns = lambda A, _: sj.select_columns(KEY, A, RANK).coef  # noqa: E731
    yield from _ways("select_columns, 3,001×170", columns, A, unused, differentiable=False)


CASES = [regressions, sketches, low_rank]
