"""`stream.regress`."""

from typing import Any

import chex
import jax
import numpy as np

from sketchjax import regression
from sketchjax.arguments.data import as_key
from sketchjax.arguments.options import as_flag, as_max_steps, as_number, earlier_result, in_range
from sketchjax.arguments.probing import as_given
from sketchjax.core.boundary import public
from sketchjax.losses import Huber, Loss
from sketchjax.regression.arguments import ridge_of
from sketchjax.regression.fit import Estimate, Fit
from sketchjax.status import Status, report
from sketchjax.stream.arguments import as_in_memory, check_layout, make_model
from sketchjax.stream.pilot import first_pass, sample_size
from sketchjax.stream.reservoir import generator
from sketchjax.stream.rows import DOUBLE, stacked
from sketchjax.stream.source import Source
from sketchjax.stream.stages import failed, fit_stream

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
    scale: chex.Numeric | None = None,
    sketch_size: int | None = None,
    refine: bool = True,
    init: Fit | None = None,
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
        loss, intercept, ridge, scale, init, throw: As for `sketchjax.regress`.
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
        model = make_model(loss, intercept, ridge, scale, throw)
        intercept, tol = model.intercept, as_number(tol, "tol", DOUBLE, throw)
        source.open()
        if init is not None:
            check_layout(earlier_result(init, Fit, "regress"), source, "init")
        if not all(map(in_range, (ridge_of(model), model.scale, tol), ("ridge", "scale", "tol"))):
            source.faults[:] = Status.BAD_PARAMETER
        rng = generator(key)
        pilot = first_pass(
            rng, source, intercept, sample_size(source, intercept, sketch_size, refine)
        )
        faults = np.where((source.faults == 0) & (pilot.total == 0), Status.NO_DATA, source.faults)
        faults = np.where(
            (faults == 0) & pilot.uneven & model.loss.convex, Status.UNEVEN_ROWS, faults
        )
        estimates = {j: failed(source.width, status) for j, status in enumerate(faults)}
        targets = np.flatnonzero(faults == 0).tolist()
        if targets and pilot.frame is None:
            A, b, weights = as_in_memory(source, pilot)
            options = {"intercept": intercept, "ridge": ridge, "scale": scale, "init": init}
            fit = regression.regress(key, A, b, loss, weights=weights, throw=False, **options)
            fields = jax.device_get(jax.tree.leaves(fit)[: len(Estimate._fields)])
            for j in targets:
                estimates[j] = Estimate(*(v[..., j] if source.target_shape else v for v in fields))
        elif targets:
            passes = max_steps if refine else None
            estimates |= fit_stream(key, rng, source, model, pilot, targets, init, tol, passes)
    estimate: Estimate = (
        stacked(list(estimates.values()), -1) if source.target_shape else estimates[0]
    )
    report(estimate.status, "stream.regress", throw=throw)
    ridge = ridge_of(model)
    fitted: tuple = (
        as_given(model.loss),
        ridge,
        model.intercept,
        source.weighted,
    )
    fitted += len(source.target_shape), source.names, refine or pilot.frame is None
    return source.deliver(Fit(*estimate, *fitted))
