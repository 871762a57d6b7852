"""`stream.summarize`."""

import dataclasses
import math
from typing import Any

import jax
import numpy as np

from sketchjax import regression
from sketchjax.arguments.options import as_flag
from sketchjax.core.boundary import public
from sketchjax.core.stacking import stacked_unless_equal
from sketchjax.regression.fit import Fit
from sketchjax.regression.inference.api import check_request
from sketchjax.regression.inference.covariance import Errors
from sketchjax.regression.inference.summary import Summary
from sketchjax.stream.arguments import (
    Columns,
    as_in_memory,
    column_models,
    column_starts,
    make_model,
)
from sketchjax.stream.covariance import standard_errors
from sketchjax.stream.pilot import first_pass, sample_size
from sketchjax.stream.reservoir import generator
from sketchjax.stream.rows import DOUBLE, regroup
from sketchjax.stream.source import Source


@public
def summarize(
    fit: Fit,
    blocks: Any,
    *,
    kind: str = "sandwich",
    clusters: Any = None,
    refine: bool = True,
    sketch_size: int | None = None,
    throw: bool = True,
) -> Summary:
    """`sketchjax.summarize` for rows that arrive in blocks.

    It takes two passes, and a third for the bandwidth of L1, Lp and Quantile.

    Args:
        fit: The result of `regress` or `stream.regress`.
        blocks: As for `stream.regress`.
        kind: "sandwich" or "iid", as for `sketchjax.summarize`.
        clusters: An array of labels for each block, as a list or a function that returns an
            iterator. Memory then grows with the number of clusters.
        refine: False reads the blocks once, and estimates the errors from a sample of the rows.
        sketch_size: The rows of that sample.
        throw: Whether bad values raise. Otherwise their targets' errors are NaN.
    """
    check_request(fit, kind, clusters is not None)
    if fit.labels is not None:
        raise ValueError("a stream has no groups; pass one fit, and the blocks of its own rows")
    refine, throw = as_flag(refine, "refine"), as_flag(throw, "throw")
    if clusters is not None and (not refine or hasattr(clusters, "shape")):
        raise ValueError("clusters needs refine=True, and one array of labels for each block")
    # Bad values that the fit has flagged already leave their targets' errors NaN.
    at_once = throw and bool(np.isfinite(np.asarray(fit.scale)).all())
    source = Source(blocks, "stream.summarize", labelled=True, once=not refine, throw=at_once)
    with jax.enable_x64(True):
        batch = fit.batch_shape
        loss, ridge = (stacked_unless_equal(part, len(batch)) for part in (fit.loss, fit.ridge))
        model = make_model(loss, fit.has_intercept, ridge, None)[0]
        source.open(math.prod(batch))
        columns = Columns(batch, source.target_shape)
        starts, models = column_starts(fit, source, columns, "fit"), column_models(model, columns)
        targets = [j for j, start in enumerate(starts) if np.isfinite(start.scale)]
        size = sample_size(source, model.intercept, sketch_size, refine)
        pilot = first_pass(generator(jax.random.key(0)), source, model.intercept, size)
        if fit.has_weights and not source.weighted:
            raise ValueError("the fit was made with weights; give the blocks the same weights")
        sound = [j for j in targets if not source.faults[j] and pilot.total[j]]
        if throw and sound != targets:
            raise ValueError("the blocks have bad values or no weight where the fit had none")
        # The kept rows do not show a bad value that was skipped.
        in_memory = sound and sound == targets and pilot.frame is None and clusters is None
        if in_memory:
            A, b, weights = as_in_memory(source, pilot)
            plain = dataclasses.replace(fit, has_weights=False, refined=True)
            summary = regression.summarize(plain, A, b, weights=weights, kind=kind)
            errors = Errors(*(getattr(summary, name) for name in Errors._fields))
        else:
            chunks = source.chunks if refine else lambda _: regroup([pilot.rows], source.length)
            found = standard_errors(starts, models, source, pilot, sound, chunks, kind, clusters)
            unknown = Errors.unknown((source.width,), DOUBLE)
            errors = columns.join([found.get(j, unknown) for j in range(len(models))])
    fields: tuple[Any, ...] = (
        *source.deliver(errors),
        kind if clusters is None else "cluster-robust",
    )
    return Summary(fit, *fields)
