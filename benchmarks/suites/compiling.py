"""First calls. Each side is timed in a process of its own, which has compiled nothing like it."""

import functools
import subprocess
import sys
import time

import jax
import jax.numpy as jnp
import numpy as np

import sketchjax as sj
from benchmarks.harness import Comparison, TimedElsewhere
from benchmarks.problems import HUBER_C, regression
from sketchjax.losses import Huber, Quantile, Tukey

SHAPES = {"300×5": (300, 5), "10⁶×50": (10**6, 50)}
#: Each loss, and how many times as long as IRLS it is meant to compile for at most.
LOSSES = {"Huber": (Huber(), 4), "Quantile": (Quantile(0.8), 7), "Tukey": (Tukey(), 11)}


def _irls(key, A, b):
    """Huber's fit with an intercept and an estimated scale, as a user would write it."""
    A = jnp.column_stack([A, jnp.ones(len(A))])

    def step(_, x):
        size = jnp.abs(b - A @ x)
        weighted = A / jnp.maximum(size * 0.6745 / (HUBER_C * jnp.median(size)), 1)[:, None]
        return jnp.linalg.solve(weighted.T @ A, b @ weighted)

    return jax.lax.fori_loop(0, 20, step, jnp.linalg.solve(A.T @ A, b @ A))


def _compile(side, shape):
    """The seconds of tracing, lowering and XLA together."""
    fit = _irls
    if side in LOSSES:
        fit = functools.partial(sj.regress, loss=LOSSES[side][0], intercept=True)
    A, b = (jax.ShapeDtypeStruct(size, np.float32) for size in (SHAPES[shape], SHAPES[shape][:1]))
    key = jax.random.key(0)
    start = time.perf_counter()
    jax.jit(fit).lower(key, A, b).compile()
    return time.perf_counter() - start, 0.0


def _first_fit(side, shape):
    """The seconds of an eager call on float64 NumPy data, and its first coefficient."""
    from sklearn.linear_model import HuberRegressor

    (A, b), key = regression(*SHAPES[shape]), jax.random.key(0)
    start = time.perf_counter()
    if side == "sketchjax":
        coef = sj.regress(key, A, b, intercept=True).coef
    else:
        coef = HuberRegressor(epsilon=HUBER_C, alpha=0).fit(A, b).coef_
    return time.perf_counter() - start, float(coef[0])


def _in_a_new_process(task, side, shape):
    command = [sys.executable, "-m", __name__, task.__name__, side, shape]
    seconds, answer = subprocess.run(command, capture_output=True, check=True).stdout.split()
    return TimedElsewhere(float(answer), float(seconds))


def jitted():
    """Nothing runs, so there is no error."""
    for shape in SHAPES:
        irls = functools.partial(_in_a_new_process, _compile, "IRLS", shape)
        for name, (_, most) in LOSSES.items():
            yield Comparison(
                f"compile {name}, {shape}",
                functools.partial(_in_a_new_process, _compile, name, shape),
                {"jitted IRLS": irls},
                abs,
                0,
                {"jitted IRLS": round(1 / most, 3)},
            )


def eager():
    """The error is the difference from scikit-learn's first coefficient."""
    ours, peer = (
        functools.partial(_in_a_new_process, _first_fit, side, "10⁶×50")
        for side in ("sketchjax", "scikit-learn")
    )
    reference = peer().answer
    yield Comparison(
        "first eager Huber call, NumPy 10⁶×50",
        ours,
        {"scikit-learn": peer},
        lambda coef: abs(coef - reference),
        1e-3,
        {"scikit-learn": 1.5},
    )


CASES = [jitted, eager]

if __name__ == "__main__":
    # The first program of a process also starts the compiler.
    jax.jit(jnp.negative)(1.0)
    print(*globals()[sys.argv[1]](*sys.argv[2:]))
