"""`regress` and `lstsq`."""

import functools
from collections.abc import Callable
from typing import Any

import chex
import optax

from sketchjax.arguments.data import (
    as_key,
    check_entry_order,
    check_row_order,
    column_names,
    compute_dtype,
    numeric,
)
from sketchjax.arguments.labels import group_numbers
from sketchjax.arguments.options import as_flag, as_max_steps, as_number
from sketchjax.arguments.probing import as_given
from sketchjax.core.boundary import public
from sketchjax.core.internals import is_eager
from sketchjax.core.stacking import broadcast
from sketchjax.core.transfer import host_precision
from sketchjax.losses import L2, Huber, Loss
from sketchjax.regression.arguments import (
    as_solver,
    coefficient_shape,
    deciding_arrays,
    make_problem,
    ridge_of,
)
from sketchjax.regression.batch import Batch
from sketchjax.regression.dispatch import solve
from sketchjax.regression.fit import Estimate, Fit
from sketchjax.regression.groups import Groups
from sketchjax.regression.search import Options
from sketchjax.regression.sketch_choice import choose_sketch, uses_sketch
from sketchjax.regression.starts.given import as_start
from sketchjax.sketches import Sketch
from sketchjax.status import Status

_HUBER = Huber()


@public
def regress(
    key: chex.PRNGKey,
    A: Any,
    b: Any,
    loss: Loss = _HUBER,
    *,
    weights: Any = None,
    groups: Any = None,
    num_groups: int | None = None,
    intercept: bool = False,
    ridge: chex.Numeric = 0.0,
    scale: Any = None,
    sketch: Sketch | Callable[..., Sketch] | None = None,
    sketch_size: int | None = None,
    solver: optax.GradientTransformation | optax.MultiSteps | None = None,
    refine: bool = True,
    init: Any = None,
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
            may be at most 16,384. Leading axes make a batch of problems.
        b: The targets, of shape (n,) or (n, t) after A's leading axes. Each column is a regression
            of its own. A batch may share one b of shape (n,).
        loss: M, from `sketchjax.losses`. One that is not convex gives an MM-estimate. An array of
            parameters, as in `Quantile([0.1, 0.9])`, gives one fit for each.
        weights: How many times each row counts, of shape (n,) or b's. A row of weight 0 may hold
            NaN. Where the positive weights have a mean under 1, only their ratios set the degrees
            of freedom.
        groups: One label for each row, to get one fit for each label. Traced labels must be
            integers from 0. Others are sorted, and kept in `Fit.labels`.
        num_groups: How many groups integer labels refer to. Traced labels need it, as a constant.
        intercept: Whether to fit an intercept. The ridge leaves it alone.
        ridge: The penalty on ‖coef‖².
        scale: s. None estimates it: as median(|r|)/0.67449 for a convex loss, and as the S-scale
            otherwise. With more unknowns than half the rows, it leaves out the rows that a fit can
            pass through. L2, L1, Lp and Quantile have none. An array gives each target or each
            problem its own.
        sketch: A sketch with n columns, or a family such as `sj.SRHT` or `sj.sensitivity_sample`.
            None leaves the choice to the library, which may use no sketch at all.
        sketch_size: The rows of the sketch.
        solver: An optax optimiser, or anything with its `init` and `update`, for the small problem
            in place of reweighted least squares.
        refine: Whether to go on from the small problem's solution to the true optimum.
        init: An earlier fit, or an array of coefficients, to start from.
        tol: For smooth losses, the largest cosine between ψ(r/s) and the columns of A. The default
            is 2e-8 (1e-12 for small problems, 1e-6 in float32), and the level of rounding for
            least squares. For L1 and Quantile it is the duality gap per row, over the size of the
            residuals near the fit.
        max_steps: The most iterations of any stage on the full data.
        throw: Whether bad values raise outside transformations. Otherwise, and always inside them,
            that problem gets NaN results and a `status` that says why.

    Returns:
        A `Fit`. For float64 host data while JAX's x64 mode is off, it holds NumPy float64 arrays.
        Many fits are one `Fit` with leading axes: first the loss's, then those of A or the groups.
    """
    key, names = as_key(key), column_names(A)
    refine, throw, solver = as_flag(refine, "refine"), as_flag(throw, "throw"), as_solver(solver)
    check_row_order({"A": A, "b": b, "weights": weights, "groups": groups})
    check_entry_order({"b": b, "weights": weights})
    A, b = numeric(A, "A"), numeric(b, "b")
    numbers, count, labels = None, None, None
    if groups is not None:
        if isinstance(sketch, Sketch):
            raise ValueError("groups differ in length, so sketch must be a family such as sj.SRHT")
        strict = throw and is_eager()
        numbers, labels = group_numbers(groups, A, strict, count=num_groups)
        count = len(labels)
    elif num_groups is not None:
        raise ValueError("num_groups needs groups")
    # Gathering the groups reads every row, so a sketch of them would save little.
    rows = 0 if groups is not None or len(A.shape) < 2 else A.shape[-2]
    size = rows, sum(A.shape[-1:]) + as_flag(intercept, "intercept")
    sketched = uses_sketch(size, sketch, sketch_size, solver, refine)
    deciding = deciding_arrays(A, b)
    with host_precision(*deciding) as to_caller:
        dtype = compute_dtype(*deciding)
        # A sketch is one of the caller's own rows, so only a fit without one may be padded.
        problem, shape = make_problem(
            A, b, loss, weights, intercept, ridge, scale, dtype,
            throw=throw, pad=not sketched, groups=count,
        )  # fmt: skip
        batch = Batch(shape, None if count is None else Groups.of(numbers, count), labels)
        coefficients = coefficient_shape(A, b)
        options = Options(
            start=as_start(init, coefficients, shape, dtype),
            tol=as_number(tol, "tol", dtype, throw),
            max_steps=as_max_steps(max_steps),
            solver=solver,
        )
        choose = functools.partial(
            choose_sketch, key, sketch=sketch, size=sketch_size, refine=refine
        )
        blank = Estimate.failed(coefficients, dtype, Status.NO_DATA)
        estimate = solve(key, batch, problem, options, choose if sketched else None, refine, blank)
        batch.report(estimate.status, problem, "regress", throw)
        loss, ridge = broadcast((problem.loss, ridge_of(problem, dtype)), shape)
        fitted = (as_given(loss), ridge, problem.intercept, weights is not None)
        described = (len(coefficients) - 1, names, refine or not sketched, labels)
        fields: tuple[Any, ...] = (*estimate, *fitted, *described)
        return to_caller(Fit(*fields))


def lstsq(key: chex.PRNGKey, A: Any, b: Any, **options: Any) -> Fit:
    """Least squares: `regress` with `L2()`, and the same options.

    It is as accurate as a QR factorisation up to a condition number of 10¹² in float64 and 10⁴ in
    float32, after scaling the columns. Collinear and wide matrices get the solution of least norm
    in scaled columns.
    """
    return regress(key, A, b, L2(), **options)
