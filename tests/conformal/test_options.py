import numpy as np
import pandas as pd
import pytest
import xarray as xr
from scipy import stats

import fda_lib as fda
from builders import make_cohort, make_inputs, repeat_as_scans

MODEL = fda.CopulaRegression()


def compute_covered(bands, X, Y):
    return fda.metrics.covered(Y, bands.predict_band(X))


@pytest.mark.filterwarnings("ignore:.*far outside")
@pytest.mark.parametrize(("response", "max_width_ratio"), [("equal", 0.66), ("unequal", 0.64)])
def test_auto_score_is_narrower_than_sup_and_sd(response, max_width_ratio):
    study = fda.simulate.thesis_design(700, response=response, random_state=0)
    bands = {
        score: fda.SplitConformal(MODEL, score=score).fit(study.X[:500], study.Y[:500])
        for score in ("auto", "sup", "sd")
    }
    band = {score: fitted.predict_band(study.X[500:]) for score, fitted in bands.items()}
    width = {score: float(fda.metrics.band_width(limits).mean()) for score, limits in band.items()}
    assert width["auto"] < max_width_ratio * min(width["sup"], width["sd"])
    if response == "equal":
        assert 0 <= band["auto"]["lower"].min() < band["auto"]["upper"].max() <= 1


def test_score_is_independent_of_calibration_subjects():
    X, Y = make_cohort()
    original_bands = fda.SplitConformal(MODEL).fit(X, Y)
    is_calibration = np.random.default_rng(0).permutation(60) < 30
    perturbed_bands = fda.SplitConformal(MODEL).fit(
        X, Y.where(~is_calibration[:, None], Y * 50 - 9)
    )
    assert original_bands.threshold_ != perturbed_bands.threshold_
    np.testing.assert_equal(
        original_bands.nonconformity_score_, perturbed_bands.nonconformity_score_
    )


@pytest.mark.parametrize("conformal_class", [fda.SplitConformal, fda.CrossConformal])
@pytest.mark.parametrize("side", ["both", "lower", "upper"])
def test_band_p_value_and_deviation_are_consistent(conformal_class, side):
    X, Y = make_cohort(1200, 10)
    bands = conformal_class(MODEL, side=side).fit(X[:200], Y[:200])
    X, Y = X[200:], Y[200:]
    covered, report = compute_covered(bands, X, Y), bands.assess(X, Y)
    assert 0.82 < covered.mean() < 0.97
    np.testing.assert_array_equal(report["p_value"] > 0.1, covered)
    np.testing.assert_array_equal(report["share_outside"] == 0, covered)
    band = bands.predict_band(X)
    assert np.isinf(band["upper"]).all() == (side == "lower")
    assert np.isinf(band["lower"]).all() == (side == "upper")
    np.testing.assert_array_equal(report["deviation"] > 0, band["center"] < Y)


def test_assess_localizes_a_lesion():
    X, Y = make_cohort(201)
    Y = Y.assign_coords(half=("s", np.repeat(["first", "second"], 10)))
    bands = fda.SplitConformal(MODEL).fit(X[1:], Y[1:])
    patient = bands.predict_band(X[:1])["center"].copy()
    patient[0, :5] = 0.001
    report = bands.assess(X[:1], patient[:, ::-1], regions="half").squeeze()
    assert report["p_value"] < 0.02
    assert report["share_outside"] == pytest.approx(0.25)
    assert report["region_share_outside"].to_series().to_dict() == {
        "first": pytest.approx(0.5),
        "second": 0,
    }


def simulate_two_sites(seed, n=1200):
    rng = np.random.default_rng(seed)
    is_noisy = np.arange(n) % 4 == 0
    values = rng.normal(size=(n, 6)) * np.where(is_noisy, 2, 1)[:, None]
    return make_inputs(values, site=np.where(is_noisy, "b", "a"))


def test_group_calibration_gives_group_conditional_coverage():
    rates, model = {None: [], "site": []}, fda.CopulaRegression("1")
    for seed in range(20):
        X, Y = simulate_two_sites(seed)
        for groups, coverages in rates.items():
            bands = fda.SplitConformal(model, groups=groups).fit(X[:400], Y[:400])
            table = fda.metrics.coverage(Y[400:], bands.predict_band(X[400:]), X["site"][400:])
            coverages.append(table["coverage"])
    assert np.mean(rates[None], axis=0)[1] < 0.75
    np.testing.assert_allclose(np.mean(rates["site"], axis=0), 0.9, atol=0.03)
    np.testing.assert_array_equal(
        bands.p_value(X[400:], Y[400:]) > 0.1, compute_covered(bands, X[400:], Y[400:])
    )


def test_small_and_unknown_groups_raise():
    X, Y = simulate_two_sites(0, 60)
    with pytest.raises(ValueError, match=r"at least 9 .* there are 7 in 'b'"):
        fda.SplitConformal(MODEL, groups="site").fit(X, Y)
    bands = fda.SplitConformal(fda.CopulaRegression("1"), 0.8, groups="site").fit(X, Y)
    with pytest.raises(ValueError, match="calibrated for 'a', 'b', not for 'c'"):
        bands.predict_band(X.assign(site="c"))


def test_recalibrate_restores_coverage_at_similar_width():
    original_coverages, recalibrated_coverages, width_ratios = [], [], []
    for seed in range(30):
        X, Y = make_cohort(460, 10, seed)
        bands = fda.SplitConformal(MODEL).fit(X[:200], np.log(Y[:200]))
        shifted_Y = np.log(Y) + 0.8
        recalibrated = bands.recalibrate(X[200:260], shifted_Y[200:260])
        original_coverages.append(compute_covered(bands, X[260:], shifted_Y[260:]).mean())
        recalibrated_coverages.append(
            compute_covered(recalibrated, X[260:], shifted_Y[260:]).mean()
        )
        widths = [
            fda.metrics.band_width(fitted.predict_band(X)).mean()
            for fitted in (recalibrated, bands)
        ]
        width_ratios.append(widths[0] / widths[1])
    assert np.mean(original_coverages) < 0.5
    assert np.mean(recalibrated_coverages) == pytest.approx(0.9, abs=0.03)
    assert np.mean(width_ratios) < 1.25


def test_cross_conformal_covers_with_twenty_subjects():
    rates = []
    for seed in range(25):
        X, Y = make_cohort(220, 6, seed)
        bands = fda.CrossConformal(MODEL, n_folds=5).fit(X[:20], Y[:20])
        rates.append(compute_covered(bands, X[20:], Y[20:]).mean())
    assert 0.87 < np.mean(rates) < 0.98


@pytest.mark.parametrize("conformal_class", [fda.SplitConformal, fda.CrossConformal])
def test_p_value_is_computed_per_subject(conformal_class):
    X, Y = make_cohort()
    scans = repeat_as_scans(Y, 3)
    bands = conformal_class(MODEL).fit(X, scans)
    assert bands.n_calibration_ == conformal_class(MODEL).fit(X, Y).n_calibration_
    scans[0] *= 100
    report = bands.assess(X, scans)
    assert (report["p_value"][[0, 60, 120]] == 1 / (bands.n_calibration_ + 1)).all()
    assert report["share_outside"][0] > report["share_outside"][60]


def test_series_is_split_chronologically_without_guarantee():
    X, Y = make_cohort()
    days = pd.date_range("2020-01-01", periods=60, name="time")
    X, Y = X.set_axis(days), Y.rename(subject="time").assign_coords(time=days)
    bands = fda.SplitConformal(MODEL).fit(X, Y)
    xr.testing.assert_allclose(bands.model_.coef_, fda.CopulaRegression().fit(X[:30], Y[:30]).coef_)
    assert bands.predict_band(X).attrs["guarantee"].startswith("none")


def test_coverage_has_clopper_pearson_limits():
    _, Y = make_inputs(np.arange(20.0)[:, None] * np.ones(3))
    table = fda.metrics.coverage(Y, xr.Dataset({"lower": Y * 0, "upper": Y * 0 + 16.5}))
    expected = [20, 0.85, stats.beta.ppf(0.025, 17, 4), stats.beta.ppf(0.975, 18, 3)]
    np.testing.assert_allclose(table.loc["all"], expected)


def test_score_selection_is_robust_to_a_few_wide_bands():
    studies = (fda.simulate.thesis_design(500, 20, random_state=seed) for seed in range(8))
    bands = fda.SplitConformal(fda.CopulaRegression())
    assert {bands.fit(study.X, study.Y).score_ for study in studies} == {"latent"}
