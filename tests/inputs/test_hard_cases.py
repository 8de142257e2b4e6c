"""Common edge cases of X and Y, and the result or error that each must give."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import fda_lib as fda
from builders import make_cohort, make_thesis_model, repeat_as_scans


def fit_copula(X, Y, formula=None):
    return fda.CopulaRegression(formula).fit(X, Y)


def test_fit_is_invariant_to_row_order_and_bids_prefix():
    X, Y = make_cohort()
    prefixed_X = X.rename(index="sub-{}".format).iloc[::-1]
    xr.testing.assert_allclose(fit_copula(prefixed_X, Y).coef_, fit_copula(X, Y).coef_)


def test_fit_distinguishes_ids_by_leading_zeros():
    X, Y = make_cohort()
    ids = ["007", "7", "A7", *X.index[3:]]
    relabelled_model = fit_copula(X.set_axis(ids).iloc[::-1], Y.assign_coords(subject=ids))
    xr.testing.assert_allclose(relabelled_model.coef_, fit_copula(X, Y).coef_)


def test_fit_rejects_duplicate_subject_ids():
    X, Y = make_cohort()
    with pytest.raises(ValueError, match=r"X must.*p0003"):
        fit_copula(pd.concat([X, X.iloc[[3]]]), Y)
    with pytest.raises(ValueError, match=r"Y must.*p0004"):
        fit_copula(X, Y.isel(subject=[*range(60), 4]))


def test_unmatched_subjects_raise_and_align_keeps_the_intersection():
    X, Y = make_cohort()
    X, Y = X.iloc[:0:-1], Y[:-1]
    with pytest.raises(ValueError, match=r"only in X: 'p0059'; only in Y: 'p0000'.*fda.align"):
        fit_copula(X, Y)
    with pytest.warns(UserWarning, match="p0059.*p0000"):
        aligned_X, aligned_Y = fda.align(X, Y)
    assert list(aligned_X.index) == list(aligned_Y["subject"]) == list(Y["subject"][1:])
    pd.testing.assert_frame_equal(aligned_X, X.loc[aligned_X.index])


def test_fit_uses_and_counts_partially_observed_curves():
    X, Y = make_cohort()
    Y.values[np.arange(13), np.arange(13)] = np.nan
    model = fit_copula(X, Y)
    assert model.n_subjects_ == 60
    assert model.n_observed_.values.tolist() == [59] * 13 + [60] * 7
    assert model.coef_.notnull().all()


def test_fit_rejects_missing_values_only_in_used_covariates():
    X, Y = make_cohort()
    X.loc["p0007", "age"] = np.nan
    with pytest.raises(ValueError, match=r"'age' is missing for 'p0007'.*dropna"):
        fit_copula(X, Y)
    assert fit_copula(X, Y, "group").n_subjects_ == 60


@pytest.mark.parametrize("dtype", [object, str])
def test_fit_and_predict_reject_text_in_a_numeric_column(dtype):
    X, Y = make_cohort()
    invalid_X = X.astype({"age": dtype})
    invalid_X.loc["p0011", "age"] = "89+"
    for call in (lambda: fit_copula(invalid_X, Y), lambda: fit_copula(X, Y).predict(invalid_X)):
        with pytest.raises(ValueError, match=r"'age'.*'89\+' for 'p0011'"):
            call()


@pytest.mark.parametrize("model", [fda.CopulaRegression, fda.LinearRegression, make_thesis_model])
@pytest.mark.parametrize("fill_value", [np.nan, 0.3])
def test_fit_treats_constant_and_unobserved_locations_as_masked(model, fill_value):
    X, Y = make_cohort()
    Y[:, [0, 7]] = fill_value
    fitted, masked = (model(formula="age").fit(X, y) for y in (Y, Y.drop_isel(s=[0, 7])))
    assert fitted.coef_[:, [0, 7]].isnull().all()
    xr.testing.assert_allclose(fitted.coef_.dropna("s"), masked.coef_)
    xr.testing.assert_allclose(fitted.predict(X).dropna("s"), masked.predict(X))


def test_coef_is_nan_only_where_a_level_is_unobserved():
    X, Y = make_cohort()
    Y[1::2, :4] = np.nan
    missing = fit_copula(X, Y).coef_.isnull()
    assert missing.sel(term="group[patient]").values.tolist() == [True] * 4 + [False] * 16
    assert not missing.sel(term="age").any()


def test_fit_rejects_collinear_and_constant_covariates():
    X, Y = make_cohort()
    with pytest.raises(ValueError, match="collinear: 'age', 'months'"):
        fit_copula(X.assign(months=12 * X["age"]), Y)
    with pytest.raises(ValueError, match=r"'site'.*constant"):
        fit_copula(X.assign(site="A"), Y)


def test_fit_detects_collinearity_before_the_rank_transform():
    X, Y = make_cohort()
    X["onset"] = np.random.default_rng(0).uniform(5, 19, 60)
    with pytest.raises(ValueError, match="collinear: 'age', 'onset', 'duration'"):
        fit_copula(X.assign(duration=X["age"] - X["onset"]), Y)


@pytest.mark.parametrize("value", [1, "relative"])
def test_predict_rejects_an_unknown_level(value):
    X, Y = make_cohort()
    with pytest.raises(ValueError, match="levels 'control', 'patient'"):
        fit_copula(X, Y).predict(X.assign(group=value))


def test_p_value_rejects_a_different_grid():
    X, Y = make_cohort()
    bands = fda.SplitConformal(fda.CopulaRegression()).fit(X, Y)
    with pytest.raises(ValueError, match=r"20.*18"):
        bands.p_value(X, Y[:, :18])
    with pytest.raises(ValueError, match="must be the fitted one"):
        bands.p_value(X, Y.assign_coords(s=Y["s"] * 2))
    xr.testing.assert_equal(bands.p_value(X, Y[:, ::-1].T), bands.p_value(X, Y))


def test_conformal_results_are_independent_of_the_batch():
    X, Y = make_cohort()
    bands = fda.SplitConformal(fda.CopulaRegression("bs(age, df=3) + group")).fit(X, Y)
    single_row = X.iloc[[5]]
    xr.testing.assert_allclose(
        bands.predict_band(single_row), bands.predict_band(X).isel(subject=[5])
    )
    xr.testing.assert_equal(bands.p_value(single_row, Y[[5]]), bands.p_value(X, Y)[[5]])


def test_split_conformal_requires_the_minimum_calibration_size():
    bands = fda.SplitConformal(fda.CopulaRegression(), level=0.95)
    with pytest.raises(ValueError, match="at least 19 calibration subjects, but there are 10"):
        bands.fit(*make_cohort(20))
    assert np.isfinite(bands.fit(*make_cohort(38)).threshold_)


def test_band_width_does_not_decrease_with_duplicate_scans():
    widths = np.zeros(2)
    for seed in range(6):  # one cohort's ratio varies by about 4%
        X, Y = make_cohort(seed=seed)
        original, duplicated = (
            fda.SplitConformal(fda.CopulaRegression()).fit(X, y) for y in (Y, repeat_as_scans(Y, 3))
        )
        assert duplicated.n_calibration_ == original.n_calibration_ == 30
        widths += [
            float(fda.metrics.band_width(bands.predict_band(X)).mean())
            for bands in (original, duplicated)
        ]
    assert widths[1] > 0.95 * widths[0]
    assert duplicated.p_value(X, repeat_as_scans(Y, 3))["subject"].values.tolist() == list(X.index)


def test_fit_agrees_for_covariates_indexed_by_scan_and_by_subject():
    X, Y = make_cohort()
    scans = repeat_as_scans(Y, 2)
    scan_X = X.loc[scans["subject"].values].set_axis(scans["scan"].values)
    xr.testing.assert_allclose(fit_copula(scan_X, scans).coef_, fit_copula(X, scans).coef_)
    assert fit_copula(scan_X, scans).predict(scan_X).dims == ("scan", "s")


def test_predict_warns_on_extrapolation():
    X, Y = make_cohort()
    with pytest.warns(UserWarning, match="'age' is far outside") as warning_records:
        fit_copula(X, Y).predict(X.assign(age=12 * X["age"]))
    assert warning_records[0].filename == __file__


@pytest.mark.parametrize(
    ("modify_inputs", "message"),
    [
        (lambda X, Y: (X.to_numpy(), Y), "DataFrame"),
        (lambda X, Y: (X, Y.to_numpy()), "DataArray"),
        (lambda X, Y: (X, Y.rename(subject="id")), "Y.rename"),
        (lambda X, Y: (X, Y.rename(s="vertex")), "vertex"),
        (lambda X, Y: (X, Y.where(Y["subject"] != "p0002", np.inf)), "infinite for 'p0002'"),
        (lambda X, Y: (X, Y * np.nan), "observed values"),
        (lambda X, Y: (X, Y.assign_coords(s=np.arange(20) // 2)), "distinct label"),
        (lambda X, Y: (X[:4], Y[:4]), "at least 5 subjects"),
    ],
)
def test_fit_names_the_cause_of_invalid_input(modify_inputs, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fit_copula(*modify_inputs(*make_cohort()))
