import numpy as np
import pandas as pd
import pytest
from scipy import stats

import fda_lib as fda
from builders import make_cohort, make_inputs
from fda_lib.design.matrix import Design

CODES = np.arange(120) % 6 + 1


def simulate_confounded_codes(name):
    """Null responses whose code effects are not monotone, and are confounded with group."""
    rng = np.random.default_rng(0)
    effects = np.array([0, 1, -1, 1, -1, 1, -1])[CODES]
    group = np.where(rng.random(120) < 0.5 + 0.3 * effects, "patient", "control")
    return make_inputs(effects[:, None] + rng.normal(size=(120, 40)), group=group, **{name: CODES})


@pytest.mark.parametrize("name", ["site", "SITE_ID", "scanner", "DX_bl", "Diagnosis", "centre"])
def test_codes_in_a_column_named_as_a_site_are_a_factor(name):
    X = pd.DataFrame({name: np.arange(120) % 20})
    design, matrix = Design.fit(None, X, np.arange(120), True, True)
    assert list(design.terms) == [f"{name}[{code}]" for code in range(1, 20)]
    np.testing.assert_array_equal(design.transform(X.astype(str)), matrix)
    np.testing.assert_array_equal(
        Design.fit(f"C({name})", X, np.arange(120), True, True)[1], matrix
    )


@pytest.mark.parametrize(
    ("formula", "values"),
    [
        ("age_at_diagnosis", CODES),
        ("parasite", CODES),
        ("I(site)", CODES),
        ("site", CODES % 2),
        ("center", CODES / 7),
    ],
)
def test_other_numeric_columns_are_not_factors(formula, values):
    X = pd.DataFrame({formula.strip("I()"): values})
    assert list(Design.fit(formula, X, np.arange(120), True, True)[0].terms) == [formula]


@pytest.mark.parametrize("model", [fda.CopulaRegression, fda.LinearRegression])
@pytest.mark.parametrize("name", ["site", "batch"])
def test_confounded_codes_are_adjusted_for_as_a_factor(model, name):
    X, Y = simulate_confounded_codes(name)
    actual, expected = (
        model(formula, panels="s").fit(X, Y).coef_.sel(term="group[patient]")
        for formula in (f"group + {name}", f"group + C({name})")
    )
    np.testing.assert_allclose(actual, expected, atol=1e-6)
    assert abs(actual.mean()) < 0.1


@pytest.mark.parametrize("offset", [0, 20240000])
def test_a_discrete_covariates_coefficient_equals_its_slope(offset):
    X, Y = simulate_confounded_codes("dose")
    X["dose"] += offset
    Y[:] = (2.0 * CODES + (X["group"] == "patient").to_numpy())[:, None]
    model = fda.LinearRegression("dose + group", panels="s").fit(X, Y)
    np.testing.assert_allclose(model.coef_[:, 0], [2, 1], atol=1e-5)
    X_new = X[:1].assign(dose=offset + 2.5, group="control")
    np.testing.assert_allclose(model.predict(X_new), 5, atol=1e-5)


def test_a_linear_model_extrapolates_a_discrete_covariate_along_its_slope():
    X, Y = simulate_confounded_codes("dose")
    model = fda.LinearRegression("dose + group", panels="s").fit(X, Y)
    boundary_prediction, extrapolated_prediction = (
        model.predict(X[:1].assign(dose=dose))[0] for dose in (6, 7)
    )
    np.testing.assert_allclose(
        extrapolated_prediction - boundary_prediction, model.coef_.sel(term="dose")
    )


def test_a_factor_nested_in_a_discrete_covariate_leaves_a_full_rank_design():
    X = pd.DataFrame({"batch": CODES, "vendor": np.where(CODES % 3, "GE", "Siemens")})
    matrix = Design.fit("batch + vendor", X, np.arange(120), True, True)[1]
    assert matrix.shape[1] == np.linalg.matrix_rank(matrix) == 5


@pytest.mark.parametrize("ranked", [False, True])
@pytest.mark.parametrize("value", [3.5, 7])
def test_a_value_in_one_row_is_not_fitted_exactly(ranked, value):
    X = pd.DataFrame({"dose": [value, *CODES[1:]], "male": np.arange(120) < 60})
    matrix = Design.fit("dose + male", X, np.arange(120), ranked, True)[1]
    assert (np.linalg.qr(matrix)[0][0] ** 2).sum() < 0.9


@pytest.mark.parametrize(
    "formula",
    [
        "age + bs(age, df=4)",
        "age + cr(age, df=4)",
        "age + poly(age, 2)",
        "months + bs(age, df=4)",
        "age + bs(age, df=4):group",
        "log(age) + bs(age, df=4)",
        "age + bs(log(age), df=4)",
    ],
)
def test_a_covariate_with_its_own_spline_is_collinear(formula):
    X, Y = make_cohort()
    with pytest.raises(ValueError, match="collinear"):
        fda.CopulaRegression(formula).fit(X.assign(months=12 * X["age"]), Y)


@pytest.mark.parametrize("formula", ["bs(age, df=4)", "cr(age, df=3)", "poly(age, 2)", "age"])
def test_the_extrapolated_rows_of_a_batch_are_named(formula):
    X, Y = make_cohort()
    X["age"] = np.linspace(20, 47, 60)
    model = fda.CopulaRegression(formula).fit(X, Y)
    X.loc[["p0003", "p0010", "p0020"], "age"] = 73, 75, 48
    with pytest.warns(UserWarning, match=r"18 to 48, for 'p0003', 'p0010' \("):
        model.predict(X)


@pytest.mark.filterwarnings("error")
def test_a_long_tail_is_not_reported_as_extrapolation():
    X = pd.DataFrame({"load": stats.lognorm.ppf(np.arange(0.5, 100) / 100, 1)})
    design = Design.fit("load", X, np.arange(100), True, True)[0]
    assert np.isfinite(design.transform(X * 2)).all()
