"""The problems of one call: one, or many by leading axes, by groups and by a loss's parameters."""

from typing import Any, NamedTuple, Self

import numpy as np

from sketchjax.arguments.labels import Labels
from sketchjax.core.internals import is_traced
from sketchjax.core.stacking import Shape, broadcast, one_of
from sketchjax.regression.arguments import describe_bad_values
from sketchjax.regression.groups import Groups, Program
from sketchjax.regression.problem import RegressionProblem
from sketchjax.status import Status, report


class Batch(NamedTuple):
    """The leading axes of the results. With `groups`, the last runs over those."""

    shape: Shape
    groups: Groups | None = None
    labels: Labels | None = None

    def map(
        self,
        program: Program,
        problem: RegressionProblem,
        rest: Any,
        results: Any,
        *,
        by_row: Any = None,
        quick: bool = False,
    ) -> Any:
        """`program` for all problems. One that it leaves out keeps what `results` holds."""
        if 0 in self.shape:
            return results
        if self.groups is None:
            return program(self.shape, problem, rest, by_row)
        return self.groups.map(program, problem, rest, by_row, results, self.shape, quick=quick)

    def blank(self, result: Any) -> Any:
        """The first `results` for `map`, from that of a problem with no rows."""
        return broadcast(result, self.shape) if self.groups or 0 in self.shape else None

    def only(self, flags: np.ndarray) -> Self:
        """Without the groups for which no flag is set."""
        if self.groups is None:
            return self
        by_group = np.moveaxis(flags, len(self.shape) - 1, 0).reshape(self.shape[-1], -1)
        return self._replace(groups=self.groups._replace(wanted=by_group.any(1)))

    def report(self, status: Any, problem: RegressionProblem, caller: str, throw: bool) -> None:
        """`report`, which names the problem. A group without data is no error."""
        if self.groups is not None and not is_traced(status):
            status = np.where(np.asarray(status) == Status.NO_DATA, 0, status)

        def explain(index: Shape) -> str | None:
            index = index[: len(self.shape)]
            found = describe_bad_values(one_of(problem, index))
            return found and found + (f" ({self.name(index)})" if problem.has_own_rows else "")

        report(status, caller, throw=throw, explain=explain, name=self.name)

    def name(self, index: Shape) -> str:
        """Whose status lies at `index`."""
        own, target = index[: len(self.shape)], index[len(self.shape) :]
        names = [f"target {place}" for place in target]
        if self.groups is not None:
            label = own[-1] if self.labels is None else self.labels[own[-1]]
            own, names = own[:-1], [f"group {label}", *names]
        return ", ".join([f"problem {own if own[1:] else own[0]}", *names] if own else names)
