"""From a caller's matrix, weights and options to an entrywise problem in safe units."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from sketchjax.arguments.data import Matrix, as_matrix
from sketchjax.linalg.rank import unit_near
from sketchjax.linalg.scale import median_scale
from sketchjax.losses import L1, Loss, traits_of
from sketchjax.lowrank.entrywise.entries import Block, Entries
from sketchjax.lowrank.entrywise.factors import Factorisation
from sketchjax.lowrank.goal import Goal, Request
from sketchjax.status import Status, gated, status_of, weight_failures

#: The share of the residuals' spread over which a kink is rounded.
ROUNDING = 0.01
_KINKED_TOL = 1e-3

Cost = Callable[[jax.Array, jax.Array], jax.Array]


def as_weights(weights: Any, matrix: Matrix) -> Matrix | None:
    if weights is None:
        return None
    weights = as_matrix(weights, "weights", matrix.dtype)
    if weights.shape != matrix.shape:
        raise ValueError(f"weights has shape {weights.shape}, but A has shape {matrix.shape}")
    return weights


def sample_size(loss: Loss) -> int:
    """How many entries give the median residual. Unless it is the scale, a rough one will do."""
    return 1 << 13 if loss.scale_free else 1 << 16


def prepared(entries: Entries, options: Request) -> tuple[Factorisation, Goal, jax.Array]:
    """The problem, its goal and a status. L0 is refined through L1, so that is its goal."""
    weights, failures = entries.weights, [options.invalid()]
    if weights is not None:
        stored = lax.stop_gradient(weights.values)
        failures += weight_failures(stored)
        mean = (stored / stored.size).sum() if stored.size else stored.sum()
        entries = dataclasses.replace(entries, weight_unit=unit_near(mean))

    def totals(block: Block) -> tuple[Any, None]:
        sizes = jnp.abs(block.values) * block.fresh
        return ((sizes * 2.0**-24).sum(), jnp.sign(sizes).sum()), None

    total, count = lax.stop_gradient(entries).fold(totals)[0]
    code = status_of(*failures, (~jnp.isfinite(total), Status.NONFINITE))
    entries, options = gated(code == 0, entries), options.only_if(code == 0)

    sample = entries.sample(sample_size(options.loss))
    values, mean = lax.stop_gradient(sample.values), total / jnp.maximum(count, 1) * 2.0**24
    mass = (values != 0) * (1 if sample.weights is None else sample.weights)
    typical = median_scale(values, mass.astype(values.dtype), mean)
    typical = jnp.where((mass > 0).any(), typical, mean)
    unit = unit_near(typical)
    if traits_of(options.loss).counting:
        options = options.replace(loss=L1())
    typical = jnp.where(typical > 0, typical / unit, 1)
    goal = Goal.of(options, unit, typical, ROUNDING, _KINKED_TOL)
    sample = sample._replace(values=sample.values / unit)
    return Factorisation(dataclasses.replace(entries, unit=unit), sample), goal, code


def equality_margin(fit: jax.Array, typical: jax.Array) -> jax.Array:
    """How far an entry may be from its fit and still count as equal to it."""
    return jnp.finfo(fit.dtype).eps ** 0.6 * (jnp.abs(fit) + typical)


def mismatches(goal: Goal) -> Cost:
    """The L0 loss, up to rounding."""
    return lambda r, fit: (~(jnp.abs(r) <= equality_margin(fit, goal.typical))).astype(r.dtype)


def provisional(goal: Goal) -> tuple[Goal, jax.Array]:
    """A goal and a level for the starts, which run before any scale is known. They then use L1."""
    if goal.estimates_scale:
        goal = goal.replace(loss=L1())
    return goal, goal.level(jnp.zeros_like(goal.typical), goal.typical)


def start_cost(goal: Goal, counting: bool) -> Cost:
    """How starts are compared. `counting` stands for L0."""
    goal, level = provisional(goal)
    level = goal.typical if goal.homogeneous else level
    return mismatches(goal) if counting else lambda r, _: goal.cost(r, level)


def cheapest(costs: jax.Array) -> jax.Array:
    """The position of the lowest cost. A trial that broke down never wins."""
    return jnp.argmin(jnp.where(jnp.isnan(costs), jnp.inf, costs), axis=0)
