import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from numpy.testing import assert_allclose

import sketchjax as sj

rng = np.random.default_rng(0)
TREE = {"bias": 1.5, "layers": [rng.standard_normal((4, 3, 2)), np.ones(0), rng.standard_normal(5)]}


def test_is_the_countsketch_of_the_joined_leaves(key):
    vector, S = ravel_pytree(TREE)[0], sj.CountSketch(key, 8, 30)
    sketched = sj.tree_sketch(key, TREE, 8)
    assert_allclose(sketched, S @ vector, atol=1e-14)
    restored = sj.tree_unsketch(key, sketched, TREE)
    assert jax.tree.map(jnp.shape, restored) == jax.tree.map(jnp.shape, TREE)
    assert_allclose(ravel_pytree(restored)[0], S.T @ sketched)


def test_half_precision_is_summed_in_float32(key):
    tree = [jnp.ones(5000, jnp.bfloat16)]
    sketched = sj.tree_sketch(key, tree, 2)
    assert sketched.dtype == np.float32
    assert_allclose(sketched, sj.CountSketch(key, 2, 5000) @ np.ones(5000))
    assert sj.tree_unsketch(key, sketched, tree)[0].dtype == jnp.bfloat16


def test_large_integers_do_not_wrap(key, x64_off):
    for leaf in (np.array([2**40]), 2**40):
        sketched = sj.tree_sketch(key, leaf, 1)
        assert abs(sketched[0]) == 2.0**40
    assert abs(sj.tree_unsketch(key, np.array([2**40]), 0.0)) == 2.0**40


def test_the_gradient_of_an_integer_leaf_counts_as_zeros(key):
    parameters = {"count": jnp.arange(3), "w": jnp.ones(4)}
    gradients = jax.grad(lambda p: (p["w"] ** 2).sum(), allow_int=True)(parameters)
    sketched = sj.tree_sketch(key, gradients, 5)
    assert_allclose(sketched, sj.CountSketch(key, 5, 7) @ np.array([0, 0, 0, 2.0, 2, 2, 2]))
    restored = sj.tree_unsketch(key, sketched, gradients)
    assert restored["count"].dtype == jax.dtypes.float0 and restored["count"].shape == (3,)
    assert_allclose(restored["w"], sj.tree_unsketch(key, sketched, parameters)["w"])


def test_many_leaves_make_few_kernels_and_a_batch_matches_one_matrix(key):
    V = np.random.default_rng(0).normal(size=(3, 300_000))
    cuts = np.cumsum([*range(100), 0, 280_000])

    def sketch(v):
        return sj.tree_sketch(key, jax.numpy.split(v, cuts), 50)

    S = sj.CountSketch(key, 50, V.shape[1])
    np.testing.assert_allclose(jax.jit(jax.vmap(sketch))(V), V @ S.T, atol=1e-9)
    assert jax.jit(sketch).lower(V[0]).as_text().count('"stablehlo.scatter"') <= 6
    back = sj.tree_unsketch(key, V[0, :50], np.split(V[0], cuts))
    np.testing.assert_allclose(np.concatenate(back), S.T @ V[0, :50])
