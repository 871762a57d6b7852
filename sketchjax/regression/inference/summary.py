"""Standard errors, intervals and their printed table."""

import dataclasses
import functools
import itertools
import math
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
import scipy.special
from jax import lax
from jax.scipy.special import betainc, ndtri

from sketchjax.core.boundary import public
from sketchjax.core.internals import is_traced
from sketchjax.core.tracing import pytree, static
from sketchjax.core.transfer import host_precision
from sketchjax.regression.fit import Fit, Indexable

_PRINTED_TARGETS = 3
# From here on the expansion of Student's quantile in 1/dof is exact to rounding in float32.
_LARGE_DOF = 200


@pytree
class Summary(Indexable):
    """The uncertainty of a `Fit`. With t targets, every result gains a last axis of length t.

    For a batch of fits every result has its leading axes, and `summaries[i]` indexes those.

    Attributes:
        stderr: The (d,) standard errors of `coef`, and NaN where one is not identified.
        intercept_stderr: That of the intercept, or 0 if none was fitted.
        covariance: The (d, d) covariance of `coef`.
        intercept_covariance: The (d,) covariances of `coef` with the intercept.
        dof: The degrees of freedom of the intervals. Infinity means the normal distribution.
    """

    fit: Fit
    stderr: jax.Array
    intercept_stderr: jax.Array
    covariance: jax.Array
    intercept_covariance: jax.Array
    dof: jax.Array
    kind: str = static()

    @property
    def batch_shape(self) -> tuple[int, ...]:
        """The leading axes of a batch, or () for one fit."""
        return self.fit.batch_shape

    def _place_of(self, label: str) -> int:
        return self.fit._place_of(label)

    def _with_labels_at(self, places: Any) -> Self:
        return dataclasses.replace(self, fit=self.fit._with_labels_at(places))

    @public
    def conf_int(self, level: float = 0.95) -> jax.Array:
        """The (d, 2) lower and upper confidence limits of `coef`."""
        return self._interval(self.fit.coef, self.stderr, level)

    @public
    def intercept_conf_int(self, level: float = 0.95) -> jax.Array:
        """The lower and upper confidence limits of the intercept."""
        return self._interval(self.fit.intercept, self.intercept_stderr, level)

    def _interval(self, value: jax.Array, stderr: jax.Array, level: float) -> jax.Array:
        if not is_traced(level) and not 0 < level < 1:
            raise ValueError(f"level must lie strictly between 0 and 1, got {level}")
        with host_precision(stderr) as to_caller:
            return to_caller(_limits(value, stderr, level, self.dof, -1 - self.fit.target_axes))

    @public
    def __repr__(self) -> str:
        fit = self.fit
        if is_traced(self) or not hasattr(fit.coef, "shape"):
            return f"Summary({self.kind} errors, stderr={self.stderr})"
        if self.batch_shape:
            return self._first_tables()
        names = list(fit.names or (f"x{j}" for j in range(len(fit.coef))))
        parts = [(fit.coef, fit.intercept), (self.stderr, self.intercept_stderr)]
        parts += zip(
            np.asarray(self.conf_int()).swapaxes(0, 1),
            np.asarray(self.intercept_conf_int()),
            strict=True,
        )
        columns = np.array(
            [np.concatenate([np.asarray(first)[None], rest]) for rest, first in parts]
        )
        columns = columns.reshape(4, len(names) + 1, -1)[:, int(not fit.has_intercept) :]
        names = ["intercept"] * fit.has_intercept + names
        lines = [f"{fit.loss!r} regression, {self.kind} errors: {fit.describe_status()}"]
        for target in range(min(columns.shape[2], _PRINTED_TARGETS)):
            scale, rank, dof = (np.ravel(v)[target] for v in (fit.scale, fit.rank, self.dof))
            label = f"target {target}, " * fit.target_axes
            lines += [f"{label}scale {scale:.6g}, rank {rank}"]
            lines += _table(names, columns[..., target].astype(float), float(dof))
        if columns.shape[2] > _PRINTED_TARGETS:
            lines.append(f"and {columns.shape[2] - _PRINTED_TARGETS} more targets")
        return "\n".join(lines)

    def _first_tables(self) -> str:
        labels, parts = self.fit.labels, []
        for index in itertools.islice(np.ndindex(self.batch_shape), _PRINTED_TARGETS):
            label = "" if labels is None else f" {labels[index[-1]]}"
            parts.append(f"{list(index)}{label}: {self[index]!r}")
        more = math.prod(self.batch_shape) - len(parts)
        return "\n".join(parts + [f"and {more} more fits"] * (more > 0))


def _table(names: list[str], columns: np.ndarray, dof: float) -> list[str]:
    coef, stderr, lower, upper = columns
    with np.errstate(all="ignore"):
        ratio = coef / stderr
    p_value = 2 * scipy.special.stdtr(dof, -np.abs(ratio))
    width = max(map(len, names))
    titles = ["coef", "stderr", "z" if np.isinf(dof) else "t", "p", "2.5%", "97.5%"]
    rows = zip(coef, stderr, ratio, p_value, lower, upper, strict=True)
    return [" " * width + "".join(f"{title:>13}" for title in titles)] + [
        name.ljust(width) + "".join(f"{value:13.6g}" for value in row)
        for name, row in zip(names, rows, strict=True)
    ]


@functools.partial(jax.jit, static_argnums=4)
def _limits(
    value: jax.Array, stderr: jax.Array, level: float, dof: jax.Array, axis: int
) -> jax.Array:
    quantile = _student_quantile(level, dof)
    margin = stderr * (jnp.expand_dims(quantile, axis) if stderr.ndim > dof.ndim else quantile)
    return jnp.stack([value - margin, value + margin], axis)


@jax.jit
def _student_quantile(level: jax.Array, dof: jax.Array) -> jax.Array:
    """The t that |T| stays under with probability `level`."""
    dof = lax.stop_gradient(dof)
    tail = jnp.asarray(1 - level, dof.dtype)
    z = -ndtri(tail / 2)
    series = (z**2 + 1) / 4 + ((5 * z**4 + 16 * z**2 + 3) / 96 + (
        3 * z**6 + 19 * z**4 + 17 * z**2 - 15) / 384 / dof) / dof  # fmt: skip
    few = jnp.clip(dof, 1e-3, _LARGE_DOF)

    def halve(_: int, ends: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        middle = jnp.sqrt(ends[0] * ends[1])
        beyond = betainc(few / 2, 0.5, few / (few + middle**2)) < tail
        return jnp.where(beyond, ends[0], middle), jnp.where(beyond, middle, ends[1])

    rounds = jnp.where((dof < _LARGE_DOF).any(), 44, 0)
    ends = z + 0 * few, (z + 0 * few) / tail ** jnp.maximum(1 / few, 1)
    exact = lax.fori_loop(0, rounds, halve, ends)[1]
    return jnp.where(dof < _LARGE_DOF, exact, z + z * series / dof)
