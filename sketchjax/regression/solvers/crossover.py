"""From an interior point's answer to a vertex, by the simplex method.

Where an edge of the linear program is nearly flat, the normal equations cannot resolve its slope,
and the interior point stops part of the way along it. The cost there is right to rounding, but the
coefficients and the rows on the fit are not.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from sketchjax.core.products import dot, transposed_dot
from sketchjax.linalg.rank import is_resolved
from sketchjax.linalg.whitening import in_basis
from sketchjax.regression.loss_forms import quantile_level
from sketchjax.regression.problem import RegressionProblem
from sketchjax.regression.solvers.interior_point import Vertex

# A slope under this many roundings of its own terms is flat.
_FLAT_ROUNDINGS = 4
# The interior point ends next to the optimum, so few rows ever have to leave the fit.
_MAX_PIVOTS = 8


class _Walk(NamedTuple):
    vertex: Vertex
    residual: jax.Array
    free: jax.Array  # projects onto the directions that keep the active rows on the fit
    moving: jax.Array


def cross_over(
    problem: RegressionProblem, basis: jax.Array, vertex: Vertex, width: jax.Array
) -> Vertex:
    """Walk to a vertex and find its dual values. A row whose value is out of range leaves the fit.

    Directions in which the cost is flat stay at the centre that the interior point found.
    """
    design, eps, tau = problem.design, problem.eps, quantile_level(problem.loss)
    unused = jnp.diag(~(basis != 0).any(0))

    def pivot(state: tuple[_Walk, jax.Array]) -> tuple[_Walk, jax.Array]:
        (vertex, residual, *_), pivots = state
        gram = design.gram(vertex.active.astype(basis.dtype), basis) + unused
        values, vectors = jnp.linalg.eigh(gram)
        null = ~is_resolved(values)
        start = _Walk(vertex, residual, transposed_dot((vectors * null).T, vectors.T), null.any())
        end = lax.while_loop(lambda w: w.moving, lambda w: _step(problem, basis, w, width), start)

        # The dual values that balance the other rows, if the active rows are still the same.
        same = (end.vertex.active == vertex.active).all()
        inverse = dot(vectors * jnp.where(null, 0, 1 / values), vectors.T)
        pushes = dot(basis, dot(inverse, dot(_gradient(problem, end.vertex, width), basis)))
        shares = problem.weigh(jnp.ones_like(residual)) / problem.total
        dual = vertex.dual - jnp.where(same & vertex.active, design.times(pushes) / shares, 0)
        excess = jnp.maximum(dual - tau, tau - 1 - dual)
        leaves = (excess == excess.max()) & (excess > eps**0.75)
        vertex = end.vertex._replace(
            dual=jnp.clip(dual, tau - 1, tau),
            active=end.vertex.active & ~(leaves & (pivots < _MAX_PIVOTS)),
            unique=jnp.trace(end.free) < 0.5,
        )
        return end._replace(vertex=vertex, moving=~same | leaves.any()), pivots + 1

    residual = problem.residual(vertex.x)
    dual = jnp.where(vertex.active, vertex.dual, jnp.where(vertex.dual > tau - 0.5, tau, tau - 1))
    start = _Walk(vertex._replace(dual=dual), residual, basis, jnp.ones((), bool))
    going = lambda state: state[0].moving & (state[1] <= _MAX_PIVOTS)  # noqa: E731
    end = lax.while_loop(going, pivot, (start, jnp.int32(0)))[0].vertex
    return end._replace(gradient=_gradient(problem, end, width))


def _gradient(problem: RegressionProblem, vertex: Vertex, width: jax.Array) -> jax.Array:
    return problem.downhill_from(
        problem.design.transposed_times(problem.weigh(vertex.dual)), vertex.x, width
    )


def _step(problem: RegressionProblem, basis: jax.Array, walk: _Walk, width: jax.Array) -> _Walk:
    """Downhill, with the active rows held on the fit, until the fit meets another row."""
    vertex, residual, free, _ = walk
    downhill = dot(dot(_gradient(problem, vertex, width), basis), free)
    slope = jnp.linalg.norm(downhill)
    direction = downhill / slope
    change = problem.design.times(dot(basis, direction))
    side = vertex.dual - (quantile_level(problem.loss) - 0.5)
    ahead = ~vertex.active & (problem.weigh(side * change) > 0)
    distances = jnp.where(ahead, jnp.maximum(residual / change, 0), jnp.inf)
    row = jnp.argmin(distances)
    length, met = distances.min(), jnp.ones((), bool)
    if (stiffness := problem.stiffness(width)) is not None:
        bottom = width * slope / dot(direction, dot(in_basis(stiffness, basis), direction))
        length, met = jnp.minimum(length, bottom), length < bottom
    noise = _FLAT_ROUNDINGS * problem.eps * jnp.linalg.norm(problem.weigh(change)) / problem.total
    moves = (slope > noise) & (length < jnp.inf)
    met &= moves

    normal = dot(dot(problem.design.take(row[None])[0], basis), free)
    free -= jnp.where(met, jnp.outer(normal, normal) / dot(normal, normal), 0)
    x = jnp.where(moves, vertex.x + length * dot(basis, direction), vertex.x)
    vertex = vertex._replace(x=x, active=vertex.active | (met & (jnp.arange(len(change)) == row)))
    residual = jnp.where(moves, residual - length * change, residual)
    return _Walk(vertex, residual, free, met & (jnp.trace(free) > 0.5))
