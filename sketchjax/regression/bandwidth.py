"""The width of the kernel that estimates the density of the residuals at the fit."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.scipy.special import ndtri
from jax.scipy.stats import norm

from sketchjax.linalg.selection import signed_quantile
from sketchjax.losses import Loss, traits_of
from sketchjax.regression.loss_forms import quantile_level
from sketchjax.regression.problem import Problem, positive_or


def needs_bandwidth(loss: Loss) -> bool:
    """Whether ψ′ is infinite somewhere, so that its mean needs a kernel."""
    traits = traits_of(loss)
    return traits.kinked or traits.check is not None or traits.power is not None


def hall_sheather(loss: Loss, problem: Problem, v: jax.Array, count: jax.Array) -> jax.Array:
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
