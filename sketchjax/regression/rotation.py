"""Rows of very different sizes, as from a huge row or a huge weight.

Once the columns are scaled, such rows make them look collinear, and their rounding errors swamp the
other rows. A rotation of the columns gives the largest rows exact zeros in all but the first few,
and leaves a ridge as it is. It is Householder's factorisation with complete pivoting (Powell and
Reid), applied from the right.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from sketchjax.core.implicit import known_value
from sketchjax.core.products import dot
from sketchjax.core.tracing import when
from sketchjax.linalg.whitening import Whitening, blank_whitening, standardise
from sketchjax.operators.dense import Dense
from sketchjax.regression.optimality import hides_rank
from sketchjax.regression.task import Estimate, Start, Task

# An entry under this many roundings of the terms that it came from has cancelled to zero.
_CANCELLED = 16


class Rotation(NamedTuple):
    """`rows` = (A − shift)·diag(unit) @ `orthogonal`. Unless it is `needed`, that is A itself."""

    needed: jax.Array
    rows: jax.Array
    shift: jax.Array
    unit: jax.Array
    orthogonal: jax.Array

    def of_task(self, task: Task) -> Task:
        """The same task in the rotated columns."""
        at = task.matrix.todense(), self.needed, self.unit[:, None] * self.orthogonal
        return task.replace(matrix=Dense(known_value(_rotated, self.rows, at)))

    def of_start(self, start: Start | None) -> Start | None:
        if start is None:
            return None
        coef, intercept, scale = start
        return Start(
            dot(coef / self.unit, self.orthogonal), intercept + dot(self.shift, coef), scale
        )

    def undone(self, estimate: Estimate) -> Estimate:
        """The estimate in the columns of A."""
        coef = self.unit * dot(self.orthogonal, estimate.coef)
        return estimate._replace(coef=coef, intercept=estimate.intercept - dot(self.shift, coef))


def _rotated(at: Any) -> jax.Array:
    rows, needed, orthogonal = at
    return when(needed, lambda rows: dot(rows, lax.stop_gradient(orthogonal)), rows)


def whiten_evenly(
    task: Task, whiten: Callable[[Task], Whitening]
) -> tuple[Rotation, Whitening, jax.Array]:
    """Whiten a dense task. If its rows orthogonal out uneven, rotate it and whiten again.

    Also returns whether they still hide a direction.
    """
    A, width = task.matrix.todense(), task.matrix.shape[1]

    def attempt(state: tuple[Any, ...]) -> tuple[Any, ...]:
        rotation, _, hidden, attempts = state
        rotation = when(hidden, lambda _: _rotation(task), rotation)
        rotated = task.replace(matrix=Dense(rotation.rows))
        white = whiten(rotated)
        return (
            rotation,
            white,
            hides_rank(rotated.design(), task.weights, white, attempts == 0),
            attempts + 1,
        )

    none, no = jnp.zeros(width, A.dtype), jnp.zeros((), bool)
    identity = Rotation(no, A, none, none + 1, jnp.eye(width, dtype=A.dtype))
    start = identity, blank_whitening(task.design()), no, jnp.int32(0)
    return lax.while_loop(
        lambda state: (state[3] == 0) | (state[2] & (state[3] == 1)), attempt, start
    )[:3]


def _rotation(task: Task) -> Rotation:
    A, width = task.matrix.todense(), task.matrix.shape[1]
    heft = jnp.ones_like(A[:, :1])
    if task.weights is not None:
        heft = jnp.sqrt(task.weights / task.weights.max())[:, None]
    design, _, varies = standardise(task.design(), task.weights)
    centred = jnp.where(varies & jnp.isfinite(A), A - design.shift, 0)
    unit = jnp.ones_like(design.shift)
    if task.ridge is None:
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
