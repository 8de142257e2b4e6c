import numpy as np
import pandas as pd
import pytest
import xarray as xr
from scipy import stats

import fda_lib as fda
from builders import make_cohort, make_inputs
from fda_lib.core import parallel
from fda_lib.events import Band, ContrastSet, ExcursionSet, ExtremalSet, LevelSet
from fda_lib.regression import imputation
from fda_lib.regression.ridge import RidgeSolver


def simulate_lagged_series(n, seed=0):
    return fda.lagged(fda.simulate.far_series(n, random_state=seed).Y)


def test_ridge_residuals_equal_leave_one_out_residuals():
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(2, 12, 4))
    y += x
    fit = RidgeSolver(x).fit(y)
    penalty = ((x.T @ (y - fit.intercept - x @ fit.slopes)) / fit.slopes).mean()
    for i in range(12):
        loo_design = np.delete(np.column_stack([np.ones(12), x]), i, 0)
        gram = loo_design.T @ loo_design + np.diag([0, *[penalty] * 4])
        beta = np.linalg.solve(gram, loo_design.T @ np.delete(y, i, 0))
        np.testing.assert_allclose(fit.residuals[i], y[i] - np.r_[1, x[i]] @ beta)


def test_truncated_operator_probability_matches_the_dense_formula():
    X, Y = simulate_lagged_series(120)
    x, y = (array.values - array.values.mean(0) for array in (X["lag1"], Y))
    values, vectors = np.linalg.eigh(x.T @ x)
    retained = values >= values[-1] / (5 * len(x) ** 0.45)
    fitted = x @ (vectors[:, retained] / values[retained]) @ vectors[:, retained].T @ x.T @ y
    curves = Y.values.mean(0) + fitted[:, None] + (y - fitted)
    distribution = fda.ConditionalDistribution(
        fda.FunctionOnFunction("truncated"), scaled=False
    ).fit(X, Y)
    expected = ((curves > 0.5).sum(2) <= 8).mean(1)
    np.testing.assert_allclose(distribution.probability(X, LevelSet(0.5, 1 / 3)), expected)


@pytest.mark.parametrize("method", ["empirical", "gaussian"])
def test_probability_error_decreases_with_n(method):
    future = fda.simulate.far_series(200, random_state=1)
    X_new, _ = fda.lagged(future.Y)
    sd = np.sqrt(float(future.truth["covariance"].mean()))
    truth = stats.norm.sf(0.3, future.truth["mean"][1:].mean("s"), sd)
    distribution = fda.ConditionalDistribution(fda.FunctionOnFunction(), method)
    errors = [
        float(
            abs(
                distribution.fit(*simulate_lagged_series(n)).probability(X_new, ContrastSet(1, 0.3))
                - truth
            ).mean()
        )
        for n in (40, 200, 1000)
    ]
    assert errors[0] > errors[1] > errors[2] < 0.03


def test_probability_is_monotone_and_independent_of_the_batch():
    X, Y = simulate_lagged_series(150)
    distribution = fda.ConditionalDistribution(fda.FunctionOnFunction(), "gaussian").fit(X, Y)
    events = [LevelSet(a, z) for a in (-1, 0, 1) for z in (0, 0.3, 0.6)]
    p = distribution.probability(X, events).values.reshape(-1, 3, 3)
    assert (np.diff(p, axis=1) >= 0).all()
    assert (np.diff(p, axis=2) >= 0).all()
    assert distribution.probability(X.isel(time=[7]), events[4]).item() == p[7, 1, 1]


def test_function_on_function_handles_rank_one_curves_factors_and_uneven_grids():
    rng = np.random.default_rng(0)
    s, size, arm = np.linspace(0, 1, 15) ** 3, rng.normal(size=300), np.arange(300) % 2
    _, curves = make_inputs(np.outer(size, 1 + s), {"s": s})
    mean = curves + 2 * arm[:, None]
    X = xr.Dataset({"curve": 1e6 * curves, "arm": ("subject", np.where(arm, "b", "a"))})
    for operator in ("ridge", "truncated"):
        model = fda.FunctionOnFunction(operator).fit(X, mean + rng.normal(0, 0.3, mean.shape))
        np.testing.assert_allclose(model.predict(X), mean, atol=0.25)


def test_tuning_on_a_sketch_predicts_as_well_as_tuning_on_all_locations(monkeypatch):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(200, 3))
    mean = np.column_stack([x, x[:, 0] ** 2]) @ rng.normal(size=(4, 400))
    X, Y = make_inputs(mean + 3 * rng.normal(size=mean.shape), a=x[:, 0], b=x[:, 1], c=x[:, 2])

    def compute_error():
        return np.mean((fda.FunctionOnFunction().fit(X, Y).predict(X).values - mean) ** 2)

    sketch_error = compute_error()
    monkeypatch.setattr("fda_lib.regression.operators.SKETCH_SIZE", 400)
    assert sketch_error < 1.05 * compute_error() < 1


def test_quantile_recovers_nonlinear_mean_and_heteroscedasticity():
    rng = np.random.default_rng(0)
    x = rng.uniform(-2, 2, 600)
    X, Y = make_inputs(x[:, None] ** 2 + np.exp(x / 2)[:, None] * rng.normal(size=(600, 8)), x=x)
    distribution = fda.ConditionalDistribution(fda.FunctionOnFunction()).fit(X, Y)
    X_new = pd.DataFrame({"x": [-1.5, 0, 1.5]})
    quantiles = distribution.quantile(X_new, [0.5, stats.norm.cdf(1)]).mean("s").values
    np.testing.assert_allclose(quantiles[0], X_new["x"] ** 2, atol=0.2)
    np.testing.assert_allclose(quantiles[1] - quantiles[0], np.exp(X_new["x"] / 2), rtol=0.2)


@pytest.mark.parametrize("missing", [0, 0.2])
def test_copula_distribution_samples_on_the_latent_scale(missing):
    rng = np.random.default_rng(0)
    x = rng.normal(size=1000)
    values = np.exp(x[:, None] + rng.normal(size=(1000, 1)) + 0.1 * rng.normal(size=(1000, 20)))
    X, Y = make_inputs(np.where(rng.random(values.shape) < missing, np.nan, values), x=x)
    distribution = fda.ConditionalDistribution(fda.CopulaRegression()).fit(X, Y)
    X_new = pd.DataFrame({"x": [-1.0, 1.0]})
    expected = stats.norm.sf(1 - 0.187 - X_new["x"])  # the largest of 20 normals is about 1.87
    np.testing.assert_allclose(
        distribution.probability(X_new, ExtremalSet(np.e)), expected, atol=0.04
    )
    median = distribution.quantile(X_new, 0.5, lambda y: np.log(y).mean("s"))
    np.testing.assert_allclose(median, X_new["x"], atol=0.15)
    assert (distribution.sample(X_new, 50) > 0).all()


@pytest.mark.parametrize("method", ["empirical", "gaussian"])
def test_the_band_is_calibrated_with_few_subjects_and_many_locations(method):
    coverages = []
    for seed in range(4):
        rng = np.random.default_rng(seed)
        X, Y = make_inputs(rng.standard_t(5, size=(225, 300)), age=rng.normal(size=225))
        model = fda.CopulaRegression(penalty=0)
        distribution = fda.ConditionalDistribution(model, method, n_draws=500).fit(X[:25], Y[:25])
        coverages.append(fda.metrics.covered(Y[25:], distribution.predict_band(X[25:])).mean())
    assert 0.85 < np.mean(coverages) < 0.99


@pytest.mark.parametrize(
    ("discretize", "floor"), [(np.round, -np.inf), (lambda y: np.maximum(y, 2.7), 2.7)]
)
def test_the_band_covers_tied_responses_with_few_subjects(discretize, floor):
    coverages = []
    for seed in range(3):
        rng = np.random.default_rng(seed)
        age = rng.uniform(1, 4, 212)
        X, Y = make_inputs(discretize(age[:, None] + rng.normal(size=(212, 30))), age=age)
        distribution = fda.ConditionalDistribution(fda.CopulaRegression(penalty=0))
        band = distribution.fit(X[:12], Y[:12]).predict_band(X[12:])
        coverages.append(fda.metrics.covered(Y[12:], band).mean())
        assert band["lower"].median() >= floor
    assert np.mean(coverages) > 0.85


@pytest.mark.parametrize("model", [fda.CopulaRegression(penalty=0), fda.LinearRegression()])
def test_events_on_the_latent_scale_match_events_on_the_responses(model):
    X, Y = make_cohort(n=50, m=12)
    Y = Y.clip(0.8, 3).where(Y["s"] > 0)
    distribution = fda.ConditionalDistribution(model).fit(X, Y)
    events = [
        LevelSet(0.8, 0.9, at_least=True),
        LevelSet(1 + Y["s"], 0.3, "below"),
        ExtremalSet(3),
        ExtremalSet(0.8, "below") | ExtremalSet(3 - 1e-6),
        ExcursionSet(1.5, 0.3, "below"),
        ContrastSet(1 - Y["s"], 0.8),
        Band(0.8, 2.9),
    ]
    on_responses = [
        lambda y, event=event: event(y.rename(curve="subject")).values for event in events
    ]
    expected = distribution.probability(X, on_responses)
    assert (expected.std("subject") > 0.01).sum() >= 6
    xr.testing.assert_allclose(distribution.probability(X, events), expected)


@pytest.mark.parametrize("method", ["empirical", "gaussian"])
def test_dask_results_match_without_loading_the_response(method, monkeypatch):
    monkeypatch.setattr(parallel, "CHUNK_VALUES", 600)
    monkeypatch.setattr(imputation, "BLOCK_VALUES", 500)
    monkeypatch.setattr(imputation, "N_SHARED_LOCATIONS", 8)
    X, Y = make_cohort(n=30, m=40)
    Y = Y.where(np.random.default_rng(0).random(Y.shape) > 0.05)
    distribution = fda.ConditionalDistribution(fda.LinearRegression(penalty=0), method, n_draws=90)

    def compute_results(response):
        distribution.fit(X, response)
        return [
            distribution.probability(X, LevelSet(1.5, 0.5)),
            distribution.quantile(X, [0.1, 0.7]),
            distribution.quantile(X, 0.3, lambda y: y.max("s")),
            distribution.sample(X[:2], 40, random_state=0),
            distribution.predict_band(X),
        ]

    expected_results, lazy_results = compute_results(Y), compute_results(Y.chunk(subject=7))
    assert distribution.error_curves_.numblocks[1] > 1
    for actual, expected in zip(lazy_results, expected_results, strict=True):
        xr.testing.assert_allclose(actual.compute(), expected)


def test_imputation_in_blocks_uses_the_locations_of_other_blocks(monkeypatch):
    monkeypatch.setattr(imputation, "BLOCK_VALUES", 1200)
    monkeypatch.setattr(imputation, "N_SHARED_LOCATIONS", 20)
    rng = np.random.default_rng(0)
    truth = rng.normal(size=(60, 1)) + 0.1 * rng.normal(size=(60, 100))
    curves = truth.copy()
    curves[:6, :20] = np.nan
    errors = (imputation.impute_missing(curves) - truth)[:6, :20]
    assert np.sqrt(np.mean(errors**2)) < 0.6 * np.sqrt(np.mean(truth[:6, :20] ** 2))


def test_level_above_the_maximum_attainable_coverage_warns():
    X, Y = make_inputs(np.random.default_rng(0).normal(size=(12, 4)), age=np.arange(12))
    distribution = fda.ConditionalDistribution(fda.LinearRegression(penalty=0)).fit(X, Y)
    with pytest.warns(UserWarning, match="12 curves covers at most about 0.923"):
        distribution.predict_band(X, 0.95)


@pytest.mark.parametrize("model", [fda.CopulaRegression(), fda.LinearRegression()])
def test_scale_depends_on_the_covariates_unless_disabled(model):
    rng = np.random.default_rng(0)
    x = rng.uniform(-1, 1, 300)
    X, Y = make_inputs(np.exp(x / 2)[:, None] * rng.normal(size=(300, 20)), x=x)
    for scaled, expected in {True: np.exp(0.8), False: 1}.items():
        distribution = fda.ConditionalDistribution(model, scaled=scaled).fit(X, Y)
        widths = (
            distribution.quantile(pd.DataFrame({"x": [-0.8, 0.8]}), [0.2, 0.8])
            .diff("quantile")
            .mean("s")
        )
        assert widths[0, 1] / widths[0, 0] == pytest.approx(expected, rel=0.15)


def test_series_bands_cover_future_curves():
    X, Y = simulate_lagged_series(1500)
    past, future = {"time": slice(600)}, {"time": slice(600, None)}
    distribution = fda.ConditionalDistribution(fda.FunctionOnFunction())
    for bands in (distribution, fda.SplitConformal(fda.FunctionOnFunction())):
        band = bands.fit(X[past], Y[past]).predict_band(X[future])
        assert band.attrs["guarantee"].startswith("none")
        assert fda.metrics.covered(Y[future], band).mean() == pytest.approx(0.9, abs=0.04)


def test_lagged_drops_rows_whose_lag_is_missing():
    Y = fda.simulate.far_series(20, random_state=0).Y
    with pytest.warns(UserWarning, match="Omitted 2 times.*2000-01-12"):
        X, retained = fda.lagged(Y.drop_isel(time=10)[::-1], 2, xr.Dataset({"now": Y.mean("s")}))
    assert retained.sizes["time"] == 15
    np.testing.assert_array_equal(X["lag2"], Y.shift(time=2).sel(time=retained["time"]))
    np.testing.assert_array_equal(X["now"], retained.mean("s"))


@pytest.mark.parametrize(
    "times", [pd.date_range("2020", periods=20, freq="MS"), np.arange(20) / 10]
)
def test_lagged_treats_months_and_fractions_as_regular_steps(times):
    Y = fda.simulate.far_series(20, random_state=0).Y.assign_coords(time=times)
    np.testing.assert_array_equal(fda.lagged(Y)[0]["lag1"], Y[:-1])


def test_quantile_is_invariant_to_row_order():
    rng = np.random.default_rng(0)
    _, X = make_inputs(rng.normal(size=(150, 1)) + 0.2 * rng.normal(size=(150, 6)))
    Y, distribution = (
        X**2 + rng.normal(size=X.shape),
        fda.ConditionalDistribution(fda.FunctionOnFunction(), "gaussian"),
    )
    original_quantiles, reordered_quantiles = (
        distribution.fit(X, y).quantile(X, 0.8) for y in (Y, Y[::-1])
    )
    xr.testing.assert_allclose(original_quantiles, reordered_quantiles, atol=1e-6)


def test_empirical_distribution_uses_leave_one_out_residuals():
    rng = np.random.default_rng(0)
    covariates, values = rng.normal(size=(20, 3)), rng.normal(size=(20, 5))
    X, Y = make_inputs(values, **dict(zip("abc", covariates.T, strict=True)))
    design = np.column_stack([np.ones(20), covariates])
    residuals = [
        values[i] - design[i] @ np.linalg.lstsq(np.delete(design, i, 0), np.delete(values, i, 0))[0]
        for i in range(20)
    ]
    prediction, levels = design[0] @ np.linalg.lstsq(design, values)[0], [0.05, 0.3, 0.9]
    distribution = fda.ConditionalDistribution(fda.LinearRegression(penalty=0), scaled=False)
    actual = distribution.fit(X, Y).quantile(X[:1], levels).squeeze("subject")
    np.testing.assert_allclose(actual, prediction + np.quantile(residuals, levels, 0), atol=1e-6)
