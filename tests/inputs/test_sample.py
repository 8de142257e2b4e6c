import numpy as np
import pytest
import xarray as xr
from sklearn.base import clone

import fda_lib as fda
from builders import make_cohort
from fda_lib.inputs import sample
from fda_lib.inputs.layout import Layout
from fda_lib.regression import base


def count_calls(monkeypatch, owner, name):
    calls, function = [], getattr(owner, name)

    def record_call(*arguments):
        calls.append(arguments)
        return function(*arguments)

    monkeypatch.setattr(owner, name, record_call)
    return calls


@pytest.mark.parametrize(
    "call",
    [
        lambda model, X, Y: fda.CrossConformal(model).fit(X, Y),
        lambda model, X, Y: fda.SplitConformal(model).fit(X, Y),
        lambda model, X, Y: fda.ConditionalDistribution(model).fit(X, Y),
        lambda model, X, Y: fda.SparseCopulaRegression().fit(X, Y),
        fda.confidence_band,
    ],
)
def test_inputs_are_aligned_and_flattened_once(monkeypatch, call):
    alignments = count_calls(monkeypatch, sample, "align_covariates")
    flattenings = count_calls(monkeypatch, Layout, "flatten")
    call(fda.CopulaRegression(), *make_cohort())
    assert len(alignments) == len(flattenings) == 1


def test_confidence_band_reuses_fit_to_same_data(monkeypatch):
    X, Y = make_cohort()
    model = fda.CopulaRegression().fit(X, Y)
    fits = count_calls(monkeypatch, base, "estimate_on_grid")
    np.testing.assert_allclose(fda.confidence_band(model, X, Y)["estimate"], model.coef_)
    assert not fits


@pytest.mark.parametrize(
    "change",
    [
        lambda model, X, Y: (model, X, -Y),
        lambda model, X, Y: (model, X, Y.copy(data=Y.values[::-1].copy())),
        lambda model, X, Y: (model, X.assign(age=-X["age"]), Y),
        lambda model, X, Y: (model, X, Y.assign_coords(s=Y["s"] ** 3)),
        lambda model, X, Y: (model.set_params(penalty=0), X, Y),
        lambda model, X, Y: (model.set_params(periodic="s"), X, Y),
    ],
)
def test_confidence_band_refits_to_other_data_or_settings(change):
    X, Y = make_cohort()
    model, X, Y = change(fda.CopulaRegression().fit(X, Y), X, Y)
    expected = fda.confidence_band(clone(model), X, Y)
    xr.testing.assert_allclose(fda.confidence_band(model, X, Y), expected)


def test_integer_region_codes_are_not_smoothed():
    X, Y = make_cohort()
    Y = Y.rename(s="region").assign_coords(region=np.arange(20) + 10)
    expected = fda.CopulaRegression(penalty=0).fit(X, Y).coef_
    xr.testing.assert_allclose(fda.CopulaRegression().fit(X, Y).coef_, expected)
