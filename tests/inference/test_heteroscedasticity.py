import numpy as np
import pytest
import xarray as xr

import fda_lib as fda
from builders import make_inputs

MODEL = fda.CopulaRegression("a * b")


def make_factorial(cell_sd, interaction=0.0, floor=-np.inf, n=800, main_effect=1.5, n_locations=40):
    """Two additive factors. The cell with both has ``interaction`` and ``cell_sd``."""
    a, b = np.arange(n) % 2, np.arange(n) // 2 % 2
    noise = np.random.default_rng(0).normal(size=(n, n_locations))
    noise *= np.where(a * b, cell_sd, 1)[:, None]
    values = (main_effect * (a + b) + interaction * a * b)[:, None] + noise
    return make_inputs(values.clip(floor), a=a > 0, b=b > 0)


@pytest.mark.parametrize("floor", [-np.inf, 0.8])
def test_additive_effects_with_a_noisy_cell_have_no_interaction(floor):
    X, Y = make_factorial(cell_sd=2, floor=floor)
    assert abs(fda.permutation_test(MODEL, X, Y, "a:b", 19)["statistic"].mean()) < 0.4
    band = fda.confidence_band(MODEL, X, Y, terms="a:b", simultaneous=False)
    assert ((band["lower"] < 0) & (band["upper"] > 0)).mean() > 0.85


def test_an_interaction_with_a_noisy_cell_is_found_and_covered():
    X, Y = make_factorial(cell_sd=2, interaction=-1.5)
    assert (fda.permutation_test(MODEL, X, Y, "a:b")["p_corrected"] < 0.05).all()
    band = fda.confidence_band(MODEL, X, Y, terms="a:b")
    expected = -1.5 / np.sqrt(np.mean([1, 1, 1, 4]) + np.var([0, 1.5, 1.5, 1.5]))
    assert ((band["lower"] < expected) & (expected < band["upper"])).all()


def test_result_is_invariant_to_increasing_transforms_and_chunks():
    X, Y = make_factorial(cell_sd=1.5, n=160)
    Y[::7, :10], Y[:, 10], Y[:, 11] = np.nan, np.nan, 1.0
    expected = fda.permutation_test(MODEL, X, Y, "a:b", 19)["statistic"]
    chunked = np.exp(Y).chunk({Y.dims[1]: 7})
    statistic = fda.permutation_test(MODEL, X, chunked, "a:b", 19)["statistic"]
    xr.testing.assert_allclose(statistic, expected)


def test_skewed_noise_of_equal_variance_does_not_add_false_positives():
    X, Y = make_factorial(cell_sd=1, n=160)
    Y[:] = (X["a"] * 1.0 + X["b"]).to_numpy()[:, None]
    Y += np.random.default_rng(0).gamma(4, 0.5, Y.shape)
    assert (fda.permutation_test(MODEL, X, Y, "a:b")["p_uncorrected"] <= 0.05).mean() < 0.15


def test_band_covers_where_the_transformation_absorbs_the_unequal_variance():
    X, Y = make_factorial(cell_sd=2, n=160, main_effect=2, n_locations=1000)
    band = fda.confidence_band(MODEL, X, Y, 0.99, terms="a:b", simultaneous=False)
    assert ((band["lower"] > 0) | (band["upper"] < 0)).mean() < 0.015
