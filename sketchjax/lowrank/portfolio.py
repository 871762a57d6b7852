"""The default entrywise solver: refine one start, and others only if its errors show structure."""

import jax
import jax.numpy as jnp
from jax import lax

from sketchjax.linalg.dense import dot, transposed_dot
from sketchjax.lowrank import power
from sketchjax.lowrank.descent import Solution, descend
from sketchjax.lowrank.entries import Block, Entries
from sketchjax.lowrank.entry_setup import equality_margin
from sketchjax.lowrank.factors import Factorisation, Factors
from sketchjax.lowrank.goal import Goal
from sketchjax.lowrank.tall import gaussian, orthonormal, tall_svd
from sketchjax.tracing import select

# Each start is the SVD of the matrix clipped at this many times its typical entry.
_CLIPS = (2.0, jnp.inf, 30.0, 1000.0)
_POWER_STEPS = 3
_GROSS = 5


def best_local_optimum(key: jax.Array, problem: Factorisation, goal: Goal, rank: int) -> Solution:
    """Clipping hides gross errors, but also large entries that deserve a component of their own."""
    clips = jnp.asarray(_CLIPS, problem.entries.dtype) * goal.typical

    def cost(found: Solution, level: jax.Array) -> jax.Array:
        right, left = found.point
        level = goal.typical if goal.homogeneous else level
        return problem.entries.row_costs(left, right, lambda r, _: goal.cost(r, level)).sum()

    def attempt(
        state: tuple[Solution, jax.Array, jax.Array],
    ) -> tuple[Solution, jax.Array, jax.Array]:
        best, turn, _ = state
        clip = jnp.where(goal.robust, clips[turn], jnp.inf)
        start, clipped = _clipped_svd(jax.random.fold_in(key, turn), problem.entries, clip, rank)
        found = descend(problem, goal, start, 1)
        level = jnp.minimum(best.level, found.level)
        better = (turn == 0) | lax.cond(
            turn == 0, lambda: jnp.asarray(True), lambda: cost(found, level) < cost(best, level)
        )
        first_is_enough = (turn == 0) & (
            ~jnp.asarray(goal.robust) | _scattered(problem.entries, found, goal)
        )
        # A clip that touches no entry repeats the plain SVD, and so do all higher ones.
        finished = first_is_enough | (turn == len(_CLIPS) - 1) | (~clipped & (turn != 1))
        return select(better, found, best), turn + 1, finished

    zeros = Factors(*(jnp.zeros((size, rank), clips.dtype) for size in problem.entries.shape[::-1]))
    blank = Solution(zeros, goal.typical, goal.typical, jnp.int32(0), jnp.asarray(False))
    return lax.while_loop(lambda s: ~s[2], attempt, (blank, jnp.int32(0), jnp.asarray(False)))[0]


def _clipped_svd(
    key: jax.Array, entries: Entries, clip: jax.Array, rank: int
) -> tuple[Factors, jax.Array]:
    """The factors, and whether any entry was clipped."""
    width = power.basis_width(rank, min(entries.shape))

    def advance(_: int, state: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        basis = state[0]

        def visit(block: Block) -> tuple[tuple[jax.Array, jax.Array], jax.Array]:
            # Clipped entries keep their order, so that the larger of two spikes comes first.
            excess = jnp.maximum(jnp.abs(block.values) / clip, 1)
            values = block.values / excess * jnp.where(excess > 1, 1.1 - 0.1 * lax.rsqrt(excess), 1)
            Y = dot(values, basis)
            return (
                transposed_dot(values, Y * block.fresh),
                (excess > 1).any().astype(jnp.int32),
            ), Y

        (pulled, count), Y = entries.fold(visit, extra=0)
        return orthonormal(pulled), basis, Y, count > 0

    start = gaussian(key, entries.shape[1], width, entries.dtype)
    blank = start, start, jnp.zeros((entries.shape[0], width), entries.dtype), jnp.asarray(False)
    _, basis, Y, clipped = lax.fori_loop(0, _POWER_STEPS, advance, blank)
    turn = tall_svd(Y)[2][:, :rank]
    return Factors(dot(basis, turn), dot(Y, turn)), clipped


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
