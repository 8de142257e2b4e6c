"""Each public entry point gives the float64 result for every ordinary dtype, index and coordinate.

A study is drawn as one conversion per input component. The conversions keep the values and the
sort order of the labels, so the expected result is that of the unconverted study.
"""

from decimal import Decimal
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

import fda_lib as fda

N_SUBJECTS, N_NODES = 30, 10
STRING_DTYPE = np.dtypes.StringDType()
INTEGER_DTYPES = ["int8", "uint8", "int64", "uint64", ">i2"]
FLOAT_DTYPES = ["float64", "float16", "float32", ">f4", ">f8", "longdouble"]


def cast_with_numpy(*dtypes):
    return {str(dtype): lambda values, dtype=dtype: values.astype(dtype) for dtype in dtypes}


def cast_with_pandas(*dtypes):
    return {
        f"pandas {dtype}": lambda values, dtype=dtype: pd.Series(values).astype(dtype).array
        for dtype in dtypes
    }


TEXT_CONVERSIONS = cast_with_numpy(object, str, STRING_DTYPE) | cast_with_pandas(
    "str", "string", "category"
)
RESPONSES = {
    "complete": cast_with_numpy(*FLOAT_DTYPES, *INTEGER_DTYPES) | {"fortran": np.asfortranarray},
    "binary": cast_with_numpy("float64", bool, "uint8"),
    "missing": cast_with_numpy(*FLOAT_DTYPES) | {"masked": np.ma.masked_invalid},
}
SUBJECT_LABELS = (
    cast_with_numpy(str, "int64", "uint8", "float64", "S3")
    | cast_with_pandas("Int64", "category")
    | {
        f"text {name}": lambda ids, cast=cast: cast(ids.astype(str))
        for name, cast in TEXT_CONVERSIONS.items()
    }
    | {
        "mixed": lambda ids: np.array([str(k) if k % 2 else int(k) for k in ids], object),
        "bids": lambda ids: np.array([f"sub-{k}" for k in ids]),
    }
)
CONVERSIONS = {
    "age": cast_with_numpy(*FLOAT_DTYPES, *INTEGER_DTYPES, object)
    | cast_with_pandas("Int8", "Float32", "Sparse[float]")
    | {"decimal": lambda values: np.array([Decimal(value) for value in values])},
    "group": TEXT_CONVERSIONS,
    "flag": cast_with_numpy("float64", "int8", "uint8", object) | cast_with_pandas("Int64"),
    "smoker": cast_with_numpy(bool, object) | cast_with_pandas("boolean", "category"),
    "x_labels": SUBJECT_LABELS,
    "y_labels": SUBJECT_LABELS,
    "tract": TEXT_CONVERSIONS
    | cast_with_numpy("S1")
    | {
        "bool": lambda _: [False, True],
    },
    "node": cast_with_numpy("float64", "float32", ">f8", *INTEGER_DTYPES, object)
    | cast_with_pandas("Int64", "Float64")
    | {
        "timedelta": lambda nodes: pd.to_timedelta(nodes, "min"),
        "datetime": lambda nodes: pd.to_datetime(nodes, unit="D"),
        "time zone": lambda nodes: pd.to_datetime(nodes, unit="h", utc=True).tz_convert("CET"),
        "period": lambda nodes: pd.to_datetime(nodes, unit="D").to_period("D"),
        "date": lambda nodes: pd.to_datetime(nodes, unit="D").date,
        "interval": lambda nodes: pd.IntervalIndex.from_arrays(nodes, nodes + 13),
        "mixed": lambda nodes: np.array([0.0, *nodes[1:].tolist()], object),
    },
}
BASELINE_DTYPES = {
    component: next(iter(conversions)) for component, conversions in CONVERSIONS.items()
}


def make_study(response_kind, response_dtype, rows, choices):
    def convert_input(component, values):
        return CONVERSIONS[component][choices[component]](values)

    rng, n = np.random.default_rng(0), N_SUBJECTS
    ids, age = np.arange(101, 101 + n), rng.permutation(np.arange(20.0, 20 + 2 * n, 2))
    values = np.round(age[:, None, None] / 2 + rng.uniform(1, 80, (n, 2, N_NODES)))
    if response_kind == "binary":
        values = (values > 60) * 1.0
    elif response_kind == "missing":
        values[rng.random(values.shape) < 0.05] = np.nan
    X = pd.DataFrame(
        {
            "age": convert_input("age", age),
            "group": convert_input("group", np.array(["a", "b", "c"])[np.arange(n) % 3]),
            "flag": convert_input("flag", np.arange(n) % 2),
            "smoker": convert_input("smoker", np.arange(n) % 5 < 2),
        }
    )
    Y = xr.DataArray(RESPONSES[response_kind][response_dtype](values), dims=(rows, "tract", "node"))
    Y = Y.assign_coords(tract=convert_input("tract", np.array(["L", "R"])))
    Y = Y.assign_coords(node=convert_input("node", np.arange(N_NODES) * 13)).rename("fa")
    x_labels, y_labels = convert_input("x_labels", ids), convert_input("y_labels", ids)
    if rows == "scan":
        Y = Y.assign_coords(scan=[f"s{k}" for k in ids], subject=("scan", y_labels))
        return X.set_axis(pd.Index(x_labels, name="subject")), Y
    return X.set_axis(pd.Index(x_labels)), Y.assign_coords(subject=y_labels)


def make_regression_runner(model):
    def run_pipeline(X, Y):
        model.fit(X, Y)
        model._repr_mimebundle_()
        nodes = Y["node"][2:4]
        return [model.coef_, model.predict_mean(X), model.residuals(X, Y), model.coef_at(nodes)]

    return run_pipeline


def run_function_on_function(X, Y):
    return [fda.FunctionOnFunction().fit(X, Y).predict(X)]


def run_split_conformal(X, Y):
    bands = fda.SplitConformal(fda.CopulaRegression("age"), 0.7, groups="flag").fit(X, Y)
    band = bands.recalibrate(X, Y).predict_band(X, at=Y["node"][:3])
    return [band["upper"], bands.assess(X, Y, regions="tract")["deviation"], bands.p_value(X, Y)]


def run_cross_conformal(X, Y):
    bands = fda.CrossConformal(fda.LinearRegression("age"), 0.7, "sd", n_folds=2).fit(X, Y)
    return [bands.predict_band(X)["lower"], bands.p_value(X, Y)]


def run_inference(X, Y):
    model = fda.CopulaRegression()
    return [
        fda.permutation_test(model, X, Y, "group", 19)["statistic"],
        fda.confidence_band(model, X, Y, simultaneous=False)["upper"],
        fda.effect(model, X, Y, {"age": (30, 60)}, simultaneous=False)["lower"],
    ]


def run_model_checks(X, Y):
    return [
        fda.check_copula(fda.CopulaRegression("age"), X, Y, 9),
        fda.compare_copulas(X, Y, "age", n_locations=1),
    ]


def run_conditional_distribution(X, Y):
    distribution = fda.ConditionalDistribution(fda.LinearRegression()).fit(X, Y)
    event = fda.events.ExcursionSet(Y[0].astype(float).fillna(0) + 0.25, 0.15)
    return [distribution.probability(X, event), distribution.quantile(X, 0.3), event(Y)]


def run_metrics(X, Y):
    model = fda.LinearRegression("age").fit(X, Y)
    band = xr.Dataset({"lower": model.predict_quantile(X, 0.01), "upper": model.predict(X) + 60})
    return [
        fda.metrics.covered(Y, band),
        fda.metrics.band_width(band),
        fda.metrics.coverage(Y, band),
        fda.metrics.coverage(Y, band, X["group"]),
        fda.metrics.prediction_error(Y, band["lower"]),
        fda.metrics.region_means(Y, "tract"),
    ]


def run_audit_and_align(X, Y):
    report = fda.audit(X, Y)
    repr(report)
    X, Y = fda.align(X[::-1], Y)
    return [report.missing_by_location, report.missing_by_group, X["age"]]


def run_save_and_load(X, Y):
    with TemporaryDirectory() as directory:
        fda.save(fda.CopulaRegression().fit(X, Y), Path(directory, "model.nc"))
        return [fda.load(Path(directory, "model.nc")).residuals(X, Y)]


def run_write_table(X, Y):
    residuals = fda.LinearRegression("age").fit(X, Y).residuals(X, Y)[:2]
    with TemporaryDirectory() as directory:
        fda.io.write_table(residuals, Path(directory, "z.csv"))
        fda.io.write_table(residuals, Path(directory, "z.xlsx"))
        return [
            pd.read_csv(Path(directory, "z.csv"))["residual"],
            pd.read_excel(Path(directory, "z.xlsx"))["residual"],
        ]


def run_plots(X, Y):
    Y, ax = Y.isel(tract=0), plt.Figure().subplots()
    model = fda.LinearRegression("age").fit(X, Y)
    fda.plot.curves(Y, X["age"], ax)
    colours = ax.collections[0].get_array()
    ax.clear()
    fda.plot.coefficients(model.coef_.sel(term="age"), ax)
    return [colours, ax.lines[-1].get_ydata()]


ENTRY_POINTS = {
    "copula": make_regression_runner(fda.CopulaRegression("age * smoker + flag + group")),
    "linear": make_regression_runner(fda.LinearRegression("age + I(age**2) + flag + group")),
    "kendall": make_regression_runner(fda.CopulaRegression("age", correlation="kendall")),
    "sparse": make_regression_runner(fda.SparseCopulaRegression("age", n_folds=2)),
    "function_on_function": run_function_on_function,
    "split_conformal": run_split_conformal,
    "cross_conformal": run_cross_conformal,
    "inference": run_inference,
    "model_checks": run_model_checks,
    "conditional_distribution": run_conditional_distribution,
    "metrics": run_metrics,
    "audit_and_align": run_audit_and_align,
    "save_and_load": run_save_and_load,
    "write_table": run_write_table,
    "plots": run_plots,
}
EXPECTED_ERRORS = {
    ("plots", "period"): "'node', which holds periods",
    ("plots", "interval"): "'node', which holds intervals",
}


@cache
def compute_expected(entry_point, response_kind):
    return ENTRY_POINTS[entry_point](
        *make_study(response_kind, "float64", "subject", BASELINE_DTYPES)
    )


def check_entry_point(entry_point, response, rows, choices):
    X, Y = make_study(*response, rows, choices)
    if message := EXPECTED_ERRORS.get((entry_point, choices["node"])):
        with pytest.raises(ValueError, match=message):
            ENTRY_POINTS[entry_point](X, Y)
        return
    actual = ENTRY_POINTS[entry_point](X, Y)
    for pair in zip(actual, compute_expected(entry_point, response[0]), strict=True):
        np.testing.assert_allclose(*(np.asarray(a, float) for a in pair), rtol=1e-4, atol=1e-4)


@pytest.mark.filterwarnings("ignore:.*training range", "ignore:.*ndarray that drops timezone")
@pytest.mark.parametrize("entry_point", ENTRY_POINTS)
@settings(max_examples=6, derandomize=True, database=None, deadline=None, phases=[Phase.generate])
@given(
    response=st.sampled_from([(kind, dtype) for kind in RESPONSES for dtype in RESPONSES[kind]]),
    rows=st.sampled_from(["subject", "scan"]),
    choices=st.fixed_dictionaries(
        {component: st.sampled_from(list(names)) for component, names in CONVERSIONS.items()}
    ),
)
def test_entry_point_result_is_independent_of_dtypes(entry_point, response, rows, choices):
    check_entry_point(entry_point, response, rows, choices)


@pytest.mark.parametrize("entry_point", ENTRY_POINTS)
def test_entry_point_names_a_multiindex_of_locations(entry_point):
    X, Y = make_study("complete", "float64", "subject", BASELINE_DTYPES)
    stacked = (
        Y.expand_dims(side=["a"], axis=1).rename(tract="bundle").stack(tract=["side", "bundle"])
    )
    if entry_point == "plots":
        stacked = Y.rename(node="point").expand_dims(side=["a"]).stack(node=["side", "point"])
    with pytest.raises(ValueError, match=r"has a MultiIndex of 'side'.*Y.unstack"):
        ENTRY_POINTS[entry_point](X, stacked)


@pytest.mark.parametrize("entry_point", ENTRY_POINTS)
def test_entry_point_names_an_object_response_and_its_conversion(entry_point):
    X, Y = make_study("missing", "float64", "subject", BASELINE_DTYPES)
    nullable = Y.copy(data=np.where(Y.notnull(), Y, pd.NA))  # as Float64 columns give
    with pytest.raises(TypeError, match=r"dtype is object.*Y.fillna\(np.nan\).astype\(float\)"):
        ENTRY_POINTS[entry_point](X, nullable)
    xr.testing.assert_equal(nullable.fillna(np.nan).astype(float), Y)


@pytest.mark.filterwarnings("ignore:.*ndarray that drops timezone")
@pytest.mark.parametrize("conversion", CONVERSIONS["node"])
def test_lagged_shifts_by_one_step_or_names_the_time_dtype(conversion):
    times = CONVERSIONS["node"][conversion](np.arange(N_NODES) * 13)
    values = np.random.default_rng(0).normal(size=(N_NODES, 3))
    Y = xr.DataArray(values, dims=("time", "s")).assign_coords(time=times)
    if Y.get_index("time").dtype.kind == "O":
        with pytest.raises(ValueError, match="'time' dimension of datetimes or numbers"):
            fda.lagged(Y)
    else:
        X, Y = fda.lagged(Y)
        np.testing.assert_array_equal(X["lag1"], values[:-1])
        assert (
            fda.FunctionOnFunction().fit(X, Y).predict(X).indexes["time"].equals(Y.indexes["time"])
        )


@pytest.mark.parametrize("conversion", SUBJECT_LABELS)
def test_irregular_fit_is_independent_of_the_dtype_of_subject_labels(conversion):
    study = fda.simulate.sobolev_design(N_SUBJECTS, 3, design="random", random_state=0)
    ids = np.arange(101, 101 + N_SUBJECTS)
    Y = study.Y.assign_coords(subject=("observation", SUBJECT_LABELS[conversion](ids.repeat(3))))
    actual = fda.LinearRegression(penalty=0.1).fit(study.X.set_axis(ids), Y).coef_
    xr.testing.assert_allclose(
        actual, fda.LinearRegression(penalty=0.1).fit(study.X, study.Y).coef_
    )
