"""The spread of values that pass by, with quartiles from fine histograms that a sample places."""

import numpy as np

_LEVELS = (0.25, 0.75)
_BINS = 1 << 14
# A sample's quartile is within this many of its standard errors.
_MARGIN = 8


class Spread:
    """Each bin keeps its weight, sum and extremes, which describe two distinct values exactly."""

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
