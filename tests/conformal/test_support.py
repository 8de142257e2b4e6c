import numpy as np
import pytest
import xarray as xr

import fda_lib as fda
from builders import make_inputs


def predict_band(values):
    X, Y = make_inputs(values, age=np.random.default_rng(1).normal(size=len(values)))
    return fda.SplitConformal(fda.CopulaRegression(), score="latent").fit(X, Y).predict_band(X)


@pytest.mark.parametrize("ceiling", [100, 30])
def test_a_ceiling_with_ties_bounds_every_location_of_the_panel(ceiling):
    noise = np.random.default_rng(0).normal(size=(120, 12))
    values = np.minimum(np.linspace(0.75, 0.95, 12) + 0.08 * noise, 1) * ceiling
    assert predict_band(values)["upper"].max() == ceiling
    assert predict_band(-values)["lower"].min() == -ceiling


@pytest.mark.parametrize("has_ceiling", [True, False])
def test_the_band_does_not_depend_on_the_units(has_ceiling):
    rng = np.random.default_rng(0)
    values = rng.beta(5, 1, (120, 12)) if has_ceiling else rng.uniform(0.4, 0.97, (120, 12))
    band = predict_band(values)
    xr.testing.assert_allclose(predict_band(100 * values), 100 * band, rtol=1e-3)
    assert (band["upper"].max() <= 1) == has_ceiling
