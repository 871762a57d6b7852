"""`stream.regress`."""

import math
from typing import Any

import chex
import jax
import numpy as np

from sketchjax import regression
from sketchjax.arguments.data import as_key
from sketchjax.arguments.options import as_flag, as_max_steps, as_number, in_range
from sketchjax.arguments.probing import as_given
from sketchjax.core.boundary import public
from sketchjax.core.stacking import broadcast
from sketchjax.losses import Huber, Loss
from sketchjax.regression.arguments import ridge_of
from sketchjax.regression.batch import Batch
from sketchjax.regression.fit import Estimate, Fit
from sketchjax.status import Status, report
from sketchjax.stream.arguments import as_in_memory, column_models, column_starts, make_model
from sketchjax.stream.pilot import first_pass, sample_size
from sketchjax.stream.reservoir import generator
from sketchjax.stream.rows import DOUBLE
from sketchjax.stream.source import Source
from sketchjax.stream.stages import fit_stream

_HUBER = Huber()
_MAX_STEPS = 30


@public
def regress(
    key: chex.PRNGKey,
    blocks: Any,
    loss: Loss = _HUBER,
    *,
    intercept: bool = False,
    ridge: chex.Numeric = 0.0,
    scale: Any = None,
    sketch_size: int | None = None,
    refine: bool = True,
    init: Any = None,
    tol: chex.Numeric | None = None,
    max_steps: int | None = None,
    throw: bool = True,
) -> Fit:
    """`sketchjax.regress` for rows that arrive in blocks, in memory that does not grow with them.

    The first pass keeps a sample by weight and leverage. Each later one adds up the equations of
    the fit and draws a new sample, whose weights are calibrated to those sums and whose optimum is
    the next fit. A stream of at most twice `sketch_size` rows is solved in memory after one pass.
    The call is not differentiable, and does not run under `jit`.

    >>> import jax, numpy as np, sketchjax as sj
    >>> def blocks():
    ...     for x in np.split(np.arange(20.0), [3, 12]):
    ...         yield x[:, None], np.where(x == 7, 1000, 2 * x + 1)
    >>> fit = sj.stream.regress(jax.random.key(0), blocks, intercept=True)
    >>> print(f"{fit.coef[0]:.6f} {fit.intercept:.6f}")
    2.000000 1.000000

    Args:
        key: The PRNG key. With `refine=True` and a convex loss, it changes only the speed.
        blocks: A re-iterable of (A, b) or (A, b, weights), or a function that returns a fresh
            iterator of them. A may have 1,024 columns (16,384 if sparse), and b 256.
        loss, intercept, ridge, scale, init, throw: As for `sketchjax.regress`. Each value of a
            loss's parameters, as in `Quantile(taus)`, counts as a copy of b's columns.
        sketch_size: The rows of the sample, 65,536 by default. Refinement raises it to at least
            4,096, 64 for each unknown and 256 for each target.
        refine: False reads the blocks once, so that an iterator will do, and fits the sample.
        tol: The passes end with a step that moves the fitted values and the scale by less than
            this share of a typical residual. What is left is about √(unknowns/sketch_size) times
            that. The default is 2e-7 (1e-5 for float32 data, 1e-11 for L1 and Quantile).
        max_steps: The most passes after the first, 30 by default. `Fit.steps` counts them, or the
            solver's own steps where the stream was solved in memory.
    """
    key, refine, throw = as_key(key), as_flag(refine, "refine"), as_flag(throw, "throw")
    source = Source(blocks, "stream.regress", labelled=True, once=not refine, throw=throw)
    max_steps = _MAX_STEPS if max_steps is None else int(as_max_steps(max_steps))
    with jax.enable_x64(True):
        # The scale may have one value for each target, so it waits for the first block.
        batch = make_model(loss, intercept, ridge, None if np.ndim(scale) else scale, (), throw)[
            1
        ].batch
        tol = as_number(tol, "tol", DOUBLE, throw)
        source.open(math.prod(batch))
        whole, columns = make_model(loss, intercept, ridge, scale, source.target_shape, throw)
        models, intercept, ridge = (
            column_models(whole, columns),
            whole.intercept,
            ridge_of(whole, DOUBLE),
        )
        starts = None if init is None else column_starts(init, source, columns, "init")
        for j, model in enumerate(models):
            if not all(map(in_range, (ridge, model.scale, tol), ("ridge", "scale", "tol"))):
                source.faults[j] = Status.BAD_PARAMETER
        rng = generator(key)
        pilot = first_pass(
            rng, source, intercept, sample_size(source, intercept, sketch_size, refine)
        )
        faults = np.where((source.faults == 0) & (pilot.total == 0), Status.NO_DATA, source.faults)
        faults = np.where(
            (faults == 0) & pilot.uneven & models[0].loss.convex, Status.UNEVEN_ROWS, faults
        )
        estimates = {j: Estimate.failed((source.width,), DOUBLE, s) for j, s in enumerate(faults)}
        targets = np.flatnonzero(faults == 0).tolist()
        if targets and pilot.frame is None:
            A, b, weights = as_in_memory(source, pilot)
            options = {"intercept": intercept, "ridge": ridge, "scale": scale, "init": init}
            fit = regression.regress(key, A, b, loss, weights=weights, throw=False, **options)
            each = columns.split(Estimate._make(jax.tree.leaves(fit)[: len(Estimate._fields)]))
            estimates |= {j: each[j] for j in targets}
        elif targets:
            passes = max_steps if refine else None
            estimates |= fit_stream(key, rng, source, models, pilot, targets, starts, tol, passes)
    estimate = columns.join(list(estimates.values()))
    report(estimate.status, "stream.regress", throw=throw, name=Batch(batch).name)
    loss, ridge = broadcast((whole.loss, ridge), batch)
    fitted: tuple = as_given(loss), ridge, intercept, source.weighted
    fitted += len(source.target_shape), source.names, refine or pilot.frame is None
    return source.deliver(Fit(*estimate, *fitted))
