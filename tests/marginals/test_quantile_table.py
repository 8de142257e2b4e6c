import numpy as np
from scipy import stats

from fda_lib.marginals.quantile_table import (
    LATENT_GRID,
    find_normal_parameters,
    to_latent,
    to_response,
)


def test_to_latent_inverts_to_response_including_extrapolation():
    quantile_table = np.stack([np.exp(LATENT_GRID * k / 70) for k in range(1, 71)])
    latent = np.random.default_rng(0).uniform(-8, 8, (50, 70))
    latent[0, 0] = np.nan
    np.testing.assert_allclose(
        to_latent(quantile_table, to_response(quantile_table, latent)), latent
    )


def test_to_latent_maps_ties_to_truncated_normal_mean():
    left_censored, right_censored = np.maximum(LATENT_GRID, 0.1), np.minimum(LATENT_GRID, -0.1)
    latent = to_latent(np.stack([left_censored, right_censored]), np.array([[0.1, -0.1]]))
    expected = stats.truncnorm(-6, 0.1).mean()
    np.testing.assert_allclose(latent, [[expected, -expected]], atol=0.01)


def test_normal_tables_are_recognised_only_if_every_point_is_on_a_line():
    table = np.array([[1e3], [-2], [np.nan]]) + np.outer([0.1, 3, 1], LATENT_GRID)
    parameters = find_normal_parameters(table)
    np.testing.assert_allclose(parameters, [[1e3, -2, np.nan], [0.1, 3, np.nan]])
    assert find_normal_parameters(np.ones(table.shape)) is None
    table[1, 40] += 1e-9
    assert find_normal_parameters(table) is None
