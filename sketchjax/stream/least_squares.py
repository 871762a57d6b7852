"""Least squares by Newton's method, whose Hessian one pass gives exactly."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from sketchjax.arguments.data import Matrix
from sketchjax.linalg.whitening import Whitening
from sketchjax.regression.coordinates import Coordinates, coordinates_for
from sketchjax.regression.problem import RegressionProblem
from sketchjax.status import Status
from sketchjax.stream.equations import Point
from sketchjax.stream.pilot import Frame, Pilot
from sketchjax.stream.rows import sum_over
from sketchjax.stream.sample_fit import Answer
from sketchjax.stream.source import Source

# In a whitened basis, less curvature than this means that a target's own weights lose rank.
_NULL = 1e-12


def refine_least_squares(
    source: Source, model: RegressionProblem, pilot: Pilot, targets: list[int], max_steps: int
) -> tuple[dict[int, Answer], dict[int, int]]:
    """As `refine_by_samples`. The second step repairs the rounding of the first."""
    assert pilot.frame is not None
    white, steps, width = jax.device_get(pilot.frame.white), min(max_steps, 2), source.width
    frames, penalties = {}, np.zeros((len(pilot.total), len(pilot.frame.probes)))
    for j in range(len(pilot.total)):
        if source.own_weights or not j:
            frame = jax.device_get(_coordinates(model, white, pilot.total[j]))
        # In the stream's own columns, which the passes use.
        back = np.append(frame.gain / white.gain, np.ones(int(model.intercept)))
        frames[j] = frame.basis * back[:, None]
        penalties[j, :width] = (
            0 if model.penalty is None else model.penalty.strength * white.gain**2
        )
    xs, inverses, answers = np.zeros_like(penalties), {}, {}
    distinct = range(len(xs) if source.own_weights else 1)
    for step in range(steps):
        terms = functools.partial(_terms, pilot.frame, xs, 0 if step else len(distinct))
        scores, costs, grams = sum_over(source.chunks(), source.length, terms)
        if not step:
            inverses = {j: _inverse(grams[j], white, frames[j], penalties[j]) for j in distinct}
        for j in targets:
            (inverse, rank), basis, penalty = (
                inverses[j * source.own_weights],
                frames[j],
                penalties[j],
            )
            move = basis @ (inverse @ (basis.T @ (scores[j] - penalty * xs[j])))
            xs[j] += move
            cost = costs[j] - move @ (scores[j] + penalty * xs[j]) / 2
            status = Status.CONVERGED if np.isfinite(cost) else Status.NONFINITE
            point = Point(xs[j][None].copy(), np.ones(()))
            answers[j] = Answer(point, np.maximum(cost, 0), rank, np.int32(status))
    return answers, dict.fromkeys(targets, steps)


@jax.jit
def _coordinates(model: RegressionProblem, white: Whitening, total: jax.Array) -> Coordinates:
    stream = model.replace(weights=jnp.maximum(total, _NULL)[None])
    return coordinates_for(stream, white, jnp.ones_like(total))


def _inverse(
    gram: np.ndarray, white: Whitening, basis: np.ndarray, penalty: np.ndarray
) -> tuple[np.ndarray, int]:
    """The pseudo-inverse of the Hessian in `basis`, and the rank of the data.

    `gram` is in the basis of `white`.
    """
    data, whitened = (
        np.nan_to_num(gram[white.kept][:, white.kept]),
        (white.factor @ basis)[white.kept],
    )
    gram = whitened.T @ data @ whitened
    hessian = gram + basis.T @ (penalty[:, None] * basis)
    diagonal = np.diagonal(hessian)
    unit = (
        np.where(
            diagonal > _NULL * np.diagonal(gram).max(initial=0) * ~penalty.any(), diagonal, np.inf
        )
        ** -0.5
    )
    scaled = np.linalg.pinv(np.nan_to_num(hessian * unit * unit[:, None]), _NULL, hermitian=True)
    rank = np.linalg.matrix_rank(data, rtol=_NULL, hermitian=True) if data.size else 0
    return scaled * unit * unit[:, None], rank


@functools.partial(jax.jit, static_argnums=2)
def _terms(
    frame: Frame, xs: jax.Array, grams: int, matrix: Matrix, b: jax.Array, w: jax.Array
) -> tuple[jax.Array, jax.Array, jax.Array | None]:
    """Each target's Zᵀ(w·r) and cost, and the whitened Gram matrices of the first `grams`."""
    design = frame.design(matrix)
    r = jnp.where(w > 0, b - design.times(xs.T), 0)
    scores = jax.vmap(design.transposed_times, 1)(w * r)
    gram = jax.lax.map(lambda w: design.gram(w, frame.white.basis), w.T[:grams]) if grams else None
    return scores, (w * r * r).sum(0) / 2, gram
