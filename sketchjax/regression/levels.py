"""Frees a dummy column that has settled on outliers and rejects its other rows.

Reweighting cannot do that, since rejected rows exert no force.
"""

import jax
import jax.numpy as jnp
from jax import lax

from sketchjax.linalg.dense import dot
from sketchjax.regression.problem import Problem
from sketchjax.regression.scale import S_LOSS, bisquare

# In a level of a few rows, the S-estimate's own narrow loss can prefer a tight minority.
_WIDENING = 3


def regain_levels(
    data: Problem, columns: jax.Array, v: jax.Array, priorities: jax.Array
) -> jax.Array:
    """The scaled residuals v after each mostly zero column has tried to fit a few rejected rows.

    Each row of `priorities`, in (−1, 1), ranks the rows for one trial.
    """
    weights, each = data.weigh(jnp.ones_like(v)), jnp.arange(columns.shape[1])
    is_level = dot(weights, (columns != 0).astype(v.dtype)) < data.total / 4
    rejected = is_level & (columns != 0) & (jnp.abs(v) > _WIDENING * S_LOSS.c)[:, None]

    def gain(moved: jax.Array) -> jax.Array:
        return dot(bisquare(v / _WIDENING) - bisquare(moved / _WIDENING), weights)

    def trial(priority: jax.Array) -> tuple[jax.Array, jax.Array]:
        row = jnp.argmax(jnp.where(rejected, priority[:, None], -1), axis=0)
        move = jnp.where(rejected[row, each], v[row] / columns[row, each], 0)
        return move, gain(v - (columns * move).T)

    moves, gains = lax.map(trial, priorities)
    moved = v - dot(columns, jnp.where(gains.max(0) > 0, moves[gains.argmax(0), each], 0))
    # Columns that share rows can spoil each other's gains.
    return jnp.where(gain(moved) > 0, moved, v)
