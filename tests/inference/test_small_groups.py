import numpy as np
import pytest
from scipy import stats

import fda_lib as fda
from builders import make_inputs, repeat_as_scans


def make_patients(n_patients, n_controls=50, shift=6.0):
    rng, n = np.random.default_rng(0), n_patients + n_controls
    is_patient = np.arange(n) < n_patients
    values = rng.normal(size=(n, 30)) + shift * is_patient[:, None]
    group = np.where(is_patient, "patient", "control")
    return make_inputs(values, group=group, age=rng.normal(size=n))


@pytest.mark.parametrize("estimator", [fda.LinearRegression, fda.CopulaRegression])
@pytest.mark.parametrize("n_scans", [1, 2])
def test_three_patients_with_a_large_shift_are_significant(estimator, n_scans):
    X, Y = make_patients(3)
    test = fda.permutation_test(estimator(), X, repeat_as_scans(Y, n_scans), "group")
    assert test["p_global"] < 0.01
    assert (test["statistic"] > 0).all()
    assert "including in variance" in test.attrs["hypothesis"]


@pytest.mark.parametrize("n_scans", [1, 2])
def test_p_values_match_the_enumerated_permutation_test(n_scans):
    X, Y = make_patients(3, 9, shift=1.0)
    model = fda.LinearRegression("group")
    test = fda.permutation_test(model, X, repeat_as_scans(Y, n_scans), "group", 20000, tfce=False)
    exact_test = stats.permutation_test(
        (Y.values[:3], Y.values[3:]),
        lambda first, second, axis: abs(first.mean(axis) - second.mean(axis)),
        alternative="greater",
    )
    np.testing.assert_allclose(test["p_uncorrected"], exact_test.pvalue, atol=0.015)


@pytest.mark.parametrize(
    ("n_patients", "term", "expected"),
    [(5, "group", "permutation"), (6, "group", "sign flips"), (3, "age", "sign flips")],
)
def test_only_a_tested_group_of_under_six_subjects_is_permuted(n_patients, term, expected):
    X, Y = make_patients(n_patients)
    for covariates in (X, X.assign(group=1.0 * (X["group"] == "control"))):
        test = fda.permutation_test(fda.CopulaRegression(), covariates, Y, term, 9)
        assert test.attrs["resampling"] == expected


@pytest.mark.parametrize("singleton", ["a", "z"])
def test_a_singleton_level_is_rejected_only_if_it_is_tested(singleton):
    X, Y = make_patients(20, shift=1.0)
    X["site"] = [singleton, *np.resize(["x", "y"], len(X) - 1)]
    model = fda.CopulaRegression("site + group")
    with pytest.raises(ValueError, match=r"'p0000' is the only subject.*assess"):
        fda.permutation_test(model, X, Y, "site")
    assert fda.permutation_test(model, X, Y, "group")["p_global"] < 0.01
    contrast = fda.permutation_test(model, X, Y, "site[y] - site[x]", 9)
    assert contrast.attrs["resampling"] == "sign flips"


def test_a_within_subject_term_of_a_small_group_warns():
    X, Y = make_patients(3, shift=0.0)
    scans = repeat_as_scans(Y, 2)
    scans += np.random.default_rng(1).normal(size=scans.shape)
    X = X.loc[scans["subject"]].set_axis(scans.get_index("scan"))
    X["years"] = np.repeat([0.0, 1.0], len(Y))
    with pytest.warns(UserWarning, match="group of 3 subjects"):
        fda.permutation_test(fda.LinearRegression("group * years"), X, scans, "group:years", 9)


@pytest.mark.parametrize("n_scans", [1, 2])
def test_a_level_outside_the_contrast_is_not_permuted_into_it(n_scans):
    rng, group = np.random.default_rng(0), np.repeat(list("abc"), [9, 3, 40])
    values = rng.normal(size=(52, 8)) * np.where(group == "c", 0.1, 1)[:, None]
    X, Y = make_inputs(values, group=group)
    three_level_test, two_level_test = (
        fda.permutation_test(
            fda.LinearRegression(), X[:n], repeat_as_scans(Y[:n], n_scans), "group[b]", 5000
        )
        for n in (52, 12)
    )
    np.testing.assert_allclose(
        three_level_test["p_uncorrected"], two_level_test["p_uncorrected"], atol=0.05
    )


def test_missing_patients_do_not_make_a_skewed_location_significant():
    rng, is_patient = np.random.default_rng(0), np.arange(60) < 5
    values = rng.lognormal(size=(60, 4000))
    values[1:5] = np.nan
    X, Y = make_inputs(values, group=is_patient)
    test = fda.permutation_test(fda.LinearRegression(), X, Y, "group", 199, tfce=False)
    assert (test["p_uncorrected"] <= 0.01).mean() < 0.015


def test_a_small_group_far_from_a_floor_is_not_significant_through_its_variance():
    rng, is_small = np.random.default_rng(0), np.arange(65) < 5
    age = rng.normal(size=65) + 2 * is_small
    values = np.maximum(age[:, None] + rng.normal(size=(65, 3000)), 0.8)
    X, Y = make_inputs(values, age=age, group=np.where(is_small, "patient", "control"))
    test = fda.permutation_test(fda.CopulaRegression(), X, Y, "group", tfce=False)
    assert (test["p_uncorrected"] <= 0.05).mean() < 0.06


def test_a_small_older_group_is_not_significant_through_its_lognormal_variance():
    rng, is_small = np.random.default_rng(0), np.arange(42) < 2
    age = np.r_[1.8, 2.4, stats.norm.ppf(np.arange(1, 41) / 41)]
    X, Y = make_inputs(rng.lognormal(age[:, None], size=(42, 3000)), age=age, group=is_small)
    model = fda.LinearRegression("bs(age, df=4) + group")
    test = fda.permutation_test(model, X, Y, "group", tfce=False)
    assert (test["p_uncorrected"] <= 0.01).mean() < 0.015
