"""Adjusts a sample's weights until its sums equal the stream's (Deville and Särndal)."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from sketchjax.core.products import dot
from sketchjax.linalg.scale import NORMAL_MAD
from sketchjax.linalg.whitening import inverse_root
from sketchjax.regression.problem import RegressionProblem
from sketchjax.stream.equations import Focus, Sums, add_up, has_median, terms
from sketchjax.stream.pilot import Frame

_ROUNDS = 8
_LARGEST_FACTOR = 20
_DAMPING = 1e-10
# So many rows next to the median keep their true weights, which decide where half is reached.
_PINNED_ROWS = 32
_EPS = np.finfo(np.float64).eps


def calibrate(
    problem: RegressionProblem,
    frame: Frame,
    r: jax.Array,
    certain: jax.Array,
    focus: Focus,
    goal: Sums,
) -> np.ndarray:
    """The weights nearest to those of `problem` that give the sums `goal`.

    `r` are the residuals as the pass saw them, and `certain` marks rows that were sure to be kept.
    """
    free = np.ones(len(r), bool)
    if has_median(problem):
        distance = np.abs(np.abs(np.asarray(r)[:, 0]) - NORMAL_MAD * focus.point.scale)
        distance = np.where(np.asarray(problem.weights) > 0, distance, np.inf)
        nearest = np.argpartition(distance, _PINNED_ROWS)[:_PINNED_ROWS]
        free[nearest] = np.asarray(certain)[nearest] == 0
    weights, sides = map(np.array, _adjusted(problem, frame, r, free, focus, goal))
    return _with_exact_sums(weights, sides > 0, goal.scalars) if has_median(problem) else weights


@jax.jit
def _adjusted(
    problem: RegressionProblem,
    frame: Frame,
    r: jax.Array,
    free: jax.Array,
    focus: Focus,
    goal: Sums,
) -> tuple[jax.Array, jax.Array]:
    assert problem.weights is not None
    design, basis = frame.design(problem.matrix), frame.white.basis * frame.white.kept
    each, start = terms(problem, design, r, focus), problem.weights
    # A row that stands for many is the least sure, and moves most.
    freedom = free * (start / start.max()) ** 2

    def flat(sums: Sums) -> jax.Array:
        return jnp.append(dot(sums.vectors, basis), sums.scalars)

    size = len(each.vectors) * len(basis)
    gram = jnp.block(
        [[design.gram(freedom * a * b, basis) for a in each.vectors] for b in each.vectors]
    )
    if len(each.scalars):
        border = jnp.stack([flat(add_up(design, each, freedom * term)) for term in each.scalars])
        gram = jnp.block([[gram, border[:, :size].T], [border]])
    root = inverse_root(gram + _DAMPING * jnp.diag(jnp.diagonal(gram)))
    root *= (jnp.diagonal(gram) > 0)[:, None]

    def improve(state: Any) -> Any:
        weights, rounds, unclipped = state
        multipliers = dot(root, dot(flat(goal) - flat(add_up(design, each, weights)), root))
        change = dot(multipliers[size:], each.scalars)
        for factor, part in zip(
            each.vectors, multipliers[:size].reshape(-1, len(basis)), strict=True
        ):
            change += factor * design.times(dot(basis, part))
        moved = weights + freedom * change
        weights = jnp.clip(moved, start / _LARGEST_FACTOR, start * _LARGEST_FACTOR)
        return weights, rounds + 1, jnp.where((weights == moved).all(), unclipped + 1, 0)

    # Unless a weight is clipped, one round solves the equations and a second removes the damping.
    zero = jnp.int32(0)
    found = lax.while_loop(lambda s: (s[1] < _ROUNDS) & (s[2] < 2), improve, (start, zero, zero))
    return found[0], each.scalars


def _with_exact_sums(weights: np.ndarray, sides: np.ndarray, masses: Any) -> np.ndarray:
    """Weights whose sums round nothing, so that exactly half of them is recognised as that."""
    total = masses.sum()
    unit = 2.0 ** np.ceil(np.log2(total)) * _EPS
    weights, (below, above, on) = np.round(weights / unit), np.round(masses / unit)
    held = weights[sides[2]].sum()
    on = held if abs(on - held) <= 8 else on
    for half in (below, below + on, below - on):
        above = half if abs(above - half) <= 8 else above
    for side, mass in zip(sides, (below, above, on), strict=True):
        heaviest = np.argmax(weights * side)
        shortfall = mass - weights[side].sum()
        if side.any() and abs(shortfall) < weights[heaviest] / 2:
            weights[heaviest] += shortfall
    return weights * unit
