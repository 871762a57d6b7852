"""Sizes for an accelerator, in float32. On a CPU these cases are skipped."""

import functools
import importlib.util

import jax
import jax.numpy as jnp
import numpy as np

import sketchjax as sj
from benchmarks import peers
from benchmarks.harness import Comparison
from benchmarks.problems import regression_on_device
from benchmarks.suites.batches import against_irls, worst_excess

KEY = jax.random.key(0)
N, D = 1 << 24, 64


def sketches():
    """The error is the change in the squared norm. The peers only move the data."""
    A = regression_on_device((N, D))[0]
    squares = jax.jit(lambda x: (x.astype(float) ** 2).sum())
    read = jax.jit(lambda A: jnp.sqrt((A * A).sum()))
    copy = jax.jit(jnp.negative)

    def error(result):
        return abs(float(squares(result) / squares(A)) - 1)

    for name, ours, peer, call, tolerance, target in [
        (
            "CountSketch, m = 2,048",
            lambda: sj.CountSketch(KEY, 2048, N) @ A,
            "one read",
            read,
            0.02,
            1 / 2,
        ),
        ("fwht, first axis", lambda: sj.fwht(A, 0), "one copy", copy, 1e-5, 1 / 3),
        ("fwht, last axis", lambda: sj.fwht(A), "one copy", copy, 1e-5, 1 / 3),
    ]:
        rival = {peer: functools.partial(call, A)}
        yield Comparison(f"{name}, 2²⁴×64", ours, rival, error, tolerance, {peer: round(target, 2)})


def least_squares():
    """The error is relative to the float64 solution."""
    A, b = regression_on_device((N, D), condition=1e3)

    @jax.jit
    def in_float64(A, b):
        A, b = A.astype(float), b.astype(float)
        return jnp.linalg.solve(A.T @ A, b @ A)

    exact = in_float64(A, b)

    @jax.jit
    def jax_qr(A, b):
        R = jnp.linalg.qr(jnp.column_stack([A, b]), mode="r")
        return jax.scipy.linalg.solve_triangular(R[:D, :D], R[:D, D])

    rivals = {"JAX QR": lambda: jax_qr(A, b)}
    if importlib.util.find_spec("torch"):
        import torch

        # torch.linalg.lstsq refuses this many rows.
        joined = torch.from_dlpack(jnp.column_stack([A, b]))

        def torch_qr():
            R = torch.linalg.qr(joined, mode="r")[1]
            return torch.linalg.solve(R[:D, :D], R[:D, D]).cpu().numpy()

        rivals["PyTorch QR"] = torch_qr
    if importlib.util.find_spec("cupy"):
        import cupy

        both = cupy.from_dlpack(jnp.column_stack([A, b]))

        def cupy_qr():
            R = cupy.linalg.qr(both, mode="r").get()
            return np.linalg.solve(R[:D, :D], R[:D, D])

        rivals["CuPy QR"] = cupy_qr
    targets = dict.fromkeys(rivals, 5)
    rivals["JAX normal equations in float64"] = lambda: in_float64(A, b)
    yield Comparison(
        "lstsq 2²⁴×64, condition 10³",
        lambda: sj.lstsq(KEY, A, b).coef,
        rivals,
        lambda x: float(jnp.linalg.norm(x - exact) / jnp.linalg.norm(exact)),
        1e-4,
        targets,
    )


def huber():
    A, b = regression_on_device((N, D))
    irls = functools.partial(jax.jit(peers.jax_irls), A, b)
    error = worst_excess(A, b, irls(20))
    stopped = peers.fewest_steps(irls, error, 1e-9)
    for name, tol in [("tol=1e-4", 1e-4), ("default tol", None)]:
        yield Comparison(
            f"Huber 2²⁴×64, fixed scale, {name}",
            lambda tol=tol: sj.regress(KEY, A, b, scale=1.0, tol=tol).coef,
            {"jitted IRLS": stopped},
            error,
            1e-9,
            {"jitted IRLS": 3} if tol else {},
        )


def batch():
    yield from against_irls(100_000, 256, 8, 3)


CASES = [] if jax.default_backend() == "cpu" else [sketches, huber, batch, least_squares]
