import numpy as np
import pytest
import xarray as xr
from scipy import stats

import fda_lib as fda
from builders import make_cohort

pytestmark = pytest.mark.filterwarnings("ignore:Dropped .* subjects with only one")


def test_slopes_match_linregress_in_any_order():
    study, rng = fda.simulate.longitudinal_cohort(25, random_state=0), np.random.default_rng(0)
    X, Y = study.X, study.Y[:, :4].where(rng.random((len(study.X), 4)) > 0.2)
    with pytest.warns(UserWarning, match="only one value of 'years'"):
        X_change, change = fda.compute_change(X[::-1], Y[rng.permutation(len(X))].T, "years")
    repeat_scans = X[X.groupby("subject")["years"].transform("size") > 1]
    assert set(X_change.index) == set(repeat_scans["subject"])
    assert X_change.index.tolist() == change["subject"].values.tolist()
    for subject, visits in repeat_scans.groupby("subject"):
        assert X_change.loc[subject, ["session", "follow_up"]].tolist() == [
            "bl",
            visits["years"].max(),
        ]
        for y, actual in zip(
            Y.sel(scan=visits.index).values.T, change.sel(subject=subject), strict=True
        ):
            x, y = visits["years"][~np.isnan(y)], y[~np.isnan(y)]
            np.testing.assert_allclose(
                actual, stats.linregress(x, y).slope if len(y) > 1 else np.nan
            )


def test_dask_result_is_lazy_and_keeps_mesh_coordinates():
    study = fda.simulate.longitudinal_cohort(12, "hippocampus", random_state=0)
    _, expected = fda.compute_change(study.X, study.Y, "years")
    _, actual = fda.compute_change(study.X, study.Y.chunk(scan=7, vertex=300), "years")
    assert actual.chunks
    xr.testing.assert_allclose(actual.compute(), expected)
    assert expected["subfield"].equals(study.Y["subfield"])
    assert expected.attrs["units"] == "mm per unit of years"


def test_band_of_changes_flags_fast_decline():
    study = fda.simulate.longitudinal_cohort(500, random_state=0)
    X, change = fda.compute_change(study.X, study.Y, "years")
    is_control = ((X["group"] == "CN") & (X["follow_up"] > 1.5)).values
    bands = fda.SplitConformal(fda.CopulaRegression("age"), side="lower")
    bands.fit(X[is_control][1:], change[is_control][1:])
    expected_change = change[is_control][:1] * 0 + study.truth["rate"].sel(group="CN", drop=True)
    p_values = [
        bands.p_value(X[is_control][:1], expected_change - excess_decline).item()
        for excess_decline in (0, 0.05)
    ]
    assert p_values[1] < 0.1 < p_values[0]


def test_data_without_times_raises():
    study = fda.simulate.longitudinal_cohort(12, random_state=0)
    with pytest.raises(ValueError, match="'age' must be finite, and differ"):
        fda.compute_change(study.X, study.Y, "age")
    with pytest.raises(ValueError, match="'session' should hold numbers"):
        fda.compute_change(study.X, study.Y, "session")
    with pytest.raises(ValueError, match="'scan' dimension"):
        fda.compute_change(*make_cohort(), "age")
