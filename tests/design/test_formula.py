import re

import numpy as np
import pytest
import xarray as xr
from formulaic import model_matrix

import fda_lib as fda
from builders import make_cohort


@pytest.mark.parametrize(
    ("formula", "terms"),
    [
        ("Y ~ age * group", ["age", "group[patient]", "age:group[patient]"]),
        ("group + group:age", ["group[patient]", "group[control]:age", "group[patient]:age"]),
        ("C(group, reference='patient')", ["group[control]"]),
        ("C(group, contr.treatment('patient'))", ["group[control]"]),
        ("C(group, levels=['patient', 'control'])", ["group[control]"]),
        ("I(age > 50)", ["I(age > 50)[True]"]),
        ("`head size` + log(`head size` + age)", ["head size", "log(`head size` + age)"]),
        ("C(site)", ["site[1]", "site[2]"]),
        ("1", []),
    ],
)
def test_term_names(formula, terms):
    X, Y = make_cohort()
    X = X.assign(**{"head size": np.cos(np.arange(60)) * 30 + 50, "site": np.arange(60) % 3})
    model = fda.CopulaRegression(formula).fit(X, Y)
    assert model.coef_["term"].values.tolist() == terms
    assert model.predict(X[:2]).notnull().all()


@pytest.mark.parametrize("formula", ["age * group", "poly(age, 2) + group", "age:group"])
def test_predictions_match_least_squares_on_the_formulaic_matrix(formula):
    X, Y = make_cohort()
    matrix = model_matrix(formula, X).to_numpy()
    expected = matrix @ np.linalg.lstsq(matrix, Y.values)[0]
    predicted = fda.LinearRegression(formula, penalty=0).fit(X, Y).predict(X)
    np.testing.assert_allclose(predicted, expected, atol=1e-6)


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("age +* group", "Expected a formula"),
        ("height", "'height', but has 'age', 'group'"),
        ("bs(height, df=3)", "'height', but has 'age', 'group'"),
        ("C(group, reference='AD')", "one of the levels 'control', 'patient'"),
        ("age + I(age**2)", "bs"),
    ],
)
def test_invalid_formulas_raise(formula, message):
    with pytest.raises(ValueError, match=message):
        fda.CopulaRegression(formula).fit(*make_cohort())


@pytest.mark.parametrize(
    "formula", ["age + age^2", "age + age**2", "group + age*age", "age + age:age", "Y ~ age**2"]
)
def test_a_power_outside_i_is_rejected(formula):
    with pytest.raises(ValueError, match=r"bs\(age, df=4\).*I\(age\*\*2\)"):
        fda.LinearRegression(formula).fit(*make_cohort())


@pytest.mark.parametrize(
    ("formula", "advice"),
    [
        ("age - onset", "I(age - onset)"),
        ("group + age - 50", "I(age - 50)"),
        ("age / onset", "I(age / onset)"),
        ("age / 10", "I(age / 10)"),
        ("2 * age", "I("),
        ("age:2", "I(age * 2)"),
        ("I(onset^2)", "I(onset**2)"),
        ("I((age > 40) + (age > 60))", "multiply each operand by 1"),
        ("0 + age", "has an intercept"),
        ("age - 1", "has an intercept"),
        ("age + (1 | group)", "add C(group)"),
    ],
)
def test_operators_that_are_not_arithmetic_are_rejected(formula, advice):
    X, Y = make_cohort()
    with pytest.raises(ValueError, match=re.escape(advice)):
        fda.LinearRegression(formula).fit(X.assign(onset=np.arange(60)), Y)


@pytest.mark.parametrize(
    ("formula", "equivalent"),
    [
        ("(age + group)**2", "age * group"),
        ("group / age", "group + group:age"),
        ("age * group - group:age", "age + group"),
        ("1 + age", "age"),
    ],
)
def test_term_operators_match_their_expanded_formulas(formula, equivalent):
    X, Y = make_cohort()
    actual, expected = (fda.LinearRegression(f).fit(X, Y).coef_ for f in (formula, equivalent))
    xr.testing.assert_identical(actual, expected)
