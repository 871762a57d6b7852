"""Which sketch a fit uses, and which sketches suit which loss."""

import inspect
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from sketchjax import sketches
from sketchjax.arguments.data import Matrix, as_size
from sketchjax.core.internals import is_traced
from sketchjax.losses import Loss, traits_of
from sketchjax.regression.loss_forms import is_linear_program
from sketchjax.regression.problem import RegressionProblem
from sketchjax.sketches import Sketch, SparseSign
from sketchjax.sketches.sampling.row_sample import chances_of, draw

_USE_SAMPLING = "use sketch=sj.sensitivity_sample, sketch=None or refine=True"


def default_size(unknowns: int) -> int:
    """Rows for a cost about one percent above the optimum."""
    return max(200 * unknowns, 4000)


def default_sketch(key: jax.Array, size: int, problem: RegressionProblem) -> Sketch | None:
    """An oblivious sketch for squares, and None for a sample.

    Adding rows with random signs makes the noise symmetric, which moves any other loss's optimum.
    """
    if not traits_of(problem.loss).quadratic:
        return None
    return SparseSign(key, size, problem.shape[0], nnz_per_column=min(4, size))


def check_pairing(sketch: Sketch, problem: RegressionProblem) -> None:
    """Raise if the sketched problem would fit something other than `problem`."""
    loss, name = problem.loss, type(sketch).__name__
    if sketch.signed and not loss.symmetric:
        raise ValueError(
            f"{name} flips signs at random, so with a loss that is not known to be symmetric "
            f"({loss!r}) refine=False would fit the median; {_USE_SAMPLING}"
        )
    if sketch.power is not None and sketch.power != _power(loss):
        suits = "sums of squares" if sketch.power == 2 else f"Lp({sketch.power})"
        suits = "the losses that all its factors do" if math.isnan(sketch.power) else suits
        raise ValueError(
            f"{name} suits only {suits}, so refine=False would not fit {loss!r}; {_USE_SAMPLING}"
        )
    if not sketch.unbiased and problem.penalty is not None:
        raise ValueError(f"{name} inflates the cost, which weakens a ridge; {_USE_SAMPLING}")
    known = problem.weights is not None and not is_traced(problem.weights)
    if (
        known
        and not takes_weights(sketch)
        and not np.isin(np.asarray(problem.weights), (0, 1)).all()
    ):
        raise ValueError(f"{name} takes only weights of 0 and 1; {_USE_SAMPLING}")


def takes_weights(sketch: Sketch) -> bool:
    """Whether weights other than 0 and 1 carry over: to sampled rows, or as roots into squares."""
    return sketch.sampled_rows is not None or (sketch.power == 2 and sketch.unbiased)


def _power(loss: Loss) -> float | None:
    traits = traits_of(loss)
    if traits.power is not None and not is_traced(loss):
        return float(traits.power)
    return 1.0 if is_linear_program(loss) else 2.0 if traits.quadratic else None


def uses_sketch(shape: tuple[int, int], sketch: Any, size: Any, solver: Any, refine: bool) -> bool:
    """Whether the caller asks for a sketch, or for a rough answer that one would give sooner."""
    named = sketch is not None or size is not None or solver is not None
    return named or (not refine and 2 * default_size(shape[1]) <= shape[0])


def choose_sketch(
    key: jax.Array,
    problem: RegressionProblem,
    sketch: Any,
    size: int | None,
    refine: bool,
) -> tuple[Sketch | None, int | None]:
    """A sketch, or the size of a sensitivity sample to draw for each target."""
    count, unknowns = problem.shape
    if isinstance(sketch, Sketch):
        if sketch.shape[1] != count:
            raise ValueError(f"sketch has n = {sketch.shape[1]}, but A has {count} rows")
        if size not in (None, sketch.shape[0]):
            raise ValueError(f"sketch_size is {size}, but the sketch has {sketch.shape[0]} rows")
    elif sketch is not None and not callable(sketch):
        raise TypeError(f"sketch must be a sketch or a family such as sj.SRHT, got {sketch!r}")
    else:
        usual = default_size(unknowns)
        if sketch is None and size is None and usual >= count:
            sketch, size = sketches.uniform_sample, count
        size = min(usual, count) if size is None else as_size(size, "sketch_size")
        sketch = _build_sketch(key, problem, sketch, size, refine)
    rows = size if sketch is None else sketch.shape[0]
    if not refine and sketch is not None:
        check_pairing(sketch, problem)
    if not refine and rows is not None and rows < min(unknowns, count):
        raise ValueError(
            f"a sketch of {rows} rows cannot determine {unknowns} unknowns; raise sketch_size"
        )
    return sketch, rows if sketch is None else None


def _build_sketch(
    key: jax.Array, problem: RegressionProblem, family: Any, size: int, refine: bool
) -> Any:
    chances = chances_of(family)
    if chances == "sensitivity":
        return None
    if chances == "row" and problem.weights is not None and size < len(problem.b):
        return draw(key, size, _live_rows(problem.weights))
    if family is None and not refine:
        return default_sketch(key, size, problem)
    family = family or sketches.uniform_sample
    parameters = inspect.signature(family).parameters
    if list(parameters)[2:3] != ["A"]:
        sketch = family(key, size, problem.shape[0])
    else:
        # A sampler that looks at the data gets whatever else of the problem it needs.
        matrix, b, loss = jax.lax.stop_gradient((problem.matrix, problem.b, problem.loss))
        if problem.weights is not None:
            matrix, b = _without_dead_rows(matrix, b, problem.weights)
        needed = {name for name, known in parameters.items() if known.default is known.empty}
        extras = {name: value for name, value in (("b", b), ("loss", loss)) if name in needed}
        sketch = family(key, size, matrix, **extras)
    if not isinstance(sketch, Sketch):
        raise TypeError(f"sketch must return a sketch, but it returned {type(sketch).__name__}")
    return sketch


@jax.jit
def _live_rows(weights: jax.Array) -> jax.Array:
    """1 for each row that any target counts, and otherwise 0."""
    return (weights > 0).reshape(len(weights), -1).any(1).astype(weights.dtype)


@jax.jit
def _without_dead_rows(
    matrix: Matrix, b: jax.Array, weights: jax.Array
) -> tuple[Matrix, jax.Array]:
    return matrix.keep_rows(_live_rows(weights) > 0), jnp.where(weights.T > 0, b.T, 0).T
