"""Sums by cluster, for labels that come in any order."""

import numpy as np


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
