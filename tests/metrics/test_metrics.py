import numpy as np
import pytest
import xarray as xr

import fda_lib as fda
from builders import make_cohort, make_inputs, repeat_as_scans


def test_prediction_error_integrates_over_nonuniform_grid():
    s = np.linspace(0, 1, 400) ** 3
    _, Y = make_inputs(s[None], {"s": s})
    assert float(fda.metrics.prediction_error(Y, 0 * Y)[0]) == pytest.approx(1 / 3, abs=0.005)


def test_prediction_error_aligns_subjects_and_rejects_unmatched():
    _, Y = make_cohort()
    assert not fda.metrics.prediction_error(Y, Y[::-1]).any()
    with pytest.raises(ValueError, match="p0000"):
        fda.metrics.prediction_error(Y, Y[1:])


def test_covered_requires_every_scan_of_a_subject():
    _, Y = make_cohort(4)
    scans = repeat_as_scans(Y, 2)
    scans[5, 3] += 2
    covered = fda.metrics.covered(scans, xr.Dataset({"lower": Y - 1, "upper": Y + 1}))
    assert covered.values.tolist() == [True, False, True, True]


@pytest.mark.parametrize("metric", [fda.metrics.brier_score, fda.metrics.cross_entropy])
def test_scoring_rules_report_invalid_values(metric):
    with pytest.raises(ValueError, match=r"happened must.*got 0\.3"):
        metric(xr.DataArray([1, np.nan, 0.3]), xr.DataArray([0, 0, 1]))
    with pytest.raises(ValueError, match=r"probability must.*from 20 to 80"):
        metric(xr.DataArray([True, False]), xr.DataArray([80, 20]))
