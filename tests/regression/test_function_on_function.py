import numpy as np
import pytest
import xarray as xr
from scipy import signal

import fda_lib as fda
from fda_lib.regression import function_on_function, operators
from fda_lib.regression.held_out import HeldOutBlocks, select_radius
from fda_lib.regression.ridge import RELATIVE_PENALTIES, RidgeSolver
from fda_lib.regression.screening import compute_min_ridge_error, estimate_error_reduction


def label_curves(values, dim="subject"):
    return xr.DataArray(values, {dim: np.arange(len(values))}, (dim, "s"))


def simulate_autoregression(n, n_locations, coefficient):
    innovations = np.random.default_rng(0).normal(size=(n, n_locations))
    return label_curves(signal.lfilter([1], [1, -coefficient], innovations, axis=0), "time")


def refit_without_neighbors(x, y, penalty, is_neighbor, scales):
    """Return each row's residual from a dense weighted fit without it and its neighbours."""
    design, residuals = np.column_stack([np.ones(len(x)), x]), np.empty(y.shape)
    for i in range(len(x)):
        weighted = design.T * ~is_neighbor[i] / scales**2
        gram = weighted @ design + np.diag([0, *[penalty] * x.shape[1]])
        residuals[i] = y[i] - design[i] @ np.linalg.solve(gram, weighted @ y)
    return residuals


@pytest.fixture
def small_ranks(monkeypatch):
    monkeypatch.setattr(function_on_function, "MAX_FULL_RANK", 50)
    monkeypatch.setattr(function_on_function, "N_LEADING_COMPONENTS", 20)


@pytest.mark.parametrize("radius", [0, 1, 3, None], ids=["row", "1", "3", "subject"])
@pytest.mark.parametrize("n_columns", [4, 50])
def test_held_out_residuals_match_refits(radius, n_columns):
    rng = np.random.default_rng(0)
    x, y, scales = rng.normal(size=(30, n_columns)), rng.normal(size=(30, 3)), rng.uniform(1, 2, 30)
    codes = np.sort(rng.integers(0, 12, 30))
    blocks, is_neighbor = HeldOutBlocks.from_subjects(codes), codes[:, None] == codes
    if radius is not None:
        blocks = HeldOutBlocks.from_radius(30, radius)
        is_neighbor = abs(np.arange(30)[:, None] - np.arange(30)) <= radius
    np.testing.assert_allclose(
        blocks.sum_other_rows(y), ~is_neighbor @ (y * blocks.weights[:, None])
    )
    solver = RidgeSolver(x, scales, blocks=blocks)
    penalty = RELATIVE_PENALTIES[12] * (solver.design**2).sum()
    expected = refit_without_neighbors(x, y, penalty, is_neighbor, scales)
    np.testing.assert_allclose(solver.fit(y, 12).residuals, expected)
    x -= x.mean(axis=0)
    errors = [
        np.average(
            (refit_without_neighbors(x, y, k * (x**2).sum(), is_neighbor, np.ones(30)) ** 2).mean(
                axis=1
            ),
            weights=1 / np.bincount(codes)[codes] if radius is None else None,
        )
        for k in (1e-4, 0.1)
    ]
    error = compute_min_ridge_error(x.astype("f4"), y, np.array([1e-4, 0.1]), blocks)
    assert error == pytest.approx(min(errors), rel=1e-4)


@pytest.mark.parametrize("noise_sd", [0.01, 0.3, 3, 30])
def test_penalty_search_finds_the_least_error(noise_sd):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(60, 30)) / np.arange(1, 31)
    y, solver = x + rng.normal(0, noise_sd, x.shape), RidgeSolver(x)
    errors = [solver.fit(y, k).error for k in range(len(RELATIVE_PENALTIES))]
    assert solver.fit(y).penalty_index == np.argmin(errors)


def test_error_reduction_matches_a_finite_difference():
    rng = np.random.default_rng(0)
    x, extra, y = (a - a.mean(axis=0) for a in rng.normal(size=(3, 40, 5)))
    y += extra
    residuals, changed = (
        refit_without_neighbors(
            np.hstack([x, k * extra]), y, 1e-12, np.eye(40) > 0, np.ones(40)
        ).ravel()
        for k in (0, 1e-9)
    )
    step = changed - residuals
    expected = (step @ residuals) ** 2 / (step @ step) / (residuals @ residuals)
    basis = np.linalg.qr(x).Q
    assert estimate_error_reduction(basis, extra, y) == pytest.approx(expected, rel=1e-3)
    assert estimate_error_reduction(basis, x, y) == 0


@pytest.mark.parametrize(("is_low_rank", "n_components"), [(True, 20), (False, 120)])
def test_components_are_dropped_only_if_they_do_not_predict(
    small_ranks, monkeypatch, is_low_rank, n_components
):
    rng = np.random.default_rng(0)
    smooth = rng.normal(size=(500, 4)) @ rng.normal(size=(4, 120))
    x = smooth + rng.normal(size=smooth.shape)
    X, Y = label_curves(x), label_curves((smooth if is_low_rank else x) + rng.normal(size=x.shape))
    model = fda.FunctionOnFunction(nonlinear=False)
    predictions = model.fit(X[:300], Y[:300]).predict(X[300:])
    assert model.n_components_ == n_components
    order = rng.permutation(300)
    xr.testing.assert_allclose(model.fit(X[order], Y[order]).predict(X[300:]), predictions)
    monkeypatch.setattr(function_on_function, "MAX_FULL_RANK", 1000)
    exact = model.fit(X[:300], Y[:300]).predict(X[300:])
    assert ((predictions - Y) ** 2).mean() < 1.005 * ((exact - Y) ** 2).mean()


@pytest.mark.parametrize("transform", [lambda x: x, np.square, lambda x: np.sin(4 * x)])
def test_screening_does_not_change_the_fit(monkeypatch, transform):
    x, noise = np.random.default_rng(0).normal(size=(2, 150, 1))
    X, Y = label_curves(x * [1, 2]), label_curves(transform(x) + 0.3 * noise * [1, -1])
    expected = fda.FunctionOnFunction().fit(X, Y).predict(X)
    monkeypatch.setattr(operators, "MAX_UNSCREENED_ROWS", 0)
    xr.testing.assert_allclose(fda.FunctionOnFunction().fit(X, Y).predict(X), expected)


@pytest.mark.parametrize(("coefficient", "radius"), [(0, 0), (0.5, 3), (-0.5, 3), (0.95, 15)])
def test_radius_follows_the_autocorrelation(coefficient, radius):
    assert select_radius(simulate_autoregression(2000, 20, coefficient).values) == radius


def test_residual_sd_of_a_series_with_many_locations_is_that_of_new_curves():
    X, Y = fda.lagged(simulate_autoregression(301, 400, 0.5))
    model = fda.FunctionOnFunction().fit(X.isel(time=slice(150)), Y[:150])
    z = model.residuals(X.isel(time=slice(160, None)), Y[160:])
    assert float((z**2).mean()) == pytest.approx(1, abs=0.1)
    order = np.random.default_rng(0).permutation(150)
    model.fit(X.isel(time=order), Y[order])
    xr.testing.assert_allclose(model.residuals(X.isel(time=slice(160, None)), Y[160:]), z)


def test_bands_fitted_to_repeat_visits_cover_new_subjects():
    rng, codes = np.random.default_rng(0), np.r_[np.tile(np.arange(60), 3), 60:260]
    X, Y = (
        label_curves(a[codes] + 0.3 * rng.normal(size=(380, 40)), "scan").assign_coords(
            subject=("scan", codes)
        )
        for a in rng.normal(size=(2, 260, 40))
    )
    X = xr.Dataset({"curve": X, "square": X**2})
    training, test = (X.isel(scan=rows) for rows in (slice(180), slice(180, None)))
    distribution = fda.ConditionalDistribution(fda.FunctionOnFunction()).fit(training, Y[:180])
    z = distribution.model_.residuals(test, Y[180:])
    assert float((z**2).mean()) == pytest.approx(1, abs=0.15)
    assert fda.metrics.covered(Y[180:], distribution.predict_band(test, 0.9)).mean() > 0.8


def test_repeat_visits_count_as_one_subject():
    rng, codes = np.random.default_rng(0), np.r_[np.zeros(60, int), 1:41]
    X, Y = (
        label_curves(a[codes] + 0.1 * rng.normal(size=(100, 30)), "scan").assign_coords(
            subject=("scan", codes)
        )
        for a in rng.normal(size=(2, 41, 30))
    )
    Y[60:, 0] = np.nan
    model = fda.FunctionOnFunction().fit(X, Y)
    assert model.predict(X)[:, 0].isnull().all()
    assert np.log(model.latent_model_.residual_sd[1:]).std() < 0.17
    with pytest.raises(ValueError, match="5 subjects or times, but there are 1 and 4"):
        model.fit(X[:63], Y[:63])


def test_one_subject_does_not_dominate_the_residual_curves():
    rng, codes = np.random.default_rng(0), np.r_[np.zeros(60, int), 1:41]
    X, Y = (
        label_curves(a, "scan").assign_coords(subject=("scan", codes))
        for a in rng.normal(size=(2, 100, 8))
    )
    distribution = fda.ConditionalDistribution(fda.FunctionOnFunction())
    band, order = distribution.fit(X, Y).predict_band(X), rng.permutation(100)
    assert len(distribution.error_curves_) == 2 + 40
    xr.testing.assert_allclose(distribution.fit(X[order], Y[order]).predict_band(X), band)


def test_a_short_persistent_series_is_refused_but_its_changes_are_not():
    Y = simulate_autoregression(46, 30, 0.95)
    distribution = fda.ConditionalDistribution(fda.FunctionOnFunction())
    with pytest.raises(ValueError, match=r"20 independent curves, but its 45 .*Y\.diff"):
        distribution.fit(*fda.lagged(Y))
    assert len(distribution.fit(*fda.lagged(Y.diff("time"))).error_curves_) == 44


def test_bands_cover_a_persistent_series_with_many_locations():
    X, Y = fda.lagged(simulate_autoregression(1001, 300, 0.9))
    distribution = fda.ConditionalDistribution(fda.FunctionOnFunction())
    band = distribution.fit(X.isel(time=slice(300)), Y[:300]).predict_band(X, 0.9)
    assert fda.metrics.covered(Y, band)[350:].mean() > 0.75


def test_float32_responses_with_a_large_mean_lose_only_their_own_precision():
    x, noise = np.random.default_rng(0).normal(size=(2, 80, 100))
    X, Y = label_curves(x), label_curves(1e4 + x + 0.01 * noise).astype("f4")
    single, double = (fda.FunctionOnFunction().fit(X, y).predict(-X) for y in (Y, Y.astype("f8")))
    xr.testing.assert_allclose(single, double, rtol=0, atol=1e-5)
