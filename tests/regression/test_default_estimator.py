import numpy as np
import pytest
import xarray as xr
from scipy import stats
from sklearn.base import clone

import fda_lib as fda
from builders import make_cohort, make_inputs, make_thesis_model


@pytest.mark.parametrize(
    "model", [fda.CopulaRegression(), make_thesis_model()], ids=["default", "tau"]
)
@pytest.mark.parametrize("seed", range(3))
def test_coef_is_invariant_to_monotone_transforms_and_permutations(model, seed):
    rng = np.random.default_rng(seed)
    study = fda.simulate.thesis_design(90, 24, "equal", 0.1 * seed, random_state=seed)
    X, Y = study.X, study.Y.round(3).coarsen(s=12).construct(s=("side", "node"))
    Y = Y.drop_vars("s").assign_coords(side=["left", "right"], node=np.arange(12))
    expected = clone(model).fit(X, Y).coef_
    transformed = np.exp(Y * (1 + Y["node"])) - Y["node"]
    shuffled = transformed.isel(subject=rng.permutation(90), node=rng.permutation(12))
    coef = model.fit(np.arcsinh(X).sample(frac=1, random_state=seed), shuffled.T).coef_
    assert coef.dims == ("term", "node", "side")
    xr.testing.assert_allclose(coef.sortby("node").transpose(*expected.dims), expected, atol=1e-8)


def test_coef_is_invariant_to_subject_ids():
    X, Y = make_cohort()
    subject_ids = np.random.default_rng(0).permutation(60)
    relabelled_model = fda.CopulaRegression().fit(
        X.set_axis(subject_ids), Y.assign_coords(subject=subject_ids)
    )
    xr.testing.assert_allclose(relabelled_model.coef_, fda.CopulaRegression().fit(X, Y).coef_)


def simulate_confounding(case, rng, n=2500):
    is_group_b = rng.random(n) < (0.2 if case == "strong factor" else 0.4)
    group, noise = np.where(is_group_b, "b", "a"), 0.7 * rng.normal(size=(n, 15))
    if case == "categories":
        age = rng.normal(size=n) + 1.5 * is_group_b
        return "age + group", "age", make_inputs(is_group_b[:, None] + noise, age=age, group=group)
    if case == "ranked confounder":
        age = np.where(is_group_b, rng.uniform(55, 90, n), rng.uniform(20, 70, n))
        return (
            "age + group",
            "group[b]",
            make_inputs(age[:, None] / 15 + noise, age=age, group=group),
        )
    age = rng.normal(size=n)
    values = (age + 3 * is_group_b)[:, None] + noise
    return "age * group", "age:group[b]", make_inputs(values, age=age, group=group)


@pytest.mark.parametrize("case", ["categories", "ranked confounder", "strong factor"])
@pytest.mark.parametrize("penalty", ["risk", 0])
def test_null_coefficient_is_unbiased_under_confounding(case, penalty):
    rng, means = np.random.default_rng(0), []
    for _ in range(10):
        formula, null_term, (X, Y) = simulate_confounding(case, rng)
        coef = fda.CopulaRegression(formula, penalty=penalty).fit(X, np.exp(Y)).coef_
        means.append(coef.sel(term=null_term).mean())
    assert abs(np.mean(means)) < 0.008


def test_strong_factor_coefficient_is_in_latent_sd():
    formula, _, (X, Y) = simulate_confounding("strong factor", np.random.default_rng(1))
    coef = fda.CopulaRegression(formula).fit(X, Y**3).coef_.mean("s")
    np.testing.assert_allclose(coef, np.array([1, 3, 0]) / float(Y.std()), atol=0.04)


def test_smoothing_reduces_error_of_focal_null_and_smooth_terms():
    errors = np.zeros((2, 3))
    for seed in range(40):
        study = fda.simulate.dti_cohort(random_state=seed)
        x, y = (stats.norm.ppf(stats.rankdata(a, axis=0) / 215) for a in (study.X, study.Y))
        estimates = fda.CopulaRegression().fit(study.X, study.Y).coef_, np.linalg.lstsq(x, y)[0]
        errors += [((fit - study.truth["coef"]) ** 2).mean("node") for fit in estimates]
    assert (errors[0] < errors[1]).all()
    assert errors[0].sum() <= 0.55 * errors[1].sum()


def test_unpenalized_linear_fit_matches_complete_case_least_squares():
    X, Y = make_cohort()
    Y = Y.where(np.random.default_rng(0).random(Y.shape) > 0.2)
    model = fda.LinearRegression("age * group", penalty=0).fit(X, Y)
    is_patient = X["group"] == "patient"
    design = np.column_stack([np.ones(60), X["age"], is_patient, X["age"] * is_patient])
    for j, y in enumerate(Y.to_numpy().T):
        beta = np.linalg.lstsq(design[~np.isnan(y)], y[~np.isnan(y)])[0]
        np.testing.assert_allclose(model.coef_[:, j], beta[1:], atol=1e-6)
        np.testing.assert_allclose(model.predict(X)[:, j], design @ beta, atol=1e-6)


def test_coef_scale_is_unbiased_under_covariate_dependent_missingness():
    rng = np.random.default_rng(0)
    age = rng.normal(size=4000)
    values = 0.6 * age[:, None] + 0.8 * rng.normal(size=(4000, 10))
    values[age > 0.5, 5:] = np.nan
    coef = fda.CopulaRegression(penalty=0).fit(*make_inputs(values, age=age)).coef_
    assert float(coef[0, 5:].mean()) == pytest.approx(0.6, abs=0.06)


def test_panels_are_fitted_independently():
    study = fda.datasets.load_als_tracts()
    Y = study.Y.isel(tract=[2, 19])
    model = fda.CopulaRegression("age + group")
    single_panel = clone(model).fit(study.X, Y.isel(tract=1)).coef_
    xr.testing.assert_allclose(clone(model).fit(study.X, Y).coef_.isel(tract=1), single_panel)
    numeric_panels = model.set_params(panels="tract").fit(study.X, Y.assign_coords(tract=[0, 1]))
    np.testing.assert_allclose(numeric_panels.coef_.isel(tract=1), single_panel)


@pytest.mark.parametrize("kernel", [None, fda.Gaussian()])
def test_coef_at_interpolates_the_fitted_coefficients(kernel):
    study = fda.simulate.dti_cohort(random_state=0)
    model = fda.CopulaRegression(kernel=kernel).fit(study.X, study.Y)
    np.testing.assert_allclose(model.coef_at(study.Y["node"]), model.coef_, atol=1e-6)
    midpoints = np.arange(82) + 0.5
    np.testing.assert_allclose(
        model.coef_at(node=midpoints), model.coef_.interp(node=midpoints), atol=0.02
    )
    assert model.coef_at(node=2.5).dims == ("term",)
    with pytest.raises(ValueError, match="0 to 82"):
        model.coef_at(node=200)


def test_summary_reports_the_peak_and_escapes_html():
    study = fda.simulate.dti_cohort(2000, random_state=0)
    model = fda.CopulaRegression().fit(study.X.rename(columns={"age": "<b>age"}), study.Y)
    assert model.summary().loc["adas", "peak node"] in (61, 62)
    assert "&lt;b&gt;age" in model._repr_mimebundle_()["text/html"]
