"""Losses that are hard from afar, reached through easier ones. Each solution starts the next."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from sketchjax.linalg.scale import ScaleRule
from sketchjax.regression.loss_forms import RoundedKinks, RoundedPower
from sketchjax.regression.problem import RegressionProblem
from sketchjax.regression.solvers.descent import Limits, Solution, descend
from sketchjax.regression.solvers.reweighting import Guess

# Each stage rounds a kink over this share of the last width.
_SHARPENING = 0.2
# A power before the last only has to come near.
_STAGE_TOL = 1e-3


class _Stage(NamedTuple):
    problem: RegressionProblem
    rule: ScaleRule
    tol: jax.Array
    last: jax.Array
    onwards: jax.Array | float  # the share of the last stage's move to add to the start


def sharpen_kinks(
    problem: RegressionProblem, basis: jax.Array, rule: ScaleRule, guess: Guess, limits: Limits
) -> Solution:
    """From kinks that are rounded over the whole scale, down to the width of the problem's loss."""
    assert isinstance(problem.loss, RoundedKinks)
    formula, narrowest = problem.loss.formula, problem.loss.width

    def width_at(stage: jax.Array) -> jax.Array:
        return jnp.maximum(_SHARPENING**stage, narrowest)

    def rounded(stage: jax.Array) -> _Stage:
        width, before = width_at(stage), width_at(stage - 1)
        # While the same rows lie on the kinks, x is linear in the width (Madsen and Nielsen).
        onwards = jnp.where(stage > 1, (width - before) / (before - width_at(stage - 2)), 0)
        # Each stage must find those rows. A secant across a kink has this much rounding.
        tol = jnp.maximum(limits.tol, problem.eps / width)
        eased = problem.replace(loss=RoundedKinks(formula, width))
        return _Stage(eased, rule, tol, width == narrowest, onwards)

    return _in_stages(rounded, problem, basis, guess, limits)


def raise_power(
    problem: RegressionProblem, basis: jax.Array, rule: ScaleRule, guess: Guess, limits: Limits
) -> Solution:
    """From least squares, by doubling p. Newton's method alone shrinks a residual by 1/p a step."""

    def power(stage: jax.Array) -> _Stage:
        last = ~(2 ** (stage + 1) < jnp.asarray(problem.degree))
        tol = jnp.maximum(limits.tol, jnp.where(last, 0, _STAGE_TOL))
        return _Stage(*with_power_up_to(2 ** (stage + 1), problem, rule), tol, last, 0.0)

    return _in_stages(power, problem, basis, guess, limits)


def with_power_up_to(
    most: jax.Array | float, problem: RegressionProblem, rule: Any
) -> tuple[RegressionProblem, ScaleRule]:
    """A problem of |r|ᵖ and its `PowerScale`, with p cut off."""
    p = jnp.minimum(problem.degree, most)
    return problem.replace(loss=RoundedPower(p)), dataclasses.replace(rule, power=p)


def _in_stages(
    stage_of: Callable[[jax.Array], _Stage],
    problem: RegressionProblem,
    basis: jax.Array,
    guess: Guess,
    limits: Limits,
) -> Solution:
    """Solve `stage_of(0)`, `stage_of(1)` and so on."""

    def advance(state: tuple[Any, ...]) -> tuple[Any, ...]:
        before, move, stage, _ = state
        eased, rule, tol, last, onwards = stage_of(stage)
        start = Guess(before.x + onwards * move, before.scale, guess.step_size)
        found = descend(eased, basis, rule, start, Limits(tol, limits.max_steps))
        found = found._replace(steps=before.steps + found.steps)
        return found, found.x - before.x, stage + 1, last | jnp.isnan(found.x).any()

    x, no = guess.x, jnp.zeros((), bool)
    first = Solution(x, guess.scale, problem.b, jnp.int32(0), no, no, x, x)
    start = first, jnp.zeros_like(x), jnp.zeros((), x.dtype), no
    return lax.while_loop(lambda state: ~state[3], advance, start)[0]
