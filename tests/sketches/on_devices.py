"""Run by test_sharding.py, since the number of devices is fixed when JAX starts."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import scipy.linalg
from jax.sharding import AxisType, NamedSharding

jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_enable_x64", True)
jax.config.update("jax_disable_most_optimizations", True)

import sketchjax as sj  # noqa: E402

key, m, n, d = jax.random.key(0), 16, 4004, 3
A = np.random.default_rng(0).standard_normal((n, d))


def check(S, mesh, spec):
    sharded = jax.device_put(A, NamedSharding(mesh, spec))

    @jax.jit
    def both(A):
        result, pull_back = jax.vjp(S.__matmul__, A)
        return result, A + pull_back(result)[0]

    program = both.lower(sharded).compile()
    dense = np.asarray(S.todense())
    for actual, expected in zip(
        program(sharded), (dense @ A, A + dense.T @ dense @ A), strict=True
    ):
        np.testing.assert_allclose(actual, expected, atol=1e-9)
    text = program.as_text()
    assert not re.search(rf"[\[,]{n}[\],]", text), f"{S} has an array of length n"
    exchanged = re.findall(r"= (.*?) (?:all-\w+|all-to-all|collective-permute)(?:-start)?\(", text)
    assert exchanged
    for dimensions in re.findall(r"\[([\d,]+)\]", " ".join(exchanged)):
        assert np.prod([int(size) for size in dimensions.split(",")]) <= 4 * m * d, (S, exchanged)


# Explicit axes are turned into automatic ones inside, so those need only some of the families.
families = [sj.CountSketch, sj.SRHT, sj.SparseSign, sj.Gaussian, sj.uniform_sample]
for kind, spec in ((AxisType.Auto, jax.P("y")), (AxisType.Explicit, jax.P(("x", "y")))):
    mesh = jax.make_mesh((2, 2), ("x", "y"), axis_types=(kind, kind))
    for family in families[:2] if kind == AxisType.Auto else families:
        check(family(key, m, n), mesh, spec)
    S = sj.MSketch(key, m, n)
    expected = S @ A[:, 0]
    np.testing.assert_allclose(S @ jax.device_put(A[:, 0], NamedSharding(mesh, spec)), expected)
    with jax.set_mesh(mesh):
        np.testing.assert_allclose(S @ jax.device_put(A[:, 0], spec), expected)
        np.testing.assert_allclose(S.T @ np.ones(m), np.asarray(S.todense()).sum(0))

mesh = jax.make_mesh((4,), ("x",))
sharded = jax.device_put(A, NamedSharding(mesh, jax.P("x")))
np.testing.assert_allclose(sj.leverage_scores(key, sharded), (np.linalg.qr(A)[0] ** 2).sum(1))
sample = sj.leverage_sample(key, m, sharded)
np.testing.assert_array_equal(sample @ sharded, A[np.asarray(sample.indices)])
spread = jax.device_put(A[:64], sharded.sharding)
np.testing.assert_allclose(sj.fwht(spread, 0), scipy.linalg.hadamard(64) @ A[:64] / 8)

for family in (sj.SparseSign, sj.SRHT):
    S = family(key, m, n)

    @jax.shard_map(mesh=mesh, in_specs=jax.P("x"), out_specs=jax.P())
    def by_hand(block, S=S):
        return jax.lax.psum(S.apply(block, jax.lax.axis_index("x") * len(block)), "x")

    dense = np.asarray(S.todense())
    with jax.set_mesh(mesh):
        gradient = jax.jit(jax.grad(lambda A: jnp.sum(by_hand(A) ** 2) / 2))(sharded)
    np.testing.assert_allclose(gradient, dense.T @ dense @ A, atol=1e-9)
