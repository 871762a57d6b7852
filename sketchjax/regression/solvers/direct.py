"""Least squares and ridge by one Cholesky factor, which all targets and the derivative share.

The factor is that of the normal equations on the smaller side of A. They square the condition
number, so steps of iterative refinement follow where it is not small (Björck, Numerical Methods for
Least Squares Problems, 2.2). A problem that is worse conditioned, or unusual in any other way, goes
to the general solver.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import lax

from sketchjax.core.implicit import attach_derivative
from sketchjax.core.indexing import along_rows
from sketchjax.core.products import dot, transposed_dot
from sketchjax.core.tracing import anywhere, filled, pytree, select
from sketchjax.linalg.cholesky import Cholesky, identity_like
from sketchjax.linalg.conjugate_gradients import Linear
from sketchjax.linalg.rank import is_in_range
from sketchjax.linalg.whitening import is_well_conditioned, typical_row, whiten
from sketchjax.operators.design import Design
from sketchjax.operators.typical import ninther, typical_indices
from sketchjax.regression.fit import Estimate
from sketchjax.regression.problem import RegressionProblem
from sketchjax.regression.row_space import wide_rank
from sketchjax.status import Status

# For one target of a larger matrix, a sample's Gram matrix and a few passes cost less.
_MOST_ENTRIES = 1 << 22
# Targets with weights of their own need a table of n·k² products, and k² numbers each.
_MOST_OWN_UNKNOWNS, _MOST_PAIRS = 32, 1 << 24
# Up to this growth of errors in a solve, the normal equations are as accurate as QR.
_HARMLESS_GROWTH = 10
# Each step of refinement gains nearly half of the digits.
_REFINEMENTS = 2
# Rows are uneven if most of them are this many times smaller than the root mean square.
_UNEVEN = 64

#: The general solver, which may leave out the targets that are marked as solved.
General = Callable[[RegressionProblem, jax.Array], Estimate]


class _Solved(NamedTuple):
    """A constant solution. Its `root` is x for a tall problem, and (coefᵀ, α) for a wide one."""

    system: Any
    factor: Cholesky
    root: Any
    trusted: jax.Array  # for each target
    exact: jax.Array  # it needs no refinement


def suits_direct(problem: RegressionProblem) -> bool:
    (count, unknowns), dense = problem.shape, problem.matrix.has_cheap_rows
    if not problem.quadratic or problem.matrix.sharded:
        return False
    small = dense and count * unknowns <= _MOST_ENTRIES
    if problem.weights is not None and problem.weights.ndim == 2:
        narrow = unknowns <= min(_MOST_OWN_UNKNOWNS, count)
        return dense and narrow and count * unknowns**2 <= _MOST_PAIRS
    if problem.is_wide:
        return small and problem.penalty is not None
    return small or problem.b.ndim == 2


def fit_directly(problem: RegressionProblem, general: General | None) -> Estimate:
    """With no `general` solver, a target that needs one gets the status `UNEVEN_ROWS`."""
    fixed = lax.stop_gradient(problem)
    solved = _solve(fixed)
    rank = jnp.full(solved.trusted.shape, problem.shape[1], jnp.int32)
    if problem.penalty is not None:
        # A ridge hides the rank from the factor. Under jit this costs nothing unless it is read.
        rank = jnp.broadcast_to(_rank(fixed), rank.shape)

    def estimate(values: tuple[Any, ...], steps: int, status: Any) -> Estimate:
        coef, intercept, cost = values
        counts = (jnp.full_like(rank, count) for count in (1, steps, status))
        return Estimate(coef, intercept, jnp.ones_like(cost), cost, *counts)

    def plain(problem: RegressionProblem, solved: _Solved) -> Estimate:
        return estimate(_values(problem, solved, 0), 1, int(Status.CONVERGED))

    def refined(problem: RegressionProblem, solved: _Solved) -> Estimate:
        values = _values(*_harmless(problem, solved), _REFINEMENTS)
        status = jnp.where(solved.trusted, int(Status.CONVERGED), int(Status.UNEVEN_ROWS))
        return estimate(values, 1 + _REFINEMENTS, status)

    def with_general(problem: RegressionProblem, solved: _Solved) -> Estimate:
        assert general is not None
        return select(solved.trusted, refined(problem, solved), general(problem, solved.trusted))

    # A whole batch takes one branch. Without the checkpoints, a gradient would store zeros for all
    # that the other branches keep.
    ways = [plain, refined] + [with_general] * (general is not None)
    failed = ~solved.trusted.all()
    way = anywhere(failed | ~solved.exact).astype(jnp.int32) + anywhere(failed).astype(jnp.int32)
    found = lax.switch(way, [jax.checkpoint(f, prevent_cse=False) for f in ways], problem, solved)
    return found._replace(rank=jnp.where(solved.trusted, rank, found.rank))


def _rank(problem: RegressionProblem) -> jax.Array:
    def of(single: RegressionProblem, _: None = None) -> jax.Array:
        if single.is_wide:
            return wide_rank(single)
        return whiten(single.design.precentred(), single.weights).kept.sum(dtype=jnp.int32)

    if problem.weights is not None and problem.weights.ndim == 2:
        return problem.for_each_target(of, None)
    return of(problem.replace(b=problem.b.reshape(len(problem.b), -1)[:, 0]))


def _solve(problem: RegressionProblem) -> _Solved:
    system = (_Dual if problem.is_wide else _Normal).of(problem)
    factor, root, usual, growth = system.solve(problem)
    usual &= problem.in_range() & jnp.isfinite(jax.tree.leaves(root)[-1]).all(0)
    if problem.weights is not None:
        finite = along_rows(problem.matrix.design().finite_rows(), problem.weights)
        counted = (problem.weights > 0) & (problem.weights < jnp.inf) & finite
        usual &= (counted | (problem.weights == 0)).all(0) & counted.any(0)
    return _Solved(system, factor, root, usual, (growth <= _HARMLESS_GROWTH).all())


def _harmless(problem: RegressionProblem, solved: _Solved) -> tuple[RegressionProblem, _Solved]:
    """Finite stand-ins for the targets that are not trusted, whose gradients must be zero."""

    trusted = solved.trusted
    b, root = filled(trusted, problem.b, 0), solved.system.only(trusted, solved.root)
    weights, shared = problem.weights, trusted.any()
    if weights is not None:
        weights = jnp.where(trusted if weights.ndim == 2 else shared, weights, 1)
    penalty, matrix = jax.tree.map(
        lambda leaf: (
            jnp.where(shared, leaf, 1) if jnp.issubdtype(leaf.dtype, jnp.floating) else leaf
        ),
        (problem.penalty, problem.matrix),
    )
    factor = solved.factor.unless(~(trusted if solved.factor.for_each_target else shared))
    system = jax.tree.map(lambda leaf: jnp.nan_to_num(leaf, posinf=0, neginf=0), solved.system)
    solved = solved._replace(system=system, factor=factor, root=root)
    return problem.replace(matrix=matrix, b=b, weights=weights, penalty=penalty), solved


def _values(problem: RegressionProblem, solved: _Solved, refinements: int) -> tuple[Any, ...]:
    """The coefficients, the intercept and the objective, as functions of `problem`."""
    parameters, root = (problem, solved.system, solved.factor), solved.root
    if refinements:
        fixed = lax.stop_gradient(parameters)

        def improve(_: int, root: Any) -> Any:
            change = _solve_linear(False, root, fixed, _equations(root, fixed))
            return jax.tree.map(jnp.subtract, root, change)

        root = lax.fori_loop(0, refinements, improve, lax.stop_gradient(root))
    solve = functools.partial(_solve_linear, refinements > 0)
    return solved.system.values(problem, attach_derivative(_equations, solve, root, parameters))


def _equations(root: Any, parameters: Any) -> Any:
    problem, system, _ = parameters
    return system.equations(problem, root)


def _solve_linear(refine: bool, root: Any, parameters: Any, change: Any) -> Any:
    problem, system, factor = parameters
    return system.solve_linear(problem, factor, change, refine)


def _inverted(
    product: Linear, inverse: Linear, rhs: jax.Array, refine: bool, *, symmetric: bool = False
) -> jax.Array:
    """By the constant `inverse`. Second derivatives come from the `product` that it inverts."""

    def solve(inverse: Linear, product: Linear, rhs: jax.Array) -> jax.Array:
        root = inverse(rhs)
        return root + inverse(rhs - product(root)) if refine else root

    def transposed(rhs: jax.Array) -> jax.Array:
        return jax.vjp(inverse, rhs)[1](rhs)[0]

    forward, backward = (functools.partial(solve, each) for each in (inverse, transposed))
    return lax.custom_linear_solve(
        product, rhs, forward, None if symmetric else backward, symmetric=symmetric
    )


def _moderate(problem: RegressionProblem, values: jax.Array) -> jax.Array:
    """With zero for whatever cannot be squared on a row of weight zero."""
    if problem.weights is None:
        return values
    dead = along_rows(problem.weights, values) == 0
    return jnp.where(dead & ~(jnp.abs(values) < jnp.finfo(values.dtype).max ** 0.5), 0, values)


def _targets(problem: RegressionProblem) -> jax.Array:
    return _moderate(problem, problem.b)


def _weighted(problem: RegressionProblem, values: jax.Array) -> jax.Array:
    return values if problem.weights is None else along_rows(problem.weights, values) * values


@pytree
class _Normal:
    """(ZᵀWZ + ridge)·x = ZᵀW·(b − level), with Z = [A − shift, 1]."""

    shift: jax.Array  # (d,)
    level: jax.Array  # for each target

    @classmethod
    def of(cls, problem: RegressionProblem) -> Self:
        weights, b = problem.weights, _targets(problem)
        weights = weights.sum(1) if weights is not None and weights.ndim == 2 else weights
        shift = typical_row(problem.matrix.design(None, problem.intercept), weights)
        level = ninther(b[typical_indices(len(b), weights)]) if problem.intercept else 0 * b[0]
        return cls(shift, level)

    def design(self, problem: RegressionProblem) -> Design:
        live = None if problem.weights is None else jnp.ones((), bool)
        design = problem.matrix.design(live, problem.intercept).precentred()
        return design.replace(shift=self.shift, has_shift=problem.intercept or live is not None)

    def ridge(self, problem: RegressionProblem) -> jax.Array:
        slopes = (jnp.arange(problem.shape[1]) < len(self.shift)).astype(self.shift.dtype)
        return slopes * (0 if problem.penalty is None else problem.penalty.strength)

    def centred(self, problem: RegressionProblem, b: jax.Array) -> jax.Array:
        return b - self.level if problem.intercept else b

    def solve(self, problem: RegressionProblem) -> tuple[Cholesky, jax.Array, Any, jax.Array]:
        """The factor, x, whether all is usual, and the growth of errors."""
        design, weights = self.design(problem), problem.weights
        b, width = self.centred(problem, _targets(problem)), len(self.shift)
        if weights is not None and weights.ndim == 2:
            rows = design.todense()
            gram = dot((rows.T[:, None] * rows.T).reshape(-1, len(rows)), weights)
            gram, score = gram.reshape(*rows.shape[1:] * 2, -1), dot(rows.T, weights * b)
        else:
            gram, score = design.gram(weights), design.transposed_times(_weighted(problem, b))
        squares, ridge = jnp.diagonal(gram).T, self.ridge(problem)
        hessian = gram + along_rows(ridge, gram) * identity_like(gram)
        factor, x, growth = Cholesky.solved(hessian, score)

        total = len(b) if weights is None else weights.sum(0)
        sizes = jnp.sqrt(squares / total)
        offsets = jnp.where(sizes[:width] > 0, along_rows(self.shift, sizes) / sizes[:width], 0)
        usual = is_in_range(squares + along_rows(ridge, squares)).all(0)
        usual &= is_well_conditioned(growth, offsets)
        return factor, x, usual & ~self._is_uneven(problem, b, sizes, x * score / total), growth

    def _is_uneven(
        self, problem: RegressionProblem, b: jax.Array, sizes: jax.Array, squares: jax.Array
    ) -> jax.Array:
        """Whether the rounding of a few huge rows could swamp the others.

        Such rows are huge in both Z and b, so it reads whichever is smaller. `sizes` are the root
        mean squares of Z, and `squares` add up to the mean square of the fitted values.
        """
        weights, design = problem.weights, self.design(problem)
        values, size = b, jnp.sqrt(squares.sum(0))
        if design.has_cheap_rows and sizes.ndim == 1 and b.size > design.stored:
            values, size = design.todense(), sizes
        values = jnp.abs(values)
        if weights is not None:
            counted = (weights > 0).sum(0, dtype=b.dtype)
            values *= along_rows(jnp.sqrt(weights * (counted / weights.sum(0))), values)
        votes = (jnp.sign(values) * jnp.sign(size - _UNEVEN * values)).sum(0) > 0
        return votes if values.shape == b.shape else votes.any()

    def _downhill(self, problem: RegressionProblem, x: jax.Array, b: Any) -> jax.Array:
        design = self.design(problem)
        score = design.transposed_times(_weighted(problem, _moderate(problem, b - design.times(x))))
        return score if problem.penalty is None else score - along_rows(self.ridge(problem), x) * x

    def only(self, trusted: jax.Array, x: jax.Array) -> jax.Array:
        return jnp.where(trusted, x, 0)

    def equations(self, problem: RegressionProblem, x: jax.Array) -> jax.Array:
        return self._downhill(problem, x, self.centred(problem, _targets(problem)))

    def solve_linear(
        self, problem: RegressionProblem, factor: Cholesky, change: jax.Array, refine: bool
    ) -> jax.Array:
        def product(x: jax.Array) -> jax.Array:
            return -self._downhill(problem, x, 0)

        return -_inverted(product, factor.solve, change, refine, symmetric=True)

    def values(self, problem: RegressionProblem, x: jax.Array) -> tuple[jax.Array, ...]:
        coef = x[: len(self.shift)]
        residual = self.centred(problem, _targets(problem)) - self.design(problem).times(x)
        residual = _moderate(problem, residual)
        cost = (_weighted(problem, residual) * residual).sum(0) / 2
        cost += (along_rows(self.ridge(problem), x) * x * x).sum(0) / 2
        if not problem.intercept:
            return coef, jnp.zeros_like(cost), cost
        return coef, self.level + (x[-1] - dot(self.shift, coef)), cost


@pytree
class _Dual:
    """(ridge + W·(ZZᵀ + lift))·α = W·b and coef = Zᵀα, with Z and b about their means.

    About its mean, Z has no extent along the ones. `lift` gives it some, and changes no solution.
    """

    lift: jax.Array

    @classmethod
    def of(cls, problem: RegressionProblem) -> Self:
        if not problem.intercept:
            return cls(jnp.zeros((), problem.b.dtype))
        squares = (cls.rows(problem) ** 2).sum(1)
        return cls(problem.mean(squares) / problem.observations)

    @staticmethod
    def mean(problem: RegressionProblem, values: jax.Array) -> jax.Array:
        return _weighted(problem, values).sum(0) / problem.total

    @staticmethod
    def entries(problem: RegressionProblem) -> jax.Array:
        A = problem.matrix.todense()
        return A if problem.weights is None else jnp.where(jnp.isfinite(A), A, 0)

    @staticmethod
    def centred(problem: RegressionProblem, values: jax.Array) -> jax.Array:
        """The second round removes what the first rounded under a large offset."""
        for _ in range(2 * problem.intercept):
            values -= _Dual.mean(problem, values)
        return values

    @staticmethod
    def rows(problem: RegressionProblem) -> jax.Array:
        return _Dual.centred(problem, _Dual.entries(problem))

    def solve(self, problem: RegressionProblem) -> tuple[Cholesky, Any, Any, jax.Array]:
        assert problem.penalty is not None
        rows, b, ridge = self.rows(problem), _targets(problem), problem.penalty.strength
        roots = jnp.ones_like(rows[:, 0]) if problem.weights is None else jnp.sqrt(problem.weights)
        gram = (dot(rows, rows.T) + self.lift) * roots * roots[:, None]
        gram += ridge * identity_like(gram)
        roots = along_rows(roots, b)
        factor, dual, growth = Cholesky.solved(gram, roots * self.centred(problem, b))
        usual = (ridge > 0) & is_in_range(jnp.diagonal(gram)).all()
        usual &= is_well_conditioned(growth, 0 * growth[None])
        return factor, (dot((roots * dual).T, rows), roots * dual), usual, growth

    def _pull(self, problem: RegressionProblem, coef: Any, dual: jax.Array, b: Any) -> jax.Array:
        assert problem.penalty is not None
        residual = b - dot(self.rows(problem), coef.T) - self.lift * dual.sum(0)
        return _weighted(problem, residual) - problem.penalty.strength * dual

    def only(self, trusted: jax.Array, root: Any) -> tuple[jax.Array, jax.Array]:
        return jnp.where(trusted[..., None], root[0], 0), jnp.where(trusted, root[1], 0)

    def equations(self, problem: RegressionProblem, root: Any) -> tuple[jax.Array, jax.Array]:
        (coef, dual), b = root, self.centred(problem, _targets(problem))
        return coef - dot(dual.T, self.rows(problem)), self._pull(problem, coef, dual, b)

    def solve_linear(
        self, problem: RegressionProblem, factor: Cholesky, change: Any, refine: bool
    ) -> tuple[jax.Array, jax.Array]:
        """Eliminates the coefficients."""
        rows = self.rows(problem)

        def product(dual: jax.Array) -> jax.Array:
            return -self._pull(problem, dot(dual.T, rows), dual, 0)

        inverse = functools.partial(self._inverse, lax.stop_gradient(problem), factor)
        rhs = change[1] + _weighted(problem, dot(rows, change[0].T))
        dual = -_inverted(product, inverse, rhs, refine)
        return change[0] + dot(dual.T, rows), dual

    def _inverse(self, problem: RegressionProblem, factor: Cholesky, rhs: jax.Array) -> jax.Array:
        """The factor is that of the symmetric form, in which rows of weight zero stand apart."""
        if problem.weights is None:
            return factor.solve(rhs)
        assert problem.penalty is not None
        rows, roots = self.rows(problem), along_rows(jnp.sqrt(problem.weights), rhs)
        apart = jnp.where(roots > 0, 0, rhs) / problem.penalty.strength
        fitted = dot(rows, transposed_dot(rows, apart)) + self.lift * apart.sum(0)
        return apart + roots * factor.solve(
            rhs * jnp.where(roots > 0, 1 / roots, 0) - roots * fitted
        )

    def values(self, problem: RegressionProblem, root: Any) -> tuple[jax.Array, ...]:
        assert problem.penalty is not None
        b, coef, dual = _targets(problem), root[0].T, root[1]
        # The weighted residuals are ridge·α, so this sum cancels no digits.
        cost = problem.penalty.strength * (dual * self.centred(problem, b)).sum(0) / 2
        if not problem.intercept:
            return coef, jnp.zeros_like(cost), cost
        means = self.mean(problem, self.entries(problem))
        return coef, self.mean(problem, b) - dot(means, coef), cost
