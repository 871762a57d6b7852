"""The passes behind standard errors: one for a bandwidth, and one that adds up the rows' terms."""

import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from sketchjax.linalg.whitening import Whitening
from sketchjax.regression.fit import Start
from sketchjax.regression.inference import covariance
from sketchjax.regression.inference.covariance import (
    Clusters,
    Errors,
    Setting,
    Terms,
    bandwidth_for,
    needs_bandwidth,
)
from sketchjax.regression.problem import RegressionProblem
from sketchjax.stream.arguments import standardised
from sketchjax.stream.pilot import Pilot, whiten_sample
from sketchjax.stream.rows import DOUBLE, Rows, added, count, padded, target_problems
from sketchjax.stream.source import Source

_LEVELS = (0.25, 0.75)
_BINS = 1 << 14
# A sample's quartile is within this many of its standard errors.
_MARGIN = 8


class _Target(NamedTuple):
    """One target's fit in standardised columns, and its weight in the whole stream."""

    x: Any
    total: Any
    setting: Setting


def standard_errors(
    fitted: list[Start],
    models: list[RegressionProblem],
    source: Source,
    pilot: Pilot,
    chosen: list[int],
    chunks: Callable[[Any], Iterable[Rows]],
    kind: str,
    clusters: Any,
) -> dict[int, Errors]:
    """The errors of the `chosen` targets. `chunks` makes a pass, with or without `clusters`."""
    if not chosen:
        return {}
    model, sample = (
        models[0],
        target_problems(models, pilot.rows, max(pilot.size, count(pilot.rows))),
    )
    matrix, targets = _cast(sample(0).matrix, source.dtype), dict[int, _Target]()
    for j in chosen:
        if not targets or source.own_weights:
            shares = np.asarray(sample(j).weights) * (pilot.size / pilot.total[j])
            white = whiten_sample(matrix, shares.astype(source.dtype), model.intercept)
        x, scale = standardised(fitted[j], white, model.intercept), float(fitted[j].scale)
        targets[j] = _target(sample(j), white, x, scale, pilot.total[j], pilot.observations[j])

    def problems(labels: Any) -> Iterator[tuple[int, RegressionProblem, Rows]]:
        for chunk in chunks(labels):
            problem_of = target_problems(models, chunk, source.length)
            yield from ((j, problem_of(j), chunk) for j in targets)

    def scaled(j: int, problem: RegressionProblem) -> tuple[np.ndarray, np.ndarray]:
        return np.asarray(_scaled_residuals(problem, targets[j])), np.asarray(problem.weights)

    if needs_bandwidth(model.loss):
        spreads = {j: Spread(*scaled(j, sample(j))) for j in targets}
        for j, problem, _ in problems(None):
            spreads[j].add(*scaled(j, problem))
        for j, spread in spreads.items():
            n = pilot.observations[j]
            width = _bandwidth_for(models[j].loss, spread.deviation(n), spread.quartiles(n), n)
            targets[j] = targets[j]._replace(setting=targets[j].setting._replace(bandwidth=width))

    totals = _add_up(problems(clusters), targets, kind)
    parts = {j: _cast((sample(j), targets[j], *totals[j]), source.dtype) for j in targets}
    return {j: _sandwich(*parts[j]) for j in targets}


def _add_up(
    problems: Iterable[tuple[int, RegressionProblem, Rows]], targets: dict[int, _Target], kind: str
) -> dict[int, tuple[Terms, Clusters | None]]:
    totals: dict[int, Any] = dict.fromkeys(targets)
    by_cluster: dict[int, ClusterSums] = {}
    for j, problem, chunk in problems:
        if "cluster" not in chunk:
            terms, _ = _row_terms(problem, targets[j], None, kind)
        else:
            labels, groups = np.unique(chunk["cluster"], return_inverse=True)
            present = np.bincount(groups, chunk["w"][:, j], len(labels)) > 0
            terms, sums = _row_terms(problem, targets[j], padded(groups, problem.shape[0]), kind)
            sums = np.asarray(sums)[: len(labels)][present]
            by_cluster.setdefault(j, ClusterSums(sums.shape[1])).add(labels[present], sums)
        totals[j] = added(totals[j], terms)
    if by_cluster and max(len(each.sums) for each in by_cluster.values()) < 2:
        raise ValueError("clusters must have at least two distinct labels")
    clusters = {j: Clusters._make((c.sums, float(len(c.sums)))) for j, c in by_cluster.items()}
    return {j: (totals[j], clusters.get(j)) for j in targets}


def _cast(tree: Any, dtype: np.dtype) -> Any:
    """float64 leaves in the data's precision, in which the rank is judged."""
    arrays = jax.tree.map(np.asarray, tree)
    return jax.tree.map(lambda a: a.astype(dtype, copy=False) if a.dtype == DOUBLE else a, arrays)


def _problem(problem: RegressionProblem, white: Whitening, total: jax.Array) -> RegressionProblem:
    """Some of the rows. Its means are their part of the stream's."""
    own = problem.standardised(problem.design.replace(shift=white.shift, gain=white.gain))
    return own.replace(known_total=total)


_bandwidth_for = jax.jit(bandwidth_for)


@jax.jit
def _target(
    problem: RegressionProblem, white: Whitening, x: Any, scale: Any, total: Any, count: Any
) -> _Target:
    residual = _problem(problem, white, total).residual(x)
    # The sample's weights stand for the stream's, beside which the ridge counts.
    whole = problem.replace(weights=problem.weights * (total / problem.total))
    setting = covariance.make_setting(whole, white, residual, scale, count)
    return _Target(
        x.at[: len(white.gain)].multiply(white.gain / setting.white.gain), total, setting
    )


@jax.jit
def _scaled_residuals(problem: RegressionProblem, target: _Target) -> jax.Array:
    posed = _problem(problem, target.setting.white, target.total)
    return posed.residual(target.x) / target.setting.scale


@functools.partial(jax.jit, static_argnums=3)
def _row_terms(
    problem: RegressionProblem, target: _Target, labels: Any, kind: str
) -> tuple[Terms, Any]:
    posed, v = (
        _problem(problem, target.setting.white, target.total),
        _scaled_residuals(problem, target),
    )
    return covariance.row_terms(problem.loss, posed, target.setting, v, kind, labels, len(v))


@jax.jit
def _sandwich(
    problem: RegressionProblem, target: _Target, terms: Terms, clusters: Clusters | None
) -> Errors:
    posed = _problem(problem, target.setting.white, target.total)
    return covariance.sandwich(problem.loss, posed, target.setting, terms, clusters)


class ClusterSums:
    """One row of sums for each label seen so far."""

    def __init__(self, width: int) -> None:
        self._numbers: dict[object, int] = {}
        self._sums = np.zeros((1, width))

    def add(self, labels: np.ndarray, sums: np.ndarray) -> None:
        """`labels` are distinct."""
        places = [self._numbers.setdefault(label, len(self._numbers)) for label in labels.tolist()]
        if len(self._numbers) > len(self._sums):
            self._sums = np.pad(self._sums, ((0, len(self._numbers)), (0, 0)))
        self._sums[places] += sums

    @property
    def sums(self) -> np.ndarray:
        return self._sums[: len(self._numbers)]


class Spread:
    """The spread of values that pass by, with quartiles from fine histograms that a sample places.

    Each bin keeps its weight, sum and extremes, which describe two distinct values exactly.
    """

    def __init__(self, values: np.ndarray, weights: np.ndarray) -> None:
        margin = _MARGIN * 0.45 * np.linalg.norm(weights / weights.sum())
        shares = np.clip([level + side * margin for level in _LEVELS for side in (-1, 1)], 0, 1)
        ends = np.quantile(values, shares, weights=weights, method="inverted_cdf").reshape(-1, 2)
        edges = np.unique([np.linspace(low, high, _BINS) for low, high in ends])
        self._edges = np.append(edges, np.nextafter(ends[:, 1], np.inf))
        self._edges.sort()
        self._mass, self._sums = np.zeros((2, len(self._edges) + 1))
        self._least, self._greatest = self._mass + np.inf, self._mass - np.inf
        self._centre, self._moments = ends.mean(), np.zeros(2)

    def add(self, values: np.ndarray, weights: np.ndarray) -> None:
        values, weights = values[weights > 0], weights[weights > 0]
        bins = np.searchsorted(self._edges, values, side="right")
        np.add.at(self._mass, bins, weights)
        np.add.at(self._sums, bins, weights * values)
        np.minimum.at(self._least, bins, values)
        np.maximum.at(self._greatest, bins, values)
        self._moments += [(weights * (values - self._centre) ** power).sum() for power in (1, 2)]

    def deviation(self, count: float) -> float:
        """The standard deviation of `count` observations."""
        mean, square = self._moments / self._mass.sum()
        return np.sqrt(max(square - mean**2, 0) * count / max(count - 1, 1))

    def quartiles(self, count: float) -> np.ndarray:
        """Interpolated between neighbouring observations, as `signed_quantile` does."""
        rank, part = np.divmod((count - 1) * np.array(_LEVELS), 1)
        lower, upper = (self._at(np.minimum(at, count - 1), count) for at in (rank, rank + 1))
        return lower + part * (upper - lower)

    def _at(self, rank: np.ndarray, count: float) -> np.ndarray:
        sizes = self._mass * (count / self._mass.sum())
        ends = np.cumsum(sizes)
        bins = np.searchsorted(ends, rank + 0.5)
        share = (rank + 0.5 - (ends - sizes)[bins]) / sizes[bins]
        least, greatest = self._least[bins], self._greatest[bins]
        mean = self._sums[bins] / self._mass[bins]
        return np.where(share * (greatest - least) < greatest - mean, least, greatest)
