import numpy as np
import pandas as pd
import pytest
import xarray as xr
from scipy import stats

import fda_lib as fda
from builders import make_cohort, make_inputs, make_thesis_model

GROUP_CHANGE = {"group": ("a", "b")}
NORMAL_QUANTILES = stats.norm.ppf((np.arange(20_000) + 0.5) / 20_000)


def sample_latent_shift(transform, sizes, shift=0.8, n_locations=500):
    """Return two groups at independent locations, and the true difference of their means."""
    is_group_b = np.repeat([False, True], sizes)
    noise = np.random.default_rng(0).normal(size=(len(is_group_b), n_locations))
    values = transform(noise + shift * is_group_b[:, None])
    truth = np.mean(transform(NORMAL_QUANTILES + shift) - transform(NORMAL_QUANTILES))
    return *make_inputs(values, group=np.where(is_group_b, "b", "a")), truth


def estimate_pointwise(formula, X, Y, change, level=0.95, **options):
    model = fda.CopulaRegression(formula, penalty=0)
    return fda.effect(model, X, Y, change, level, simultaneous=False, **options)


def compute_coverage(band, truth):
    return float(((band["lower"] <= truth) & (truth <= band["upper"])).mean())


def test_effect_matches_the_difference_in_lognormal_means():
    rng = np.random.default_rng(0)
    age = rng.uniform(50, 90, 3000)
    X, Y = make_inputs(np.exp((age[:, None] - 70) / 40 + 0.5 * rng.normal(size=(3000, 6))), age=age)
    Y[:50, 0], Y[:, 5] = np.nan, 1.0
    band = fda.effect(fda.CopulaRegression(), X, Y, {"age": (60, 80)}).isel(s=slice(5))
    truth = np.exp(0.125) * (np.exp(0.25) - np.exp(-0.25))
    assert (
        (band["lower"] < truth)
        & (truth < band["upper"])
        & (band["upper"] - band["lower"] < truth / 2)
    ).all()
    np.testing.assert_allclose(band["estimate"].mean(), truth, atol=0.06)


def test_linear_effect_equals_coefficient_times_change():
    X, Y = make_cohort()
    model = fda.LinearRegression()
    effect, band = fda.effect(model, X, Y, {"age": (60, 80)}), fda.confidence_band(model, X, Y)
    for name in band:
        np.testing.assert_allclose(effect[name], 20 * band[name].sel(term="age"), rtol=1e-4)
    with pytest.raises(ValueError, match="two values for any of 'age', 'group'"):
        fda.effect(model, X, Y, {"sex": ("F", "M")})


@pytest.mark.parametrize(
    ("transform", "sizes"),
    [
        (np.positive, (30, 30)),
        (np.exp, (30, 30)),
        (lambda z: np.maximum(z, 1), (50, 50)),
        (lambda z: np.minimum(z, 0), (240, 60)),
        (lambda z: z.round().clip(-1, 2), (50, 50)),
        (lambda z: 1.0 * (z > 0.5), (50, 50)),
    ],
    ids=["normal", "lognormal", "floor", "ceiling", "ordinal", "binary"],
)
def test_group_effect_is_unbiased_and_has_nominal_coverage(transform, sizes):
    X, Y, truth = sample_latent_shift(transform, sizes)
    band = estimate_pointwise("group", X, Y, GROUP_CHANGE)
    np.testing.assert_allclose(band["estimate"].mean(), truth, rtol=0.05)
    assert 0.925 < compute_coverage(band, truth) < 0.995


def test_upper_limit_covers_a_lognormal_effect_at_a_high_level():
    X, Y, truth = sample_latent_shift(np.exp, (30, 30), n_locations=3000)
    band = estimate_pointwise("group", X, Y, GROUP_CHANGE, 0.999)
    assert (band["upper"] < truth).sum() <= 5  # 1.5 are expected, and symmetric limits give 19


def test_precise_effect_is_unbiased_when_the_shift_is_not_latent():
    """With lognormal noise and an additive shift, the copula model is misspecified."""
    X, Y, _ = sample_latent_shift(np.exp, (400, 400), shift=0, n_locations=100)
    Y[400:] += 2
    band = estimate_pointwise("group", X, Y, GROUP_CHANGE)
    np.testing.assert_allclose(band["estimate"].mean(), 2, rtol=0.03)
    assert compute_coverage(band, 2) > 0.88


@pytest.mark.parametrize(("log_sd", "sd_ratio"), [(0.5, 2), (1, 1.3)])
def test_effect_is_unbiased_when_skewed_groups_differ_only_in_variance(log_sd, sd_ratio):
    """The medians are equal, so the rank-based effect is 0, but the means differ."""
    X, Y, _ = sample_latent_shift(lambda z: np.exp(log_sd * z), (100, 100), shift=0)
    Y[100:] **= sd_ratio
    truth = stats.lognorm.mean(log_sd * sd_ratio) - stats.lognorm.mean(log_sd)
    band = estimate_pointwise("group", X, Y, GROUP_CHANGE)
    np.testing.assert_allclose(band["estimate"].mean(), truth, rtol=0.08)
    assert 0.925 < compute_coverage(band, truth) < 0.995


@pytest.mark.parametrize("ages", [(25, 75), (20, 80)], ids=["inner", "extreme"])
def test_effect_that_is_linear_in_a_uniform_covariate_is_unbiased(ages):
    rng = np.random.default_rng(0)
    age = np.r_[20, 80, rng.uniform(20, 80, 298)]
    X, Y = make_inputs(0.1 * age[:, None] + rng.normal(size=(300, 200)), age=age)
    band = fda.effect(fda.CopulaRegression(), X, Y, {"age": ages})
    np.testing.assert_allclose(band["estimate"].mean(), 0.1 * np.ptp(ages), rtol=0.015)
    assert (band["upper"] - band["lower"]).mean() < 3


def test_effect_that_is_linear_in_the_normal_score_is_unbiased():
    rng = np.random.default_rng(0)
    score = stats.norm.ppf((np.arange(300) + 0.5) / 300)
    X, Y = make_inputs(2 * score[:, None] + rng.normal(size=(300, 200)), dose=stats.norm.cdf(score))
    band = estimate_pointwise("dose", X, Y, {"dose": (0.08, 0.92)})
    np.testing.assert_allclose(band["estimate"].mean(), 4 * stats.norm.ppf(0.92), rtol=0.015)


@pytest.mark.parametrize("model", [fda.CopulaRegression("age"), make_thesis_model(formula="age")])
def test_effect_is_equivariant_to_units_and_invariant_to_row_order(model):
    X, Y = make_cohort()
    Y[:5, 3] = np.nan
    band = fda.effect(model, X, Y, {"age": (30, 70)})
    rescaled_band = fda.effect(
        model, X.assign(age=12 * X["age"]), 5 - 1e3 * Y[::-1], {"age": (840, 360)}
    )
    xr.testing.assert_allclose(
        rescaled_band.drop_vars("term") / 1e3, band.drop_vars("term"), atol=1e-4
    )


def test_smoothing_reduces_the_error_of_an_effect():
    X, Y, truth = sample_latent_shift(np.positive, (30, 30), n_locations=100)
    smoothed, unsmoothed = (
        fda.effect(fda.CopulaRegression(penalty=penalty), X, Y, GROUP_CHANGE)["estimate"]
        for penalty in ("risk", 0)
    )
    assert abs(smoothed - truth).mean() < abs(unsmoothed - truth).mean() / 2


def sample_three_groups(transform, n_locations=200):
    """Return groups with separate intercepts and slopes, and the true effects of a unit dose."""
    rng, codes = np.random.default_rng(0), np.repeat([0, 1, 2], 150)
    levels, slopes = np.array([0, 0.5, 1]), np.array([0.2, 0.2, 0.6])
    dose = rng.normal(size=len(codes))
    latent = (levels[codes] + slopes[codes] * dose)[:, None]
    latent = latent + rng.normal(size=(len(codes), n_locations))
    X, Y = make_inputs(transform(latent), dose=dose, group=np.array(["CN", "MCI", "AD"])[codes])
    baseline_latent = levels + NORMAL_QUANTILES[:, None]
    effects = np.mean(transform(baseline_latent + slopes) - transform(baseline_latent), axis=0)
    labels = ["CN", "MCI", "AD", "MCI - CN", "AD - CN"]
    return X, Y, xr.DataArray([*effects, *(effects[1:] - effects[0])], {"term": labels})


@pytest.mark.parametrize(
    ("estimator", "transform"),
    [(fda.LinearRegression, np.positive), (fda.CopulaRegression, lambda z: np.exp(z / 2))],
)
def test_by_gives_each_group_and_its_difference_from_the_reference(estimator, transform):
    X, Y, truth = sample_three_groups(transform)
    model = estimator("C(group, reference='CN') * dose", penalty=0)
    band = fda.effect(model, X, Y, {"dose": (0, 1)}, by="group", simultaneous=False)
    assert band["term"].values.tolist() == ["CN", "AD", "MCI", "AD - CN", "MCI - CN"]
    assert (abs(band["estimate"].mean("s") - truth) < 0.04).all()
    coverage = ((band["lower"] <= truth) & (truth <= band["upper"])).mean("s")
    assert ((coverage > 0.9) & (coverage < 1)).all()


def test_by_averages_over_the_subjects_of_each_group():
    rng = np.random.default_rng(0)
    group, dose = np.repeat([0, 1], 50), rng.normal(size=100)
    age = rng.normal(size=100) + 3 * group
    values = (dose * age)[:, None] + 1e-6 * rng.normal(size=(100, 3))
    X, Y = make_inputs(values, dose=dose, age=age, group=np.where(group, "b", "a"))
    model = fda.LinearRegression("dose * (age + group)", penalty=0)
    band = fda.effect(model, X, Y, {"dose": (0, 1)}, by="group")
    expected = [age[:50].mean(), age[50:].mean(), age[50:].mean() - age[:50].mean()]
    np.testing.assert_allclose(band["estimate"].mean("s"), expected, atol=1e-4)


def test_result_of_by_can_be_plotted_and_written(tmp_path):
    X, Y = make_cohort()
    band = fda.effect(fda.CopulaRegression("age * group"), X, Y, {"age": (30, 70)}, by="group")
    labels = ["control", "patient", "patient - control"]
    assert [ax.get_title() for ax in fda.plot.coefficients(band)] == labels
    control, patient, difference = band["estimate"]
    np.testing.assert_allclose(difference, patient - control, atol=1e-12)
    fda.io.write_table(band, tmp_path / "effects.csv")
    table = pd.read_csv(tmp_path / "effects.csv", index_col="term")
    np.testing.assert_allclose(table.loc[labels[2], "upper"], band["upper"].sel(term=labels[2]))


@pytest.mark.parametrize("estimator", [fda.LinearRegression, fda.CopulaRegression])
def test_by_without_an_interaction_warns_and_gives_no_limits_for_differences(estimator):
    with pytest.warns(UserWarning, match=r"'group \* age'"):
        band = fda.effect(estimator("age + group"), *make_cohort(), {"age": (30, 70)}, by="group")
    assert band["lower"].isnull().all("s").values.tolist() == [False, False, True]


@pytest.mark.parametrize(
    ("change", "by"),
    [
        ({"age": (30, 70)}, "sex"),
        ({"group": ("control", "patient")}, "age"),
        ({"group": ("control", "patient")}, "group"),
    ],
)
def test_by_must_be_another_categorical_variable(change, by):
    with pytest.raises(ValueError, match=f"by must be a categorical variable.*not '{by}'"):
        fda.effect(fda.CopulaRegression("age * group"), *make_cohort(), change, by=by)


def test_effect_is_nan_only_where_a_group_or_location_is_not_observed():
    X, Y = make_cohort(m=6)
    Y[:, 0], Y[:, 1], Y[1::2, 2], Y[3:, 3] = np.nan, 1.0, np.nan, np.nan
    band = fda.effect(fda.CopulaRegression(), X, Y, {"group": ("control", "patient")})
    for limit in band.values():
        assert np.isfinite(limit).values.tolist() == [False] * 4 + [True] * 2


def sample_decline_with_dropout(transform, n=1000):
    """A latent decline of 0.25 a year, with dropout of low-valued subjects after one year."""
    rng, visit_years = np.random.default_rng(0), np.array([0, 0.5, 1, 2, 3])
    levels = stats.norm.ppf((np.arange(n) + 0.5) / n)
    subjects, visits = np.nonzero(np.arange(5) < np.where(levels < 0, 3, 5)[:, None])
    latent = (0.9**0.5 * levels[subjects] - 0.25 * visit_years[visits])[:, None]
    latent = latent + 0.1**0.5 * rng.normal(size=(len(subjects), 10))
    X, Y = make_inputs(transform(latent), years=visit_years[visits])
    Y = Y.rename(subject="scan").assign_coords(subject=("scan", subjects))
    return X.rename_axis("scan"), Y


@pytest.mark.parametrize("year", [0, 2])
@pytest.mark.parametrize(
    "transform", [np.positive, lambda z: np.exp(z / 2)], ids=["normal", "skew"]
)
def test_rate_is_unbiased_under_dropout(transform, year):
    X, Y = sample_decline_with_dropout(transform)
    baseline_latent = NORMAL_QUANTILES - 0.25 * year
    truth = np.mean(transform(baseline_latent - 0.25) - transform(baseline_latent))
    band = fda.effect(fda.CopulaRegression("years"), X, Y, {"years": (year, year + 1)})
    np.testing.assert_allclose(band["estimate"].mean(), truth, rtol=0.05)
    assert compute_coverage(band, truth) == 1


def test_smoothed_rate_is_accurate_with_unbalanced_visits_and_high_intraclass_correlation():
    rng, visit_counts = np.random.default_rng(0), np.tile([1, 2, 5], 20)
    subjects, years = np.nonzero(np.arange(5) < visit_counts[:, None])
    values = rng.normal(size=(60, 30))[subjects] + 0.2 * rng.normal(size=(len(years), 30))
    X, Y = make_inputs(values - 0.1 * years[:, None], years=1.0 * years)
    Y = Y.rename(subject="scan").assign_coords(subject=("scan", subjects))
    band = fda.effect(fda.CopulaRegression("years"), X.rename_axis("scan"), Y, {"years": (0, 1)})
    np.testing.assert_allclose(band["estimate"], -0.1, atol=0.05)
    assert (band["upper"] - band["lower"]).max() < 0.2


def test_effect_on_dask_chunks_equals_that_in_memory():
    X, Y = make_cohort()
    Y[:9, :4] = np.nan
    model = fda.CopulaRegression("age * group")
    eager, lazy = (
        fda.effect(model, X, y, {"age": (30, 70)}, by="group") for y in (Y, Y.chunk(s=7))
    )
    xr.testing.assert_allclose(lazy, eager, atol=1e-5)


def test_band_width_is_bounded_with_an_outlier():
    X, Y = make_cohort(m=100)
    uncontaminated_band = fda.effect(fda.CopulaRegression(), X, Y, {"age": (30, 70)})
    Y[0, 0] = 1e6
    band = fda.effect(fda.CopulaRegression(), X, Y, {"age": (30, 70)})
    width_ratio = (band["upper"] - band["lower"]) / (
        uncontaminated_band["upper"] - uncontaminated_band["lower"]
    )
    assert width_ratio[0] < 1e7
    assert width_ratio[1:].median() < 1.1


@pytest.mark.parametrize("estimator", [fda.LinearRegression, fda.CopulaRegression])
def test_change_between_equal_values_has_no_effect(estimator):
    band = fda.effect(estimator(), *make_cohort(), {"age": (50, 50)})
    assert not band.to_dataarray().any()
