"""Rows sharded over four CPU devices, in a process of its own: devices are fixed at start-up."""

import math
import os
import re
import subprocess
import sys

import jax
import numpy as np
import pytest

import sketchjax as sj
from sketchjax.losses import L2, Huber, Quantile, Tukey
from tests.references import contaminated

ROWS = 400_000
COLLECTIVE = re.compile(r"= (.*) (?:all-gather|all-reduce|all-to-all|collective-permute)\S*\(")


def largest_exchange(program):
    """The most numbers in any array that devices send to each other."""
    shapes = re.findall(r"\[([\d,]*)\]", " ".join(COLLECTIVE.findall(program)))
    return max(math.prod(map(int, filter(None, shape.split(",")))) for shape in shapes)


def check(axis_type):
    jax.config.update("jax_num_cpu_devices", 4)
    jax.config.update("jax_enable_x64", True)
    jax.config.update("jax_disable_most_optimizations", True)
    mesh = jax.make_mesh((4,), ("rows",), axis_types=(jax.sharding.AxisType[axis_type],))
    A, b = contaminated(ROWS, 3)
    data = A, b, np.arange(ROWS) % 3.0
    sharded = jax.device_put(data, jax.NamedSharding(mesh, jax.P("rows")))
    key = jax.random.key(0)

    def with_errors(loss):
        def run(A, b, weights):
            fit = sj.regress(key, A, b, loss, weights=weights, intercept=True)
            return fit.coef, sj.summarize(fit, A, b, weights=weights).stderr

        return run

    def one_pass(A, b, weights):
        return sj.regress(key, A, b, scale=1.0, refine=False).coef

    def sampled(A, b, weights):
        return sj.regress(key, A, b, weights=weights, refine=False).coef

    def gradient(A, b, weights):
        return jax.grad(lambda A: sj.lstsq(key, A, b).coef.sum())(A)

    cases = {"Auto": [with_errors(Quantile(0.3)), with_errors(Tukey()), one_pass, sampled]}
    cases["Explicit"] = [with_errors(Huber()), with_errors(L2()), gradient]
    for case in cases[axis_type]:
        program = jax.jit(case).lower(*sharded).compile()
        assert largest_exchange(program.as_text()) < ROWS / 16, case
        np.testing.assert_allclose(program(*sharded), jax.jit(case)(*data), rtol=1e-6, atol=1e-12)

    if axis_type == "Explicit":
        fits = jax.vmap(lambda A, b: sj.lstsq(key, A, b).coef)
        specs = {"mesh": mesh, "in_specs": jax.P("rows"), "out_specs": jax.P("rows")}
        batch = A.reshape(-1, 100, 3), b.reshape(-1, 100)
        placed = jax.device_put(batch, jax.NamedSharding(mesh, jax.P("rows")))
        found = jax.jit(jax.shard_map(fits, **specs, check_vma=False))(*placed)
        expected = np.einsum("pdn,pn->pd", np.linalg.pinv(batch[0]), batch[1])
        np.testing.assert_allclose(found, expected, rtol=1e-9)

    fit = sj.lstsq(key, *sharded[:2])
    np.testing.assert_allclose(fit.predict(sharded[0]), A @ np.linalg.lstsq(A, b)[0], atol=1e-10)


@pytest.mark.slow
@pytest.mark.parametrize("axis_type", ["Auto", "Explicit"])
def test_sharded_rows_give_the_one_device_answer_and_stay_put(axis_type):
    environment = os.environ | {"JAX_PLATFORMS": "cpu"}
    subprocess.run(
        [sys.executable, "-m", "tests.regression.test_sharding", axis_type],
        check=True,
        env=environment,
    )


if __name__ == "__main__":
    check(sys.argv[1])
