"""The covariance of an M-estimate: bread, meat, bread.

The `row_terms` of several parts of the rows add up, so a stream takes the same steps.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy.special import ndtr, ndtri
from jax.scipy.stats import norm

from sketchjax.core.products import dot, transposed_dot
from sketchjax.core.tracing import filled
from sketchjax.linalg.quantiles import signed_quantile
from sketchjax.linalg.rank import positive_or
from sketchjax.linalg.whitening import Whitening, inverse_root, whiten
from sketchjax.losses import Loss, traits_of
from sketchjax.operators.dense import Dense
from sketchjax.operators.design import Design
from sketchjax.regression.coordinates import coordinates_for
from sketchjax.regression.fit import Start
from sketchjax.regression.loss_forms import is_linear_program, quantile_level
from sketchjax.regression.problem import RegressionProblem
from sketchjax.regression.rotation import Rotation, with_even_rows
from sketchjax.regression.starts.gross_rows import tamed_weights
from sketchjax.status import Status, gated

# Coefficients in the caller's units leave this many times the solver's rounding in a huge row.
_STORED_ROUNDINGS = 8


class Errors(NamedTuple):
    """The fields of a `Summary`."""

    stderr: jax.Array
    intercept_stderr: jax.Array
    covariance: jax.Array
    intercept_covariance: jax.Array
    dof: jax.Array

    @classmethod
    def unknown(cls, shape: tuple[int, ...], dtype: Any) -> "Errors":
        """On the host, for coefficients of this `shape`."""
        shapes = shape, shape[1:], shape[:1] + shape, shape, shape[1:]
        return cls._make(np.full(own, np.nan, dtype) for own in shapes)


class Setting(NamedTuple):
    """What all rows share. Their terms are in v = r/`scale` and in y = their row of Z @ `basis`."""

    white: Whitening  # with the gain of the coordinates
    basis: jax.Array
    free: jax.Array  # columns that span what neither the data nor a ridge determines
    scale: jax.Array
    fitted_scale: jax.Array
    observations: jax.Array
    bandwidth: jax.Array | None = None


class Terms(NamedTuple):
    """Means over the rows. Each kind of error needs only some of them."""

    bread: jax.Array  # of ψ′·y·yᵀ, or under independence of y·yᵀ
    meat: jax.Array | None = None  # of ψ²·y·yᵀ
    scores: tuple[jax.Array, ...] | None = None  # of ψ², ψ′ and ψ′²


class Clusters(NamedTuple):
    """Each cluster's sum of ψ·y, and how many clusters have any weight."""

    sums: jax.Array
    present: jax.Array


def standard_errors(
    problem: RegressionProblem,
    fitted: Start,
    kind: str,
    labels: jax.Array | None,
    label_count: int,
    rank: jax.Array | None,
) -> tuple[Errors, jax.Array, jax.Array]:
    """The errors of the fit `fitted` to `problem`, the status of the data, and the rank found.

    Given the fit's `rank`, a dense problem that falls short of it is rotated, like the fit.
    """
    status = problem.input_status(scan_matrix=True)
    usable = (status == int(Status.CONVERGED)) & jnp.isfinite(fitted.scale)
    problem, fitted = _harmless(usable, problem), filled(usable, fitted, 1)
    fixed, rotation = lax.stop_gradient(problem), None
    weights = tamed_weights(fixed)

    def whitening(problem: RegressionProblem) -> Whitening:
        return whiten(problem.design.precentred(), weights)

    def attempt(rotation: Rotation) -> tuple[Whitening, jax.Array]:
        white = whitening(fixed.replace(matrix=Dense(rotation.rows)))
        return white, white.kept.sum() < jnp.asarray(rank)

    if rank is not None:
        rotation, white = with_even_rows(fixed, attempt, lambda *_: True)
        problem, fitted = rotation.of_problem(problem), rotation.of_start(fitted) or fitted
    else:
        white = whitening(fixed)
    design = problem.design.precentred().replace(shift=white.shift, gain=white.gain)
    x, posed = design.from_coefficients(fitted.coef, fitted.intercept), problem.standardised(design)
    residual = posed.rounding.flushed(posed.b - design.times(x), _STORED_ROUNDINGS * posed.b, x)
    count = problem.observations
    setting = make_setting(problem, white, residual, fitted.scale, count)
    posed = problem.standardised(design.replace(gain=setting.white.gain))
    v = residual / setting.scale
    if needs_bandwidth(problem.loss):
        setting = setting._replace(bandwidth=hall_sheather(problem.loss, posed, v, count))

    terms, sums = row_terms(problem.loss, posed, setting, v, kind, labels, label_count)
    clusters = None
    if labels is not None:
        weight = jax.ops.segment_sum(posed.weigh(jnp.ones_like(v)), labels, label_count)
        clusters = Clusters(sums, (weight > 0).sum(dtype=v.dtype))
    errors = sandwich(problem.loss, posed, setting, terms, clusters, rotation)
    return filled(usable, errors, jnp.nan), status, white.kept.sum()


def _harmless(usable: jax.Array, problem: RegressionProblem) -> RegressionProblem:
    """A failed problem adds zero to every gradient. A and the weights stay shared if they are."""
    sound, weights = problem.design.finite_rows(), problem.weights
    if weights is not None:
        sound = ((sound & (weights > 0) & (weights < jnp.inf)) | (weights == 0)) & weights.any()
    matrix, weights = gated(sound.all(), (problem.matrix, weights))
    return problem.harmless(usable).replace(matrix=matrix, weights=weights)


def make_setting(
    problem: RegressionProblem,
    white: Whitening,
    residual: jax.Array,
    fitted_scale: jax.Array,
    observations: jax.Array,
) -> Setting:
    """With no bandwidth yet. Any positive scale will do for a loss that has none."""
    loss, shares = problem.loss, (1 if problem.weights is None else problem.weights) / problem.total
    spread = lax.stop_gradient(positive_or((shares * jnp.abs(residual)).sum(), 1))
    scale = spread if loss.scale_free else positive_or(fitted_scale, spread)
    if (check := traits_of(loss).check) is not None and check.width is not None:
        scale = check.width
    frame = coordinates_for(*lax.stop_gradient((problem, white, scale)))
    white, free = white._replace(gain=frame.gain), frame.null * ~frame.held
    return Setting(white, frame.basis, free, scale, fitted_scale, observations)


def row_terms(
    loss: Loss,
    problem: RegressionProblem,
    setting: Setting,
    v: jax.Array,
    kind: str,
    labels: jax.Array | None,
    label_count: int,
) -> tuple[Terms, Any]:
    """The part of the means that these rows give, and with `labels` their sums by cluster."""
    psi, curvature = _scores(loss, problem.loss, v, setting.bandwidth)
    squares = psi**2
    if is_linear_program(loss):
        tau = quantile_level(problem.loss)
        squares = jnp.ones_like(v) * tau * (1 - tau)  # their known mean

    def gram(values: jax.Array) -> jax.Array:
        return problem.design.gram(problem.weigh(values), setting.basis) / problem.total

    if kind == "iid":
        scores = tuple(map(problem.mean, (squares, curvature, curvature**2)))
        return Terms(gram(jnp.ones_like(v)), scores=scores), None
    to_counts = setting.observations / problem.total
    if labels is None:
        # A count repeats a row's noise, and a relative weight multiplies it.
        relative = jnp.where(problem.total < setting.observations, problem.weigh(to_counts), 1)
        return Terms(gram(curvature), gram(relative * squares)), None
    sums = problem.design.group_sums(problem.weigh(psi) * to_counts, labels, label_count)
    return Terms(gram(curvature)), dot(sums, setting.basis)


def _scores(loss: Loss, posed: Loss, v: jax.Array, bandwidth: Any) -> tuple[jax.Array, jax.Array]:
    """ψ(v), and ψ′(v) averaged over the bandwidth where it has a spike."""
    traits = traits_of(loss)
    if is_linear_program(loss):
        return posed.psi(v), norm.pdf(v / bandwidth) / bandwidth
    if traits.check is not None:
        tau, width = traits.check.tau, jnp.maximum(1, bandwidth / 100)
        upper, lower = tau * width - v, (tau - 1) * width - v
        return posed.psi(v), (ndtr(upper / bandwidth) - ndtr(lower / bandwidth)) / width
    # The solver rounds a kink, but the errors are those of the true loss.
    if not needs_bandwidth(loss):
        return loss.psi(v), loss.curvature(v)
    window = (loss.psi(v + bandwidth) - loss.psi(v - bandwidth)) / (2 * bandwidth)
    if traits.kinked:
        return posed.psi(v), window
    return loss.psi(v), jnp.where(traits.power <= 2, window, loss.curvature(v))


def _corrected(
    loss: Loss, setting: Setting, terms: Terms, clusters: Clusters | None
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The bread, the meat with its correction for small samples, and the degrees of freedom."""
    count, rank = setting.observations, setting.white.kept.sum()
    dof = jnp.where(count > rank, count - rank, jnp.nan)
    if clusters is not None:
        spare = jnp.where(clusters.present > 1, clusters.present - 1, jnp.nan)
        meat = transposed_dot(clusters.sums, clusters.sums) / count
        return terms.bread, meat * (clusters.present / spare) * ((count - 1) / dof), spare
    # Powell's sandwich for a quantile has no correction. The others are HC1 and Huber's H1.
    inflation = (dof if is_linear_program(loss) else count) / dof
    if terms.scores is None:
        assert terms.meat is not None
        return terms.bread, terms.meat * inflation, dof
    square, slope, slope_square = terms.scores
    if not is_linear_program(loss):
        inflation *= (1 + rank / count * (slope_square / slope**2 - 1)) ** 2
    # As in statsmodels, RLM's intervals are normal, and those of least squares are Student's.
    dof = dof if loss.scale_free else dof * jnp.inf
    return slope * terms.bread, square * inflation * terms.bread, dof


def sandwich(
    loss: Loss,
    problem: RegressionProblem,
    setting: Setting,
    terms: Terms,
    clusters: Clusters | None,
    rotation: Rotation | None = None,
) -> Errors:
    """The errors in the caller's units, from the terms of all rows."""
    _, basis, null, scale, fitted_scale, observations, _ = setting
    design, width = problem.design, len(problem.design.gain)
    bread, meat, dof = _corrected(loss, setting, terms, clusters)
    bread = problem.penalised(bread * problem.total, basis, scale)
    # The cost can be flat where the data has full rank, as between the two rows of a dummy.
    least = lax.stop_gradient(problem.eps**0.5 * jnp.trace(bread) / len(bread))
    flat = ~((inverse_root(lax.stop_gradient(bread)) ** 2).max(1) * least < 1).all()
    root = inverse_root(bread + flat * least * jnp.eye(len(bread), dtype=bread.dtype))
    readout, unit = _readout(design, rotation)
    inverse = dot(dot(readout, basis), dot(root, root.T))
    loose = flat & (((least * inverse) ** 2).sum(1) > 1e-4 * (dot(readout, basis) ** 2).sum(1))
    covariance = dot(dot(inverse, meat), inverse.T) / observations

    leak = (dot(readout, null) ** 2).sum(1) / positive_or((readout**2).sum(1), 1)
    # An exact fit is the limit s → 0, in which the errors vanish.
    unit *= jnp.where(fitted_scale == 0, 0, scale)
    unit = jnp.where(loose | (leak > 100 * problem.eps), jnp.nan, unit)
    variance = jnp.diagonal(covariance)
    stderr = jnp.where(variance <= 0, 0, jnp.sqrt(jnp.where(variance <= 0, 1, variance))) * unit
    covariance = covariance * unit * unit[:, None]
    slopes = covariance[:width, :width]
    return Errors(stderr[:width], stderr[width], slopes, covariance[:width, width], dof)


def _readout(design: Design, rotation: Rotation | None) -> tuple[jax.Array, jax.Array]:
    """The (d + 1, k) map from x to the coefficients and the intercept, and the unit of each row."""
    width = len(design.gain)
    rows = jnp.eye(width + 1, design.shape[1], dtype=design.dtype)
    rows = rows.at[width, :width].set(-design.shift * design.gain)
    gain = design.gain
    if rotation is not None:
        slopes = rotation.unit[:, None] * rotation.orthogonal * gain
        rows = rows.at[width, :width].add(-dot(rotation.shift, slopes))
        gain = positive_or(jnp.abs(slopes).max(1), 1)
        rows = rows.at[:width, :width].set(slopes / gain[:, None])
    return rows, jnp.append(gain, jnp.ones(1, gain.dtype))


def needs_bandwidth(loss: Loss) -> bool:
    """Whether ψ′ is infinite somewhere, so that its mean needs a kernel."""
    traits = traits_of(loss)
    return traits.kinked or traits.check is not None or traits.power is not None


def hall_sheather(
    loss: Loss, problem: RegressionProblem, v: jax.Array, count: jax.Array
) -> jax.Array:
    """Hall and Sheather's bandwidth for a 95% interval, in the units of v."""
    loss, problem, v, count = lax.stop_gradient((loss, problem, v, count))
    deviation = jnp.sqrt(problem.mean((v - problem.mean(v)) ** 2) * count / (count - 1))
    quartiles = lax.map(
        lambda level: signed_quantile(v, problem.weights, count, level),
        jnp.array([0.25, 0.75], v.dtype),
    )
    return bandwidth_for(loss, deviation, quartiles, count)


def bandwidth_for(loss: Loss, deviation: Any, quartiles: Any, count: Any) -> jax.Array:
    """That bandwidth, from the residuals' standard deviation and their lower and upper quartile."""
    tau = jnp.asarray(quantile_level(loss), quartiles.dtype)
    spread = jnp.minimum(deviation, positive_or((quartiles[1] - quartiles[0]) / 1.34, deviation))
    z = ndtri(tau)
    share = (1.959963984540054**2 * 1.5 * norm.pdf(z) ** 2 / (2 * z**2 + 1) / count) ** (1 / 3)
    share /= 2 ** jnp.maximum(jnp.ceil(jnp.log2(share / jnp.minimum(tau, 1 - tau))), 0)
    return positive_or(
        (ndtri(tau + share) - ndtri(tau - share)) * spread, float(jnp.finfo(z.dtype).eps)
    )
