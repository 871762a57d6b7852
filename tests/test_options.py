"""Every call treats the options that it shares with the others alike."""

import functools
import inspect

import jax
import numpy as np
import pytest

import sketchjax as sj
from sketchjax.losses import L1, Huber

KEY = jax.random.key(0)
A = np.random.default_rng(0).normal(size=(12, 3))
B = A[:, 0] ** 3
CALLS = {
    "regress": functools.partial(sj.regress, KEY, A, B, loss=Huber()),
    "stream.regress": functools.partial(sj.stream.regress, KEY, [(A, B)], loss=Huber()),
    "svd": functools.partial(sj.svd, KEY, A, 1),
    "stream.svd": functools.partial(sj.stream.svd, KEY, [A], 1),
    "robust_subspace": functools.partial(sj.robust_subspace, KEY, A, 1, loss=Huber()),
    "robust_low_rank": functools.partial(sj.robust_low_rank, KEY, A, 1, loss=Huber()),
    "select_columns": functools.partial(sj.select_columns, KEY, A, 1, loss=Huber()),
    "weak_coreset": functools.partial(sj.weak_coreset, KEY, A, 1, loss=Huber()),
    "sensitivity_sample": functools.partial(sj.sensitivity_sample, KEY, 9, A, B, loss=Huber()),
    "residual_sample": functools.partial(sj.residual_sample, KEY, 9, A, A[:3], loss=Huber()),
    "leverage_scores": functools.partial(sj.leverage_scores, KEY, A),
}


def taking(option):
    return {name: f for name, f in CALLS.items() if option in inspect.signature(f).parameters}


@pytest.mark.parametrize(
    ("option", "value", "error", "message"),
    [
        ("tol", -1, ValueError, "tol must be positive or 0"),
        ("tol", np.nan, ValueError, "tol must be positive or 0"),
        ("tol", [1, 2], ValueError, "tol must be one number"),
        ("scale", 0, ValueError, "scale must be positive and finite"),
        ("scale", "1", TypeError, "scale must be numeric"),
        ("ridge", np.inf, ValueError, "ridge must be positive or 0 and finite"),
        ("max_steps", -1, ValueError, "max_steps must be at least 0"),
        ("loss", Huber, TypeError, r"write Huber\(\)"),
        ("loss", "huber", TypeError, "loss must be a Loss"),
        ("init", "warm", TypeError, "init must be an earlier result"),
        *[
            (flag, "no", TypeError, f"{flag} must be True or False")
            for flag in ("refine", "center", "intercept", "throw")
        ],
    ],
)
def test_a_bad_option_gets_the_same_error_everywhere(option, value, error, message):
    assert len(taking(option)) > 1
    for call in taking(option).values():
        with pytest.raises(error, match=message):
            call(**{option: value})


@pytest.mark.filterwarnings("ignore::sketchjax.ConvergenceWarning")
@pytest.mark.parametrize("name", taking("tol"))
def test_the_ends_of_each_range_are_allowed_and_beyond_them_is_a_status(name):
    call, known = CALLS[name], inspect.signature(CALLS[name]).parameters
    usual = {"tol": 0, "scale": 1, "max_steps": 2e1, "refine": 1, "center": np.False_, "throw": 0}
    usual = {option: value for option, value in usual.items() if option in known}
    for change in ({}, {"tol": np.inf}, {"max_steps": 0}, {"max_steps": np.inf, "tol": 1e-3}):
        if change.keys() <= usual.keys():
            assert call(**usual | change).status <= sj.Status.MAX_STEPS
    for change in ({"tol": -1}, {"tol": np.nan}, {"scale": 0}):
        if change.keys() <= usual.keys():
            result = call(**usual | change)
            assert result.status is sj.Status.BAD_PARAMETER
            assert any(np.isnan(leaf).all() for leaf in jax.tree.leaves(result)[:2])


def test_a_loss_without_a_scale_ignores_one():
    np.testing.assert_array_equal(*(CALLS["weak_coreset"](loss=L1(), scale=s) for s in (0, None)))


class Mixture(sj.losses.Loss):
    convex = True

    def __init__(self, widths, count):
        self.widths, self.count = widths, count

    def __call__(self, r):
        return sum(Huber(width)(r) for width in self.widths) / self.count


def test_a_users_loss_may_hold_arrays_and_integers():
    losses = Mixture(np.ones(2), np.array(2)), Huber(1.0)
    spans = (CALLS["weak_coreset"](loss=loss, scale=1, size=2) for loss in losses)
    np.testing.assert_allclose(*spans, atol=1e-10)


def test_without_throw_bad_data_gives_nan():
    bad, fit = np.where(np.eye(12, 3), np.nan, A), CALLS["regress"]()
    for call, part in [
        (functools.partial(sj.summarize, fit, bad, B), "stderr"),
        (functools.partial(sj.stream.summarize, fit, [(bad, B)]), "stderr"),
        (functools.partial(sj.leverage_sample, KEY, 9, bad), "weights"),
        (functools.partial(sj.sensitivity_sample, KEY, 9, A, B, L1(), weights=-B), "weights"),
        (functools.partial(sj.leverage_scores, KEY, bad), "real"),
    ]:
        with pytest.raises(ValueError, match="NaN|negative"):
            call()
        assert np.isnan(getattr(call(throw=False), part)).all()


def test_a_warning_points_at_the_callers_line():
    with pytest.warns(sj.ConvergenceWarning) as caught:
        sj.regress(KEY, A, B, max_steps=0)
    assert caught[0].filename == __file__
