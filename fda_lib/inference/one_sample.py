"""The one-sample test that responses, such as difference maps, are symmetric about zero."""

from functools import lru_cache

import numpy as np
from scipy import special

from fda_lib.core.arrays import Bools, Floats, compiled, transpose_block
from fda_lib.design.splines import MIN_SINGULAR_VALUE
from fda_lib.inference.influence import MAX_LEVERAGE
from fda_lib.inference.label_permutations import SubjectBases
from fda_lib.inference.null_distribution import ScoreMaps
from fda_lib.inference.second_order import correct_resamples
from fda_lib.inference.sign_flips import flip_signs
from fda_lib.inference.sign_matrix import PackedSigns
from fda_lib.inference.small_groups import find_small_group_rows
from fda_lib.marginals.ranks import sort_rows
from fda_lib.pointwise.design import StandardizedDesign
from fda_lib.pointwise.least_squares import compute_leverages, invert_grams, solve_least_squares
from fda_lib.regression.problem import RegressionProblem

# Heuristics: the covariates' slopes are fitted to values clipped at CLIP_FACTOR times the
# CLIP_QUANTILE quantile of their magnitudes. That is 5 sd for normal values, so only extreme
# outliers are clipped.
CLIP_QUANTILE, CLIP_FACTOR = 0.9, 3.0
# Clipping can remove part of a strong covariate's effect, so the residuals are fitted again, up to
# MAX_CLIP_ITERATIONS times (heuristic).
MAX_CLIP_ITERATIONS = 10


def build_intercept_design(problem: RegressionProblem) -> StandardizedDesign:
    """Return the design, in which a linear model does not adjust the rows of a small group.

    The group's own mean would absorb its noise, whose variance its few residuals underestimate.
    The columns stay centred, so the estimate is still the mean response.
    """
    if problem.method != "linear" or not (is_small := find_small_group_rows(problem)).any():
        return problem.standardized
    matrix = problem.standardized.matrix[:, 1:] * ~is_small[:, None]
    matrix[~is_small] -= matrix.sum(axis=0) / max(int((~is_small).sum()), 1)
    left_vectors, singular_values, _ = np.linalg.svd(matrix, full_matrices=False)
    columns = left_vectors[:, singular_values > MIN_SINGULAR_VALUE]
    return StandardizedDesign.from_matrix(columns, 0, problem.sample.subject_codes)


def resample_intercept(
    design: StandardizedDesign, is_ranked: bool, block: Floats, signs: PackedSigns
) -> ScoreMaps:
    """Test that a (row, location) ``block`` is zero at the mean of the design's columns.

    If ``is_ranked``, the test is on signed normal scores, after the covariates' effects are
    removed: the aligned ranks of Hodges and Lehmann (1962). With no covariates it is exact.
    """
    values, columns = transpose_block(block), design.matrix
    is_missing = np.isnan(values)
    grams = invert_grams(columns, is_missing, design.n_nuisance_columns)
    grams = grams.constrain(np.eye(1, columns.shape[1]))
    if is_ranked:
        is_active: Bools = np.ones((len(values), 1), bool)
        for _ in range(MAX_CLIP_ITERATIONS if columns.shape[1] > 1 else 0):
            clipped_values = np.nan_to_num(_clip_outliers(values))
            is_clipped = (abs(clipped_values) < abs(values)).any(axis=1, keepdims=True)
            fit = solve_least_squares(clipped_values, is_missing, columns, grams)
            values -= (fit.coefficients * is_active) @ columns.T
            if not (is_active := is_active & is_clipped).any():
                break
        values = compute_signed_scores(values)
    residuals = solve_least_squares(np.nan_to_num(values), is_missing, columns, grams).residuals
    weights = (grams.tested_directions[:, 0] @ columns.T * grams.observed)[grams.pattern]
    leverage = (compute_leverages(columns, grams.inverse) * grams.observed)[grams.pattern]
    contributions = design.sum_by_subject(weights * residuals)
    leverage = np.minimum(design.sum_by_subject(leverage), MAX_LEVERAGE)
    influence = contributions / np.sqrt(1 - leverage)
    variance = (influence**2).sum(axis=1)
    is_estimable = np.isfinite(grams.variance_factor[:, 0]) & (grams.degrees_of_freedom > 1.5)
    variance[~is_estimable[grams.pattern]] = np.nan
    scores = contributions.sum(axis=1, keepdims=True)
    standardized_influence = influence[:, None].astype(np.float32)
    maps = flip_signs(scores, standardized_influence, variance, signs)
    if columns.shape[1] > 1:
        nuisance_basis = SubjectBases.from_design(design, np.eye(1, columns.shape[1])).nuisance
        correct_resamples(maps.resampled, standardized_influence, influence, nuisance_basis)
    return maps


def compute_signed_scores(values: Floats) -> Floats:
    """Return the sign of each (location, row) value times the half-normal score of its magnitude.

    Tied magnitudes share their mean score. A NaN gives 0.
    """
    order, magnitudes, counts = sort_rows(abs(values))
    unique_counts, table_indices = np.unique(counts, return_inverse=True)
    score_table = np.array(
        [_get_half_normal_scores(int(n_observed), order.shape[1]) for n_observed in unique_counts]
    )
    scores = np.empty_like(values)
    np.put_along_axis(scores, order, _average_ties(score_table[table_indices], magnitudes), axis=1)
    return scores * np.nan_to_num(np.sign(values))


@lru_cache(maxsize=256)
def _get_half_normal_scores(count: int, width: int) -> Floats:
    scores = special.ndtri(0.5 + 0.5 * np.arange(1, count + 1) / (count + 1))
    return np.pad(scores, (0, width - count))


@compiled
def _average_ties(scores: Floats, sorted_values: Floats) -> Floats:
    for j in range(len(scores)):
        start = 0
        for stop in range(1, scores.shape[1] + 1):
            if stop == scores.shape[1] or sorted_values[j, stop] != sorted_values[j, start]:
                if stop > start + 1:
                    scores[j, start:stop] = scores[j, start:stop].mean()
                start = stop
    return scores


def _clip_outliers(values: Floats) -> Floats:
    _, magnitudes, counts = sort_rows(abs(values))
    quantile_indices = (CLIP_QUANTILE * (counts - 1)).astype(np.intp)
    max_magnitudes = CLIP_FACTOR * np.take_along_axis(magnitudes, quantile_indices[:, None], axis=1)
    return np.asarray(np.clip(values, -max_magnitudes, max_magnitudes))
