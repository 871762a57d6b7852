"""The exact, differentiable fit of one task of any shape."""

import jax
import jax.numpy as jnp
from jax import lax

from sketchjax.linalg.batching import in_groups
from sketchjax.linalg.dense import Dense, dot, transposed_dot
from sketchjax.linalg.whitening import inverse_root, standardise
from sketchjax.regression.derivatives import differentiable
from sketchjax.regression.search import Options, Start, search
from sketchjax.regression.task import Estimate, Task, input_status
from sketchjax.status import Status


def fit_exactly(key: jax.Array, task: Task, options: Options) -> Estimate:
    """The optimum of `task`."""
    count, width = task.matrix.shape
    if count < width and (task.ridge is None or task.ridge.ndim == 0):
        return _fit_wide(key, task, options)
    solve = in_groups(search, task.shape, task.b.dtype)
    return differentiable(task, solve(key, *lax.stop_gradient((task, options))))


def _fit_wide(key: jax.Array, task: Task, options: Options) -> Estimate:
    """The least-norm or ridge solution lies in the row space, which makes the problem square."""
    status = input_status(lax.stop_gradient(task), scan_matrix=True)
    usable = status < int(Status.NONFINITE)
    weights = jnp.ones_like(task.b) if task.weights is None else task.weights
    weights = jnp.where(usable, weights, 1)
    design = task.design().replace(live=usable & (weights > 0))
    rough = standardise(*lax.stop_gradient((design, weights)))[0]
    rows = rough.replace(matrix=task.matrix).take(jnp.arange(len(weights)))[
        :, : task.matrix.shape[1]
    ]

    # The centre and the scale of each column move with the data, and the least norm with them.
    shares = weights / weights.sum()
    centre = dot(shares, rows) if task.intercept else jnp.zeros_like(rough.shift)
    rows = jnp.where(weights[:, None] > 0, rows - centre, 0)
    variance = dot(shares, rows**2)
    unit = lax.rsqrt(jnp.where(variance > 0, variance, 1))
    if task.ridge is not None:
        unit = jnp.where(task.ridge > 0, 1 / rough.gain, unit)
    rows, gain, shift = rows * unit, rough.gain * unit, rough.shift + centre / rough.gain

    left, singular, _ = jnp.linalg.svd(lax.stop_gradient(rows), full_matrices=False)
    kept = singular > 64 * jnp.finfo(rows.dtype).eps * singular[0]
    span = transposed_dot(rows, left * jnp.where(kept, 1 / singular, 0))
    span = dot(span, inverse_root(transposed_dot(span, span)))
    if options.start is not None:
        coef, intercept, scale = options.start
        start = Start(dot(coef / gain, span), intercept + dot(shift, coef), scale)
        options = options.replace(start=start)
    square = fit_exactly(key, task.replace(matrix=Dense(dot(rows, span))), options)
    coef = gain * dot(span, jnp.nan_to_num(square.coef))
    return square._replace(coef=coef, intercept=square.intercept - dot(shift, coef)).flagged(status)
