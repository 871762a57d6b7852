"""The default entrywise solver: the best local optimum from a few starts.

Each start is the SVD of a clipped matrix. Clipping hides gross errors, but also large entries that
deserve a component of their own, so several clips are tried. A restart keeps the strongest
components of the best fit so far, and clips what they leave over. That frees components which a
block of errors has captured.
"""

import jax
import jax.numpy as jnp
from jax import lax

from sketchjax.core.products import dot, transposed_dot
from sketchjax.core.tracing import select
from sketchjax.lowrank.alternating import Solution, alternate
from sketchjax.lowrank.entrywise.entries import Block, Entries
from sketchjax.lowrank.entrywise.factors import Factorisation, Factors, balanced
from sketchjax.lowrank.entrywise.preparation import equality_margin
from sketchjax.lowrank.goal import Goal
from sketchjax.lowrank.svd import lanczos

# The clip of each start, in typical entries. Zero marks a restart.
_CLIPS = (2.0, 0.0, jnp.inf, 30.0, 0.0)
_WIDE_CLIP = 3  # the start that repeats the plain SVD if it clips nothing
# A restart clips at this many spreads, and at no less than this many times the rounding.
_RESTART_SPREADS, _RESTART_ROUNDINGS = 2, 1e3
# The first start ends the search only if its spread is within this many times the rounding.
_EXACT_ROUNDINGS = 100
# An error is gross beyond this many spreads.
_GROSS = 5
# Clipped entries keep their order within this share of the clip, so the larger spike comes first.
_ORDER_MARGIN = 0.1


def best_local_optimum(key: jax.Array, problem: Factorisation, goal: Goal, rank: int) -> Solution:
    """The cheapest refined start, with a `balanced` point.

    The search ends early if the gross errors are scattered. That spares the time, and keeps a few
    huge errors from taking a component, although that would lower the cost.
    """
    entries = problem.entries
    clips = jnp.asarray(_CLIPS, entries.dtype) * goal.typical
    kept = jnp.asarray([0, rank // 2, 0, 0, rank - 1])

    def cost(found: Solution, level: jax.Array) -> jax.Array:
        right, left = found.point
        level = goal.typical if goal.homogeneous else level
        return entries.row_costs(left, right, lambda r, _: goal.cost(r, level)).sum()

    def attempt(state: tuple) -> tuple:
        best, number, _ = state
        restart = _RESTART_SPREADS * best.spread + _RESTART_ROUNDINGS * goal.resolution
        clip = jnp.where(clips[number] > 0, clips[number], restart)
        base = best.point._replace(left=best.point.left * (jnp.arange(rank) < kept[number]))
        clip = jnp.where(goal.robust, clip, jnp.inf)
        start, clipped = _clipped_svd(jax.random.fold_in(key, number), entries, base, clip)
        steps = jnp.where((number == _WIDE_CLIP) & ~clipped, 0, goal.max_steps)
        found = alternate(problem, goal.replace(max_steps=steps), start, 1)
        found = found._replace(point=balanced(found.point))

        def cheaper() -> jax.Array:
            level = jnp.minimum(best.level, found.level)
            return (steps > 0) & (cost(found, level) < (1 - goal.tol**2) * cost(best, level))

        best = select(lax.cond(number == 0, lambda: jnp.asarray(True), cheaper), found, best)
        enough = _scattered(entries, best, goal) & (
            (number > 0) | (best.spread <= _EXACT_ROUNDINGS * goal.resolution)
        )
        return best, number + 1, enough | ~jnp.asarray(goal.robust) | (number == len(_CLIPS) - 1)

    zeros = Factors(*(jnp.zeros((size, rank), entries.dtype) for size in entries.shape[::-1]))
    blank = Solution(zeros, goal.typical, goal.typical, jnp.int32(0), jnp.asarray(False))
    return lax.while_loop(lambda s: ~s[2], attempt, (blank, jnp.int32(0), jnp.asarray(False)))[0]


def _clipped_svd(
    key: jax.Array, entries: Entries, base: Factors, clip: jax.Array
) -> tuple[Factors, jax.Array]:
    """The leading factors of base + clipped(entries − base), and whether anything was clipped."""
    d, rank = entries.shape[1], base.left.shape[1]

    def clipped(block: Block, left: jax.Array) -> tuple[jax.Array, jax.Array]:
        fit = dot(left, base.right.T)
        r = block.values - fit
        r = r if block.weights is None else jnp.where(block.weights > 0, r, 0)
        excess = jnp.maximum(jnp.abs(r) / clip, 1)
        return fit + r / excess * (1 + _ORDER_MARGIN * (1 - lax.rsqrt(excess))), excess

    def products(basis: jax.Array, _: None) -> tuple[jax.Array, jax.Array, None]:
        def visit(block: Block, left: jax.Array) -> tuple[tuple[jax.Array, jax.Array], None]:
            values = clipped(block, left)[0]
            Y = dot(values, basis) * block.fresh
            return (transposed_dot(Y, Y), transposed_dot(values, Y)), None

        gram, product = entries.fold(visit, base.left, extra=0)[0]
        return gram, product, None

    width = lanczos.block_width(rank, entries.shape)
    right = lanczos.iterate(products, lanczos.start(key, d, rank, width, entries.dtype), None)[0].V

    def project(block: Block, left: jax.Array) -> tuple[jax.Array, jax.Array]:
        values, excess = clipped(block, left)
        return (excess - 1).sum(), dot(values, right)

    excess, left = entries.fold(project, base.left, extra=0)
    return Factors(right, left), excess > 0


def _scattered(entries: Entries, found: Solution, goal: Goal) -> jax.Array:
    """Whether gross errors are the minority of the nonzero entries in every row and column."""

    def visit(block: Block, left: jax.Array) -> tuple[jax.Array, jax.Array]:
        fit = dot(left, found.point.right.T)
        gross = jnp.abs(block.values - fit) > _GROSS * found.spread + equality_margin(
            fit, goal.typical
        )
        votes = block.weighted(
            jnp.where(gross, 1, jnp.where(block.values != 0, -1, 0)).astype(fit.dtype)
        )
        return (votes * block.fresh).sum(0), votes.sum(1)

    columns, rows = entries.fold(visit, found.point.left, extra=0)
    return (columns <= 0).all() & (rows <= 0).all()
