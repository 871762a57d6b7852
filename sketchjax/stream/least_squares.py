"""Least squares by Newton's method, whose Hessian one pass gives exactly."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from sketchjax.inputs import Matrix
from sketchjax.regression.task import Task
from sketchjax.status import Status
from sketchjax.stream.equations import Point
from sketchjax.stream.pilot import Frame, Pilot
from sketchjax.stream.sample_fit import Answer
from sketchjax.stream.source import Source
from sketchjax.stream.sums import sum_over

# In a whitened basis, less curvature than this means that a target's own weights lose rank.
_NULL = 1e-12


def refine_least_squares(
    source: Source, model: Task, pilot: Pilot, targets: list[int], max_steps: int
) -> tuple[dict[int, Answer], dict[int, int]]:
    """As `refine_by_samples`. The second step repairs the rounding of the first."""
    assert pilot.frame is not None
    white, steps = jax.device_get(pilot.frame.white), min(max_steps, 2)
    penalty = np.zeros(len(white.basis))
    basis = white.basis[:, white.kept]
    if model.ridge is not None:
        penalty[: len(white.gain)], basis = model.ridge * white.gain**2, white.basis
    xs = np.zeros((len(pilot.total), len(basis)))
    inverses, answers = {}, {}
    for step in range(steps):
        grams = 0 if step else len(xs) if source.own_weights else 1
        terms = functools.partial(_terms, pilot.frame, xs, grams)
        pulled, costs, found = sum_over(source.chunks(), source.length, terms)
        if not step:
            used = white.kept | (model.ridge is not None)
            inverses = {
                j: _inverse(gram[used][:, used], basis, penalty, white.kept[used])
                for j, gram in enumerate(found)
            }
        for j in targets:
            inverse, rank = inverses[j * source.own_weights]
            move = basis @ (inverse @ (basis.T @ (pulled[j] - penalty * xs[j])))
            xs[j] += move
            cost = costs[j] - move @ (pulled[j] + penalty * xs[j]) / 2
            status = Status.CONVERGED if np.isfinite(cost) else Status.NONFINITE
            point = Point(xs[j][None].copy(), np.ones(()))
            answers[j] = Answer(point, np.maximum(cost, 0), rank, np.int32(status))
    return answers, dict.fromkeys(targets, steps)


def _inverse(
    gram: np.ndarray, basis: np.ndarray, penalty: np.ndarray, kept: np.ndarray
) -> tuple[np.ndarray, int]:
    """The pseudo-inverse of the Hessian in `basis`, and the rank of the data."""
    hessian = gram + basis.T @ (penalty[:, None] * basis)
    diagonal = np.diagonal(hessian)
    unit = (
        np.where(
            diagonal > _NULL * np.diagonal(gram).max(initial=0) * ~penalty.any(), diagonal, np.inf
        )
        ** -0.5
    )
    scaled = np.linalg.pinv(np.nan_to_num(hessian * unit * unit[:, None]), _NULL, hermitian=True)
    data = np.nan_to_num(gram[kept][:, kept])
    rank = np.linalg.matrix_rank(data, rtol=_NULL, hermitian=True) if data.size else 0
    return scaled * unit * unit[:, None], rank


@functools.partial(jax.jit, static_argnums=2)
def _terms(
    frame: Frame, xs: jax.Array, grams: int, matrix: Matrix, b: jax.Array, w: jax.Array
) -> tuple[jax.Array, jax.Array, jax.Array | None]:
    """Each target's Zᵀ(w·r) and cost, and the whitened Gram matrices of the first `grams`."""
    design = frame.design(matrix)
    r = jnp.where(w > 0, b - design.times(xs.T), 0)
    pulled = jax.vmap(design.transposed_times, 1)(w * r)
    gram = jax.lax.map(lambda w: design.gram(w, frame.white.basis), w.T[:grams]) if grams else None
    return pulled, (w * r * r).sum(0) / 2, gram
