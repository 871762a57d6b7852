"""Many lengths share a few programs, and no number of shapes exhausts the process."""

import contextlib
import logging
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.sparse
from jax.experimental.sparse import BCOO, BCSR
from numpy.testing import assert_allclose

import sketchjax as sj
from sketchjax.arguments import padding
from sketchjax.core import programs
from sketchjax.losses import L2, Huber, Quantile, Tukey
from sketchjax.operators.conversion import as_scipy
from tests.references import contaminated

KEY = jax.random.key(0)
A, B = contaminated(120)
A[np.abs(A) < 0.3] = 0


@pytest.fixture
def compiled(caplog):
    """A context that gives the list of the programs compiled in it."""

    @contextlib.contextmanager
    def recording():
        caplog.clear()
        names = []
        with jax.log_compiles(), caplog.at_level(logging.WARNING):
            yield names
        names += [line[:40] for line in caplog.messages if line.startswith("Compiling")]

    return recording


def as_bcoo(array):
    stored = scipy.sparse.coo_array(array)
    parts = stored.data, np.column_stack(stored.coords)
    return BCOO(tuple(map(jax.device_put, parts)), shape=array.shape)


@pytest.mark.parametrize(
    ("loss", "containers"),
    [
        (Huber(), [np.asarray, jax.device_put]),
        (Quantile(0.3), [np.asarray]),
        (Tukey(), [np.asarray]),
        (L2(), [scipy.sparse.csr_array, scipy.sparse.coo_array, as_bcoo]),
    ],
    ids=["smooth", "kinked", "redescending", "sparse"],
)
@pytest.mark.slow
def test_other_lengths_compile_nothing(compiled, loss, containers):
    def work(count, container):
        X, y = container(A[:count]), jax.device_put(B[:count])
        fit = sj.regress(KEY, X, y, loss, intercept=True)
        summary = sj.summarize(fit, X, y, clusters=np.arange(count) // 3)
        assert fit.converged and not fit.has_weights and "stderr" in repr(summary)
        coef, intercept = jax.device_get((fit.coef, fit.intercept))
        assert_allclose(fit.predict(X), A[:count] @ coef + intercept, atol=1e-12)

    work(120, containers[0])
    inputs = [(count, container) for count in range(65, 120, 6) for container in containers]
    with compiled() as names:
        for count, container in inputs:
            work(count, container)
    assert not names


@pytest.mark.parametrize(("width", "first"), [(3, 1), (50, 1), (50, 1000), (10, 50_000)])
def test_a_thousand_lengths_are_padded_to_a_few(width, first):
    counts = np.arange(first, first + 1000)
    lengths = np.array([padding.padded_length(int(count), width, 128) for count in counts])
    assert (lengths >= counts).all() and len(set(lengths)) <= 5
    assert (lengths <= 1.25 * counts)[counts > 2048].all()


@pytest.mark.parametrize(
    ("shape", "loss", "options"),
    [
        ((37, 3), Huber(), {"intercept": True}),
        ((5, 12), L2(), {"intercept": True}),
    ],
)
@pytest.mark.slow
def test_padding_changes_no_answer(shape, loss, options):
    X, y = contaminated(*shape)

    def results(X, y):
        fit = sj.regress(KEY, X, y, loss, **options)
        summary = sj.summarize(fit, X, y)
        return fit.coef, fit.intercept, fit.scale, fit.objective, fit.rank, summary.stderr

    for eager, unpadded in zip(results(X, y), jax.jit(results)(X, y), strict=True):
        assert_allclose(eager, unpadded, rtol=1e-8, atol=1e-12)


def test_a_family_of_sketches_gets_the_callers_own_rows():
    S = sj.CountSketch(KEY, 30, len(A))
    fit = sj.lstsq(KEY, A, B, sketch=sj.CountSketch, sketch_size=30, refine=False)
    assert_allclose(fit.coef, np.linalg.lstsq(S @ A, S @ B)[0])


def test_large_data_is_not_padded():
    assert not padding.can_pad(np.broadcast_to(1.0, (10**6, 50)))


@pytest.mark.parametrize("kind", [BCOO, BCSR])
def test_unused_slots_of_a_jax_matrix_are_dropped_on_the_host(kind):
    assert_allclose(as_scipy(kind.fromdense(A[:9], nse=40)).toarray(), A[:9])


def test_sparse_targets_and_weights_are_padded_like_dense_ones():
    expected = sj.regress(KEY, A, B, intercept=True).coef
    for kind in (BCOO.fromdense, scipy.sparse.coo_array):
        found = sj.regress(KEY, A, kind(B), weights=kind(np.ones(len(B))), intercept=True)
        assert_allclose(found.coef, expected)


def test_an_object_with_init_and_update_is_a_solver_and_compiles_once(compiled):
    solver = optax.MultiSteps(optax.sgd(0.5), 2)
    first = sj.lstsq(KEY, A, B, solver=solver, refine=False, sketch=sj.uniform_sample)
    assert_allclose(first.coef, np.linalg.lstsq(A, B)[0], rtol=1e-4)
    with compiled() as names:
        sj.lstsq(KEY, A, B, solver=solver, refine=False, sketch=sj.uniform_sample)
    assert not names
    with pytest.raises(TypeError, match="optax optimiser"):
        sj.lstsq(KEY, A, B, solver=optax.MultiSteps)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux limits memory maps")
@pytest.mark.parametrize("batched", [False, True])
def test_programs_are_released_when_maps_run_short(compiled, monkeypatch, batched):
    own, x = jax.jit(lambda x: sj.fwht(x) + 1), jnp.ones(4)
    own(x)
    inputs = [jax.device_put(np.ones((count, 128))) for count in range(1, 25)]
    call = jax.vmap(sj.fwht) if batched else sj.fwht
    programs.release()
    start = programs.count_maps()
    call(inputs[-1])
    each = programs.count_maps() - start
    monkeypatch.setattr(programs, "_MOST_MAPS", start + 12 * each)
    monkeypatch.setattr(programs._room, "ceiling", start + 6 * each)
    for batch in inputs:
        assert_allclose(np.asarray(call(batch))[:, 0], 128**0.5)
        assert programs.count_maps() < start + 12 * each
    with compiled() as names:
        own(x)
    assert not names
