import numpy as np
from scipy import stats

from fda_lib.inference.quantile_polynomial import QuantileBasis, compute_normal_moments
from fda_lib.marginals.ranks import compute_normal_scores, sort_rows


def test_sandwich_variance_matches_the_variance_over_samples():
    values = np.maximum(np.exp(np.random.default_rng(0).normal(size=(2000, 400)) / 3), 1)
    values[:, ::8] = np.nan
    order, sorted_values, counts = sorted_rows = sort_rows(values)
    basis = QuantileBasis.from_scores(compute_normal_scores(sorted_rows)[1], order, counts)
    sorted_values = np.nan_to_num(sorted_values)
    influence = basis.compute_influence(sorted_values)
    assert not influence[..., ::8].any()
    np.testing.assert_allclose(
        np.sqrt((influence**2).sum(axis=2).mean(axis=0)),
        basis.fit_coefficients(sorted_values).std(axis=0),
        rtol=0.2,
    )


def test_normal_moments_match_scipy():
    moments = compute_normal_moments(np.array([[0.7]]), np.array([2.0]))
    expected = [stats.norm(0.7, np.sqrt(2)).moment(k) for k in range(4)]
    np.testing.assert_allclose(moments.ravel(), expected)
