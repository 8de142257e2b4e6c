import numpy as np
import pytest
from scipy import optimize, stats

from fda_lib.marginals import tails


def test_equal_tail_weights_give_the_johnson_su_distribution():
    weights, errors = np.full((1, 2), 0.4), np.linspace(-9, 9, 37)[:, None]
    expected = stats.johnsonsu(0, 1 / 0.4, scale=1 / 0.4)
    z = tails.to_z(weights, errors)
    np.testing.assert_allclose(stats.norm.cdf(z), expected.cdf(errors))
    np.testing.assert_allclose(tails.to_error(weights, z), errors)
    log_density = tails.compute_error_log_density(weights, errors)
    np.testing.assert_allclose(log_density, expected.logpdf(errors))


def test_fit_tails_recovers_the_scale_and_each_weight():
    z = stats.norm.ppf(np.linspace(0, 1, 20_002)[1:-1])
    weights = np.where(z < 0, 0.6, 0.2)
    scale, fitted_weights = tails.fit_tails(1.3 * np.sinh(weights * z) / weights, np.ones(len(z)))
    assert scale == pytest.approx(1.3, rel=0.01)
    np.testing.assert_allclose(fitted_weights, [[0.6, 0.2]], atol=0.02)


@pytest.mark.parametrize("n", [10, 300, 20_000])
@pytest.mark.parametrize(
    "distribution",
    [stats.norm(), stats.uniform(-1, 2), stats.cauchy(), stats.expon(-1), stats.t(4, scale=0.1)],
    ids=lambda distribution: distribution.dist.name,
)
def test_fit_tails_minimizes_the_penalized_loss(distribution, n):
    errors = distribution.rvs(n, random_state=0).clip(-tails.MAX_ERROR, tails.MAX_ERROR)
    errors = np.sinh(np.round(np.arcsinh(errors) / tails.BIN_WIDTH) * tails.BIN_WIDTH)
    values, counts = np.unique(errors, return_counts=True)

    def compute_loss(parameters):
        log_factor, weights = parameters[0], parameters[None, 1:]
        log_density = tails.compute_error_log_density(weights, values / np.exp(log_factor))
        prior = stats.norm(tails.PRIOR_TAIL_WEIGHT, tails.PRIOR_TAIL_WEIGHT_SD).logpdf(weights)
        return (counts @ (log_factor - log_density) - prior.sum()) / n

    bounds = [(-3, 3), *[tails.TAIL_WEIGHT_RANGE] * 2]
    expected = optimize.minimize(compute_loss, [0, 0.3, 0.3], bounds=bounds).fun
    factor, weights = tails.fit_tails(errors, np.ones(n))
    assert compute_loss(np.r_[np.log(factor), weights[0]]) < expected + 1e-5


@pytest.mark.parametrize("magnitude", [1e-12, 1e-3, 1, 1e3, 1e200])
def test_z_scores_match_arcsinh_to_rounding_error(magnitude):
    rng = np.random.default_rng(0)
    errors, tail_weights = magnitude * rng.normal(size=(50, 9)), rng.uniform(0.01, 1, (9, 2))
    errors[0, :4] = np.nan, np.inf, -np.inf, 0
    weights = np.where(errors < 0, *tail_weights.T)
    expected = np.arcsinh(weights * errors) / weights
    np.testing.assert_allclose(tails.to_z(tail_weights, errors), expected, rtol=2e-15)
