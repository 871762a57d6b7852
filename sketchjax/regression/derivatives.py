"""The equations that each kind of fit satisfies, from which its derivatives follow."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from sketchjax.core.implicit import attach_derivative, known_value
from sketchjax.core.products import dot
from sketchjax.core.tracing import filled, pytree, when
from sketchjax.linalg.rank import positive_or
from sketchjax.linalg.scale import S_LOSS, ScaleRule
from sketchjax.linalg.whitening import in_basis, inverse_root, precise_gram
from sketchjax.losses import traits_of
from sketchjax.regression.fit import Estimate
from sketchjax.regression.loss_forms import is_linear_program
from sketchjax.regression.problem import RegressionProblem
from sketchjax.regression.scale_choice import estimated_scale
from sketchjax.regression.search import Found
from sketchjax.status import Status

# A ridge of this many roundings of the data's own stiffness leaves a derivative three digits.
_FIRM = 1e3


@pytree
class _Optimum:
    """The differentiable problem around a solution. `residual` is its value there, if known."""

    problem: RegressionProblem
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
        root = inverse_root(
            hessian + problem.eps**0.8 * typical * jnp.eye(len(basis), dtype=basis.dtype)
        )

        def solve(vector: jax.Array) -> jax.Array:
            right = dot(vector, basis)
            first = dot(root, dot(right, root))
            # One step of refinement removes that damping from the directions that do not need it.
            return dot(basis, first + dot(root, dot(right - dot(hessian, first), root)))

        return solve


def differentiable(problem: RegressionProblem, found: Found) -> Estimate:
    """The estimate for `found`, with its derivatives in every value of `problem`."""
    design = problem.design.replace(shift=found.shift, gain=found.coordinates.gain)
    scale = problem.reported_scale(found.scale, found.exact)
    values: tuple[Any, ...] = *design.to_coefficients(found.x), scale, found.objective
    # The rest of this file is traced only if a derivative is taken.
    values = known_value(_moving_estimate, values, (problem, found))
    return Estimate._make((*values, found.rank, found.steps, found.status)).flagged(found.status)


def _moving_estimate(at: tuple[RegressionProblem, Found]) -> tuple[jax.Array, ...]:
    """The coefficients, the intercept, the scale and the objective, as functions of the problem."""
    problem, found = at
    usable = found.status < int(Status.NONFINITE)
    problem, found = problem.harmless(usable), _harmless(usable, found)
    frame = found.coordinates
    design = problem.design.replace(shift=found.shift, gain=frame.gain, live=problem.usable_rows())
    posed = problem.standardised(design.precentred())
    held, drifting = _null_directions(posed, found)
    optimum = _Optimum(posed, frame.basis + held, found.residual)

    scale = found.scale if problem.scale is None else problem.scale
    if (check := traits_of(problem.loss).check) is not None and check.width is not None:
        scale = check.width
    rule = estimated_scale(posed, found.rank, frame.freedom)
    if is_linear_program(problem.loss):
        parameters = (optimum, scale, found.dual, _constraint_weights(posed, found))
        x = attach_derivative(_vertex_equations, _vertex_solve, found.x, parameters)
    elif problem.estimates_scale and problem.loss.convex:
        x, scale = _with_scale(optimum, rule, found.x, found)
    else:
        if found.s_estimate is not None:
            robust = _Optimum(optimum.problem.replace(loss=S_LOSS), optimum.basis, None)
            scale = _with_scale(robust, rule, found.s_estimate, found)[1]
        x = attach_derivative(_stationarity, _newton_solve, found.x, (optimum, scale))

    # The zero comes from x because vmap needs a value to be batched wherever its tangent is.
    x += known_value(_null_drift, 0 * found.x, (posed, drifting, found))
    cost = known_value(_objective, found.objective, (problem, optimum, x, scale))
    return *design.to_coefficients(x), problem.reported_scale(scale, found.exact), cost


def _harmless(usable: jax.Array, found: Found) -> Found:
    """As `RegressionProblem.harmless`."""
    # These depend on A and the weights alone, so that targets can share them.
    shift, gain = (jnp.where(jnp.isfinite(v), v, 0) for v in (found.shift, found.coordinates.gain))
    scale, spread = filled(usable, (found.scale, found.spread), 1)
    found = filled(usable, found, 0)
    frame = found.coordinates._replace(gain=gain)
    return found._replace(shift=shift, coordinates=frame, scale=scale, spread=spread)


def _null_directions(problem: RegressionProblem, found: Found) -> tuple[jax.Array, jax.Array]:
    """The null directions that a ridge holds firmly enough to join the Hessian, and the others."""
    null = found.coordinates.null
    if problem.penalty is None or found.dual is not None:
        return 0 * null, null
    firm = found.coordinates.held & ((null**2).sum(0) * (_FIRM * problem.eps) < 1)
    return null * firm, null * ~firm


def _null_drift(at: tuple[RegressionProblem, jax.Array, Found]) -> jax.Array:
    """To first order, the move along the null directions that are not in the Hessian."""
    problem, (null, found) = at[0], lax.stop_gradient(at[1:])
    design, fixed, eps = problem.design, lax.stop_gradient(problem), problem.eps
    weights, basis = problem.weigh(jnp.ones_like(problem.b)), found.coordinates.basis

    def least_norm(_: jax.Array) -> jax.Array:
        # Least norm in scaled columns means diag(G)·x = G·y for some y, with G the Gram matrix of
        # the centred columns. As the data moves, so do the null space and the scales.
        x = found.x.at[-1].set(0) if design.intercept else found.x
        fitted = fixed.design.times(dot(basis, dot(x, basis)))
        squares = design.column_squares(weights) / problem.total
        if design.intercept:
            squares -= (design.transposed_times(weights) / problem.total) ** 2
            fitted -= problem.mean(fitted)
        return design.transposed_times(weights * fitted) / problem.total - squares * x

    def against_ridge(_: jax.Array) -> jax.Array:
        # With a ridge, the rows' gradients move x along any direction that they begin to see.
        psi = fixed.loss.psi(fixed.residual(found.x) / found.scale)
        psi = psi if found.dual is None else jnp.where(weights > 0, found.dual, psi)
        degree = 2 if fixed.degree is None else fixed.degree
        unit = found.scale ** (degree - 1) * found.spread ** jnp.maximum(2 - degree, 0)
        return design.transposed_times(weights * psi) / problem.total * unit

    ridged = found.coordinates.held
    push = when(null.any() & ~ridged, least_norm, jnp.zeros_like(found.x))
    if problem.penalty is not None:
        push = when(null.any() & ridged, against_ridge, push)
        # The derivative grows as 1/ridge, and must stay finite.
        null /= jnp.maximum(jnp.abs(null).max(0) * eps**2, 1)
    return dot(null, dot(push, null))


def _objective(at: tuple[RegressionProblem, _Optimum, jax.Array, jax.Array]) -> jax.Array:
    problem, optimum, x, scale = at
    coef = optimum.problem.design.to_coefficients(x)[0]
    return problem.objective(optimum.residual_at(x), coef, scale)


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
    free = rule.equation(optimum.residual_at(x), optimum.problem.weights, scale)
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
    """With a ridge the dual values matter too. The constraints of the rows on
    it then become a quadratic penalty, of which this is the inverse weight.
    """
    problem, stiffness = optimum.problem, optimum.problem.stiffness(scale)
    assert stiffness is not None
    size = jnp.trace(in_basis(stiffness, optimum.basis)) * len(problem.b)
    return lax.stop_gradient(jnp.where(size > 0, problem.eps**0.5 / jnp.maximum(size, 1), 0))


def _constraint_weights(problem: RegressionProblem, found: Found) -> jax.Array:
    """The active rows hold the fit. Where it is not unique, the others hold it faintly."""
    assert found.active is not None and found.unique is not None
    ridged = found.coordinates.held
    faint = jnp.where(found.unique | ridged, 0, problem.eps**0.5 / len(problem.b))
    return jnp.where(found.active, 1, faint).astype(problem.b.dtype)


def _vertex_equations(x: jax.Array, parameters: Any) -> jax.Array:
    """The active rows stay on the fit."""
    optimum, scale, dual, constraints = parameters
    problem, residual = optimum.problem, optimum.residual_at(x)
    violation = constraints * (residual - lax.stop_gradient(residual)) / scale
    if problem.penalty is None:
        return problem.design.transposed_times(problem.weigh(violation)) / problem.total
    slack, tau = _slack(optimum, scale), problem.loss.tau
    duals = violation + slack * (dual + (tau - lax.stop_gradient(tau)))
    return problem.downhill_from(
        problem.design.transposed_times(problem.weigh(duals)), slack * x, scale
    )


def _vertex_solve(x: jax.Array, parameters: Any, change: jax.Array) -> jax.Array:
    optimum, scale, _, constraints = parameters
    stiffness = optimum.problem.stiffness(scale)
    penalty = None if stiffness is None else _slack(optimum, scale) * stiffness
    return -scale * optimum.invert(constraints, penalty)(change)
