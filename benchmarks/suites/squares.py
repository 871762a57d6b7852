"""Small least-squares fits under `jit`, in float32, beside the lines that a user would write.

The error is the relative distance from the peer's own answer in float64.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np

import sketchjax as sj
from benchmarks.harness import Comparison
from benchmarks.problems import regression_on_device

TOLERANCE = 1e-4
dot = functools.partial(jnp.matmul, precision="highest")


def against(name, ours, peer_name, peer, *data):
    ours, peer = jax.jit(ours), jax.jit(peer)
    exact = jax.tree.leaves(peer(*(array.astype(float) for array in data)))

    def error(answer):
        pairs = zip(jax.tree.leaves(answer), exact, strict=True)
        return max(np.linalg.norm(own - right) / np.linalg.norm(right) for own, right in pairs)

    rivals = {peer_name: lambda: peer(*data)}
    return Comparison(name, lambda: ours(*data), rivals, error, TOLERANCE, {peer_name: 1})


def solved_head(X, Y, ridge):
    if len(X) < X.shape[1]:
        gram = dot(X, X.T) + ridge * jnp.eye(len(X), dtype=X.dtype)
        return dot(X.T, jnp.linalg.solve(gram, Y))
    return jnp.linalg.solve(dot(X.T, X) + ridge * jnp.eye(X.shape[1], dtype=X.dtype), dot(X.T, Y))


def fitted_head(X, Y, ridge):
    return sj.lstsq(jax.random.key(0), X, Y, ridge=ridge).coef


def training_step(head):
    """The loss on as many query rows, and its gradient in all the features and in the ridge."""

    def loss(support, queries, ridge, Y):
        solve = head if support.ndim == 2 else jax.vmap(head, (0, 0, None))
        return ((dot(queries, solve(support, Y, ridge)) - Y) ** 2).mean()

    return jax.value_and_grad(loss, (0, 1, 2))


def heads():
    rng = np.random.default_rng(0)
    for *tasks, n, d, t in [(16, 25, 512, 5), (16, 100, 64, 10), (4096, 256, 10)]:
        X, queries = jnp.asarray(rng.standard_normal((2, *tasks, n, d)), np.float32)
        Y = jax.nn.one_hot(rng.integers(t, size=(*tasks, n)), t, dtype=np.float32)
        name = f"ridge head and gradient, {np.prod(tasks, dtype=int)} × {n}×{d}, {t} targets"
        ours, peer = map(training_step, (fitted_head, solved_head))
        yield against(name, ours, "solve", peer, X, queries, jnp.float32(1), Y)


def normal_equations(A, b, weights=None):
    weighted = A if weights is None else A * weights[:, None]
    return jnp.linalg.solve(dot(weighted.T, A), dot(b, weighted))


def targets():
    rng = np.random.default_rng(0)
    A, b = (jnp.asarray(rng.standard_normal((100, d)), np.float32) for d in (6, 10**5))
    yield against(
        "lstsq, one 100×6 design, 10⁵ targets",
        lambda A, b: sj.lstsq(jax.random.key(0), A, b).coef,
        "jnp.linalg.lstsq",
        lambda A, b: jnp.linalg.lstsq(A, b)[0],
        *(A, b),
    )
    yield against(
        "the same with a tenth of the targets missing",
        lambda A, b, weights: sj.lstsq(jax.random.key(0), A, b, weights=weights).coef,
        "vmapped normal equations",
        jax.vmap(normal_equations, (None, 1, 1), 1),
        *(A, b, jnp.asarray(rng.random(b.shape) < 0.9, np.float32)),
    )


def stacks():
    for shape in [(10_000, 256, 8), (500, 8192, 16)]:
        yield against(
            "{:,} least-squares fits of {}×{}".format(*shape),
            lambda A, b: sj.lstsq(jax.random.key(0), A, b).coef,
            "vmapped normal equations",
            jax.vmap(normal_equations),
            *regression_on_device(shape),
        )


CASES = [heads, targets, stacks]
