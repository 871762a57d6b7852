import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose
from scipy.optimize import linprog

import sketchjax as sj
from benchmarks.suites.lowrank import huber_blocks
from sketchjax.losses import L0, Huber


def test_l1_coefficients_are_optimal_and_low_rank_is_exact(key, rng, with_spectrum):
    A = with_spectrum(60, 40, np.array([30, 20])) + 0.1 * rng.standard_t(2, size=(60, 40))
    found = sj.select_columns(key, A, 2)
    assert len(set(found.indices.tolist())) == len(found.coef) == 15
    equalities = {"A_eq": A[:, found.indices].T, "b_eq": np.zeros(15), "bounds": (-1, 1)}
    best = sum(-linprog(-column, **equalities).fun for column in A.T)
    assert best <= found.objective <= 1.003 * best
    assert_allclose(found.objective, np.abs(A - A[:, found.indices] @ found.coef).sum())

    for values in ([2, 1], [1], [0]):
        A = with_spectrum(60, 40, np.array(values))
        found = sj.select_columns(key, A, 2)
        assert_allclose(A[:, found.indices] @ found.coef, A, atol=1e-12)


def test_huber_beats_the_svd_at_equal_rank(key):
    A, loss = huber_blocks(200, 12), Huber(1.0)
    found = sj.select_columns(key, scipy.sparse.csc_array(A), 1, loss, size=12, scale=1.0)
    U, s, Vt = np.linalg.svd(A)
    assert found.objective < loss(A - U[:, :12] * s[:12] @ Vt[:12]).sum()


@pytest.mark.lenient
def test_l0_is_no_worse_than_the_planted_errors_allow(key, rng):
    clean = rng.integers(-3, 4, (80, 2)) @ rng.integers(-3, 4, (2, 30))
    spoiled = rng.random(clean.shape) < 0.02
    A = clean + 5 * spoiled
    found = sj.select_columns(key, A, 2, L0())
    assert found.objective == (np.abs(A - A[:, found.indices] @ found.coef) > 1e-7).sum()
    assert found.objective <= 2 * spoiled.sum()


def test_bad_sizes(key):
    for match, size in [("size must be at least 2", 1), ("size must be at most the 4", 5)]:
        with pytest.raises(ValueError, match=match):
            sj.select_columns(key, np.ones((9, 4)), 2, size=size)
