from decimal import Decimal

import numpy as np
import pandas as pd
import pytest

from builders import make_cohort
from fda_lib.design.matrix import Design

X = make_cohort()[0].assign(
    age=lambda X: X["age"].round(), smoker=np.arange(60) % 3 == 0, site=np.arange(60) // 15
)


def fit_design(formula, X, ranked=False):
    return Design.fit(formula, X, np.arange(len(X)), ranked, ranked)


@pytest.mark.parametrize(
    "formula",
    [
        "I(age > age.median())",
        "I(age - age.mean())",
        "I(age / np.std(age))",
        "I(age / age.std())",
        "I(age.rank())",
        "I(np.cumsum(age))",
        "I(age - age.iloc[5])",
        "I(age == age.max())",
        "I(age / (age @ age))",
        "np.minimum(age, age.quantile(0.97))",
        "I(age.groupby(group).transform('mean'))",
        "bs(age - age.min(), df=4)",
        "C(age > np.percentile(age, 90))",
        "I(age.mean())",
    ],
)
def test_a_batch_statistic_is_rejected(formula):
    with pytest.raises(ValueError, match="depends on the other rows"):
        fit_design(formula, X)


@pytest.mark.parametrize("ranked", [False, True])
@pytest.mark.parametrize(
    "formula",
    [
        *(f"{name}(age)" for name in ("center", "scale", "standardize", "np.tanh")),
        *(f"{name}(age, df=4)" for name in ("bs", "cr", "cs", "cc")),
        "poly(age, 3)",
        "I(center(age) * center(age))",
        "I(`age now` * center(`age now`))",
        "I(age.clip(30, 60))",
        "np.where(group == 'patient', age, 0)",
        "I(group.str.startswith('p'))",
        "bs(np.cbrt(age), df=4)",
    ],
)
def test_a_row_is_encoded_the_same_in_any_batch(formula, ranked):
    covariates = X.assign(
        **{"age now": X["age"], "age": X["age"] / (40 if "tanh" in formula else 1)}
    )
    design, matrix = fit_design(formula, covariates, ranked)
    for rows in ([7], [3, 1, 40], np.flatnonzero(X["age"] > 60)):
        np.testing.assert_allclose(design.transform(covariates.iloc[rows]), matrix[rows], atol=1e-9)


@pytest.mark.parametrize("name", ["center", "scale", "exp", "log", "C", "I", "np", "bs", "state"])
@pytest.mark.parametrize("formula", ["{}", "np.log({}) + group", "scale({})", "bs({}, df=3)"])
def test_a_column_may_have_the_name_of_a_function(name, formula):
    covariates = X.assign(age=X["age"] + 0.5)
    expected = fit_design(formula.format("age"), covariates)[1]
    actual = fit_design(formula.format(name), covariates.rename(columns={"age": name}))[1]
    np.testing.assert_array_equal(actual, expected)


INTEGER_DTYPES = ["int8", "uint8", "int16", "int64", "uint64", "Int8", "UInt8", "Sparse[int]"]
FLOAT_DTYPES = ["float16", "float32", "Float32", "Float64"]


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        *(("age", dtype) for dtype in [*INTEGER_DTYPES, *FLOAT_DTYPES, object, Decimal]),
        *(("site", dtype) for dtype in ["int8", "Int64", "float32", "category", "string", object]),
        *(("group", dtype) for dtype in [object, "string", "category"]),
        *(("smoker", dtype) for dtype in [object, "boolean", "category"]),
    ],
)
def test_a_dtype_evaluates_like_the_default_dtype(name, dtype):
    formula = "I((age - 50)**2) + I(age**12) + I(age**-1) + I(group == 'patient') + smoker + site"
    column = X[name].map(Decimal) if dtype is Decimal else X[name].astype(dtype)
    converted_X = X.assign(**{name: column})
    (design, expected), (_, actual) = fit_design(formula, X), fit_design(formula, converted_X)
    np.testing.assert_array_equal(actual, expected)
    np.testing.assert_array_equal(design.transform(converted_X), expected)


@pytest.mark.parametrize("dtype", ["Int64", "Float64", "boolean", "string", "category", object])
def test_a_missing_value_is_named_in_any_dtype(dtype):
    column = pd.Series([None, *[0, 1] * 29, 1], X.index).astype(dtype)
    with pytest.raises(ValueError, match="'smoker' is missing for 'p0000'"):
        fit_design("smoker", X.assign(smoker=column))


@pytest.mark.parametrize("dtype", [bool, "boolean", "category"])
def test_a_numeric_indicator_is_accepted_in_another_dtype(dtype):
    covariates = X.astype({"smoker": int})
    design, expected = fit_design("smoker", covariates)
    np.testing.assert_array_equal(design.transform(covariates.astype({"smoker": dtype})), expected)


def test_logical_operators_accept_integer_indicators():
    matrix = fit_design("I((age > 50) & smoker)", X.astype({"smoker": "int8"}))[1]
    np.testing.assert_array_equal(matrix[:, 0] > 0, (X["age"] > 50) & X["smoker"])
