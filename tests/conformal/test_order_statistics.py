import numpy as np
import pytest

import fda_lib as fda
from builders import make_cohort
from fda_lib.conformal.calibration import Calibration, MaxScores
from fda_lib.conformal.order_statistics import FoldInverses
from fda_lib.conformal.score_selection import _compute_loo_maxima


@pytest.fixture(scope="module")
def folds():
    """Folds of unequal size, with each kind of score, a floor, and a location without a band."""
    X, Y = make_cohort(n=47, m=37)
    Y = Y.clip(0.7).where(Y["s"] > 0)
    copula, linear = fda.CopulaRegression(penalty=0), fda.LinearRegression(penalty=0)
    designs, scores, fold_scores = [], [], []
    for model, score in [(copula, "latent"), (copula, "sd"), (linear, "latent")]:
        bands = fda.CrossConformal(model, score=score, n_folds=2).fit(X, Y)
        designs += [fold.model.design_.transform(X, warn=False) for fold in bands.fitted_scores_]
        scores += [fold.score for fold in bands.fitted_scores_]
        fold_scores += bands.fold_scores_
    return designs, scores, fold_scores


@pytest.mark.parametrize(("n_folds", "rank"), [(2, 1), (2, 47), (5, 4), (6, 14), (6, 100)])
def test_selected_limits_match_a_sort_of_all_limits(folds, n_folds, rank):
    designs, scores, fold_scores = (field[:n_folds] for field in folds)
    expected = {
        0: np.median([s.invert_scores(d, 0.0) for d, s in zip(designs, scores, strict=True)], 0)
    }
    for sign in (-1, 1):
        limits = [
            sign * score.invert_scores(design, sign * threshold)
            for design, score, thresholds in zip(designs, scores, fold_scores, strict=True)
            for threshold in thresholds
        ]
        expected[sign] = sign * np.sort(limits, axis=0)[-rank]
    inverses = FoldInverses.from_scores(designs, scores)
    np.testing.assert_allclose(inverses.select_limits(fold_scores, rank, 0), expected[0])
    signs = np.random.default_rng(0).choice([-1, 1], expected[0].shape)
    actual = inverses.select_limits(fold_scores, rank, signs)
    np.testing.assert_allclose(actual, np.where(signs > 0, expected[1], expected[-1]))


def test_ranks_with_missing_values_match_the_sum_of_inverse_probability_weights():
    rng = np.random.default_rng(0)
    scores = np.abs(rng.normal(size=(61, 8))).round(1)
    max_scores = MaxScores.from_scores(np.where(rng.random(scores.shape) < 0.3, np.nan, scores))
    maxima, masked_maxima = max_scores
    thresholds = np.sort(maxima)
    probabilities = np.maximum((masked_maxima >= thresholds[:, None, None]).mean(axis=2), 1 / 61)
    counts = ((maxima >= thresholds[:, None]) / probabilities).sum(axis=1)
    own_probabilities = np.maximum((masked_maxima >= maxima[:, None]).mean(axis=1), 1 / 61)
    expected = np.append(counts, 0) + 1 / own_probabilities.mean()
    expected = np.maximum.accumulate(expected[::-1])[::-1].round()
    np.testing.assert_array_equal(Calibration.from_max_scores(max_scores).ranks, expected)


def test_pruned_leave_one_out_maxima_match_the_dense_formula():
    rng = np.random.default_rng(0)
    scores, counts = rng.standard_t(3, (40, 60)), rng.integers(2, 40, 60).astype(float)
    relative_sd, exponents = rng.lognormal(size=60), np.array([0, 0.3, 0.8])
    scores[rng.random(scores.shape) < 0.2] = scores[0] = np.nan
    ratios = np.sqrt(np.maximum((counts - 1 - scores**2) / np.maximum(counts - 2, 1), 0.05))
    expected = [
        np.fmax.reduce(abs(scores) * relative_sd**e / ratios ** (1 - e), axis=1) for e in exponents
    ]
    actual = _compute_loo_maxima(scores, counts, relative_sd, exponents)
    np.testing.assert_allclose(actual.T, expected)
