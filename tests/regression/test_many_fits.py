"""Leading axes, groups and several quantiles, against one fit at a time by other libraries."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import statsmodels.api as sm

import sketchjax as sj
from sketchjax.losses import Huber, Quantile, Tukey
from sketchjax.regression.groups import Groups, _classes
from tests.references import check_cost, linear_program, parameters, with_ones

pytestmark = pytest.mark.lenient

KEY, RNG = jax.random.key(0), np.random.default_rng(0)
AS = RNG.normal(size=(2, 3, 40, 3))
BS = AS.sum(-1) + 2 + RNG.standard_t(2, (2, 3, 40))
# Group 2 is empty, and group 4 has fewer rows than unknowns.
SIZES = [30, 9, 0, 70, 2, 12]
G = RNG.permutation(np.repeat(np.arange(6), SIZES))
A = RNG.normal(size=(len(G), 2))
B = A @ [1, -2] + G + RNG.standard_t(2, len(G))
FULL = [0, 1, 3, 5]
TAUS = [0.2, 0.5, 0.9]


def close(actual, expected, tol=1e-8):
    np.testing.assert_allclose(actual, expected, rtol=tol, atol=tol)


def assert_is_huber_optimum(fit, A, b):
    r = b - A @ fit.coef - fit.intercept
    close(fit.scale, np.median(np.abs(r)) / 0.6744897501960817)
    close(np.clip(r / fit.scale, -1.345, 1.345) @ with_ones(A), 0)


def test_leading_axes_give_one_fit_for_each_problem():
    fits = sj.regress(KEY, AS, BS, intercept=True)
    assert fits.batch_shape == (2, 3) and len(fits) == 2 and fits.converged.all()
    assert "2×3 fits with Huber(c=1.345): 6 × converged" in repr(fits)
    summaries = sj.summarize(fits, AS, BS)
    for index in [(0, 0), (1, 2)]:
        assert_is_huber_optimum(fits[index], AS[index], BS[index])
        assert fits[index].status is sj.Status.CONVERGED
        alone = sj.summarize(fits[index], AS[index], BS[index])
        close(summaries.conf_int()[index], alone.conf_int())
        close(summaries[index].intercept_conf_int(), summaries.intercept_conf_int()[index])
    assert "and 3 more fits" in repr(summaries)
    close(fits.predict(AS), np.einsum("abnd,abd->abn", AS, fits.coef) + fits.intercept[..., None])
    close(fits.predict(AS[0, 0])[1, 2], fits[1, 2].predict(AS[0, 0]))
    close(fits.predict(AS[0, 0, 0]), fits.predict(AS[0, 0])[..., 0])
    assert [fit.batch_shape for fit in fits[:, :2]] == [(2,), (2,)]
    with pytest.raises(IndexError):
        fits[2]
    with pytest.raises(TypeError, match="not a batch"):
        len(fits[0, 0])


def test_a_batch_has_the_structure_that_vmap_gives():
    def fit(A, b):
        return sj.regress(KEY, A, b, ridge=0.1)

    ours, mapped = (jax.eval_shape(f, AS[0], BS[0]) for f in (fit, jax.vmap(fit)))
    assert jax.tree.structure(ours) == jax.tree.structure(mapped)
    assert [a.shape for a in jax.tree.leaves(ours)] == [a.shape for a in jax.tree.leaves(mapped)]


def test_arguments_broadcast_against_the_batch():
    Y, weights = np.stack([BS[0], -BS[1]], -1), RNG.integers(0, 3, 40)
    fits = sj.lstsq(KEY, AS[:1, 0], Y, weights=weights)
    assert fits.coef.shape == (3, 3, 2)
    roots = np.sqrt(weights)[:, None]
    for i in range(3):
        close(fits.coef[i], np.linalg.lstsq(roots * AS[0, 0], roots * Y[i])[0])
    assert sj.lstsq(KEY, AS[0, :0], BS[0, :0]).coef.shape == (0, 3)


def test_each_target_may_have_its_own_scale_and_start():
    Y, scales = np.column_stack([BS[0, 0], 100 * BS[0, 0]]), np.array([0.5, 50])
    fit = sj.regress(KEY, AS[0, 0], Y, scale=scales, init=np.ones((3, 2)))
    close(fit.scale, scales)
    close(100 * fit.coef[:, 0], fit.coef[:, 1])
    close(np.clip((Y - AS[0, 0] @ fit.coef) / scales, -1.345, 1.345).T @ AS[0, 0], 0)


@pytest.mark.slow
def test_coefficients_choose_between_local_optima():
    x = np.linspace(-1, 1, 40)
    y = 50 + np.where(np.arange(40) % 5 < 2, -9 * x, 9 * x)
    for slope in (-9, 9):
        fit = sj.regress(KEY, x[:, None], y, Tukey(), intercept=True, scale=0.1, init=[slope])
        close(parameters(fit), [50, slope], 1e-2)


def test_a_bad_problem_is_named_or_fails_alone():
    bs = BS[0].copy()
    bs[1, 7] = np.nan
    with pytest.raises(ValueError, match=r"b holds NaN.*row 7.*problem 1"):
        sj.lstsq(KEY, AS[0], bs)
    fits = sj.lstsq(KEY, AS[0], bs, throw=False)
    assert fits.status.tolist() == [0, sj.Status.NONFINITE, 0]
    close(fits.coef[2], np.linalg.lstsq(AS[0, 2], bs[2])[0])
    slopes = jax.grad(lambda A: jnp.nansum(fits.predict(A)))(AS[0, 0])
    close(slopes[0], fits.coef[0] + fits.coef[2])


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"A": AS, "b": BS[0]}, ValueError, r"b must have shape \(2, 3, 40\)"),
        ({"A": AS, "b": BS, "weights": BS[0]}, ValueError, "weights must have shape"),
        ({"A": AS, "b": BS, "scale": [1.0, 2.0]}, ValueError, "scale must be one number, or"),
        ({"A": AS, "b": BS, "scale": [1.0, 0.0, 1.0]}, ValueError, r"problem \(0, 1\).*scale"),
        ({"A": AS, "b": BS, "init": np.ones((4, 3))}, ValueError, "init has"),
        ({"A": AS, "b": BS, "groups": G}, ValueError, "two-dimensional"),
        ({"groups": G[1:]}, ValueError, "groups must have shape"),
        ({"groups": G, "num_groups": 5}, ValueError, "label 5.*0 to 4"),
        ({"groups": np.where(G == 1, np.nan, G)}, ValueError, "missing labels"),
        ({"groups": np.where(G == 1, None, "a")}, ValueError, "missing labels"),
        ({"groups": ["a"] * (len(G) - 1) + [np.nan]}, ValueError, "missing labels"),
        ({"groups": G.astype(str), "num_groups": 9}, ValueError, "has 5 labels"),
        ({"num_groups": 6}, ValueError, "needs groups"),
        ({"groups": G, "sketch": sj.CountSketch(KEY, 9, len(G))}, ValueError, "family"),
    ],
)
def test_a_wrong_argument_names_itself(changes, error, message):
    with pytest.raises(error, match=message):
        sj.regress(KEY, **{"A": A, "b": B} | changes)


def test_groups_match_statsmodels():
    fits = sj.lstsq(KEY, A, B, groups=G, intercept=True)
    assert fits.status[2] == sj.Status.NO_DATA and np.isnan(fits.coef[2]).all()
    assert fits.labels.tolist() == list(range(6)) and fits.rank.tolist() == [3, 3, 0, 3, 2, 3]
    clusters = np.arange(len(G)) % 7
    summaries = sj.summarize(fits, A, B, groups=G, clusters=clusters)
    predicted = fits.predict(A, groups=G)
    for g in FULL:
        model = sm.OLS(B[g == G], with_ones(A[g == G]))
        own = model.fit(cov_type="cluster", cov_kwds={"groups": clusters[g == G]})
        close(parameters(fits[g]), own.params)
        close(summaries.stderr[g], own.bse[1:])
        close(predicted[g == G], own.fittedvalues)
    close(predicted[G == 4], B[G == 4])
    sparse = sj.lstsq(KEY, scipy.sparse.csr_array(A), B, groups=G, intercept=True)
    close(sparse.coef, fits.coef)


def test_a_part_of_the_groups_keeps_its_labels():
    fits = sj.lstsq(KEY, A, B, groups=G, intercept=True, ridge=None)
    kept = fits[fits.converged]
    assert kept.labels.tolist() == [0, 1, 3, 4, 5] and fits[:0].predict(A).shape == (0, len(A))
    close(kept.predict(A, groups=G), fits.predict(A, groups=G))
    close(jax.vmap(lambda a, g: fits.predict(a, groups=g))(A, G), fits.predict(A, groups=G))
    for labels in ([0.0, 1, 2, 3, 4, 7], list("uvwxyz")):
        with pytest.raises(ValueError, match="has the label"):
            fits.predict(A[:6], groups=labels)
    with pytest.raises(ValueError, match="same groups"):
        sj.summarize(fits, A, B)
    assert len(pd.DataFrame({"n": [1, 2], "fit": fits[0]})) == 2


def test_a_huge_row_of_weight_zero_counts_for_nothing():
    rows = np.vstack([A, np.full(2, np.finfo(float).max)])
    fit = sj.lstsq(KEY, rows, np.append(B, 0), weights=np.append(np.ones(len(B)), 0))
    close(fit.objective, np.linalg.lstsq(A, B)[1][0] / 2)


@pytest.mark.slow
def test_a_failed_problem_adds_nothing_to_the_gradient_of_the_errors():
    As, Y = AS[0].copy(), np.stack([BS[0], BS[1]], -1)
    As[0, 0, 0] = Y[1, 0, 0] = np.nan
    fits = sj.lstsq(KEY, As, Y, throw=False)
    by_rows = jax.grad(lambda As: jnp.nansum(sj.summarize(fits, As, Y).stderr))(As)
    alone = jax.grad(lambda As: jnp.nansum(sj.summarize(fits, As, Y).stderr[..., 1]))(As)
    assert (by_rows[0] == 0).all() and (np.abs(by_rows[1:]) > 0).all()
    close(by_rows[1], alone[1])


def test_any_labels_are_kept(x64_off):
    frame = pd.DataFrame(A, columns=["u", "v"])
    names = pd.Series(np.array(list("fedcba"))[G])
    fits = pickle.loads(pickle.dumps(sj.regress(KEY, frame, B, groups=names, intercept=True)))
    assert fits.labels.tolist() == list("abcef") and fits[1:3].labels.tolist() == ["b", "c"]
    assert fits[["f", "a"]].labels.tolist() == ["f", "a"]
    assert fits.coef.dtype == np.float64 and fits["c"].labels is None
    for name in "acef":
        assert_is_huber_optimum(fits[name], A[names == name], B[names == name])
    close(fits.predict(frame[:5], groups=["c"] * 5), fits["c"].predict(frame[:5]))
    close(fits.predict(A[0], groups="c"), fits["c"].predict(A[0]))
    with pytest.raises(ValueError, match="label z"):
        fits.predict(frame[:1], groups=["z"])
    with pytest.raises(ValueError, match="same groups"):
        sj.summarize(fits, frame, B)
    with pytest.raises(ValueError, match="same row labels"):
        sj.regress(KEY, frame, B, groups=names[::-1])


@pytest.mark.slow
def test_traced_groups_have_gradients():
    def total(b, groups):
        fits = sj.lstsq(KEY, A, b, groups=groups, num_groups=6, ridge=0.5)
        return jnp.nansum(fits.coef[:, 0]), fits.status

    # Rows with a label out of range belong to no group, as for segment_sum.
    groups = np.where(np.arange(len(G)) == 0, -1, G)
    (_, status), slopes = jax.jit(jax.value_and_grad(total, has_aux=True))(B, groups)
    assert status.tolist() == [0, 0, sj.Status.NO_DATA, 0, 0, 0] and slopes[0] == 0
    for g in [*FULL, 4]:
        rows = A[groups == g]
        close(slopes[groups == g], np.linalg.solve(rows.T @ rows + 0.5 * np.eye(2), rows.T)[0])
    with pytest.raises(TypeError, match="num_groups"):
        jax.jit(lambda groups: sj.lstsq(KEY, A, B, groups=groups))(G)


@pytest.mark.parametrize("saving", [1 / 4, 1 / 2])
def test_padding_follows_the_rows(saving):
    sizes = np.append(np.minimum(RNG.zipf(1.7, 20_000), 50_000), 300_000)
    groups = Groups.of(np.repeat(np.arange(len(sizes)), sizes), len(sizes))
    classes = _classes(groups.table.sizes, groups.wanted, saving)
    members = np.concatenate([members for members, _ in classes])
    assert sorted(members[members < len(sizes)]) == list(range(len(sizes)))
    assert all((sizes[m[m < len(sizes)]] <= length).all() for m, length in classes)
    assert sum(len(members) * length for members, length in classes) < 4 * sizes.sum()


@pytest.mark.slow
def test_several_quantiles_match_linear_programs():
    fits = sj.regress(KEY, A, B, Quantile(TAUS), intercept=True)
    assert fits.loss.tau.tolist() == TAUS and fits.predict(A).shape == (3, len(B))
    for fit, tau in zip(fits, TAUS, strict=True):
        close(check_cost(B - fit.predict(A), tau), linear_program(with_ones(A), B, tau))
    close(sj.summarize(fits, A, B).stderr[2], sj.summarize(fits[2], A, B).stderr)


@pytest.mark.slow
def test_several_quantiles_have_gradients_and_combine_with_groups():
    def levels(b, taus):
        return sj.regress(KEY, A[:, :0], b, Quantile(taus), groups=G, intercept=True).intercept

    taus = jnp.array([0.21, 0.87])
    values, slopes = jax.jit(lambda b: jax.jvp(lambda b: levels(b, taus), (b,), (b,)))(B)
    for g in FULL:
        close(values[:, g], np.quantile(B[g == G], taus, method="inverted_cdf"))
        close(slopes[:, g], values[:, g], 1e-6)


@pytest.mark.slow
def test_a_batch_may_be_sketched():
    As = RNG.normal(size=(2, 3000, 2))
    bs = As.sum(-1) + RNG.normal(size=(2, 3000))
    options = {"sketch": sj.CountSketch, "sketch_size": 200, "refine": False}
    fits = sj.lstsq(KEY, As, bs, **options)
    assert not fits.refined
    close(fits.coef[1], sj.lstsq(KEY, As[1], bs[1], **options).coef)
    cutoffs = sj.regress(KEY, As, bs, Huber(np.array([0.5, 1e3])), scale=1.0)
    close(cutoffs.coef[1, 0], np.linalg.lstsq(As[0], bs[0])[0])
