import numpy as np
import pytest

import fda_lib as fda
from builders import make_inputs


def make_sites(sites, seed=0):
    """Curves with site-specific offset and sd. Site ``c`` has a larger offset and varying sd."""
    rng, sites = np.random.default_rng(seed), np.array(list(sites))
    offsets = np.select([sites == "b", sites == "c"], [0.3, 2.0])[:, None] * np.linspace(0, 1, 20)
    sds = np.where(sites[:, None] == "c", np.linspace(0.5, 2, 20), 1)
    values = 10 + offsets + sds * rng.normal(size=(len(sites), 20))
    return make_inputs(values, site=sites, age=rng.uniform(20, 80, len(sites)))


def compute_coverage(bands, X, Y):
    return float(fda.metrics.covered(Y, bands.predict_band(X)).mean())


@pytest.fixture(scope="module")
def bands():
    return fda.SplitConformal(fda.CopulaRegression("age + site")).fit(*make_sites("ab" * 150))


def test_recalibration_accepts_a_new_level_and_estimates_its_scale(bands, tmp_path):
    X, Y = make_sites("c" * 1400, seed=1)
    fda.save(bands.recalibrate(X[:400], Y[:400]), tmp_path / "bands.nc")
    recalibrated, X, Y = fda.load(tmp_path / "bands.nc"), X[400:], Y[400:]
    band, report = recalibrated.predict_band(X), recalibrated.assess(X, Y)
    widths = (band["upper"] - band["lower"]).mean("subject")
    assert widths[-3:].mean() / widths[:3].mean() > 2.3  # the true value is 3.3
    rates = (report[["p_value", "p_diffuse", "p_overall"]] <= 0.1).mean().to_dataarray()
    np.testing.assert_allclose(rates, 0.1, atol=0.06)
    np.testing.assert_allclose(report["z"].mean("subject"), 0, atol=0.3)
    np.testing.assert_allclose(report["z"].std("subject"), 1, atol=0.25)
    with pytest.raises(ValueError, match="'c'"):
        bands.predict_band(X)


def test_a_new_level_is_accepted_with_too_few_controls_for_an_offset(bands):
    X, Y = make_sites("c" * 10, seed=1)
    recalibrated = bands.recalibrate(X, Y)
    assert recalibrated.n_calibration_ == 10
    assert compute_coverage(recalibrated, X, Y) == 1


@pytest.mark.parametrize("formula", ["age", "site"])
def test_subgroups_with_a_larger_variance_are_covered(formula):
    coverages = []
    for seed in range(4):
        rng = np.random.default_rng(seed)
        age, site = rng.uniform(20, 80, 2400), rng.choice(list("abc"), 2400)
        is_noisy = age > 70 if formula == "age" else site == "c"
        sd = 1 + (age - 20) / 120 if formula == "age" else 1 + 0.3 * is_noisy
        X, Y = make_inputs(sd[:, None] * rng.normal(size=(2400, 30)), age=age, site=site)
        bands = fda.SplitConformal(fda.CopulaRegression(formula)).fit(X[:400], Y[:400])
        is_test = is_noisy & (np.arange(2400) >= 400)
        coverages.append(compute_coverage(bands, X[is_test], Y[is_test]))
    assert np.mean(coverages) > 0.85
