"""The passes behind standard errors: one for a bandwidth, and one that adds up the rows' terms."""

import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from sketchjax.linalg.whitening import Whitening
from sketchjax.regression.fit import Fit
from sketchjax.regression.inference import covariance
from sketchjax.regression.inference.covariance import (
    Clusters,
    Errors,
    Setting,
    Terms,
    bandwidth_for,
    needs_bandwidth,
)
from sketchjax.regression.problem import Problem
from sketchjax.regression.task import Task, pose
from sketchjax.stream.arguments import standardised
from sketchjax.stream.pilot import Pilot, whiten_sample
from sketchjax.stream.quartiles import Spread
from sketchjax.stream.rows import DOUBLE, Rows, added, count, padded, target_tasks
from sketchjax.stream.source import Source


class _Target(NamedTuple):
    """One target's fit in standardised columns, and its weight in the whole stream."""

    x: Any
    total: Any
    setting: Setting


def standard_errors(
    fit: Fit,
    model: Task,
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
    sample = target_tasks(model, pilot.rows, max(pilot.size, count(pilot.rows)))
    matrix, targets = _cast(sample(0).matrix, source.dtype), dict[int, _Target]()
    for j in chosen:
        if not targets or source.own_weights:
            shares = np.asarray(sample(j).weights) * (pilot.size / pilot.total[j])
            white = whiten_sample(matrix, shares.astype(source.dtype), model.intercept)
        x, scale = standardised(fit, white, model.intercept)[j], float(np.ravel(fit.scale)[j])
        targets[j] = _target(sample(j), white, x, scale, pilot.total[j], pilot.observations[j])

    def tasks(labels: Any) -> Iterator[tuple[int, Task, Rows]]:
        for chunk in chunks(labels):
            task_of = target_tasks(model, chunk, source.length)
            yield from ((j, task_of(j), chunk) for j in targets)

    def scaled(j: int, task: Task) -> tuple[np.ndarray, np.ndarray]:
        return np.asarray(_scaled_residuals(task, targets[j])), np.asarray(task.weights)

    if needs_bandwidth(model.loss):
        spreads = {j: Spread(*scaled(j, sample(j))) for j in targets}
        for j, task, _ in tasks(None):
            spreads[j].add(*scaled(j, task))
        for j, spread in spreads.items():
            n = pilot.observations[j]
            width = _bandwidth_for(model.loss, spread.deviation(n), spread.quartiles(n), n)
            targets[j] = targets[j]._replace(setting=targets[j].setting._replace(bandwidth=width))

    totals = _add_up(tasks(clusters), targets, kind)
    parts = {j: _cast((sample(j), targets[j], *totals[j]), source.dtype) for j in targets}
    return {j: _sandwich(*parts[j]) for j in targets}


def _add_up(
    tasks: Iterable[tuple[int, Task, Rows]], targets: dict[int, _Target], kind: str
) -> dict[int, tuple[Terms, Clusters | None]]:
    totals: dict[int, Any] = dict.fromkeys(targets)
    by_cluster: dict[int, ClusterSums] = {}
    for j, task, chunk in tasks:
        if "cluster" not in chunk:
            terms, _ = _row_terms(task, targets[j], None, kind)
        else:
            labels, groups = np.unique(chunk["cluster"], return_inverse=True)
            present = np.bincount(groups, chunk["w"][:, j], len(labels)) > 0
            terms, sums = _row_terms(task, targets[j], padded(groups, task.shape[0]), kind)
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


def _problem(task: Task, white: Whitening, total: jax.Array) -> Problem:
    """Some of the rows. Its means are their part of the stream's."""
    own = pose(task, task.design().replace(shift=white.shift, gain=white.gain))
    penalty = None if own.penalty is None else own.penalty * (own.total / total)
    return own.replace(total=total, penalty=penalty)


_bandwidth_for = jax.jit(bandwidth_for)


@jax.jit
def _target(task: Task, white: Whitening, x: Any, scale: Any, total: Any, count: Any) -> _Target:
    residual = _problem(task, white, total).residual(x)
    # The sample's weights stand for the stream's, beside which the ridge counts.
    whole = task.replace(weights=task.weights * (total / task.total))
    setting = covariance.make_setting(whole, white, residual, scale, count)
    return _Target(
        x.at[: len(white.gain)].multiply(white.gain / setting.white.gain), total, setting
    )


@jax.jit
def _scaled_residuals(task: Task, target: _Target) -> jax.Array:
    problem = _problem(task, target.setting.white, target.total)
    return problem.residual(target.x) / target.setting.scale


@functools.partial(jax.jit, static_argnums=3)
def _row_terms(task: Task, target: _Target, labels: Any, kind: str) -> tuple[Terms, Any]:
    problem, v = _problem(task, target.setting.white, target.total), _scaled_residuals(task, target)
    return covariance.row_terms(task.loss, problem, target.setting, v, kind, labels, len(v))


@jax.jit
def _sandwich(task: Task, target: _Target, terms: Terms, clusters: Clusters | None) -> Errors:
    problem = _problem(task, target.setting.white, target.total)
    return covariance.sandwich(task.loss, problem, target.setting, terms, clusters)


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
