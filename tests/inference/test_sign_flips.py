import numpy as np
import pytest
from scipy import stats

import fda_lib as fda
from builders import make_inputs
from fda_lib.core.parallel import concatenate_locations
from fda_lib.inference.null_distribution import Reducer
from fda_lib.inference.permutation import build_sign_flip_null
from fda_lib.inference.problem import build_inference_problem


def resample_scores(problem, n_resamples, rng):
    null_distribution = build_sign_flip_null(problem, np.eye(problem.n_terms), n_resamples, rng)
    identity_reducer = Reducer(
        lambda maps, _: maps, concatenate_locations, concatenate_locations, tuple
    )
    return null_distribution.reduce({"maps": identity_reducer}, n_resamples)["maps"]


@pytest.mark.parametrize("sizes", [(20, 80), (10, 25, 65)])
def test_resampled_scores_have_the_third_moments_of_skewed_scores(sizes):
    """Each location is an independent null study, which gives the moments of the true scores."""
    rng, group = np.random.default_rng(0), np.repeat(list("abc")[: len(sizes)], sizes)
    X, Y = make_inputs(rng.exponential(size=(len(group), 8000)), group=group)
    problem = build_inference_problem(fda.LinearRegression(), X, Y)
    observed, resampled = resample_scores(problem, 20, rng)
    expected = np.einsum("lc,ld,le->cde", *[observed] * 3) / 8000
    assert abs(expected).max() > 0.2
    actual = np.einsum("lcb,ldb,leb->cde", *[resampled] * 3) / (8000 * 20)
    np.testing.assert_allclose(actual, expected, atol=0.12)


def test_resampled_tail_is_valid_when_a_small_group_has_a_larger_variance():
    rng, is_small = np.random.default_rng(0), np.arange(60) < 15
    values = rng.normal(size=(60, 40000)) * np.where(is_small, 3, 1)[:, None]
    problem = build_inference_problem(fda.LinearRegression(), *make_inputs(values, group=is_small))
    observed, resampled = resample_scores(problem, 50, rng)
    threshold = np.quantile(abs(resampled), 0.995)
    assert np.mean(abs(observed) > threshold) < 0.0056


def test_symmetric_inverted_u_is_detected_by_a_spline_but_not_a_linear_term():
    rng, n_rejected = np.random.default_rng(0), 0
    for _ in range(30):
        age = rng.uniform(-1, 1, 300)
        X, Y = make_inputs(rng.normal(size=(300, 2)) - 8 * age[:, None] ** 2, age=age)
        test = fda.permutation_test(fda.CopulaRegression(), X, Y, "age", 99, tfce=False)
        n_rejected += bool(test["p_global"] <= 0.05)
    assert n_rejected <= stats.binom.ppf(0.99, 30, 0.05)
    assert (
        fda.permutation_test(fda.CopulaRegression("bs(age, df=4)"), X, Y, "age")["p_global"] < 0.01
    )
