import numpy as np
import pytest
import xarray as xr
from sklearn.base import clone

import fda_lib as fda
from builders import make_cohort, make_inputs
from fda_lib.conformal.calibration import Calibration, MaxScores
from fda_lib.conformal.score_selection import SCORES


@pytest.mark.parametrize("score", SCORES)
def test_coverage_is_within_the_finite_sample_bounds(score):
    rates = []
    for seed in range(120):
        X, Y = make_cohort(148, 8, seed)
        bands = fda.SplitConformal(fda.CopulaRegression(), 0.8, score, random_state=seed)
        p_values = bands.fit(X[:48], Y[:48]).p_value(X[48:], Y[48:])
        rates.append((p_values > 0.2 + 1e-9).mean())
    tolerance = 3 * np.std(rates) / np.sqrt(len(rates))
    assert 0.8 - tolerance <= np.mean(rates) < 0.8 + 1 / 25 + tolerance


@pytest.mark.parametrize(("n", "level", "rank"), [(9, 0.9, 9), (19, 0.9, 18), (100, 0.95, 96)])
def test_threshold_is_the_conformal_order_statistic(n, level, rank):
    deviations = np.random.default_rng(0).random((n, 5))
    assert (
        Calibration.from_max_scores(MaxScores.from_scores(deviations)).get_threshold(level)
        == np.sort(deviations.max(axis=1))[rank - 1]
    )


@pytest.mark.parametrize("score", SCORES)
@pytest.mark.parametrize("missing", [0, 0.3])
def test_p_value_exceeds_alpha_exactly_for_covered_curves(score, missing):
    X, Y = make_cohort(400)
    Y = Y.where(np.random.default_rng(0).random(Y.shape) >= missing)[::-1]
    bands = fda.SplitConformal(fda.CopulaRegression(), score=score).fit(X[300:], Y[:100])
    covered = fda.metrics.covered(Y[100:], bands.predict_band(X[:300]))
    assert 0.7 < covered.mean() < 1
    xr.testing.assert_equal(bands.p_value(X[:300], Y[100:]) > 0.1, covered)


def test_sup_width_is_constant_and_sd_width_is_proportional():
    X, Y = make_cohort(2000)
    widths = {}
    for score in ("sup", "sd"):
        bands = fda.SplitConformal(fda.CopulaRegression(), score=score).fit(X, Y)
        band = bands.predict_band(X[:3])
        widths[score] = (band["upper"] - band["lower"]) / (2 * bands.threshold_)
    np.testing.assert_allclose(widths["sup"], 1)
    np.testing.assert_allclose(widths["sd"] / Y.std("subject"), 1, rtol=0.1)


def test_fit_is_invariant_to_row_order_and_clones_the_model():
    X, Y = make_cohort()
    bands = fda.SplitConformal(fda.CopulaRegression())
    shuffled_bands = clone(bands).fit(X[::-1], Y.roll(subject=7, roll_coords=True))
    xr.testing.assert_allclose(bands.fit(X, Y).predict_band(X), shuffled_bands.predict_band(X))
    assert not hasattr(bands.model, "coef_")


def test_split_assigns_a_singleton_level_to_training():
    X, Y = make_cohort()
    X["site"] = ["rare"] + ["common"] * 59
    for seed in range(6):
        bands = fda.SplitConformal(fda.CopulaRegression(), random_state=seed).fit(X, Y)
        assert bands.predict_band(X[:1])["upper"].notnull().all()


@pytest.mark.parametrize("pattern", ["scattered", "whole panels"])
@pytest.mark.parametrize("correlation", [0, 0.9])
def test_missing_calibration_values_preserve_coverage_of_complete_curves(pattern, correlation):
    rng, rates = np.random.default_rng(0), []
    for _ in range(150):
        panel_effects = rng.normal(size=(599, 4)).repeat(10, axis=1) * np.sqrt(correlation)
        deviations = np.abs(panel_effects + rng.normal(size=(599, 40)) * np.sqrt(1 - correlation))
        missingness_draws = (
            rng.random((99, 40)) if pattern == "scattered" else rng.random((99, 4)).repeat(10, 1)
        )
        threshold = Calibration.from_max_scores(
            MaxScores.from_scores(np.where(missingness_draws < 0.4, np.nan, deviations[:99]))
        ).get_threshold(0.9)
        rates.append((deviations[99:].max(axis=1) <= threshold).mean())
    assert 0.89 < np.mean(rates) < 0.94


def test_p_value_is_nan_for_an_unobserved_subject():
    X, Y = make_inputs(np.random.default_rng(0).normal(size=(60, 5)))
    bands = fda.SplitConformal(fda.LinearRegression()).fit(X, Y)
    Y[0] = np.nan
    assert bands.p_value(X, Y).isnull().values.tolist() == [True] + [False] * 59


def test_unlabelled_rows_are_matched_by_position():
    X, Y = make_cohort()
    bands = fda.SplitConformal(fda.CopulaRegression())
    expected = bands.fit(X.reset_index(drop=True), Y.assign_coords(subject=range(60))).threshold_
    assert bands.fit(X.reset_index(drop=True), Y.drop_vars("subject")).threshold_ == expected
