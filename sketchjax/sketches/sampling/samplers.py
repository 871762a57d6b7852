"""Samplers that look at the data. Their probabilities count as constants in derivatives."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from sketchjax.arguments.data import Matrix, as_key, as_size, check_row_order, numeric
from sketchjax.arguments.options import as_flag, as_loss
from sketchjax.core.boundary import public
from sketchjax.core.hashing import probes
from sketchjax.core.internals import is_eager
from sketchjax.core.products import dot, transposed_dot
from sketchjax.core.programs import jit_on_any_mesh
from sketchjax.core.transfer import on_device
from sketchjax.linalg.rank import is_resolved
from sketchjax.losses import Loss, traits_of
from sketchjax.operators.design import Design
from sketchjax.operators.typical import middle_of
from sketchjax.sketches.sampling.leverage import (
    PROBES,
    estimated_leverage,
    lewis_rounds,
    lewis_step,
    scorable,
)
from sketchjax.sketches.sampling.row_sample import RowSample, draw, draws_by

# Every row keeps some chance, or the cost of rows with score 0 would be left out.
_UNIFORM_SHARE = 1 / 32


def leverage_sample(key: jax.Array, m: int, A: Any, *, throw: bool = True) -> RowSample:
    """m rows in proportion to A's estimated leverage scores, in two passes over A.

    With m of order d·log(d)/ε², `S.scaled()` is a subspace embedding. A 32nd of the draws is
    uniform. In every sampler, bad values raise, or give NaN weights inside transformations and with
    `throw=False`.
    """
    return lewis_sample(key, m, A, 2.0, throw=throw)


@public
def lewis_sample(key: jax.Array, m: int, A: Any, p: Any = 1.0, *, throw: bool = True) -> RowSample:
    """m rows in proportion to A's estimated ℓp Lewis weights, for 0 < p < 4.

    For p ≤ 2 and m of order d·log(d)/ε², Σ weights·|S @ A @ x|ᵖ is within 1 ± ε of Σ |A @ x|ᵖ for
    all x (Cohen and Peng). It takes eight passes over A for p = 1. A 32nd of the draws is uniform.
    """
    rounds = lewis_rounds(p, 0.13)
    with scorable(A, throw=throw) as (matrix, finish):
        return finish(_lewis_sample(as_key(key), as_size(m, "m"), matrix, p, rounds), "A")


@draws_by("sensitivity")
@public
def sensitivity_sample(
    key: jax.Array,
    m: int,
    A: Any,
    b: Any,
    loss: Loss,
    *,
    weights: Any = None,
    intercept: bool = False,
    throw: bool = True,
) -> RowSample:
    """m rows whose weighted cost stands for Σ weights·M(b − A @ x − intercept), for every x.

    A row's chance follows the largest share of the cost that it can have. For squares that is its
    leverage in [A b]. Under a loss that grows more slowly, or has a plateau like Tukey's, a few
    large rows no longer outweigh the rest, so leverage within ever smaller random groups of rows
    counts too. That is Clarkson, Wang and Woodruff's search for heavy rows, with one draw in place
    of their repeated halving. A third of the draws is uniform. It takes two passes over A, and
    suits any loss, symmetric or not, that grows at most quadratically.

    With m from about 20·d on, a row that alone carries a feature is kept. The minimiser's excess
    cost falls like d/m. `b` is (n,) or (n, t), and `weights` (n,). The returned weights include
    them, and rows of weight 0 are never drawn, even if they hold NaN.
    """
    check_row_order({"A": A, "b": b, "weights": weights})
    b = numeric(b, "b")
    with scorable(A, b, throw=throw) as (matrix, finish):
        count, loss = matrix.shape[0], as_loss(loss, matrix.dtype)
        if b.ndim not in (1, 2) or b.shape[0] != count:
            raise ValueError(f"b must have shape ({count},) or ({count}, t) like A, got {b.shape}")
        if weights is not None:
            weights = on_device(numeric(weights, "weights"), matrix.dtype)
            if weights.shape != (count,):
                raise ValueError(f"weights must have shape ({count},) like A, got {weights.shape}")
            if throw and is_eager() and not _usable(weights):
                raise ValueError("weights must be finite and not negative, and not all zero")
        data = matrix, on_device(b, matrix.dtype), weights
        quadratic = traits_of(loss).quadratic
        options = not quadratic, as_flag(intercept, "intercept")
        sample = _sensitivity_sample(as_key(key), as_size(m, "m"), *data, *options)
        return finish(sample, "A, b or weights")


@public
def residual_sample(
    key: jax.Array, m: int, A: Any, basis: Any, loss: Loss, *, throw: bool = True
) -> RowSample:
    """m rows in proportion to M(distance from the row to the span of `basis`), in one pass.

    `basis` is d×k, and need not be orthonormal or of full rank. For d > 16 the distances are
    estimated by random projection. A 32nd of the draws is uniform, and all are if every row lies
    in the span.
    """
    basis = numeric(basis, "basis")
    with scorable(A, throw=throw) as (matrix, finish):
        if basis.ndim != 2 or basis.shape[0] != matrix.shape[1]:
            raise ValueError(f"basis must have shape ({matrix.shape[1]}, k), got {basis.shape}")
        data = matrix, on_device(basis, matrix.dtype), as_loss(loss, matrix.dtype)
        return finish(_residual_sample(as_key(key), as_size(m, "m"), *data), "A, basis or the loss")


@jax.jit
def _usable(weights: jax.Array) -> jax.Array:
    return (weights >= 0).all() & (weights > 0).any()


def _shares(scores: jax.Array) -> jax.Array:
    total = scores.sum()
    return scores / jnp.where(total == 0, 1, total)


def _draw_mixed(key: jax.Array, m: int, scores: jax.Array) -> RowSample:
    return draw(key, m, (1 - _UNIFORM_SHARE) * _shares(scores) + _UNIFORM_SHARE / len(scores))


@jit_on_any_mesh(1, 4)
def _lewis_sample(key: jax.Array, m: int, matrix: Matrix, p: Any, rounds: int) -> RowSample:
    rows, p = lax.stop_gradient((matrix.centred(None), p))
    if rounds == 0:
        return _draw_mixed(key, m, estimated_leverage(key, rows))

    def improve(_: jax.Array, state: Any) -> Any:
        scores = estimated_leverage(key, rows, state[1])
        return *lewis_step(state[0], scores, p), scores

    ones = lax.optimization_barrier(jnp.ones(rows.shape[0], rows.dtype))
    return _draw_mixed(key, m, lax.fori_loop(0, rounds + 1, improve, (ones, ones, ones))[2])


@jit_on_any_mesh(1)
def _residual_sample(
    key: jax.Array, m: int, matrix: Matrix, basis: jax.Array, loss: Loss
) -> RowSample:
    matrix, basis, loss = lax.stop_gradient((matrix, basis, loss))
    directions = probes(key, basis.T, PROBES)
    if basis.size:
        largest = jnp.abs(basis).max(0)
        unit = jnp.nan_to_num(basis / jnp.where(largest == 0, 1, largest))
        U, s, _ = jnp.linalg.svd(unit, full_matrices=False)
        U = jnp.where(is_resolved(s, data=True), U, 0)
        directions -= dot(U, transposed_dot(U, directions))
    rows = matrix.centred(None)
    squares = rows.squared_norms(directions)[:, 0]
    valid = jnp.isfinite(squares) & jnp.isfinite(basis).all()
    return _draw_mixed(
        key, m, jnp.where(valid, loss(jnp.sqrt(squares)), jnp.nan).astype(rows.dtype)
    )


@jit_on_any_mesh(1, 5, 6)
def _sensitivity_sample(
    key: jax.Array,
    m: int,
    matrix: Matrix,
    b: jax.Array,
    weights: jax.Array | None,
    unmask: bool,
    intercept: bool,
) -> RowSample:
    count, sample = len(b), draw(key, m, sensitivities(key, matrix, b, weights, unmask, intercept))
    if weights is None:
        return sample
    return RowSample(sample.indices, sample.weights * weights[sample.indices], count)


def sensitivities(
    key: jax.Array,
    matrix: Matrix,
    b: jax.Array,
    weights: jax.Array | None,
    unmask: bool,
    intercept: bool,
) -> jax.Array:
    """The scores that `sensitivity_sample` draws by. They sum to 3, or to NaN for a bad value."""
    count = len(b)
    # XLA would spend seconds folding a long constant.
    mass = lax.optimization_barrier(jnp.ones(count, b.dtype) if weights is None else weights)
    mass = jnp.where(mass < 0, jnp.nan, mass)
    mass, matrix, b = lax.stop_gradient((mass / mass.sum(), matrix, b.reshape(count, -1)))
    rows, beside = _with_intercept(matrix, b, mass > 0) if intercept else (matrix.centred(None), b)
    roots = None if weights is None else jnp.sqrt(mass)
    total = mass + 2 * _shares(estimated_leverage(key, rows, roots, beside, unmask=unmask))
    return jnp.where(mass == 0, 0, total)


def _with_intercept(matrix: Matrix, b: jax.Array, live: jax.Array) -> tuple[Design, jax.Array]:
    """A and [b 1], less the median of three live rows, so that offsets cost no digits."""
    count = len(b)
    index = lax.iota(jnp.int32, count)
    first, last = jnp.where(live, index, count).min(), jnp.where(live, index, 0).max()
    middle = jnp.where(live & (index - first >= (last - first) // 2), index, last).min()

    three = jnp.stack([first, middle, last])
    shift = middle_of(*matrix.take(three)) if matrix.has_cheap_rows else None
    ones = jnp.ones((count, 1), b.dtype)
    return matrix.centred(shift), jnp.hstack([b - middle_of(*b[three]), ones])
