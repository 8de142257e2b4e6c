import numpy as np
import pytest
from scipy import stats

from fda_lib.marginals.quantile_table import tabulate_quantiles, to_latent, to_response
from fda_lib.marginals.ranks import compute_normal_scores, sort_rows
from fda_lib.marginals.smooth_quantiles import (
    fit_skewness_prior,
    select_order_statistics,
    smooth_marginals,
    summarize_quantiles,
)

Z = np.random.default_rng(0).normal(size=(40, 400))
LATENT_POINTS = np.repeat([[-1.6], [0.0], [1.6]], len(Z), axis=1)


def fit_marginals(rows):
    sorted_rows = sort_rows(rows)
    scores = compute_normal_scores(sorted_rows)[1]
    statistics = select_order_statistics(sorted_rows, scores, 1)
    summary = summarize_quantiles(statistics, np.ones(len(rows)), rows.shape[1], 1)
    quantile_table = tabulate_quantiles(sorted_rows.values, scores, sorted_rows.counts)
    return smooth_marginals(quantile_table, summary, fit_skewness_prior(summary, len(rows)))


@pytest.mark.parametrize(
    "transform",
    [np.positive, np.exp, lambda z: -np.exp(-z / 2), lambda z: stats.norm.cdf(3 * z), np.cbrt],
    ids=["normal", "lognormal", "left-skewed", "U-shaped", "bimodal"],
)
def test_smooth_marginals_recover_the_latent_scale(transform):
    rows = transform(Z)
    marginals = fit_marginals(rows)
    latent = to_latent(marginals.table, transform(LATENT_POINTS))
    np.testing.assert_allclose(latent.mean(axis=1), LATENT_POINTS[:, 0], atol=0.1)
    assert (np.diff(marginals.table) >= 0).all()
    expected = to_latent(marginals.table, rows.T.copy()).T
    np.testing.assert_allclose(marginals.transform_rows(rows), expected, atol=0.03)


@pytest.mark.parametrize("transform", [np.positive, np.cbrt], ids=["parametric", "empirical"])
def test_smooth_marginals_do_not_depend_on_the_extreme_value(transform):
    rows = transform(np.sort(Z))
    contaminated_rows = rows + 50 * (np.arange(rows.shape[1]) == rows.shape[1] - 1)
    np.testing.assert_allclose(
        fit_marginals(contaminated_rows).table, fit_marginals(rows).table, atol=1e-9
    )


def test_a_ceiling_bounds_the_marginal():
    quantile_table = fit_marginals(np.minimum(90 + 6 * Z, 100)).table
    assert (to_response(quantile_table, LATENT_POINTS + 4) == 100).all()
