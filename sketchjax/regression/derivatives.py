"""The equations that each kind of fit satisfies, from which its derivatives follow."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from sketchjax.linalg.dense import dot
from sketchjax.linalg.implicit import attach_derivative, known_value
from sketchjax.linalg.whitening import in_basis, inverse_root, precise_gram
from sketchjax.regression.loss_forms import is_linear_program, traits_of
from sketchjax.regression.problem import Problem, positive_or
from sketchjax.regression.scale import S_LOSS, MedianScale, ScaleRule
from sketchjax.regression.search import Found, s_rule
from sketchjax.regression.task import Estimate, Task, objective, pose
from sketchjax.status import Status
from sketchjax.tracing import pytree, select, when


@pytree
class _Optimum:
    """The differentiable problem around a solution. `residual` is its value there, if known."""

    problem: Problem
    basis: jax.Array
    residual: jax.Array | None

    def residual_at(self, x: jax.Array) -> jax.Array:
        if self.residual is None:
            return self.problem.residual(x)
        return known_value(lambda at: at[0].residual(at[1]), self.residual, (self.problem, x))

    def invert(self, curvature: jax.Array, penalty: jax.Array | None) -> Any:
        """A function that applies the inverse Hessian, within the span of the basis."""
        problem, basis = self.problem, self.basis
        hessian = precise_gram(problem.design, problem.weigh(curvature), basis) / problem.total
        hessian += 0 if penalty is None else in_basis(penalty, basis)
        # Where the optimum is not unique there is no derivative. This keeps it finite.
        typical = lax.stop_gradient(positive_or(problem.mean(jnp.abs(curvature)), 1))
        hessian += problem.eps**0.8 * typical * jnp.eye(len(basis), dtype=basis.dtype)
        root = dot(basis, inverse_root(hessian))
        return lambda vector: dot(root, dot(vector, root))


def differentiable(task: Task, found: Found) -> Estimate:
    """The estimate for `found`, with its derivatives in every value of `task`."""
    status = found.status
    task, found = _harmless(status < int(Status.NONFINITE), task, found)
    # Rows of weight zero stay in where they are finite, since their weights have derivatives.
    live = jnp.ones((), bool)
    if task.weights is not None:
        moderate = jnp.abs(task.b) < jnp.finfo(task.b.dtype).max ** 0.5
        live = (task.weights > 0) | (lax.stop_gradient(task).design().finite_rows() & moderate)
    design = task.design().replace(shift=found.shift, gain=found.gain, live=live)
    optimum = _Optimum(pose(task, design), found.basis, found.residual)

    scale = found.scale if task.scale is None else task.scale
    if (check := traits_of(task.loss).check) is not None and check.width is not None:
        scale = check.width
    if is_linear_program(task.loss):
        parameters = (optimum, scale, found.dual, found.active)
        x = attach_derivative(_vertex_equations, _vertex_solve, found.x, parameters)
    elif task.estimates_scale and task.loss.convex:
        x, scale = _with_scale(optimum, MedianScale(), found.x, found)
    else:
        if found.s_estimate is not None:
            robust = _Optimum(optimum.problem.replace(loss=S_LOSS), found.basis, None)
            scale = _with_scale(robust, s_rule(task, found.rank), found.s_estimate, found)[1]
        x = attach_derivative(_stationarity, _newton_solve, found.x, (optimum, scale))

    fixed = lax.stop_gradient((found.x, found.basis, found.null))
    # The zero comes from x because vmap needs a value to be batched wherever its tangent is.
    x += known_value(_null_drift, 0 * found.x, (design, task.weights, *fixed))
    cost = known_value(_objective, found.objective, (task, optimum, x, scale))
    scale = jnp.ones_like(scale) if task.loss.scale_free else jnp.where(found.exact, 0, scale)
    estimate = Estimate(*design.to_coefficients(x), scale, cost, found.rank, found.steps, status)
    return estimate.flagged(status)


def _harmless(usable: jax.Array, task: Task, found: Found) -> tuple[Task, Found]:
    """Finite stand-ins for a failed problem, whose NaNs would otherwise enter shared gradients."""

    def replaced(tree: Any, value: float) -> Any:
        return select(usable, tree, jax.tree.map(lambda leaf: jnp.full_like(leaf, value), tree))

    weights, loss, ridge, scale = replaced((task.weights, task.loss, task.ridge, task.scale), 0.5)
    task = task.replace(b=replaced(task.b, 0), weights=weights, loss=loss, ridge=ridge, scale=scale)
    # These two depend on A and the weights alone, so that targets can share them.
    shift, gain = (jnp.where(jnp.isfinite(v), v, 0) for v in (found.shift, found.gain))
    zeroed = replaced(found, 0)
    return task, zeroed._replace(shift=shift, gain=gain, scale=replaced(found.scale, 1))


def _null_drift(at: Any) -> jax.Array:
    """To first order, the move within the null space that keeps x of least norm.

    Least norm in scaled columns means diag(G)·x = G·y for some y, with G the Gram matrix. As the
    data moves, so do the null space and the scales.
    """
    design, weights, x, basis, null = at
    weights = jnp.ones(design.shape[0], x.dtype) if weights is None else weights
    x = x.at[-1].set(0) if design.intercept else x
    fixed = lax.stop_gradient(design)
    fitted = when(
        null.any(), lambda _: fixed.times(dot(basis, dot(x, basis))), jnp.zeros_like(weights)
    )
    imbalance = design.transposed_times(weights * fitted) - design.column_squares(weights) * x
    return dot(null, dot(imbalance, null)) / lax.stop_gradient(weights.sum())


def _objective(at: tuple[Task, _Optimum, jax.Array, jax.Array]) -> jax.Array:
    task, optimum, x, scale = at
    coef = optimum.problem.design.to_coefficients(x)[0]
    return objective(task, optimum.residual_at(x), coef, scale)


def _stationarity(x: jax.Array, parameters: tuple[_Optimum, jax.Array]) -> jax.Array:
    optimum, scale = parameters
    return optimum.problem.downhill(x, optimum.residual_at(x), scale)


def _newton_inverse(x: jax.Array, optimum: _Optimum, scale: jax.Array) -> Any:
    curvature = optimum.problem.loss.curvature(optimum.residual_at(x) / scale)
    # A loss such as |r|^1.5 is infinitely stiff at 0.
    curvature = jnp.where(jnp.isfinite(curvature), curvature, optimum.problem.eps**-0.5)
    invert = optimum.invert(curvature, optimum.problem.stiffness(scale))
    return lambda change: -scale * invert(change)


def _newton_solve(x: jax.Array, parameters: tuple[_Optimum, jax.Array], change: Any) -> jax.Array:
    return _newton_inverse(x, *parameters)(change)


def _with_scale(optimum: _Optimum, rule: ScaleRule, x: jax.Array, found: Found) -> Any:
    """x and the scale as one root. At an exact fit the scale stays put."""
    held = found.exact | (found.rank == 0)
    # There the residuals are rounding errors of the size of the scale, and must count as inliers.
    scale = jnp.where(found.exact, 64 * found.scale, found.scale)
    return attach_derivative(_joint_equations, _joint_solve, (x, scale), (optimum, rule, held))


def _scale_equation(root: Any, parameters: Any) -> jax.Array:
    (x, scale), (optimum, rule, held) = root, parameters
    free = rule.equation(optimum.problem, optimum.residual_at(x), scale)
    return jnp.where(held, scale / lax.stop_gradient(scale), free)


def _joint_equations(root: Any, parameters: Any) -> tuple[jax.Array, jax.Array]:
    return _stationarity(root[0], (parameters[0], root[1])), _scale_equation(root, parameters)


def _joint_solve(root: Any, parameters: Any, change: Any) -> tuple[jax.Array, jax.Array]:
    """Eliminates x, which leaves one equation in the scale."""
    (x, scale), optimum = root, parameters[0]
    inverse = _newton_inverse(x, optimum, scale)
    unit = jnp.ones_like(scale)
    follows = inverse(jax.jvp(lambda s: _stationarity(x, (optimum, s)), (scale,), (unit,))[1])
    by_x, by_scale = jax.grad(_scale_equation)(root, parameters)
    pivot = by_scale - dot(by_x, follows)
    direct = inverse(change[0])
    rescaled = (change[1] - dot(by_x, direct)) / jnp.where(pivot == 0, jnp.inf, pivot)
    return direct - follows * rescaled, rescaled


def _slack(optimum: _Optimum, scale: jax.Array) -> jax.Array:
    """With a ridge, the forces on the fit matter too. Rows on it are then very stiff springs."""
    problem, stiffness = optimum.problem, optimum.problem.stiffness(scale)
    assert stiffness is not None
    size = jnp.trace(in_basis(stiffness, optimum.basis)) * len(problem.b)
    return lax.stop_gradient(jnp.where(size > 0, problem.eps**0.5 / jnp.maximum(size, 1), 0))


def _vertex_equations(x: jax.Array, parameters: Any) -> jax.Array:
    """The active rows stay on the fit."""
    optimum, scale, dual, active = parameters
    problem = optimum.problem
    springs = jnp.where(active, optimum.residual_at(x) / scale, 0)
    if problem.penalty is None:
        return problem.design.transposed_times(problem.weigh(springs)) / problem.total
    slack, tau = _slack(optimum, scale), problem.loss.tau
    forces = springs + slack * (dual + (tau - lax.stop_gradient(tau)))
    return problem.pull(problem.design.transposed_times(problem.weigh(forces)), slack * x, scale)


def _vertex_solve(x: jax.Array, parameters: Any, change: jax.Array) -> jax.Array:
    optimum, scale, _, active = parameters
    stiffness = optimum.problem.stiffness(scale)
    penalty = None if stiffness is None else _slack(optimum, scale) * stiffness
    return -scale * optimum.invert(active.astype(x.dtype), penalty)(change)
