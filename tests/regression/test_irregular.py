import numpy as np
import pytest
import xarray as xr

import fda_lib as fda
from builders import compute_gaussian_gram

EVALUATION_POINTS = np.linspace(0.02, 0.98, 49)


def simulate_irregular(n=300, m=4, seed=0):
    return fda.simulate.sobolev_design(n, m, 1.5, "random", 0.3, seed)


def compute_rmise(model, study):
    return fda.metrics.rmise(
        model.coef_at(EVALUATION_POINTS), study.truth["coef"].interp(s=EVALUATION_POINTS)
    ).item()


def test_fixed_penalty_fit_matches_dense_kernel_ridge():
    study = simulate_irregular(200, 3)
    x, s = study.X["x"].to_numpy().repeat(3), study.Y["s"].to_numpy()
    x, values = x - x.mean(), np.log(study.Y)
    model = fda.LinearRegression(kernel=fda.Gaussian(0.2), penalty=1e-3).fit(study.X, values)
    intercept = np.interp(s, model.coef_["s"], model.latent_model_.intercept)
    gram = x[:, None] * compute_gaussian_gram(s / np.ptp(s)) * x
    weights = np.linalg.solve(gram + 1e-3 * len(s) * np.eye(len(s)), values.values - intercept)
    expected = compute_gaussian_gram(EVALUATION_POINTS / np.ptp(s), s / np.ptp(s)) @ (x * weights)
    np.testing.assert_allclose(model.coef_at(EVALUATION_POINTS)[0], expected, atol=2e-3)


def test_rmise_decreases_with_n_at_three_observations_per_subject():
    small_study, large_study = simulate_irregular(100, 3), simulate_irregular(3000, 3)
    errors = [
        compute_rmise(fda.CopulaRegression().fit(study.X, study.Y), study)
        for study in (small_study, large_study)
    ]
    assert errors[1] < min(0.05, errors[0] / 2)


def test_fit_handles_location_dependent_marginals():
    study = simulate_irregular(2000)
    Y = (np.log(study.Y) * (1 + 2 * study.Y["s"]) + 4 * np.sin(6 * study.Y["s"])) ** 3
    model = fda.CopulaRegression().fit(study.X, Y)
    assert compute_rmise(model, study) < 0.06
    assert float((model.predict_quantile(study.X, 0.9, at=Y) > Y).mean()) == pytest.approx(
        0.9, abs=0.02
    )


def test_coef_is_invariant_to_order_transform_and_missing_rows():
    study = simulate_irregular()
    expected = fda.CopulaRegression().fit(study.X, study.Y).coef_
    missing_rows = study.Y[:20] * np.nan
    Y = xr.concat([missing_rows, np.log(study.Y)], "observation")
    Y = Y[np.random.default_rng(0).permutation(Y.size)]
    xr.testing.assert_allclose(
        fda.CopulaRegression().fit(study.X[::-1], Y).coef_, expected, atol=1e-6
    )


@pytest.mark.parametrize("score", ["auto", "sup", "sd"])
def test_split_conformal_covers_new_subjects_observations(score):
    study = simulate_irregular(3000, 3)
    is_new = study.Y["subject"].isin(study.X.index[1000:])
    bands = fda.SplitConformal(fda.CopulaRegression(), score=score)
    bands.fit(study.X[:1000], study.Y[~is_new])
    X, Y = study.X[1000:], study.Y[is_new]
    covered = fda.metrics.covered(Y, bands.predict_band(X, at=Y))
    assert float(covered.mean()) == pytest.approx(0.9, abs=0.04)
    assert (covered == (bands.p_value(X, Y) > 0.1)).all()
    assert bands.assess(X, Y)["deviation"].dims == ("observation",)
    assert bands.predict_band(X[:2], at=[0.3, 0.5])["lower"].shape == (2, 2)


def test_cross_conformal_and_recalibrate_accept_irregular_designs():
    study = simulate_irregular(120, 3)
    cross_conformal = fda.CrossConformal(fda.CopulaRegression(), n_folds=3).fit(study.X, study.Y)
    split_conformal = fda.SplitConformal(fda.CopulaRegression()).fit(study.X, study.Y)
    for bands in (cross_conformal, split_conformal.recalibrate(study.X, study.Y)):
        assert fda.metrics.covered(study.Y, bands.predict_band(study.X, study.Y)).mean() > 0.8


def test_kendall_estimator_rejects_irregular_designs():
    study = simulate_irregular(30)
    with pytest.raises(ValueError, match="need shared locations"):
        fda.CopulaRegression(correlation="kendall").fit(study.X, study.Y)
