import numpy as np
import pandas as pd
import pytest
import xarray as xr
from scipy import stats
from sklearn.metrics import explained_variance_score

import fda_lib as fda
from builders import make_cohort, repeat_as_scans
from fda_lib.metrics import evaluate_normative_model

MODEL = fda.LinearRegression().fit(*make_cohort(m=4))
X, Y = make_cohort(100, 4, seed=1)


def test_metrics_match_their_definitions():
    mean, sd = MODEL.predict(X).to_numpy(), MODEL.latent_model_.residual_sd
    y, centiles = Y.to_numpy(), np.array([0.05, 0.25, 0.5, 0.75, 0.95])
    z = (y - mean) / sd
    losses = stats.norm.logpdf(y, y.mean(0), y.std(0)) - stats.norm.logpdf(y, mean, sd)
    fractions = (stats.norm.cdf(z)[..., None] < centiles).mean(axis=0)
    expected = {
        "count": 100,
        "explained_variance": explained_variance_score(y, mean, multioutput="raw_values"),
        "msll": losses.mean(axis=0),
        "z_mean": z.mean(axis=0),
        "z_sd": z.std(axis=0),
        "z_skewness": stats.skew(z),
        "z_kurtosis": stats.kurtosis(z),
        "fraction_outside": (abs(z) > 1.96).mean(axis=0),
        "centile_error": abs(fractions - centiles).mean(axis=1),
    }
    metrics = evaluate_normative_model(MODEL, X[::-1], Y[:, ::-1].T)
    assert list(metrics) == list(expected)
    for name, values in expected.items():
        np.testing.assert_allclose(metrics[name].sortby("s"), values, err_msg=name)


@pytest.mark.parametrize("by", ["group", X["group"][::-1]], ids=["column", "series"])
def test_groups_are_evaluated_separately(by):
    metrics = evaluate_normative_model(MODEL, X, repeat_as_scans(Y, 2), by)
    patients = evaluate_normative_model(MODEL, X[1::2], Y[1::2])
    assert metrics["z_sd"].dims == ("group", "s")
    xr.testing.assert_allclose(metrics["z_sd"].sel(group="patient", drop=True), patients["z_sd"])


def test_missing_values_and_irregular_designs_are_counted():
    responses = Y.where(Y < 2)
    observations = responses.stack(observation=("subject", "s")).reset_index("observation")
    by = pd.cut(X["age"], [0, 50, 100])
    gridded, irregular = (
        evaluate_normative_model(MODEL, X, y, by) for y in (responses, observations)
    )
    assert gridded["count"].sum() == responses.count() < Y.size
    xr.testing.assert_equal(gridded["count"].sum("s"), irregular["count"])
