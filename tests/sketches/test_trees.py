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
