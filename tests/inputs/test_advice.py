"""Following the advice of an error message gives the result of the corresponding valid input."""

import re

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import fda_lib as fda
from builders import make_cohort, repeat_as_scans


def fit_coef(X, Y, formula="age + group"):
    return fda.CopulaRegression(formula).fit(X, Y).coef_


def set_first_age(X, value):
    return X.assign(age=pd.Series([value, *X["age"][1:]], X.index))


# For each error: the invalid inputs, a pattern for the code in the message, and valid inputs.
CASES = {
    "missing covariate": (
        lambda X, Y: (set_first_age(X, np.nan), Y),
        r"X, Y = fda.align.*Y\)",
        lambda X, Y: (X[1:], Y[1:]),
    ),
    "missing covariate, with an ID column": (
        lambda X, Y: (set_first_age(X, np.nan)[::-1].reset_index(), Y),
        r"X, Y = fda.align.*Y\)",
        lambda X, Y: (X[1:], Y[1:]),
    ),
    "blank covariate": (
        lambda X, Y: (X.assign(group=[" ", *X["group"][1:]]), Y),
        r"X, Y = fda.align.*Y\)",
        lambda X, Y: (X[1:], Y[1:]),
    ),
    "unmatched subjects": (
        lambda X, Y: (X[:0:-1], repeat_as_scans(Y[:-1], 2)),
        r"X, Y = fda.align\(X, Y\)",
        lambda X, Y: (X[1:-1], repeat_as_scans(Y[1:-1], 2)),
    ),
    "ID column": (
        lambda X, Y: (X[::-1].reset_index(names="record"), Y),
        r"X.set_index\(.*?\)",
        lambda X, Y: (X, Y),
    ),
    "infinite response": (
        lambda X, Y: (X, Y.where(Y < 4, np.inf)),
        r"Y.where.*\)",
        lambda X, Y: (X, Y.where(Y < 4)),
    ),
    "nullable response": (
        lambda X, Y: (X, Y.copy(data=np.where(Y < 4, Y, pd.NA))),
        r"Y.fillna.*\)",
        lambda X, Y: (X, Y.where(Y < 4)),
    ),
    "stacked locations": (
        lambda X, Y: (X, Y.expand_dims(tract=["a"], axis=1).stack(location=["tract", "s"])),
        r"Y.unstack.*\)",
        lambda X, Y: (X, Y.expand_dims(tract=["a"], axis=1)),
    ),
    "missing subject label": (
        lambda X, Y: (X[1:], Y.assign_coords(subject=[None, *X.index[1:]])),
        r"Y.isel.*\)",
        lambda X, Y: (X[1:], Y[1:]),
    ),
}


@pytest.mark.filterwarnings("ignore:Dropped the")
@pytest.mark.parametrize(("make_invalid", "pattern", "make_valid"), CASES.values(), ids=CASES)
def test_code_in_an_error_message_corrects_the_inputs(make_invalid, pattern, make_valid):
    X, Y = make_invalid(*make_cohort())
    with pytest.raises((TypeError, ValueError), match=pattern) as exception_info:
        fit_coef(X, Y)
    code = re.search(pattern, str(exception_info.value))[0]
    namespace = {"X": X, "Y": Y, "fda": fda, "np": np}
    exec(code if code.startswith("X, Y =") else f"{code[0]} = {code}", namespace)
    actual = fit_coef(namespace["X"], namespace["Y"])
    xr.testing.assert_allclose(actual, fit_coef(*make_valid(*make_cohort())))


@pytest.mark.parametrize(
    ("formula", "compute_column"),
    [
        ("age**2", lambda X: X["age"] ** 2),
        ("age^3", lambda X: X["age"] ** 3),
        ("age*age", lambda X: X["age"] ** 2),
        ("age / iq", lambda X: X["age"] / X["iq"]),
        ("(age + iq) / 2", lambda X: (X["age"] + X["iq"]) / 2),
        ("age / (iq + age)", lambda X: X["age"] / (X["iq"] + X["age"])),
        ("`verbal iq`**2", lambda X: X["iq"] ** 2),
        ("age - iq", lambda X: X["age"] - X["iq"]),
    ],
)
def test_formula_in_an_error_message_computes_the_intended_column(formula, compute_column):
    X, Y = make_cohort()
    X["iq"] = X["verbal iq"] = np.random.default_rng(1).normal(100, 15, len(X))
    with pytest.raises(ValueError, match=r"I\(.*\)") as exception_info:
        fda.LinearRegression(formula).fit(X, Y)
    suggested_code = re.search(r"I\(.*\)", str(exception_info.value))[0]
    expected = fda.LinearRegression("x").fit(X.assign(x=compute_column(X)), Y).coef_
    np.testing.assert_allclose(
        fda.LinearRegression(suggested_code).fit(X, Y).coef_, expected, atol=1e-9
    )


def test_advice_for_numeric_text_quotes_the_column_name():
    X, Y = make_cohort()
    X["scanner code 2"] = (np.arange(60) % 10).astype(str)
    with pytest.raises(ValueError, match="should hold numbers") as exception_info:
        fit_coef(X, Y, "`scanner code 2`")
    assert fit_coef(X, Y, re.search(r"C\(.*\)", str(exception_info.value))[0]).sizes["term"] == 9


def test_date_objects_are_rejected_as_times():
    X, Y = make_cohort()
    with pytest.raises(TypeError, match="'visit' must hold numbers or labels, not times"):
        fit_coef(X.assign(visit=pd.date_range("2020", periods=3).date.repeat(20)), Y, "visit")
