"""Frees a dummy column that has settled on outliers and rejects its other rows.

Reweighting cannot do that, since rejected rows have no influence.
"""

import jax
import jax.numpy as jnp
from jax import lax

from sketchjax.core.products import dot
from sketchjax.regression.problem import Problem
from sketchjax.regression.scale import S_LOSS, bisquare
from sketchjax.sketches.sampling.row_sample import draw

# In a level of a few rows, the S-estimate's own narrow loss can prefer a tight minority.
_WIDENING = 3
# An odd number, so that the median is one of the values.
_MEDIAN_ROWS = 63


def rare_categories(key: jax.Array, rows: jax.Array, weights: jax.Array) -> jax.Array:
    """Each column less its usual value, if three rows in four have that value, and otherwise 0."""
    columns = rows - jnp.sort(rows[draw(key, _MEDIAN_ROWS, weights).indices], 0)[_MEDIAN_ROWS // 2]
    is_level = dot(weights, (columns != 0).astype(rows.dtype)) < weights.sum() / 4
    return jnp.where(is_level & (weights > 0)[:, None], columns, 0)


def refit_rare_categories(
    data: Problem, columns: jax.Array, v: jax.Array, priorities: jax.Array
) -> jax.Array:
    """The scaled residuals v after each of `rare_categories` has tried to fit a few rejected rows.

    Each row of `priorities`, in (−1, 1), ranks the rows for one trial.
    """
    weights, each = data.weigh(jnp.ones_like(v)), jnp.arange(columns.shape[1])
    rejected = (columns != 0) & (jnp.abs(v) > _WIDENING * S_LOSS.c)[:, None]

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
