"""A weighted sample of bounded size from rows that pass by."""

from collections.abc import Callable

import jax
import numpy as np

from sketchjax.stream.rows import Rows, count, join, take


def generator(key: jax.Array) -> np.random.Generator:
    """The host's random numbers for a call with this key."""
    return np.random.default_rng(np.asarray(jax.random.key_data(key)))


def for_the_stream(rows: Rows) -> Rows:
    """Held rows, with the weights that make them stand for all that were offered."""
    return rows | {"w": rows["w"] / np.where(rows["chance"] > 0, rows["chance"], 1)[:, None]}


class Reservoir:
    """Priority sampling (Duffield, Lund and Thorup): the rows of greatest importance/uniform stay.

    A row's "chance" is the probability that it stayed, so sums over w/chance estimate the stream's.
    `rescore` may give the held parts a new importance whenever they are thinned. A first
    `threshold` on importance/uniform spares copying rows that would not stay.
    """

    def __init__(
        self,
        rng: np.random.Generator,
        size: int,
        rescore: Callable[[list[Rows]], np.ndarray] | None = None,
        threshold: float = 0.0,
    ) -> None:
        self._rng, self._size, self._rescore = rng, size, rescore
        self._parts: list[Rows] = []
        self._held, self._threshold = 0, threshold

    @property
    def complete(self) -> bool:
        """Whether no row has been dropped."""
        return self._threshold == 0

    def offer(self, rows: Rows, importance: np.ndarray) -> None:
        """At most twice the size is held between calls."""
        luck = 1 - self._rng.random(count(rows))
        rows = rows | {"importance": importance, "luck": luck, "chance": np.ones_like(luck)}
        rows = self._passing(rows)
        if count(rows) or not self._parts:
            self._parts.append(rows)
        self._held += count(rows)
        if self._held > 2 * self._size:
            self._thin()

    def held(self) -> Rows:
        self._parts = [join(self._parts)]
        return self._parts[0]

    def sample(self) -> Rows:
        """At most `size` rows, whose weights stand for the whole stream."""
        if self._held > self._size:
            self._thin()
        return for_the_stream(self.held())

    def _thin(self) -> None:
        if self._rescore is not None:
            ends = np.cumsum([count(part) for part in self._parts])
            for part, new in zip(
                self._parts, np.split(self._rescore(self._parts), ends), strict=False
            ):
                part["importance"] = new
        priority = np.concatenate([part["importance"] / part["luck"] for part in self._parts])
        self._threshold = np.partition(priority, -self._size - 1)[-self._size - 1]
        self._parts = [self._passing(part) for part in self._parts]
        self._parts = [part for part in self._parts if count(part)]
        self._held = sum(map(count, self._parts))

    def _passing(self, rows: Rows) -> Rows:
        rows = take(rows, rows["importance"] / rows["luck"] > self._threshold)
        if not self.complete:
            rows["chance"] = np.minimum(rows["chance"], rows["importance"] / self._threshold)
        return rows
