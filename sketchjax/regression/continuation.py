"""Losses that are hard from afar, reached through easier ones. Each solution starts the next."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from sketchjax.regression.descent import Limits, Solution, descend
from sketchjax.regression.loss_forms import RoundedKinks, RoundedPower
from sketchjax.regression.problem import Problem
from sketchjax.regression.rough_fit import Guess
from sketchjax.regression.scale import ScaleRule

# Each stage rounds a kink over this share of the last width.
_SHARPENING = 0.2
# A stage before the last only has to come near.
_STAGE_TOL = 1e-3


def sharpen_kinks(
    problem: Problem, basis: jax.Array, rule: ScaleRule, guess: Guess, limits: Limits
) -> Solution:
    """From kinks that are rounded over the whole scale, down to the width of the problem's loss."""
    assert isinstance(problem.loss, RoundedKinks)
    formula, narrowest = problem.loss.formula, problem.loss.width

    def rounded(stage: jax.Array) -> tuple[Problem, jax.Array]:
        width = jnp.maximum(_SHARPENING**stage, narrowest)
        return problem.replace(loss=RoundedKinks(formula, width)), width == narrowest

    # A secant across a kink has this much rounding.
    limits = Limits(jnp.maximum(limits.tol, problem.eps / narrowest), limits.max_steps)
    return _in_stages(rounded, problem, basis, rule, guess, limits)


def raise_power(
    problem: Problem, basis: jax.Array, rule: ScaleRule, guess: Guess, limits: Limits
) -> Solution:
    """From least squares, by doubling p. Newton's method alone shrinks a residual by 1/p a step."""

    def power(stage: jax.Array) -> tuple[Problem, jax.Array]:
        reached = with_power_up_to(2 ** (stage + 1), problem)
        return reached, ~(2 ** (stage + 1) < jnp.asarray(problem.degree))

    return _in_stages(power, problem, basis, rule, guess, limits)


def with_power_up_to(most: jax.Array | float, problem: Problem) -> Problem:
    """A problem of |r|ᵖ, with p cut off."""
    assert problem.degree is not None
    p = jnp.minimum(problem.degree, most)
    return problem.replace(loss=RoundedPower(p), degree=p)


def _in_stages(
    stage_of: Callable[[jax.Array], tuple[Problem, jax.Array]],
    problem: Problem,
    basis: jax.Array,
    rule: ScaleRule,
    guess: Guess,
    limits: Limits,
) -> Solution:
    """`stage_of(0), stage_of(1), ...` give a problem, and whether it is the last."""

    def advance(state: tuple[Any, ...]) -> tuple[Any, ...]:
        before, stage, _ = state
        eased, last = stage_of(stage)
        tol = jnp.where(last, limits.tol, jnp.maximum(limits.tol, _STAGE_TOL))
        start = Guess(before.x, before.scale, guess.reach)
        found = descend(eased, basis, rule, start, Limits(tol, limits.max_steps))
        done = last | jnp.isnan(found.x).any()
        return found._replace(steps=before.steps + found.steps), stage + 1, done

    x, no = guess.x, jnp.zeros((), bool)
    first = Solution(x, guess.scale, problem.b, jnp.int32(0), no, no, x, x)
    return lax.while_loop(lambda state: ~state[2], advance, (first, jnp.zeros((), x.dtype), no))[0]
