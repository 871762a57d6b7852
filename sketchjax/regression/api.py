"""`regress` and `lstsq`."""

import functools
from collections.abc import Callable
from typing import Any

import chex
import jax
import numpy as np
import optax

from sketchjax.arguments.data import (
    as_key,
    check_entry_order,
    check_row_order,
    column_names,
    compute_dtype,
    numeric,
)
from sketchjax.arguments.options import as_flag, as_max_steps, as_number, earlier_result
from sketchjax.arguments.padding import can_pad
from sketchjax.arguments.probing import as_given
from sketchjax.core.boundary import public
from sketchjax.core.sharding import with_automatic_axes
from sketchjax.core.transfer import host_precision
from sketchjax.losses import L2, Huber, Loss
from sketchjax.operators.dense import Dense
from sketchjax.regression import one_pass
from sketchjax.regression.arguments import (
    as_solver,
    can_try_again,
    deciding_arrays,
    describe_bad_values,
    make_problem,
    ridge_of,
    start_from,
)
from sketchjax.regression.exact import fit_exactly
from sketchjax.regression.fit import Estimate, Fit, Start
from sketchjax.regression.problem import RegressionProblem
from sketchjax.regression.search import Options
from sketchjax.regression.sketch_choice import choose_sketch
from sketchjax.sketches import Sketch
from sketchjax.status import Status, report

_HUBER = Huber()


@public
def regress(
    key: chex.PRNGKey,
    A: Any,
    b: Any,
    loss: Loss = _HUBER,
    *,
    weights: Any = None,
    intercept: bool = False,
    ridge: chex.Numeric = 0.0,
    scale: chex.Numeric | None = None,
    sketch: Sketch | Callable[..., Sketch] | None = None,
    sketch_size: int | None = None,
    solver: optax.GradientTransformation | optax.MultiSteps | None = None,
    refine: bool = True,
    init: Fit | None = None,
    tol: chex.Numeric | None = None,
    max_steps: chex.Numeric | None = None,
    throw: bool = True,
) -> Fit:
    """Minimise s²·Σ wᵢ·M(rᵢ/s) + (ridge/2)·‖coef‖², where r = b − A·coef − intercept.

    The fit works under `jit`, `vmap`, `grad` and `jvp`. Its derivatives in A, b, the weights, the
    ridge, the scale and the loss's parameters come from the implicit function theorem.

    >>> import jax, numpy as np, sketchjax as sj
    >>> x = np.arange(20.0)
    >>> y = np.where(x == 7, 1000, 2 * x + 1)
    >>> fit = sj.regress(jax.random.key(0), x[:, None], y, intercept=True)
    >>> print(f"{fit.coef[0]:.6f} {fit.intercept:.6f}")
    2.000000 1.000000

    Args:
        key: The PRNG key. With `refine=True` and a convex loss, it changes only the speed.
        A: The n×d matrix: an array, a data frame, or SciPy, BCOO or BCSR sparse. Its smaller side
            may be at most 16,384.
        b: The targets, of shape (n,) or (n, t). Each column is a regression of its own.
        loss: M, from `sketchjax.losses`. One that is not convex gives an MM-estimate.
        weights: How many times each row counts, of shape (n,) or b's. A row of weight 0 may hold
            NaN. Where the positive weights have a mean under 1, only their ratios set the degrees
            of freedom.
        intercept: Whether to fit an intercept. The ridge leaves it alone.
        ridge: The penalty on ‖coef‖².
        scale: s. None estimates it: as median(|r|)/0.67449 for a convex loss, and as the S-scale
            otherwise. With more unknowns than half the rows, it leaves out the rows that a fit can
            pass through. L2, L1, Lp and Quantile have none.
        sketch: A sketch with n columns, or a family such as `sj.SRHT` or `sj.sensitivity_sample`.
            None leaves the choice to the library, which may use no sketch at all.
        sketch_size: The rows of the sketch.
        solver: An optax optimiser, or anything with its `init` and `update`, for the small problem
            in place of reweighted least squares.
        refine: Whether to go on from the small problem's solution to the true optimum.
        init: An earlier fit to start from.
        tol: For smooth losses, the largest cosine between ψ(r/s) and the columns of A. The default
            is 2e-8 (1e-12 for small problems, 1e-6 in float32), and the level of rounding for
            least squares. For L1 and Quantile it is the duality gap per row, over the size of the
            residuals near the fit.
        max_steps: The most iterations of any stage on the full data.
        throw: Whether bad values raise outside transformations. Otherwise, and always inside them,
            that problem gets NaN results and a `status` that says why.

    Returns:
        A `Fit`. For float64 host data while JAX's x64 mode is off, it holds NumPy float64 arrays.
    """
    key, names = as_key(key), column_names(A)
    refine, throw, solver = as_flag(refine, "refine"), as_flag(throw, "throw"), as_solver(solver)
    check_row_order({"A": A, "b": b, "weights": weights})
    check_entry_order({"b": b, "weights": weights})
    A, b = numeric(A, "A"), numeric(b, "b")
    deciding = deciding_arrays(A, b)
    with host_precision(*deciding) as to_caller:
        dtype = compute_dtype(*deciding)
        make = functools.partial(
            make_problem, A, b, loss, weights, intercept, ridge, scale, dtype, throw=throw
        )
        # A sketch is one of the caller's own rows, so only a fit without one may be padded.
        unsketched = refine and sketch is None and sketch_size is None and solver is None
        problem = make(pad=unsketched)
        chosen, sample_size = choose_sketch(key, problem, sketch, sketch_size, solver, refine)
        if not unsketched and chosen is None and sample_size is None and can_pad(A, b):
            problem = make(pad=True)
        options = Options(
            chosen,
            None if init is None else _as_start(init, problem),
            as_number(tol, "tol", dtype, throw),
            as_max_steps(max_steps),
            solver,
            # An eager call compiles the rotation only if it turns out to be needed.
            rotate="later" if can_try_again(problem) else "if small",
        )
        estimate = _solve(key, problem, options, refine, sample_size)
        if options.rotate == "later" and _has_uneven_rows(estimate):
            problem = problem.replace(matrix=Dense(problem.matrix.todense()))
            estimate = _solve(key, problem, options.replace(rotate="now"), refine, sample_size)
        report(
            estimate.status, "regress", throw=throw, explain=lambda: describe_bad_values(problem)
        )
        ridge = ridge_of(problem)
        loss = as_given(problem.loss)
        fitted = (loss, ridge, problem.intercept, weights is not None, problem.b.ndim - 1, names)
        refined = refine or (chosen is None and sample_size is None)
        fields: tuple[Any, ...] = (*estimate, *fitted, refined)
        return to_caller(Fit(*fields))


def lstsq(key: chex.PRNGKey, A: Any, b: Any, **options: Any) -> Fit:
    """Least squares: `regress` with `L2()`, and the same options.

    It is as accurate as a QR factorisation up to a condition number of 10¹² in float64 and 10⁴ in
    float32, after scaling the columns. Collinear and wide matrices get the solution of least norm
    in scaled columns.
    """
    return regress(key, A, b, L2(), **options)


def _has_uneven_rows(estimate: Estimate) -> bool:
    return bool((np.asarray(estimate.status) == int(Status.UNEVEN_ROWS)).any())


def _as_start(init: Fit, problem: RegressionProblem) -> Start:
    earlier_result(init, Fit, "regress")
    shape = (problem.matrix.shape[1], *problem.b.shape[1:])
    if init.coef.shape != shape:
        raise ValueError(
            f"init has coefficients of shape {init.coef.shape}, but this fit needs {shape}"
        )
    return start_from(init, problem.b.dtype)


@functools.partial(jax.jit, static_argnums=(3, 4))
def _solve(
    key: jax.Array,
    problem: RegressionProblem,
    options: Options,
    refine: bool,
    sample_size: int | None,
) -> Estimate:
    solve = functools.partial(_solve_targets, refine=refine, sample_size=sample_size)
    return with_automatic_axes(solve, key, problem, options)


def _solve_targets(
    key: jax.Array,
    problem: RegressionProblem,
    options: Options,
    refine: bool,
    sample_size: int | None,
) -> Estimate:
    def one_target(single: RegressionProblem, start: Start | None) -> Estimate:
        sketch = options.sketch
        if sample_size is not None:
            sketch = one_pass.importance_sample(key, sample_size, single)
        if refine or sketch is None:
            return fit_exactly(key, single, options.replace(sketch=sketch, start=start))
        return one_pass.fit_sketch(key, single, sketch, options.replace(sketch=None, start=start))

    return problem.for_each_target(one_target, options.start)
