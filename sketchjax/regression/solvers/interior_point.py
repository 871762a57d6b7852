"""Quantile regression as a linear program, by Mehrotra's primal-dual interior-point method.

Each residual is split as v = positive − negative. Its dual value ψ lies between tau − 1 and tau,
at the distances `down` and `up`. The duality gap is the mean of up·positive + down·negative.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from sketchjax.core.products import dot
from sketchjax.core.tracing import select
from sketchjax.linalg.whitening import inverse_root
from sketchjax.regression.problem import RegressionProblem
from sketchjax.regression.solvers.descent import Limits

# A warm start lies on the central path at this gap, in units of the width.
_FIRST_GAP = 0.3
# A step goes this share of the way to the boundary.
_STEP_SHARE = 0.995
# Mehrotra's centring aims at no less than this share of the gap.
_LEAST_CENTRING = 1e-4
# A gap above this has diverged.
_DIVERGED = 1e12
# The gap that rounding allows, and the gradient for each unit of the basis's norm.
_GAP_ROUNDINGS, _GRADIENT_ROUNDINGS = 100, 20


class Vertex(NamedTuple):
    """A solution, with the dual values that prove it optimal and the rows that it fits exactly."""

    x: jax.Array  # (k,)
    dual: jax.Array  # (n,)
    active: jax.Array  # (n,)
    steps: jax.Array
    converged: jax.Array
    gradient: jax.Array  # what the dual values leave unbalanced in each column
    gap: jax.Array  # the duality gap per row, in the units of b
    unique: jax.Array  # the active rows determine x


class _Point(NamedTuple):
    move: jax.Array  # (k,): from the start, in units of the width. The others are (n,).
    positive: jax.Array
    negative: jax.Array
    up: jax.Array
    down: jax.Array


def infeasibility(gradient: jax.Array, basis: jax.Array) -> jax.Array:
    """What dual values leave of the gradient, over what rounding allows."""
    eps = jnp.finfo(basis.dtype).eps
    return jnp.linalg.norm(dot(gradient, basis)) / (
        eps**0.5 + _GRADIENT_ROUNDINGS * eps * jnp.linalg.norm(basis)
    )


def interior_point(
    problem: RegressionProblem,
    basis: jax.Array,
    tau: jax.Array,
    start: jax.Array,
    residual: jax.Array,
    width: jax.Array,
    limits: Limits,
    outside: jax.Array | float = 0.0,
    cold: jax.Array | bool = False,
) -> Vertex:
    """Solve from `start`, which should nearly minimise the loss rounded over `width`.

    `outside` is Zᵀ(weights·ψ) over further rows, whose signs are taken as known. If `cold`,
    the dual values start at 0, which is feasible: that takes more steps, but any start will do.
    """
    design, eps = problem.design, problem.eps
    live = True if problem.weights is None else problem.weights > 0
    present = problem.mean(jnp.ones_like(residual))

    def gap(point: _Point) -> jax.Array:
        return problem.mean(point.up * point.positive + point.down * point.negative) / present / 2

    def dual(point: _Point) -> jax.Array:
        return jnp.where(point.up < point.down, tau - point.up, tau - 1 + point.down)

    def stiffness(point: _Point) -> jax.Array:
        return 1 / (point.positive / point.up + point.negative / point.down)

    def downhill(point: _Point, values: jax.Array) -> jax.Array:
        score = design.transposed_times(problem.weigh(values)) + outside
        return problem.downhill_from(score, start + width * point.move, width)

    def advance(point: _Point, change: _Point, share: float) -> _Point:
        def room(*pairs: tuple[jax.Array, jax.Array]) -> jax.Array:
            speed = jnp.maximum(*(-delta / value for value, delta in pairs))
            return 1 / jnp.maximum(jnp.where(live, speed, 0).max() / share, 1)

        primal = room((point.positive, change.positive), (point.negative, change.negative))
        duals = room((point.up, change.up), (point.down, change.down))
        if problem.penalty is not None:
            primal = duals = jnp.minimum(primal, duals)
        lengths = (primal, primal * live, primal * live, duals * live, duals * live)
        return _Point(*(p + t * c for p, t, c in zip(point, lengths, change, strict=True)))

    def iterate(state: tuple[_Point, jax.Array, jax.Array]) -> tuple[_Point, jax.Array, jax.Array]:
        point, steps, _ = state
        q = stiffness(point)
        hessian = problem.penalised(design.gram(problem.weigh(q), basis), basis, width)
        # Where the optimum is not unique, this keeps rounding from moving x along the flat face.
        hessian += jnp.eye(len(hessian), dtype=q.dtype) * (eps * jnp.diagonal(hessian).max())
        root = inverse_root(hessian)

        def newton(upper: jax.Array, lower: jax.Array) -> _Point:
            """The step towards up·positive = upper and down·negative = lower."""
            positive, negative = (
                upper / point.up - point.positive,
                lower / point.down - point.negative,
            )
            score = dot(downhill(point, dual(point) + q * (negative - positive)), basis)
            move = dot(basis, dot(root, dot(score, root)))
            shift = q * (negative - positive - design.times(move))
            positive += point.positive * shift / point.up
            return _Point(
                move, positive, negative - point.negative * shift / point.down, -shift, shift
            )

        now = gap(point)
        guess = newton(jnp.zeros_like(now), jnp.zeros_like(now))
        aim = now * jnp.clip((gap(advance(point, guess, 1.0)) / now) ** 3, _LEAST_CENTRING, 1)
        change = newton(aim - guess.up * guess.positive, aim - guess.down * guess.negative)
        following = advance(point, change, _STEP_SHARE)
        after = gap(following)
        sound = (after > 0) & (after < _DIVERGED) & jnp.isfinite(following.move).all()
        return select(sound, following, point), steps + 1, ~sound | (after <= limits.tol)

    # The point of the central path at each residual. Outliers of any size are harmless there.
    v = residual / width
    near = 2 * _FIRST_GAP / (jnp.abs(v) + 2 * _FIRST_GAP + jnp.hypot(v, 2 * _FIRST_GAP))
    up, down = jnp.where(v > 0, near, 1 - near), jnp.where(v > 0, 1 - near, near)
    first = _Point(jnp.zeros_like(start), _FIRST_GAP / up, _FIRST_GAP / down, up, down)
    margins = jnp.maximum(v, 0) + 1, jnp.maximum(-v, 0) + 1
    first = select(cold, _Point(first.move, *margins, tau + 0 * v, 1 - tau + 0 * v), first)
    point, steps, _ = lax.while_loop(
        lambda state: ~state[2] & (state[1] < limits.max_steps),
        iterate,
        (first, jnp.int32(0), ~jnp.isfinite(gap(first))),
    )
    psi = dual(point)
    gradient = downhill(point, psi)
    # What a nearly flat edge leaves unbalanced is a small part of one row's term.
    edge = eps**0.2 * len(basis) ** 0.5 * jnp.max(problem.weigh(jnp.ones_like(psi))) / problem.total
    balanced = infeasibility(gradient, basis) <= 1 + edge / eps**0.5
    converged = balanced & (gap(point) <= jnp.maximum(limits.tol, _GAP_ROUNDINGS * eps))
    active = live & (stiffness(point) > 1)
    x, unique = start + width * point.move, jnp.ones((), bool)
    return Vertex(x, psi, active, steps, converged, gradient, width * gap(point), unique)
