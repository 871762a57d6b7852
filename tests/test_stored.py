"""Results and sketches that outlive a process: old pickles, and Orbax checkpoints."""

import io
import pickle
import subprocess
import sys
from pathlib import Path

import equinox
import jax
import numpy as np
import orbax.checkpoint
import pytest

import sketchjax as sj
from tests.make_pickles import outputs, sketches

pytestmark = [
    pytest.mark.usefixtures("x64_off"),
    pytest.mark.filterwarnings("ignore::sklearn.exceptions.InconsistentVersionWarning"),
]
A, B, STORED = pickle.loads(Path(__file__).with_name("old_pickles.pkl").read_bytes())
PYTREES = [name for name in STORED if not name.startswith(("Robust", "Sketched"))]


def assert_same_outputs(value, name):
    found = outputs(value, A, B)
    for method, expected in STORED[name][1].items():
        assert found[method].dtype == expected.dtype
        tolerance = 1e-5 * np.abs(expected).max()
        np.testing.assert_allclose(found[method], expected, rtol=0, atol=tolerance, err_msg=method)


@pytest.mark.parametrize("name", STORED)
def test_an_old_pickle_opens_and_gives_the_same_outputs(name):
    value = pickle.loads(STORED[name][0])
    assert repr(value)
    assert_same_outputs(value, name)


def test_an_old_pickle_opens_before_the_library_is_imported():
    script = "import pickle, sys; print(pickle.loads(sys.stdin.buffer.read()).indices)"
    subprocess.run([sys.executable, "-c", script], input=STORED["columns"][0], check=True)


def reopened(value):
    """`value` after a pickle, which must name only public classes."""

    class PublicOnly(pickle.Unpickler):
        def find_class(self, module, name):
            if module.startswith("sketchjax"):
                assert module.removeprefix("sketchjax") in ("", ".losses", ".stream", ".estimators")
                assert name in sys.modules[module].__all__
            return super().find_class(module, name)

    return PublicOnly(io.BytesIO(pickle.dumps(value))).load()


@pytest.mark.parametrize("name", STORED)
def test_a_new_pickle_names_only_public_classes(name):
    assert_same_outputs(reopened(pickle.loads(STORED[name][0])), name)


class Absolute(sj.losses.Loss):
    convex = True

    def __call__(self, r):
        return abs(r)


def test_transposes_and_fits_of_a_users_loss_are_stored_whole(key):
    transpose = sketches()["SRHT"].T
    np.testing.assert_array_equal(reopened(transpose).todense(), transpose.todense())
    low = sj.robust_low_rank(key, A, 1, Absolute())
    assert jax.tree.structure(reopened(low)) == jax.tree.structure(low)
    np.testing.assert_array_equal(reopened(low).transform(A), low.transform(A))


def test_a_key_still_gives_the_same_sketch():
    for name, sketch in sketches().items():
        assert_same_outputs(sketch, name)


def test_an_old_fit_has_the_same_summary():
    old = pickle.loads(STORED["fit"][0])
    assert_same_outputs(sj.summarize(old, A, B), "summary")


def test_orbax_restores_every_result_and_sketch(key, tmp_path):
    saved = {name: pickle.loads(STORED[name][0]) for name in PYTREES}
    saved["float64 fit"] = sj.lstsq(key, A.astype(float), B)
    # A mapped copy has the structure and the shapes, and none of the values.
    like = jax.tree.map(_emptied, saved)
    with orbax.checkpoint.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "state", saved)
        checkpointer.wait_until_finished()
        restored = checkpointer.restore(tmp_path / "state", like)
    assert jax.tree.structure(restored) == jax.tree.structure(saved)
    assert repr(restored.pop("float64 fit")) == repr(saved["float64 fit"])
    for name, value in restored.items():
        assert_same_outputs(value, name)


def _emptied(leaf):
    if isinstance(leaf, jax.Array):
        return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=leaf.sharding)
    return np.zeros_like(leaf) if isinstance(leaf, np.ndarray) else type(leaf)(0)


@pytest.mark.parametrize("name", PYTREES)
def test_the_structure_does_not_depend_on_the_leaves(name):
    value = pickle.loads(STORED[name][0])
    for stand_in in (0, 1.5, True, "text", object()):
        mapped = jax.tree.map(lambda _, leaf=stand_in: leaf, value)
        assert jax.tree.structure(mapped) == jax.tree.structure(value)
    joined = equinox.combine(*equinox.partition(value, equinox.is_inexact_array))
    assert jax.tree.structure(joined) == jax.tree.structure(value)
