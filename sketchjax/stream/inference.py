"""`stream.summarize`."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from sketchjax import regression
from sketchjax.linalg.dense import dot
from sketchjax.linalg.whitening import Whitening
from sketchjax.losses import L1, Loss, Lp, Quantile
from sketchjax.regression import covariance
from sketchjax.regression.fit import Fit
from sketchjax.regression.inference import check_request
from sketchjax.regression.problem import Problem, positive_or
from sketchjax.regression.search import solver_basis
from sketchjax.regression.summary import Summary
from sketchjax.regression.task import Task, pose
from sketchjax.stream.arguments import as_in_memory, check_layout, make_model, standardised
from sketchjax.stream.clusters import ClusterSums
from sketchjax.stream.pilot import Pilot, first_pass, sample_size, whiten_sample
from sketchjax.stream.quartiles import Spread
from sketchjax.stream.reservoir import generator
from sketchjax.stream.rows import DOUBLE, Rows, count, padded, regroup, target_tasks
from sketchjax.stream.source import Source
from sketchjax.stream.sums import added, stacked


class _Target(NamedTuple):
    """One target's fit in standardised columns. `total` and `count` are the stream's."""

    white: Whitening
    x: Any
    fitted_scale: Any
    total: Any
    count: Any
    scale: Any = 1.0
    basis: Any = None
    bandwidth: Any = None


def summarize(
    fit: Fit,
    blocks: Any,
    *,
    kind: str = "sandwich",
    clusters: Any = None,
    refine: bool = True,
    sketch_size: int | None = None,
) -> Summary:
    """`sketchjax.summarize` for rows that arrive in blocks.

    It takes two passes, and a third for the bandwidth of L1, Lp and Quantile.

    Args:
        fit: The result of `regress` or `stream.regress`.
        blocks: As for `stream.regress`.
        kind: "sandwich" or "iid", as for `sketchjax.summarize`.
        clusters: An array of labels for each block, as a list or a function that returns an
            iterator. Memory then grows with the number of clusters.
        refine: False reads the blocks once, and estimates the errors from a sample of the rows.
        sketch_size: The rows of that sample.
    """
    check_request(fit, kind, clusters is not None)
    fit.check_columns(None)
    if clusters is not None and (not refine or hasattr(clusters, "shape")):
        raise ValueError("clusters needs refine=True, and one array of labels for each block")
    # Bad values that the fit has flagged already leave their targets' errors NaN.
    targets = np.flatnonzero(np.isfinite(np.ravel(fit.scale))).tolist()
    throw = len(targets) == np.size(fit.scale)
    source = Source(blocks, "stream.summarize", labelled=True, once=not refine, throw=throw)
    with jax.enable_x64(True):
        model = make_model(fit.loss, fit.has_intercept, fit.ridge, None)
        source.open()
        check_layout(fit, source, "fit")
        size = sample_size(source, model.intercept, sketch_size, refine)
        pilot = first_pass(generator(jax.random.key(0)), source, model.intercept, size)
        if fit.has_weights and not source.weighted:
            raise ValueError("the fit was made with weights; give the blocks the same weights")
        if source.faults[targets].any() or not pilot.total[targets].all():
            raise ValueError("the blocks have bad values or no weight where the fit had none")
        if targets and pilot.frame is None and clusters is None:
            A, b, weights = as_in_memory(source, pilot)
            plain = dataclasses.replace(fit, has_weights=False, refined=True)
            summary = regression.summarize(plain, A, b, weights=weights, kind=kind)
            errors = jax.tree.leaves(summary)[len(jax.tree.leaves(plain)) :]
        else:
            sample = functools.partial(_sample_chunks, pilot, source.length)
            chunks = source.chunks if refine else sample
            found = _errors(fit, model, source, pilot, targets, chunks, kind, clusters)
            shapes = [(source.width,), (), (source.width,) * 2, (source.width,), ()]
            failed = tuple(np.full(shape, np.nan) for shape in shapes)
            each = [found.get(j, failed) for j in range(len(pilot.total))]
            errors = list(stacked(each, -1) if source.target_shape else each[0])
    errors = [*source.deliver(errors), kind if clusters is None else "cluster-robust"]
    return Summary(fit, *errors)


def _sample_chunks(pilot: Pilot, length: int, _: None = None) -> Iterator[Rows]:
    return regroup([pilot.rows], length)


def _errors(
    fit: Fit,
    model: Task,
    source: Source,
    pilot: Pilot,
    chosen: list[int],
    chunks: Callable[..., Iterable[Rows]],
    kind: str,
    clusters: Any,
) -> dict[int, tuple]:
    """The fields of a `Summary`, by target."""
    if not chosen:
        return {}
    targets: dict[int, _Target] = {}
    spreads: dict[int, Spread] = {}
    task_of = target_tasks(model, pilot.rows, max(pilot.size, count(pilot.rows)))
    matrix = _cast(task_of(0).matrix, source.dtype)
    for j in chosen:
        task = task_of(j)
        if not targets or source.own_weights:
            shares = np.asarray(task.weights) * (pilot.size / pilot.total[j])
            white = whiten_sample(matrix, shares.astype(source.dtype), model.intercept)
        x, scale = standardised(fit, white, model.intercept)[j], float(np.ravel(fit.scale)[j])
        target = _Target(white, x, scale, pilot.total[j], pilot.observations[j])
        targets[j] = _with_scale_and_basis(task, target)
        if isinstance(model.loss, L1) or covariance.needs_bandwidth(model.loss):
            spreads[j] = Spread(np.asarray(_scaled(task, targets[j])), np.asarray(task.weights))

    def tasks(labels: Any = None) -> Iterator[tuple[int, Task, Rows]]:
        for chunk in chunks(labels):
            chunk_task = target_tasks(model, chunk, source.length)
            yield from ((j, chunk_task(j), chunk) for j in targets)

    for j, task, _ in tasks() if spreads else ():
        spreads[j].add(np.asarray(_scaled(task, targets[j])), np.asarray(task.weights))
    for j, spread in spreads.items():
        n, tau = pilot.observations[j], model.loss.tau if isinstance(model.loss, Quantile) else 0.5
        bandwidth = _bandwidth_for(spread.deviation(n), spread.quartiles(n), n, tau)
        targets[j] = targets[j]._replace(bandwidth=bandwidth)

    totals: dict[int, Any] = dict.fromkeys(targets)
    by_cluster = {j: ClusterSums(len(x)) for j in targets}
    for j, task, chunk in tasks(clusters):
        groups = None
        if clusters is not None:
            labels, groups = np.unique(chunk["cluster"], return_inverse=True)
            present = np.bincount(groups, chunk["w"][:, j], len(labels)) > 0
            groups = padded(groups, task.shape[0])
        means, sums = _moment_terms(task, targets[j], groups, kind)
        totals[j] = added(totals[j], means)
        if clusters is not None:
            by_cluster[j].add(labels[present], np.asarray(sums)[: len(labels)][present])
    if clusters is not None and max(len(each.sums) for each in by_cluster.values()) < 2:
        raise ValueError("clusters must have at least two distinct labels")
    parts = {
        j: (targets[j], totals[j], None if clusters is None else by_cluster[j].sums)
        for j in targets
    }
    return {j: _sandwich(*_cast((task_of(j), *parts[j]), source.dtype), kind) for j in targets}


_bandwidth_for = jax.jit(covariance.bandwidth_for)


def _cast(tree: Any, dtype: np.dtype) -> Any:
    """float64 leaves in the data's precision, in which the rank is judged."""
    arrays = jax.tree.map(np.asarray, tree)
    return jax.tree.map(lambda a: a.astype(dtype, copy=False) if a.dtype == DOUBLE else a, arrays)


def _problem(task: Task, target: _Target) -> Problem:
    """Some of the rows. Its means are their part of the stream's."""
    design = task.design().replace(shift=target.white.shift, gain=target.white.gain)
    own = pose(task, design)
    penalty = None if own.penalty is None else own.penalty * (own.total / target.total)
    return own.replace(total=target.total, penalty=penalty)


def _score_loss(task: Task, problem: Problem) -> Loss:
    return task.loss if isinstance(task.loss, Lp) else problem.loss


@jax.jit
def _scaled(task: Task, target: _Target) -> jax.Array:
    return _problem(task, target).residual(target.x) / target.scale


@jax.jit
def _with_scale_and_basis(task: Task, target: _Target) -> _Target:
    problem, white = _problem(task, target), target.white
    spread = positive_or(problem.mean(jnp.abs(problem.residual(target.x))), 1)
    scale = covariance.working_scale(task.loss, target.fitted_scale, spread)
    return target._replace(scale=scale, basis=solver_basis(problem, white.basis, white.kept, scale))


@functools.partial(jax.jit, static_argnums=3)
def _moment_terms(task: Task, target: _Target, groups: Any, kind: str) -> tuple[tuple, Any]:
    """A chunk's part of the means that `Moments` need, and its sums by cluster."""
    problem, v = _problem(task, target), _scaled(task, target)
    loss = _score_loss(task, problem)
    psi, curvature = covariance.scores(loss, v, target.bandwidth)

    def gram(values: jax.Array) -> jax.Array:
        return problem.design.gram(problem.weigh(values), target.basis) / problem.total

    if kind == "iid":
        return (gram(jnp.ones_like(v)), *map(problem.mean, (psi**2, curvature, curvature**2))), None
    if groups is None:
        noise = covariance.row_noise(problem, loss, psi, target.count)
        return (gram(curvature), gram(noise)), None
    counted = problem.weigh(psi) * (target.count / target.total)
    return (gram(curvature),), dot(problem.design.group_sums(counted, groups, len(v)), target.basis)


@functools.partial(jax.jit, static_argnums=4)
def _sandwich(task: Task, target: _Target, means: tuple, sums: Any, kind: str) -> tuple:
    problem, n, rank = _problem(task, target), target.count, target.white.kept.sum()
    loss, dof = _score_loss(task, problem), jnp.where(n > rank, n - rank, jnp.nan)
    if kind == "iid":
        moments = covariance.independent_moments(task.loss, loss, means[0], n, dof, *means[1:])
    elif sums is None:
        moments = covariance.uneven_moments(loss, means[0], means[1], n, dof)
    else:
        groups = jnp.asarray(len(sums), n.dtype)
        moments = covariance.clustered_moments(means[0], sums, groups, n, dof)
    return covariance.sandwich(
        problem, target.white, target.basis, moments, target.scale, target.fitted_scale
    )
