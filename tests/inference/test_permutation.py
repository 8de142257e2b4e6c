import numpy as np
import pytest
import xarray as xr
from scipy import stats

import fda_lib as fda
from builders import make_cohort, make_inputs, repeat_as_scans


def simulate_three_groups(n=90, seed=0):
    rng = np.random.default_rng(seed)
    group, age = np.array(["CN", "MCI", "AD"])[np.arange(n) % 3], rng.normal(size=n)
    values = rng.normal(size=(n, 12)) + age[:, None] / 2
    values[group == "AD", :3] += 1.5
    return make_inputs(values, age=age, group=group, site=np.where(np.arange(n) % 2, "x", "y"))


def test_statistic_equals_the_scaled_partial_correlation():
    X, Y = make_cohort()
    z = fda.permutation_test(fda.LinearRegression(), X, Y, "group", 10)["statistic"]
    nuisance = np.column_stack([np.ones(len(X)), X["age"]])
    residual_projection = np.eye(len(X)) - nuisance @ np.linalg.pinv(nuisance)
    r = stats.pearsonr(
        (residual_projection @ (X["group"] == "patient"))[:, None], residual_projection @ Y.values
    ).statistic
    np.testing.assert_allclose(z, r * np.sqrt(len(X) - 2), rtol=1e-6)


@pytest.mark.parametrize("within", [None, "site"])
def test_p_values_match_the_f_test_on_gaussian_data(within):
    X, Y = simulate_three_groups(300)
    test = fda.permutation_test(fda.LinearRegression("group"), X, Y, "group", 4000, within=within)
    exact_p_values = stats.f_oneway(
        *(Y.values[X["group"] == g] for g in ("CN", "MCI", "AD"))
    ).pvalue
    np.testing.assert_allclose(test["p_uncorrected"], exact_p_values, atol=0.05)
    np.testing.assert_allclose(
        test["p_fdr"], stats.false_discovery_control(exact_p_values), atol=0.05
    )
    assert (test["p_corrected"] >= test["p_uncorrected"]).all()


def test_contrast_equals_the_term_under_another_reference():
    X, Y = simulate_three_groups()
    cn_reference, mci_reference = (
        fda.CopulaRegression(f"age + C(group, reference='{r}')") for r in ("CN", "MCI")
    )
    contrast = fda.permutation_test(cn_reference, X, Y, "group[AD] - group[MCI]")
    xr.testing.assert_allclose(
        contrast, fda.permutation_test(mci_reference, X, Y, "group[AD]"), atol=1e-5
    )
    assert (contrast["p_corrected"] < 0.05).values.tolist() == [True] * 3 + [False] * 9
    named_contrast = (
        cn_reference.set_params(penalty=0)
        .fit(X, Y)
        .contrast({"AD vs MCI": "group[AD] - group[MCI]"})
    )
    expected = mci_reference.set_params(penalty=0).fit(X, Y).coef_.sel(term="group[AD]")
    np.testing.assert_allclose(named_contrast.sel(term="AD vs MCI"), expected, atol=1e-6)


@pytest.mark.parametrize(
    ("formula", "term", "expected_terms"),
    [
        ("age + group", "group", "group[CN], group[MCI]"),
        ("age * group", "group:age", "age:group[CN], age:group[MCI]"),
        ("bs(age, df=3)", "age", ", ".join(f"bs(age, df=3)[{k}]" for k in (1, 2, 3))),
        ("group", "group[CN] - group[AD]", "group[CN] - group[AD]"),
    ],
)
def test_term_name_selects_all_its_columns(formula, term, expected_terms):
    test = fda.permutation_test(fda.CopulaRegression(formula), *simulate_three_groups(), term, 10)
    assert test.attrs["terms"] == expected_terms


@pytest.mark.parametrize("term", ["sex", "group[XX] - group[CN]", "age * age", "age + 1", ""])
def test_unknown_term_error_lists_the_known_terms(term):
    with pytest.raises(ValueError, match=r"terms are 'age', 'group\[CN\]'"):
        fda.permutation_test(fda.CopulaRegression("age + group"), *simulate_three_groups(), term)


@pytest.mark.parametrize("within", [None, "site"])
def test_permutation_test_is_invariant_to_transforms_and_row_order(within):
    X, Y = simulate_three_groups()
    model = fda.CopulaRegression("age + group")
    original_test = fda.permutation_test(model, X, Y, "group", 200, within=within)
    X, Y = X.assign(age=np.exp(X["age"])), np.exp(Y[::-1].T)
    transformed_test = fda.permutation_test(model, X, Y, "group", 200, within=within)
    xr.testing.assert_allclose(original_test, transformed_test, atol=1e-5)


def test_permutation_test_treats_constant_and_unobserved_locations_as_masked():
    X, Y = simulate_three_groups()
    model, degenerate_Y = fda.CopulaRegression("age + group"), Y.copy()
    degenerate_Y[:, 10], degenerate_Y[:, 11] = 1.0, np.nan
    test = fda.permutation_test(model, X, degenerate_Y, "group")
    assert test["p_corrected"][10:].isnull().all()
    masked_test = fda.permutation_test(model, X, Y[:, :10], "group")
    xr.testing.assert_allclose(test.isel(s=slice(10)), masked_test, atol=1e-5)


def test_p_values_are_invariant_to_duplicate_scans():
    X, Y = simulate_three_groups()
    model = fda.LinearRegression("age + group")
    original_test, duplicated_test = (
        fda.permutation_test(model, X, y, "group") for y in (Y, repeat_as_scans(Y, 3))
    )
    np.testing.assert_allclose(
        original_test["p_uncorrected"], duplicated_test["p_uncorrected"], atol=0.01
    )


def test_stratified_permutation_removes_site_confounding():
    rng = np.random.default_rng(0)
    site = np.arange(200) % 2
    is_patient = rng.random(200) < 0.2 + 0.6 * site
    X, Y = make_inputs(rng.normal(size=(200, 5)) + site[:, None], group=is_patient, site=site)
    model = fda.CopulaRegression("group")
    assert fda.permutation_test(model, X, Y, "group")["p_global"] < 0.01
    assert fda.permutation_test(model, X, Y, "group", within="site")["p_global"] > 0.05
    with pytest.raises(ValueError, match="must vary within"):
        fda.permutation_test(model, X, Y, "group", within="group")


def test_interaction_test_controls_type_i_error_under_a_strong_site_effect():
    rng, rejection_count = np.random.default_rng(0), 0
    for _ in range(60):
        age, site = rng.normal(size=600), np.arange(600) < 120
        X, Y = make_inputs(
            (age + 3 * site)[:, None] + 0.7 * rng.normal(size=(600, 4)), age=age, site=site
        )
        test = fda.permutation_test(fda.CopulaRegression("age * site"), X, Y, "age:site", 199)
        rejection_count += bool(test["p_global"] <= 0.05)
    assert rejection_count <= stats.binom.ppf(0.99, 60, 0.05)


@pytest.mark.parametrize("within", [None, "site"])
def test_p_values_count_the_observed_statistic_as_a_resample(within):
    """Phipson and Smyth (2010): p = (b + 1) / (B + 1), so the minimum is 1 / (B + 1), not 0."""
    X, Y = simulate_three_groups()
    Y[:, 0] += 5 * X["age"].to_numpy()
    test = fda.permutation_test(fda.CopulaRegression(), X, Y, "age", 19, within=within)
    assert float(test["p_global"]) == pytest.approx(1 / 20)
    for name in ("p_corrected", "p_uncorrected"):
        assert float(test[name].min()) == pytest.approx(1 / 20)
        np.testing.assert_allclose(20 * test[name], np.round(20 * test[name]), atol=1e-6)


def test_tfce_adds_outputs_and_changes_no_other_map():
    X, Y = simulate_three_groups()
    tfce_test, max_t_test = (
        fda.permutation_test(fda.CopulaRegression(), X, Y, "group", 200, tfce=tfce)
        for tfce in (True, False)
    )
    assert set(tfce_test) - set(max_t_test) == {"tfce", "p_tfce"}
    map_names = list(set(max_t_test) - {"p_global"})
    xr.testing.assert_allclose(tfce_test[map_names], max_t_test[map_names])
    assert max_t_test["p_global"] == max_t_test["p_corrected"].min()


def test_regions_use_max_t_alone():
    X, Y = simulate_three_groups()
    test = fda.permutation_test(
        fda.CopulaRegression(), X, Y.assign_coords(s=list("abcdefghijkl")), "site", 200
    )
    assert "p_tfce" not in test
    assert test["p_global"] == test["p_corrected"].min()


def test_global_p_value_detects_a_diffuse_effect_that_max_t_misses():
    rng, is_patient = np.random.default_rng(0), np.arange(60) < 30
    noise = rng.normal(size=(2, 30, 200))
    values = (
        np.vstack(noise - noise.mean(axis=1, keepdims=True)) + 0.5 * is_patient[:, None]
    )  # z ≈ 2
    test = fda.permutation_test(
        fda.CopulaRegression(), *make_inputs(values, group=is_patient), "group"
    )
    assert test["p_corrected"].min() > 0.05
    assert test["p_tfce"].min() <= test["p_global"] <= 2 * test["p_tfce"].min() < 0.05


def test_fdr_detects_a_focal_effect_among_more_locations_than_resamples():
    rng, is_patient = np.random.default_rng(0), np.arange(60) < 30
    values = rng.normal(size=(60, 3000))
    values[is_patient, :20] += 2
    X, Y = make_inputs(values, group=is_patient)
    test = fda.permutation_test(fda.CopulaRegression(), X, Y, "group", 200, tfce=False)
    assert (test["p_fdr"][:20] <= 0.05).all()
    assert (test["p_fdr"][20:] <= 0.05).sum() <= 4
