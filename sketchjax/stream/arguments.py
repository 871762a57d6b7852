"""What `stream.regress` and `stream.summarize` both make of their arguments."""

import math
from typing import Any, NamedTuple

import jax
import numpy as np

from sketchjax.core.stacking import Shape, broadcast, one_of
from sketchjax.linalg.whitening import Whitening
from sketchjax.regression.arguments import make_problem
from sketchjax.regression.fit import Fit, Start
from sketchjax.regression.problem import RegressionProblem
from sketchjax.regression.starts.given import as_start
from sketchjax.stream.pilot import Pilot
from sketchjax.stream.rows import DOUBLE
from sketchjax.stream.source import Source


class Columns(NamedTuple):
    """A stream fits one column for each entry of the loss's `batch` and each of its `targets`."""

    batch: Shape
    targets: Shape

    def split(self, results: Any) -> list[Any]:
        """For each column, its part of `results`, which are shaped like the fields of a `Fit`."""
        return [
            jax.tree.map(lambda a, i=index, j=target: np.asarray(a)[(*i, ..., *j)], results)
            for index in np.ndindex(self.batch)
            for target in np.ndindex(self.targets)
        ]

    def join(self, parts: list[Any]) -> Any:
        """The inverse of `split`."""

        def join(*leaves: Any) -> np.ndarray:
            own = np.shape(leaves[0])
            table = np.reshape(leaves, (math.prod(self.batch), math.prod(self.targets), -1))
            return table.swapaxes(1, 2).reshape(self.batch + own + self.targets)

        return jax.tree.map(join, *parts)


def make_model(
    loss: Any, intercept: Any, ridge: Any, scale: Any, targets: Shape = (), throw: bool = False
) -> tuple[RegressionProblem, Columns]:
    """The checked options, as a problem on one placeholder row."""
    A, b = np.zeros((1, 1)), np.zeros((1, *targets))
    model, batch = make_problem(A, b, loss, None, intercept, ridge, scale, DOUBLE, throw=throw)
    return model.replace(b=np.zeros(1)), Columns(batch, targets)


def column_models(model: RegressionProblem, columns: Columns) -> list[RegressionProblem]:
    """The result of `make_model` for each column."""
    each = [one_of(model, index) for index in np.ndindex(columns.batch)]
    return [
        one if np.ndim(one.scale) == 0 else one.replace(scale=one.scale[(*target, ...)])
        for one in each
        for target in np.ndindex(columns.targets)
    ]


def as_in_memory(source: Source, pilot: Pilot) -> tuple[Any, Any, Any]:
    """A, b and the weights of a stream that the first pass has kept whole."""
    A, b, w = (pilot.rows[name].astype(source.dtype, copy=False) for name in "Abw")
    b, w = (values[:, : math.prod(source.target_shape)] for values in (b, w))
    w = w if source.target_shape and (w != w[:, :1]).any() else w[:, 0]
    return A, b.reshape(-1, *source.target_shape), None if (w == 1).all() else w


def column_starts(init: Any, source: Source, columns: Columns, name: str) -> list[Start]:
    """For each column, its part of a fit that was made on blocks like these, or of coefficients."""
    shape = source.width, *source.target_shape
    if isinstance(init, Fit):
        if (own := init.coef.shape[len(init.batch_shape) :]) != shape:
            wanted = f"the blocks call for {shape}"
            raise ValueError(f"{name} has coefficients of shape {own}, but {wanted}")
        if None not in (init.names, source.names) and init.names != source.names:
            made = f"{name} was made on {init.names}"
            raise ValueError(f"A has the columns {source.names}, but {made}")
    return columns.split(broadcast(as_start(init, shape, columns.batch, DOUBLE), columns.batch))


def standardised(start: Start, white: Whitening, intercept: bool) -> np.ndarray:
    """The coefficients of `start` in standardised columns."""
    coef, (shift, gain) = np.asarray(start.coef), jax.device_get(white[:2])
    return np.append(coef / gain, start.intercept + coef @ shift) if intercept else coef / gain
