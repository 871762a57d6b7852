"""What a GPU would run, checked on any machine."""

import re

import jax
import jax.numpy as jnp
import optax
import pytest
from jax.experimental.sparse import BCOO

import sketchjax as sj
from sketchjax.core import tuning
from sketchjax.losses import L1, Huber, Lp, Quantile, Tukey

KEY = jax.random.key(0)
N, D = 60_000, 24


def with_errors(A, loss, **options):
    fit = sj.regress(KEY, A[:, 1:], A[:, 0], loss, intercept=True, **options)
    return sj.summarize(fit, A[:, 1:], A[:, 0]).stderr.sum() + fit.predict(A[:, 1:])


def sparse_fit(A):
    indices = jnp.stack([jnp.arange(N), jnp.arange(N) % D], axis=1).astype(jnp.int32)
    return sj.regress(KEY, BCOO((A[:, 1], indices), shape=A.shape), A[:, 0]).coef


def there_and_back(family):
    return lambda A: family(KEY, 64, N).T @ (family(KEY, 64, N) @ A)


CALLS = {
    **{
        family.__name__: there_and_back(family)
        for family in (sj.CountSketch, sj.SparseSign, sj.Gaussian, sj.SRHT, sj.Stable, sj.MSketch)
    },
    "uniform_sample": there_and_back(sj.uniform_sample),
    "leverage_sample": lambda A: sj.leverage_sample(KEY, 64, A) @ A,
    "lewis_sample": lambda A: sj.lewis_sample(KEY, 64, A) @ A,
    "sensitivity_sample": lambda A: sj.sensitivity_sample(KEY, 64, A, A[:, 0], Tukey()) @ A,
    "residual_sample": lambda A: sj.residual_sample(KEY, 64, A, A[:2].T, L1()) @ A,
    "scores": lambda A: sj.leverage_scores(KEY, A) + sj.lewis_weights(KEY, A),
    "fwht": lambda A: sj.fwht(A[:4096], 0),
    "trees": lambda A: sj.tree_unsketch(KEY, sj.tree_sketch(KEY, [A], 64), [A])[0],
    "Huber": lambda A: with_errors(A, Huber(), ridge=1.0),
    "Quantile": lambda A: with_errors(A, Quantile(0.3)),
    "Tukey": lambda A: with_errors(A, Tukey()),
    "Lp by optax": lambda A: sj.regress(KEY, A, A[:, 0], Lp(1.5), solver=optax.lbfgs()).coef,
    "one pass": lambda A: sj.regress(KEY, A, A[:, 0], refine=False).coef,
    "wide lstsq": lambda A: sj.lstsq(KEY, A[:9], A[:9, :2]).coef,
    "sparse": sparse_fit,
    "svd": lambda A: sum(sj.svd(KEY, A, 2, passes=passes).Vt for passes in (None, 1, 2)),
    "weak_coreset": lambda A: sj.weak_coreset(KEY, A, 1),
    "robust_subspace": lambda A: sj.robust_subspace(KEY, A, 2).basis,
    "robust_low_rank": lambda A: sj.robust_low_rank(KEY, A[:200], 2).objective,
    "select_columns": lambda A: sj.select_columns(KEY, A[:200], 2).coef,
}


@pytest.fixture(scope="module")
def gpu_block_sizes():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tuning, "on_cpu", lambda: False)
        jax.clear_caches()
        yield
    jax.clear_caches()


@pytest.mark.parametrize("name", CALLS)
def test_no_host_callback_and_no_tf32(name, gpu_block_sizes, x64_off):
    both = jax.jit(jax.value_and_grad(lambda A: CALLS[name](A).sum()))
    lowered = both.trace(jax.ShapeDtypeStruct((N, D), "float32")).lower(
        lowering_platforms=("cuda",)
    )
    program = lowered.as_text()
    assert "callback" not in program
    products = re.findall(r"stablehlo\.(?:dot_general|dot|convolution)\b.*", program)
    assert [line for line in products if "f32>" in line and "HIGHEST" not in line] == []
