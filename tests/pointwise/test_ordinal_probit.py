import numpy as np
import pytest
from scipy import optimize, stats

from fda_lib.marginals.ranks import sort_rows
from fda_lib.pointwise import ordinal_probit
from fda_lib.pointwise.ordinal_probit import find_censored_locations, fit_ordinal_probit


@pytest.mark.parametrize("seed", range(3))
def test_estimate_matches_a_direct_maximization(seed):
    rng = np.random.default_rng(seed)
    columns = stats.zscore(rng.normal(size=(2, 300)), axis=1)
    latent = [0.8, -0.4] @ columns + np.exp(0.2 * columns[0]) * rng.normal(size=300)
    categories = np.digitize(latent, [0, 0.6, 1.3])
    is_observed = rng.random(300) > 0.1

    def compute_loss(parameters):
        slopes, log_sd_slope, thresholds = np.split(parameters, [2, 3])
        edges = np.r_[-np.inf, thresholds, np.inf][[categories, categories + 1]]
        lower, upper = stats.norm.cdf(edges, slopes @ columns, np.exp(log_sd_slope * columns[0]))
        penalty = ordinal_probit.PRIOR_PRECISION * slopes @ slopes
        penalty += ordinal_probit.SCALE_PRIOR_PRECISION * log_sd_slope[0] ** 2
        return penalty / 2 - np.log((upper - lower).clip(1e-300))[is_observed].sum()

    parameters = optimize.minimize(compute_loss, [0.5, 0, 0, 0, 0.5, 1]).x
    slopes, noise_variance = parameters[:2], np.exp(2 * parameters[2] * columns[0]).mean()
    sorted_rows = sort_rows(np.where(is_observed, categories, np.nan)[None])
    result = fit_ordinal_probit(sorted_rows, columns, columns[:1], np.eye(2), False)
    expected = slopes / np.sqrt(noise_variance + (slopes @ columns).var())
    np.testing.assert_allclose(result.estimate[0], expected, atol=2e-3)
    assert not result.influence[0, :, ~is_observed].any()


def test_only_ties_at_an_extreme_are_censoring():
    values = np.linspace(-1, 1, 100)
    rows = [values, values.clip(0), values.clip(max=0.8), values * (abs(values) > 0.5), 0 * values]
    sorted_rows = sort_rows(np.array([*rows, np.nan * values]))
    assert find_censored_locations(sorted_rows).tolist() == [1, 2]
