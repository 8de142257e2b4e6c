import numpy as np
import pytest
import xarray as xr
from scipy import stats

import fda_lib as fda
from builders import make_cohort, make_inputs, repeat_as_scans


def compute_half_width(band):
    return (band["upper"] - band["lower"]) / 2


def test_pointwise_two_group_band_matches_welch_interval():
    X, Y = make_cohort(n=200)
    band = fda.confidence_band(fda.LinearRegression("group", penalty=0), X, Y, simultaneous=False)
    groups = (Y.values[X["group"] == name] for name in ("patient", "control"))
    welch = stats.ttest_ind(*groups, equal_var=False).confidence_interval()
    np.testing.assert_allclose(band["lower"][0], welch.low, atol=1e-3)
    np.testing.assert_allclose(band["upper"][0], welch.high, atol=1e-3)


def test_simultaneous_band_matches_sidak_on_independent_locations():
    X, Y = make_cohort(n=1000)
    model = fda.LinearRegression("group", penalty=0)
    Y = Y.copy(data=np.random.default_rng(0).normal(size=Y.shape))
    simultaneous, pointwise = (
        fda.confidence_band(model, X, Y, simultaneous=s) for s in (True, False)
    )
    expected = stats.norm.isf((1 - 0.95 ** (1 / 20)) / 2) / stats.norm.isf(0.025)
    np.testing.assert_allclose(
        compute_half_width(simultaneous) / compute_half_width(pointwise), expected, rtol=0.03
    )


def test_confidence_band_covers_when_marginal_estimation_error_dominates():
    covered = []
    for seed in range(40):
        study = fda.simulate.thesis_design(200, 8, random_state=seed)
        band, truth = (
            fda.confidence_band(fda.CopulaRegression(), study.X, study.Y),
            study.truth["coef"],
        )
        covered.append(((band["lower"] <= truth) & (truth <= band["upper"])).all("s"))
    assert 0.88 < np.mean(covered) < 0.995


def test_confidence_band_contains_coef_and_is_transform_invariant():
    X, Y = make_cohort()
    model = fda.CopulaRegression().fit(X, Y)
    band = fda.confidence_band(model, X, Y)
    np.testing.assert_allclose(band["estimate"], model.coef_)
    assert ((band["lower"] <= model.coef_) & (model.coef_ <= band["upper"])).all()
    xr.testing.assert_allclose(
        band, fda.confidence_band(model, X[::-1], np.log(Y[::-1])), atol=1e-5
    )


def test_confidence_band_width_is_invariant_to_duplicate_scans():
    X, Y = make_cohort()
    original_band, duplicated_band = (
        fda.confidence_band(fda.CopulaRegression(), X, y) for y in (Y, repeat_as_scans(Y, 3))
    )
    np.testing.assert_allclose(
        compute_half_width(duplicated_band).mean("s"),
        compute_half_width(original_band).mean("s"),
        rtol=0.05,
    )


def test_confidence_band_includes_the_error_of_covariate_scores():
    """The normal-scores correlation has sd (1 − ρ²) / √n (Klaassen and Wellner, 1997).

    The errors of the two marginals almost cancel at a large ρ. Including only the response's
    gives a standard error over twice that of least squares, √((1 − ρ²) / n).
    """
    rng, n, rho = np.random.default_rng(0), 2000, 0.97
    x, residual_sd = rng.normal(size=n), np.sqrt(1 - rho**2)
    X, Y = make_inputs(rho * x[:, None] + residual_sd * rng.normal(size=(n, 4)), dose=np.exp(x))
    band = fda.confidence_band(fda.CopulaRegression(penalty=0), X, Y, simultaneous=False)
    asymptotic_sd = compute_half_width(band) / stats.norm.isf(0.025) * np.sqrt(n)
    assert (asymptotic_sd > 0.9 * residual_sd**2).all()
    assert (asymptotic_sd < 1.2 * residual_sd).all()


def sample_two_groups(sizes, n_locations, transform=np.positive, sd_ratio=1, seed=0):
    """Independent locations, at which the groups differ at most in the sd of the second."""
    is_group_b = np.repeat([False, True], sizes)
    noise = np.random.default_rng(seed).normal(size=(len(is_group_b), n_locations))
    values = transform(noise * np.where(is_group_b, sd_ratio, 1)[:, None])
    return make_inputs(values, group=np.where(is_group_b, "b", "a"))


@pytest.mark.parametrize(
    ("estimator", "sizes", "transform"),
    [
        (fda.CopulaRegression, (80, 20), lambda z: np.maximum(z, 0.84)),
        (fda.CopulaRegression, (90, 10), lambda z: np.minimum(z, -0.25)),
        (fda.LinearRegression, (80, 20), np.exp),
    ],
    ids=["floor", "ceiling", "lognormal"],
)
def test_null_band_covers_where_a_small_group_lacks_extreme_values(estimator, sizes, transform):
    band = fda.confidence_band(
        estimator("group", penalty=0), *sample_two_groups(sizes, 1000, transform)
    )
    assert ((band["lower"] < 0) & (band["upper"] > 0)).all()


@pytest.mark.parametrize(("simultaneous", "max_miss_count"), [(True, 0), (False, 70)])
def test_linear_band_covers_lognormal_effects_of_both_signs(simultaneous, max_miss_count):
    X, Y = sample_two_groups((30, 30), 1000, lambda z: np.exp(1.5 * z))
    factors = np.resize([5, 0.2], 1000)
    Y[30:] *= factors
    expected = stats.lognorm.mean(1.5) * (factors - 1)
    model = fda.LinearRegression("group", penalty=0)
    band = fda.confidence_band(model, X, Y, simultaneous=simultaneous)
    assert ((expected < band["lower"]) | (band["upper"] < expected)).sum() <= max_miss_count


def test_pointwise_band_covers_a_group_that_is_constant_at_a_single_location():
    X, Y = sample_two_groups((90, 10), 1, lambda z: np.maximum(z, 0.84))
    Y[90:] = 0.84
    band = fda.confidence_band(fda.CopulaRegression("group"), X, Y, simultaneous=False)
    assert band["lower"].item() < 0 < band["upper"].item()


def test_band_is_narrow_for_a_small_group_with_low_variance():
    X, Y = sample_two_groups((45, 15), 200, sd_ratio=1 / 3)
    band = fda.confidence_band(fda.LinearRegression("group", penalty=0), X, Y, simultaneous=False)
    expected = stats.t.isf(0.025, 20) * np.sqrt(1 / 45 + 1 / 9 / 15)
    np.testing.assert_allclose(compute_half_width(band).mean(), expected, rtol=0.08)


def test_simultaneous_band_of_a_skewed_mean_is_wider_in_the_direction_of_skew():
    X, Y = sample_two_groups((30, 30), 100, np.exp, sd_ratio=1.5)
    band = fda.confidence_band(fda.LinearRegression("group", penalty=0), X, Y)
    upper_margin, lower_margin = band["upper"] - band["estimate"], band["estimate"] - band["lower"]
    assert (upper_margin / lower_margin).median() > 1.2


@pytest.mark.parametrize("n_patients", [1, 2])
def test_limits_are_infinite_for_a_group_too_small_for_a_variance(n_patients):
    X, Y = sample_two_groups((40, n_patients), 50)
    X["age"] = np.random.default_rng(1).normal(size=len(X))
    band = fda.confidence_band(fda.CopulaRegression("age + group"), X, Y)
    group, age = band.sel(term="group[b]"), band.sel(term="age")
    assert (group["lower"] == -np.inf).all()
    assert (group["upper"] == np.inf).all()
    assert np.isfinite(group["estimate"]).all()
    assert (compute_half_width(age) < 1).all()


def test_band_of_a_symmetric_u_has_the_variance_of_its_sampled_slope():
    """With f(z) = (z² − 1) / √2 and no noise, the influence is √2 z³ / 3, of variance 10 / 3."""
    n = 1000
    z = stats.norm.ppf((np.arange(n) + 0.5) / n)
    noise = np.random.default_rng(0).normal(size=(n, 10))
    X, Y = make_inputs((z[:, None] ** 2 - 1) / np.sqrt(2) + noise / 2, age=z)
    band = fda.confidence_band(fda.CopulaRegression(penalty=0), X, Y, simultaneous=False)
    asymptotic_sd = compute_half_width(band).mean() / stats.norm.isf(0.025) * np.sqrt(n)
    np.testing.assert_allclose(asymptotic_sd, np.sqrt((10 / 3 + 1 / 4) / (1 + 1 / 4)), rtol=0.12)


def test_a_noisy_group_with_gaps_gets_its_own_degrees_of_freedom():
    rng, is_noisy = np.random.default_rng(0), np.arange(60) < 15
    values = rng.normal(size=(60, 8000)) * np.where(is_noisy, 5, 1)[:, None]
    values[(rng.random(values.shape) < 0.5) & is_noisy[:, None]] = np.nan
    X, Y = make_inputs(values, group=np.where(is_noisy, "a", "b"))
    band = fda.confidence_band(fda.LinearRegression(), X, Y, 0.99, simultaneous=False)
    assert ((band["lower"] > 0) | (band["upper"] < 0)).mean() < 0.01
