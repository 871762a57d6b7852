"""Every public call as users run it: in float32, with x64 off and XLA's optimisations on.

They also run under JAX's strictest settings, and on buffers that are overwritten at once.
"""

import equinox
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
from jax.extend.backend import get_backend

import sketchjax as sj
from sketchjax.core import programs
from sketchjax.core.transfer import aligned_empty
from sketchjax.estimators import RobustPCA, RobustRegressor, SketchedSVD
from tests import public_calls
from tests.public_calls import BEST, CALLS, DATA, KEY, SINGULAR, A, B, close, strictest_settings

pytestmark = [pytest.mark.usefixtures("x64_off"), pytest.mark.optimised]
each_call = pytest.mark.parametrize("name", CALLS)


def program_names():
    return [program.hlo_modules()[0].name for program in get_backend().live_executables()]


@each_call
def test_an_eager_call_is_right_and_its_programs_can_be_released(name):
    run, data, check = CALLS[name]
    buffer = aligned_empty(data.shape, data.dtype)
    buffer[:] = data
    programs.release()
    before = program_names()
    with strictest_settings():
        results = run(buffer)
    buffer[:] = np.nan
    check(*jax.device_get(results))
    programs.release()
    left = program_names()
    # `converged` compares one status, whatever the shape of the data.
    assert {n for n in left if left.count(n) > before.count(n)} <= {"jit_less_equal"}


@each_call
def test_rules_that_jax_traces_after_the_call_ignore_strict_settings(name):
    run, data, _ = CALLS[name]
    compiled = equinox.filter_jit(run)
    batch = jnp.stack([data, data])
    with strictest_settings():
        jax.jit(jax.vmap(jax.grad(lambda x: compiled(x)[0].sum()))).lower(batch)


@pytest.mark.parametrize("name", ["regress", "transposes", "trees"])
def test_eager_transformations_run_under_the_transfer_guard(name):
    run, data, check = CALLS[name]
    batch = jnp.stack([data, data])
    ones = jnp.ones(jax.eval_shape(jax.vmap(run), batch)[0].shape)

    def first(batch):
        results = jax.vmap(run)(batch)
        return results[0], results

    with strictest_settings():
        _, pull_back, results = jax.vjp(first, batch, has_aux=True)
        (gradient,) = pull_back(ones)
    check(*(np.asarray(result)[1] for result in results))
    assert np.isfinite(gradient).all() and np.any(gradient)


def test_filter_jit_takes_and_returns_fits():
    with strictest_settings():
        fit = equinox.filter_jit(sj.regress)(
            KEY, jax.device_put(A), jax.device_put(B), intercept=True
        )
        predictions = equinox.filter_jit(sj.Fit.predict)(fit, jax.device_put(A))
        assert "converged" in repr(fit) and fit.status is sj.Status.CONVERGED
    public_calls.check_huber(*jax.device_get((fit.coef, fit.intercept, fit.scale, fit.converged)))
    close(predictions, A @ np.asarray(fit.coef) + np.asarray(fit.intercept))


def test_sparse_input():
    matrix = scipy.sparse.csr_array(A)
    with strictest_settings():
        fit = sj.lstsq(KEY, matrix, B)
        predictions = fit.predict(matrix)
        product = sj.CountSketch(KEY, 9, len(A)) @ matrix
    close(fit.coef, public_calls.COEF)
    close(predictions, A @ public_calls.COEF)
    close(product, np.asarray(sj.CountSketch(KEY, 9, len(A)).todense()) @ A)


def test_streams_leave_the_callers_settings_on_for_the_callers_code():
    def blocks():
        assert jax.numpy_rank_promotion.value == "raise" and not jax.enable_x64.value
        assert jax.transfer_guard_host_to_device.value == "disallow"
        yield A[:20], B[:20]
        yield A[20:], B[20:]

    with strictest_settings():
        fit = sj.stream.regress(KEY, blocks, sj.losses.L2())
        summary = sj.stream.summarize(fit, blocks, kind="iid")
        results = fit.coef, fit.predict(A), summary.stderr, summary.conf_int()
        decomposition = sj.stream.svd(KEY, [DATA[:20], DATA[20:]], 2)
        coordinates = decomposition.transform(DATA)
        assert "stderr" in repr(summary) and "converged" in repr(decomposition)
    public_calls.check_least_squares(*jax.device_get(results))
    s, Vt, coordinates = jax.device_get((*decomposition, coordinates))
    public_calls.check_svd(s, coordinates @ Vt, coordinates)


@pytest.mark.slow
def test_estimators():
    with strictest_settings():
        model = RobustRegressor().fit(A, B)
        components = SketchedSVD(2).fit(DATA)
        pca = RobustPCA(2, corruption="rows", center=False).fit(DATA)
        outliers = pca.outliers(DATA)
    public_calls.check_huber(model.coef_, model.intercept_, model.scale_, model.result_.converged)
    close(components.singular_values_, SINGULAR[:2])
    close(pca.inverse_transform(pca.transform(DATA)), BEST, 0.01)
    assert outliers.mean() < 0.1
