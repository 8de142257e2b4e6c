import h5py
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from scipy import stats

import fda_lib as fda
from builders import make_cohort, make_inputs, repeat_as_scans

AGES = pd.DataFrame({"age": [25.0, 50.0, 75.0]})


def make_regions(values, **covariates):
    return make_inputs(values, {"region": [f"r{k}" for k in range(values.shape[1])]}, **covariates)


def sample_age_and_noise(n, m, seed=0):
    rng = np.random.default_rng(seed)
    return rng.uniform(20, 80, n), rng.normal(size=(n, m))


@pytest.mark.parametrize("m", [1, 12])
def test_centiles_recover_a_scale_that_increases_with_age(m):
    age, noise = sample_age_and_noise(1500, m)
    X, Y = make_regions(np.exp((age[:, None] - 50) / 50) * noise, age=age)
    centiles = fda.CopulaRegression().fit(X, Y).predict_quantile(AGES, [0.05, 0.95])
    expected = 2 * 1.645 * np.exp((AGES["age"] - 50) / 50)
    np.testing.assert_allclose((centiles[1] - centiles[0]).mean("region"), expected, rtol=0.08)


def test_scale_is_location_specific():
    age, noise = sample_age_and_noise(1500, 12)
    log_scales = np.outer((age - 50) / 80, np.repeat([-1, 1], 6))
    model = fda.CopulaRegression().fit(*make_regions(np.exp(log_scales) * noise, age=age))
    upper = model.predict_quantile(AGES, 0.95).to_numpy()
    np.testing.assert_allclose(np.log(upper[2] / upper[0]), np.repeat([-0.62, 0.62], 6), atol=0.2)


def test_a_focal_curve_is_not_shrunk_to_zero():
    age, noise = sample_age_and_noise(300, 400)
    noise[:, 1] -= 3 * ((age - 50) / 25) ** 2  # not among the pooled locations
    median = fda.CopulaRegression().fit(*make_inputs(noise, age=age)).predict(AGES)
    np.testing.assert_allclose(median[:, 1], [-3, 0, -3], atol=0.5)


def test_a_linear_trend_is_unbiased_at_the_extreme_ages():
    medians = []
    for seed in range(10):
        age, noise = sample_age_and_noise(40, 10, seed)
        model = fda.CopulaRegression().fit(*make_inputs(age[:, None] / 15 + noise, age=age))
        medians.append(model.predict(pd.DataFrame({"age": [22, 78]})).mean("s"))
    np.testing.assert_allclose(np.mean(medians, axis=0), np.array([22, 78]) / 15, atol=0.15)


def test_small_sites_are_shrunk():
    rng, sites = np.random.default_rng(0), np.repeat(np.arange(30), 3)
    offsets = 0.3 * rng.normal(size=(30, 20))
    X, Y = make_regions(offsets[sites] + rng.normal(size=(90, 20)), site=[f"s{k}" for k in sites])
    shrinkage_mse, least_squares_mse = (
        ((model.fit(X, Y).predict(X[::3]) - offsets) ** 2).mean()
        for model in (fda.CopulaRegression(), fda.LinearRegression())
    )
    assert shrinkage_mse < 0.1 < 0.25 < least_squares_mse


@pytest.mark.parametrize("m", [1, 20])
def test_gross_outliers_do_not_shift_the_centiles(m):
    age, noise = sample_age_and_noise(400, m)
    X, Y = make_inputs(age[:, None] / 20 + noise, age=age)
    is_outlier = np.arange(400) % 10 == 0
    models = [fda.CopulaRegression().fit(X[~is_outlier], Y[~is_outlier])]
    with pytest.warns(
        UserWarning, match="outliers .* in the rows 'p0000', 'p0010', .* and 32 more"
    ):
        models.append(fda.CopulaRegression().fit(X, Y + 30 * is_outlier[:, None]))
    uncontaminated, contaminated = (
        model.predict_quantile(AGES, [0.1, 0.5, 0.9]).mean("s") for model in models
    )
    np.testing.assert_allclose(contaminated[1], uncontaminated[1], atol=0.05)
    np.testing.assert_allclose(contaminated, uncontaminated, atol=0.2)


@pytest.mark.parametrize(("period", "shift"), [(10, 6), (20, 4)])
def test_centiles_include_a_subgroup_that_is_not_in_the_formula(period, shift):
    age, noise = sample_age_and_noise(1200, 40)
    X, Y = make_inputs(noise + shift * (np.arange(1200) % period == 0)[:, None], age=age)
    centiles = fda.CopulaRegression().fit(X[:200], Y[:200]).predict_quantile(X[200:], 0.975)
    assert float((Y[200:] > centiles).mean()) == pytest.approx(0.025, abs=0.02)


def test_a_shifted_group_in_the_formula_is_not_flagged_as_outliers():
    noise, is_patient = sample_age_and_noise(200, 10)[1], np.arange(200) % 10 == 0
    X, Y = make_inputs(noise + 30 * is_patient[:, None], patient=is_patient)
    medians = fda.CopulaRegression().fit(X, Y).predict(X[:2]).mean("s")
    np.testing.assert_allclose(medians, [30, 0], atol=0.5)


@pytest.mark.parametrize(("n", "degrees_of_freedom"), [(25, 1000), (300, 4)])
def test_held_out_z_scores_are_standard_normal(n, degrees_of_freedom):
    rng = np.random.default_rng(0)
    age = rng.uniform(20, 80, n + 500)
    values = age[:, None] / 30 + rng.standard_t(degrees_of_freedom, (n + 500, 100))
    X, Y = make_regions(values, age=age)
    z, linear_z = (
        model.fit(X[:n], Y[:n]).residuals(X[n:], Y[n:])
        for model in (fda.CopulaRegression(), fda.LinearRegression())
    )
    assert float((abs(z) > 1.96).mean()) == pytest.approx(0.05, abs=0.015)
    assert (abs(z) > 3).mean() < 0.8 * (abs(linear_z) > 3).mean()


def test_centiles_above_a_floor_are_calibrated():
    age, noise = sample_age_and_noise(1000, 8)
    X, Y = make_inputs(np.maximum(age[:, None] / 20 + noise - 3.9, 0), age=age)
    upper = fda.CopulaRegression().fit(X[:200], Y[:200]).predict_quantile(X[200:], 0.95)
    assert float((upper < Y[200:]).mean()) == pytest.approx(0.05, abs=0.025)


def test_duplicate_scans_are_counted_once():
    X, Y = make_cohort(80)
    single_scan, repeated_scans = (
        fda.CopulaRegression(penalty=0).fit(X, y).residuals(X, Y)
        for y in (Y, repeat_as_scans(Y, 3))
    )
    assert float(abs(single_scan - repeated_scans).mean()) < 0.03


def test_predictions_are_equivariant_to_units_and_invariant_to_row_order():
    X, Y = make_cohort()
    Y = Y.where(np.random.default_rng(0).random(Y.shape) > 0.1)
    expected = fda.CopulaRegression().fit(X, Y).predict_quantile(X, 0.9)
    X_in_months, scale_factors = X.assign(age=12 * X["age"] - 600), 10.0 ** np.arange(-10, 10)
    model = fda.CopulaRegression().fit(X_in_months, (scale_factors * (Y + 5))[::-1])
    np.testing.assert_allclose(
        model.predict_quantile(X_in_months, 0.9) / scale_factors - 5, expected, 1e-4
    )


def test_quantiles_z_scores_and_densities_are_consistent():
    age, noise = sample_age_and_noise(300, 4)
    X, Y = make_inputs(np.exp(age[:, None] / 200 * (1 + noise)), age=age)
    model, probabilities = fda.CopulaRegression().fit(X, Y), np.linspace(0.0025, 0.9975, 200)
    quantiles = model.predict_quantile(X[:1], probabilities)
    assert quantiles.dims == ("quantile", "subject", "s")
    np.testing.assert_allclose(quantiles.mean("quantile"), model.predict_mean(X[:1]), rtol=0.005)
    X, Y = make_inputs(quantiles.to_numpy()[:, 0], age=np.full(200, age[0]))
    np.testing.assert_allclose(stats.norm.cdf(model.residuals(X, Y)).T, [probabilities] * 4)
    masses = np.trapezoid(np.exp(model.score_samples(X, Y))[10:111], Y[10:111], axis=0)
    np.testing.assert_allclose(masses, 0.5, atol=0.005)


def test_score_samples_of_a_linear_model_is_the_normal_log_density():
    X, Y = make_cohort()
    model = fda.LinearRegression(penalty=0).fit(X, Y)
    sd = np.sqrt(((Y - model.predict(X)) ** 2).sum("subject") / (len(X) - 3))
    np.testing.assert_allclose(
        model.score_samples(X, Y), stats.norm.logpdf(Y, model.predict(X), sd)
    )


def test_score_samples_gives_a_floor_its_log_probability():
    X, Y = make_inputs(np.maximum(sample_age_and_noise(2000, 5)[1], 0))
    log_density = fda.CopulaRegression().fit(X, Y).score_samples(X, Y)
    assert float(np.exp(log_density.where(Y == 0)).mean()) == pytest.approx(
        0.5, abs=0.08
    )  # one step of the table


@pytest.mark.parametrize("q", [[0.5, 1.0], [], "median"])
def test_invalid_quantiles_raise(q):
    X, Y = make_cohort()
    with pytest.raises(ValueError, match="q must be between 0 and 1"):
        fda.LinearRegression().fit(X, Y).predict_quantile(X, q)


@pytest.mark.parametrize("power", [1, 5], ids=["smooth", "ranked"])
def test_a_saved_model_contains_no_covariate_value_or_extreme_response(tmp_path, power):
    x, noise = np.split(np.random.default_rng(0).normal(size=(90, 13)), [1], axis=1)
    X, Y = make_inputs(np.tanh(x + 0.2 * noise), dose=x[:, 0] ** power)
    fda.save(model := fda.CopulaRegression().fit(X, Y), tmp_path / "model.nc")
    arrays = [np.ravel(model.design_.ranges["dose"])]
    with h5py.File(tmp_path / "model.nc") as store:
        store.visititems(
            lambda _, item: arrays.append(np.ravel(item)) if hasattr(item, "dtype") else None
        )
    stored_values = np.concatenate([array for array in arrays if array.dtype.kind == "f"])
    sensitive_values = np.concatenate([X["dose"], Y.min("subject"), Y.max("subject")])
    assert not np.isclose(stored_values[:, None], sensitive_values, rtol=1e-10, atol=0).any()
    xr.testing.assert_identical(fda.load(tmp_path / "model.nc").predict(X), model.predict(X))


def test_a_single_excluded_row_is_named():
    age, noise = sample_age_and_noise(50, 20)
    noise[7] += 30
    with pytest.warns(UserWarning, match=r"outliers at most locations in the rows 'p0007'\."):
        fda.CopulaRegression().fit(*make_inputs(noise, age=age))


@pytest.mark.filterwarnings("error")
def test_a_rare_outlier_is_retained_and_barely_shifts_the_centiles():
    age, noise = sample_age_and_noise(400, 20)
    X, Y = make_inputs(noise, age=age)
    expected, actual = (
        fda.CopulaRegression().fit(X, y).predict_quantile(AGES, [0.05, 0.5, 0.95])
        for y in (Y, Y + 30 * (np.arange(400) == 7)[:, None])
    )
    np.testing.assert_allclose(actual, expected, atol=0.15)


@pytest.mark.filterwarnings("error")
def test_the_extremes_of_a_shifted_group_in_the_formula_are_not_excluded():
    age, noise = sample_age_and_noise(1000, 2)
    is_patient = np.arange(1000) % 10 == 0
    X, Y = make_inputs(noise + (age / 30 + 6 * is_patient)[:, None], age=age, patient=is_patient)
    z = fda.CopulaRegression().fit(X, Y).residuals(X, Y)
    assert abs(float(z[is_patient].mean())) < 0.1


def test_a_few_elderly_subjects_set_the_centiles_at_their_age():
    rng = np.random.default_rng(0)

    def sample_subjects(age):
        decline = (np.maximum(age - 55, 0) / 15) ** 2
        return make_regions(rng.normal(size=(len(age), 20)) - decline[:, None], age=age)

    age = np.r_[np.linspace(65, 85, 10), rng.uniform(30, 65, 50), rng.uniform(18, 30, 340)]
    model = fda.CopulaRegression().fit(*sample_subjects(age))
    assert abs(float(model.residuals(*sample_subjects(rng.uniform(75, 85, 200))).mean())) < 0.4


@pytest.mark.parametrize("has_step", [True, False])
def test_the_scale_follows_a_step_only_if_there_is_one(has_step, tmp_path):
    age, noise = sample_age_and_noise(400, 30)
    grid = pd.DataFrame({"age": [25.0, 50, 62, 67, 73, 78]})

    def compute_sd(age):
        return np.asarray(1 + 0.5 * (age > 70) if has_step else np.exp((age - 20) ** 2 / 5000))

    model = fda.CopulaRegression().fit(*make_regions(compute_sd(age)[:, None] * noise, age=age))
    fda.save(model, tmp_path / "model.nc")
    centiles = fda.load(tmp_path / "model.nc").predict_quantile(grid, stats.norm.cdf([-1, 1]))
    sd = (centiles[1] - centiles[0]).mean("region") / 2
    np.testing.assert_allclose(sd, compute_sd(grid["age"]), rtol=0.06)
    assert model.design_.nuisance_splines["age"].rotation.shape[1] == 5 + has_step


@pytest.mark.parametrize("levels", [("a", "b"), (0, 1)])
def test_each_group_of_an_interaction_has_its_own_curve(levels):
    age, noise = sample_age_and_noise(600, 10)
    is_curved = np.arange(600) % 2 == 0
    values = noise - (2 * is_curved * ((age - 50) / 25) ** 2)[:, None]
    predictions = []
    for curved_level, flat_level in (levels, levels[::-1]):
        X, Y = make_regions(values, age=age, group=np.where(is_curved, curved_level, flat_level))
        model = fda.CopulaRegression("age * group").fit(X, Y)
        predictions.append(
            [model.predict(AGES.assign(group=k)).mean("region") for k in (curved_level, flat_level)]
        )
    np.testing.assert_allclose(predictions[0], [[-2, 0, -2], [0, 0, 0]], atol=0.2)
    np.testing.assert_allclose(*predictions, atol=0.01)


def test_the_slope_of_a_group_of_three_is_shrunk_for_any_reference_level():
    age, noise = sample_age_and_noise(400, 12)
    age[:3], group = [48, 50, 55], np.repeat(["c", "a", "b", "c"], [3, 150, 147, 100])
    X, Y = make_regions(noise + age[:, None] / 30, age=age, group=group)
    models = (fda.CopulaRegression(f"age * C(group, reference='{level}')") for level in "ac")
    z, other_z = (model.fit(X[:300], Y[:300]).residuals(X[300:], Y[300:]) for model in models)
    assert np.sqrt((z**2).mean()) < 1.4
    np.testing.assert_allclose(z, other_z, atol=1e-6)


def test_the_slope_of_a_small_group_coded_as_a_number_is_shrunk():
    age, noise = sample_age_and_noise(400, 12)
    age[:3], group = [48, 50, 55], np.repeat([1, 0, 1], [3, 297, 100])
    X, Y = make_regions(noise + age[:, None] / 30, age=age, group=group)
    z = fda.CopulaRegression("age * group").fit(X[:300], Y[:300]).residuals(X[300:], Y[300:])
    assert np.sqrt((z**2).mean()) < 1.4


def test_a_focal_interaction_of_a_small_group_is_retained():
    age, noise = sample_age_and_noise(100, 40)
    age[:6], is_small = np.linspace(25, 75, 6), np.arange(100) < 6
    effect = np.outer((age - 50) / 5 * is_small, np.arange(40) < 2)
    X, Y = make_regions(noise + effect, age=age, group=np.where(is_small, "a", "b"))
    predicted = fda.CopulaRegression("age * group").fit(X, Y).predict(AGES.assign(group="a"))
    assert (predicted[2, :2] - predicted[0, :2]).mean() > 5  # the truth is 10


def test_site_offsets_that_follow_age_do_not_bias_the_age_curve():
    rng, sites = np.random.default_rng(0), np.repeat(np.arange(8), 30)
    age = 20 + 8 * sites + rng.uniform(0, 15, 240)
    errors = rng.normal(size=(240, 20)) + 0.4 * rng.normal(size=(240, 1))
    X, Y = make_regions(
        (age / 15 - 0.3 * sites)[:, None] + errors, age=age, site=[f"s{k}" for k in sites]
    )
    shrunk_slope, within_site_slope = (
        15 * float((model.fit(X, Y).predict(X.assign(age=age + 1)) - model.predict(X)).mean())
        for model in (fda.CopulaRegression(), fda.LinearRegression())
    )
    assert shrunk_slope == pytest.approx(within_site_slope, abs=0.08)
