"""Rows of very different sizes, as from a huge row or a huge weight.

Once the columns are scaled, such rows make them look collinear, and their rounding errors swamp the
other rows. A rotation of the columns gives the largest rows exact zeros in all but the first few,
and leaves a ridge as it is. It is Householder's factorisation with complete pivoting (Powell and
Reid), applied from the right.

Where the large rows are many, as in a polynomial basis, the directions that this resolves need
coefficients whose rounding ruins the fit. So a rotated fit must prove itself in the columns of A.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from sketchjax.core.implicit import known_value
from sketchjax.core.products import dot
from sketchjax.core.tracing import select, when
from sketchjax.linalg.whitening import standardise
from sketchjax.operators.dense import Dense
from sketchjax.regression.fit import Estimate, Start
from sketchjax.regression.problem import RegressionProblem

T = TypeVar("T")

# An entry under this many roundings of the terms that it came from has cancelled to zero.
_CANCELLED = 16


class Rotation(NamedTuple):
    """`rows` = (A − shift)·diag(unit) @ `orthogonal`. Unless it is `needed`, that is A itself."""

    needed: jax.Array
    rows: jax.Array
    shift: jax.Array
    unit: jax.Array
    orthogonal: jax.Array

    @classmethod
    def identity(cls, A: jax.Array) -> "Rotation":
        none = jnp.zeros(A.shape[1], A.dtype)
        return cls(jnp.zeros((), bool), A, none, none + 1, jnp.eye(len(none), dtype=A.dtype))

    def of_problem(self, problem: RegressionProblem) -> RegressionProblem:
        """The same problem in the rotated columns."""
        at = problem.matrix.todense(), self.needed, self.unit[:, None] * self.orthogonal
        return problem.replace(matrix=Dense(known_value(_rotated, self.rows, at)))

    def of_start(self, start: Start | None) -> Start | None:
        if start is None:
            return None
        coef, intercept, scale = start
        return Start(
            dot(coef / self.unit, self.orthogonal), intercept + dot(self.shift, coef), scale
        )

    def in_columns(self, coef: jax.Array) -> jax.Array:
        """The coefficients of the columns of A, from those of the rotated ones."""
        return self.unit * dot(self.orthogonal, coef)

    def undone(self, estimate: Estimate) -> Estimate:
        """The estimate in the columns of A."""
        coef = self.in_columns(estimate.coef)
        return estimate._replace(coef=coef, intercept=estimate.intercept - dot(self.shift, coef))

    def lost_in_rounding(self, problem: RegressionProblem, coef: jax.Array) -> jax.Array:
        """What `in_columns` adds to each residual."""

        def difference(_: jax.Array) -> jax.Array:
            centred = problem.matrix.todense() - self.shift
            return dot(self.rows, coef) - dot(centred, self.in_columns(coef))

        return when(self.needed, difference, jnp.zeros_like(problem.b))


class _Attempts(NamedTuple):
    rotation: Rotation  # no step reads it, so the compiler drops the rows unless a caller does
    result: Any
    kept: jax.Array  # the result is that of the last attempt
    uneven: jax.Array  # another is due
    begun: jax.Array


def _rotated(at: Any) -> jax.Array:
    rows, needed, orthogonal = at
    return when(needed, lambda rows: dot(rows, lax.stop_gradient(orthogonal)), rows)


def can_rotate(problem: RegressionProblem) -> bool:
    """A loss that is not convex rejects huge rows instead."""
    count, width = problem.matrix.shape
    return problem.loss.convex and count >= width > 1 and problem.has_isotropic_penalty


def with_even_rows(
    problem: RegressionProblem,
    attempt: Callable[[Rotation], tuple[T, jax.Array]],
    is_better: Callable[[T, T], jax.Array | bool],
) -> tuple[Rotation, T]:
    """The result of an `attempt` on a dense problem, which also says whether it wants a rotation.

    If it does, a second attempt gets one, and is kept if it `is_better` than the first. The two
    share one loop, and so one piece of the program.
    """
    identity = Rotation.identity(problem.matrix.todense())
    no = identity.needed
    attempt = jax.jit(attempt)

    def step(state: _Attempts) -> _Attempts:
        rotation = when(state.uneven, lambda _: _rotation(problem), identity)
        result, uneven = attempt(rotation)
        kept = ~state.uneven | is_better(result, state.result)
        result = select(kept, result, state.result)
        return _Attempts(rotation, result, kept, uneven & ~state.uneven, ~no)

    blank = jax.tree.map(jnp.zeros_like, jax.eval_shape(attempt, identity)[0])
    start = _Attempts(identity, blank, no, no, no)
    end = lax.while_loop(lambda state: ~state.begun | state.uneven, step, start)
    return select(end.kept, end.rotation, identity), end.result


def _rotation(problem: RegressionProblem) -> Rotation:
    A, width = problem.matrix.todense(), problem.matrix.shape[1]
    heft = jnp.ones_like(A[:, :1])
    if problem.weights is not None:
        heft = jnp.sqrt(problem.weights / problem.weights.max())[:, None]
    design, _, varies = standardise(problem.design, problem.weights)
    centred = jnp.where(varies & jnp.isfinite(A), A - design.shift, 0)
    unit = jnp.ones_like(design.shift)
    if problem.penalty is None:
        # In typical units, a reflection that a huge row sets leaves alone the other columns.
        counted = (centred != 0) & (heft > 0)
        logs = jnp.log(jnp.where(counted, jnp.abs(centred), 1))
        unit = jnp.exp(-logs.sum(0) / jnp.maximum(counted.sum(0), 1))
        unit = jnp.minimum(
            unit, jnp.finfo(A.dtype).max / (8 * width) / jnp.abs(centred * counted).max(0)
        )
    rows, orthogonal = _triangularised(centred * unit, jnp.abs(design.shift * varies) * unit, heft)
    rows = jnp.where(jnp.isfinite(A), rows, A)
    return Rotation(jnp.ones((), bool), rows, design.shift, unit, orthogonal)


def _triangularised(
    rows: jax.Array, offsets: jax.Array, heft: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """`rows` @ Q and the orthogonal Q. Each step gathers the largest weighted row in one column.

    The rows were rounded before `offsets` were taken from them.
    """
    width, eps = rows.shape[1], jnp.finfo(rows.dtype).eps

    def reflect(_: int, state: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        rows, terms, orthogonal, open_columns = state
        sizes = jnp.where(open_columns, jnp.abs(rows) * heft, -1)
        row, column = jnp.divmod(jnp.argmax(sizes), width)
        pivot, chosen = rows[row, column], jnp.arange(width) == column
        normal = jnp.where(open_columns & (pivot != 0), rows[row] / pivot, 0)
        normal += chosen * jnp.linalg.norm(normal)
        factor = normal * (2 / jnp.maximum(dot(normal, normal), 1))
        terms = jnp.maximum(
            terms, (terms * jnp.abs(normal)).max(1, keepdims=True) * jnp.abs(factor)
        )
        rows, orthogonal = (
            part - dot(part, normal)[:, None] * factor for part in (rows, orthogonal)
        )
        open_columns &= ~chosen
        cancelled = open_columns & (jnp.abs(rows) <= _CANCELLED * eps * terms)
        # A row that depends on the larger ones has cancelled in every open column.
        spent = (cancelled == open_columns).all(1, keepdims=True)
        return jnp.where(cancelled & spent, 0, rows), terms, orthogonal, open_columns

    terms = jnp.abs(rows) + offsets / _CANCELLED
    start = rows, terms, jnp.eye(width, dtype=rows.dtype), jnp.ones(width, bool)
    rows, _, orthogonal, _ = lax.fori_loop(0, width - 1, reflect, start)
    return rows, orthogonal
