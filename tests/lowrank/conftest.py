"""Checks multiply in NumPy, after `jax.device_get`: on a GPU, float32 `@` keeps three digits."""

import jax
import numpy as np
import pytest


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def with_spectrum(rng):
    """Makes an n×d matrix with the singular values given, and zeros after them."""

    def make(n, d, values):
        U, V = (np.linalg.qr(rng.normal(size=(size, len(values))))[0] for size in (n, d))
        return U * values @ V.T

    return make


@pytest.fixture
def derivatives(rng):
    """For a function with a few outputs: its reverse-mode and numerical slopes along a direction.

    One program serves the values and the gradients, since compiling is most of the cost.
    """

    def prepare(function):
        def pulled(x, cotangent):
            return jax.value_and_grad(lambda x: function(x) @ cotangent)(x)

        batched = jax.jit(jax.vmap(pulled, (None, 0)))

        def slopes(x, outputs=3, step=1e-6):
            direction = jax.tree.map(lambda a: rng.normal(size=np.shape(a)), x)
            up, down = (
                batched(jax.tree.map(lambda a, b, h=h: a + h * b, x, direction), np.eye(outputs))[0]
                for h in (step, -step)
            )
            gradients = batched(jax.tree.map(np.asarray, x), np.eye(outputs))[1]
            parts = jax.tree.map(lambda g, b: np.tensordot(g, b, b.ndim), gradients, direction)
            return sum(jax.tree.leaves(parts)), (up - down) / (2 * step)

        return slopes

    return prepare
