"""The covariance of an M-estimate: bread, meat, bread."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.scipy.special import ndtr, ndtri
from jax.scipy.stats import norm

from sketchjax.linalg.dense import dot, transposed_dot
from sketchjax.linalg.design import Design
from sketchjax.linalg.selection import signed_quantile
from sketchjax.linalg.whitening import Whitening, inverse_root, whiten
from sketchjax.losses import Loss, Lp, Quantile
from sketchjax.regression.gross_rows import tamed_weights
from sketchjax.regression.problem import Problem, positive_or
from sketchjax.regression.search import Start, free_directions, solver_basis
from sketchjax.regression.task import Task, input_status, pose, row_count


class Errors(NamedTuple):
    """The fields of a `Summary`, and the status of the data."""

    stderr: jax.Array
    intercept_stderr: jax.Array
    covariance: jax.Array
    intercept_covariance: jax.Array
    dof: jax.Array
    status: jax.Array


class Moments(NamedTuple):
    """Means over the rows, of v = r/s and of whitened rows y. `meat` depends on the kind."""

    observations: jax.Array
    bread: jax.Array  # ψ′·y·yᵀ, or its form under independence
    meat: jax.Array
    dof: jax.Array


def standard_errors(
    task: Task, fitted: Start, kind: str, clusters: jax.Array | None, cluster_count: int
) -> Errors:
    """The errors of the fit `fitted` to `task`."""
    status = input_status(task, scan_matrix=True)
    fixed = lax.stop_gradient(task)
    white = whiten(fixed.design(), tamed_weights(fixed))
    design = task.design().replace(shift=white.shift, gain=white.gain)
    problem = pose(task, design)
    residual = problem.residual(design.from_coefficients(fitted.coef, fitted.intercept))
    count = row_count(task.weights, len(task.b), task.b.dtype)
    spread = lax.stop_gradient(positive_or(problem.mean(jnp.abs(residual)), 1))
    scale = working_scale(task.loss, fitted.scale, spread)
    basis = lax.stop_gradient(solver_basis(problem, white.basis, white.kept, scale))

    v = residual / scale
    loss = task.loss if isinstance(task.loss, Lp) else problem.loss
    bandwidth = None
    if needs_bandwidth(loss):
        bandwidth = hall_sheather(
            problem, v, count, loss.tau if isinstance(loss, Quantile) else 0.5
        )
    psi, curvature = scores(loss, v, bandwidth)
    dof = jnp.where(count > white.kept.sum(), count - white.kept.sum(), jnp.nan)

    def gram(values: jax.Array) -> jax.Array:
        return design.gram(problem.weigh(values), basis) / problem.total

    if kind == "iid":
        means = (problem.mean(values) for values in (psi**2, curvature, curvature**2))
        moments = independent_moments(task.loss, loss, gram(jnp.ones_like(v)), count, dof, *means)
    elif clusters is None:
        meat = gram(row_noise(problem, loss, psi, count))
        moments = uneven_moments(loss, gram(curvature), meat, count, dof)
    else:
        counted = problem.weigh(jnp.ones_like(v)) * (count / problem.total)
        sums = dot(design.group_sums(counted * psi, clusters, cluster_count), basis)
        groups = (jax.ops.segment_sum(counted, clusters, cluster_count) > 0).sum(dtype=v.dtype)
        moments = clustered_moments(gram(curvature), sums, groups, count, dof)
    errors = sandwich(problem, white, basis, moments, scale, fitted.scale)
    return Errors._make([*(jnp.where(status == 0, value, jnp.nan) for value in errors), status])


def working_scale(loss: Loss, fitted: jax.Array, spread: jax.Array) -> jax.Array:
    """The s in v = r/s. Any positive number will do for a loss without a scale."""
    if isinstance(loss, Quantile) and loss.smooth is not None:
        return loss.smooth
    return spread if loss.scale_free else positive_or(fitted, spread)


def needs_bandwidth(loss: Loss) -> bool:
    """Whether ψ′ is infinite at 0, so that its mean needs a kernel."""
    return isinstance(loss, Quantile | Lp)


def hall_sheather(problem: Problem, v: jax.Array, count: jax.Array, tau: Any) -> jax.Array:
    """Hall and Sheather's bandwidth for a 95% interval, in the units of v."""
    problem, v, count, tau = lax.stop_gradient((problem, v, count, jnp.asarray(tau, v.dtype)))
    deviation = jnp.sqrt(problem.mean((v - problem.mean(v)) ** 2) * count / (count - 1))
    quartiles = lax.map(
        lambda level: signed_quantile(v, problem.weights, count, level),
        jnp.array([0.25, 0.75], v.dtype),
    )
    return bandwidth_for(deviation, quartiles, count, tau)


def bandwidth_for(
    deviation: jax.Array, quartiles: jax.Array, count: jax.Array, tau: jax.Array
) -> jax.Array:
    """That bandwidth, from the residuals' standard deviation and their lower and upper quartile."""
    spread = jnp.minimum(deviation, positive_or((quartiles[1] - quartiles[0]) / 1.34, deviation))
    z = ndtri(tau)
    share = (1.959963984540054**2 * 1.5 * norm.pdf(z) ** 2 / (2 * z**2 + 1) / count) ** (1 / 3)
    share /= 2 ** jnp.maximum(jnp.ceil(jnp.log2(share / jnp.minimum(tau, 1 - tau))), 0)
    return positive_or(
        (ndtri(tau + share) - ndtri(tau - share)) * spread, float(jnp.finfo(z.dtype).eps)
    )


def scores(loss: Loss, v: jax.Array, bandwidth: Any) -> tuple[jax.Array, jax.Array]:
    """ψ(v), and ψ′(v) averaged over the bandwidth where it has a spike at 0."""
    psi = loss.psi(v)
    if isinstance(loss, Quantile):
        if loss.smooth is None:
            return psi, norm.pdf(v / bandwidth) / bandwidth
        width = jnp.maximum(1, bandwidth / 100)
        upper, lower = loss.tau * width - v, (loss.tau - 1) * width - v
        return psi, (ndtr(upper / bandwidth) - ndtr(lower / bandwidth)) / width
    if isinstance(loss, Lp):
        window = (loss.psi(v + bandwidth) - loss.psi(v - bandwidth)) / (2 * bandwidth)
        return psi, jnp.where(loss.p <= 2, window, loss.curvature(v))
    return psi, loss.curvature(v)


def _is_check_loss(loss: Loss) -> bool:
    return isinstance(loss, Quantile) and loss.smooth is None


def squared_scores(loss: Loss, psi: jax.Array) -> jax.Array:
    """ψ², or for a quantile its known mean."""
    if isinstance(loss, Quantile) and loss.smooth is None:
        return jnp.ones_like(psi) * loss.tau * (1 - loss.tau)
    return psi**2


def row_noise(problem: Problem, loss: Loss, psi: jax.Array, count: jax.Array) -> jax.Array:
    """Each row's share of the meat. A count repeats its noise; a relative weight multiplies it."""
    relative = jnp.where(problem.total < count, problem.weigh(count / problem.total), 1)
    return relative * squared_scores(loss, psi)


def independent_moments(
    given: Loss,
    loss: Loss,
    gram: jax.Array,
    count: jax.Array,
    dof: jax.Array,
    psi_square: jax.Array,
    slope: jax.Array,
    slope_square: jax.Array,
) -> Moments:
    """Huber's H1, from the means of ψ², ψ′ and ψ′²."""
    if _is_check_loss(loss):
        return Moments(count, slope * gram, squared_scores(loss, psi_square) * gram, dof)
    correction = 1 + (count - dof) / count * (slope_square / slope**2 - 1)
    variance = correction**2 * psi_square * count / dof
    # As in statsmodels, RLM's intervals are normal, and those of least squares are Student's.
    return Moments(count, slope * gram, variance * gram, dof if given.scale_free else dof * jnp.inf)


def uneven_moments(
    loss: Loss, bread: jax.Array, meat: jax.Array, count: jax.Array, dof: jax.Array
) -> Moments:
    """HC1, or Powell's sandwich for a quantile."""
    return Moments(count, bread, meat * (dof / dof if _is_check_loss(loss) else count / dof), dof)


def clustered_moments(
    bread: jax.Array, sums: jax.Array, groups: jax.Array, count: jax.Array, dof: jax.Array
) -> Moments:
    """From each cluster's sum of ψ·y, with the usual corrections for few clusters and rows."""
    spare = jnp.where(groups > 1, groups - 1, jnp.nan)
    meat = transposed_dot(sums, sums) / count * (groups / spare) * ((count - 1) / dof)
    return Moments(count, bread, meat, spare)


def sandwich(
    problem: Problem,
    white: Whitening,
    basis: jax.Array,
    moments: Moments,
    scale: jax.Array,
    fitted_scale: jax.Array,
) -> tuple[jax.Array, ...]:
    """The fields of a `Summary`, in the caller's units."""
    design, width = problem.design, len(problem.design.gain)
    bread = problem.penalised(moments.bread * problem.total, basis, scale)
    # The cost can be flat where the data has full rank, as between the two rows of a dummy.
    least = lax.stop_gradient(problem.eps**0.5 * jnp.trace(bread) / len(bread))
    flat = ~((inverse_root(lax.stop_gradient(bread)) ** 2).max(1) * least < 1).all()
    root = inverse_root(bread + flat * least * jnp.eye(len(bread), dtype=bread.dtype))
    readout = _readout(design)
    inverse = dot(dot(readout, basis), dot(root, root.T))
    loose = flat & (((least * inverse) ** 2).sum(1) > 1e-4 * (dot(readout, basis) ** 2).sum(1))
    covariance = dot(dot(inverse, moments.meat), inverse.T) / moments.observations

    null = free_directions(problem, white)
    leak = (dot(readout, null) ** 2).sum(1) / positive_or((readout**2).sum(1), 1)
    # An exact fit is the limit s → 0, in which the errors vanish.
    unit = jnp.append(design.gain, jnp.ones(1, scale.dtype)) * jnp.where(
        fitted_scale == 0, 0, scale
    )
    unit = jnp.where(loose | (leak > 100 * problem.eps), jnp.nan, unit)
    variance = jnp.diagonal(covariance)
    stderr = jnp.where(variance <= 0, 0, jnp.sqrt(jnp.where(variance <= 0, 1, variance))) * unit
    covariance = covariance * unit * unit[:, None]
    slopes = covariance[:width, :width]
    return stderr[:width], stderr[width], slopes, covariance[:width, width], moments.dof


def _readout(design: Design) -> jax.Array:
    """The (d + 1, k) map from x to coef/gain and the intercept."""
    width = len(design.gain)
    rows = jnp.eye(width + 1, design.shape[1], dtype=design.dtype)
    return rows.at[width, :width].set(-design.shift * design.gain)
