import itertools

import numpy as np
import pytest

ROWS = 40_000


@pytest.fixture(scope="session")
def split():
    """Cuts arrays into uneven blocks, of which one is empty."""
    cuts = list(itertools.pairwise([0, 9, 9, 5000, 23_001, None]))
    return lambda *arrays: [tuple(a[i:j] for a in arrays) for i, j in cuts]


@pytest.fixture(scope="session")
def drifting():
    """Rows in time order, with outliers and a dummy that only seven late rows have."""
    rng = np.random.default_rng(0)
    A = np.zeros((ROWS, 4))
    A[:, :2], A[:, 2], A[-9:-2, 3] = rng.normal(size=(ROWS, 2)), 1.7e9 + np.arange(ROWS), 1
    b = (A - A[0]) @ [1, 2, 1e-4, 5] + rng.normal(size=ROWS) + 30 * (rng.random(ROWS) < 0.1)
    A.flags.writeable = b.flags.writeable = False
    return A, b


@pytest.fixture(scope="module")
def release_programs():
    """These modules share their compiled programs."""
