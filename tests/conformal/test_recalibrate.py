import numpy as np
import pytest
from scipy import stats

import fda_lib as fda
from builders import make_inputs

SITE_OFFSET = 3 * np.cos(np.linspace(0, 2 * np.pi, 12, endpoint=False))  # its mean is 0


def simulate_site(n, offset, seed):
    return make_inputs(np.random.default_rng(seed).normal(size=(n, 12)) + offset)


@pytest.fixture(scope="module")
def bands():
    return fda.SplitConformal(fda.LinearRegression(), score="sup").fit(*simulate_site(400, 0, 0))


def test_recalibrate_fits_offset_and_threshold_on_disjoint_controls(bands):
    """With 9 calibration subjects at level 0.9, an outlier among them sets the threshold."""
    X, Y = simulate_site(18, SITE_OFFSET, 1)
    recalibrated = bands.recalibrate(X, Y)
    expected_center = recalibrated.predict_band(X[:1])["center"]
    calibration_count = 0
    for subject in X.index:
        perturbed = bands.recalibrate(X, Y.where(Y["subject"] != subject, Y + 100))
        if np.allclose(perturbed.predict_band(X[:1])["center"], expected_center):
            calibration_count += 1
            assert perturbed.threshold_ > 10 * recalibrated.threshold_
    assert calibration_count == recalibrated.n_calibration_ == 9


def test_recalibrate_estimates_an_offset_at_each_location(bands):
    X, Y = simulate_site(400, SITE_OFFSET, 1)
    recalibrated = bands.recalibrate(X, Y)
    band = recalibrated.predict_band(X[:1]).squeeze("subject")
    np.testing.assert_allclose(band["center"], SITE_OFFSET, atol=0.25)
    sidak_half_width = stats.norm.isf((1 - 0.9 ** (1 / 12)) / 2)
    np.testing.assert_allclose(band["upper"] - band["center"], sidak_half_width, rtol=0.1)
