"""The score test that permutes subjects: within strata, or for a group too small for sign flips.

The tested columns are permuted after residualising, which is the Smith procedure in Winkler et al.
(2014), NeuroImage 92, 381-397. With no other covariates the test is exact.
"""

from typing import NamedTuple

import numpy as np
from scipy import linalg

from fda_lib.core.arrays import Floats, Ints, sum_groups
from fda_lib.inference.influence import (
    MAX_LEVERAGE,
    compute_row_weights,
    expand_patterns,
    find_estimable,
)
from fda_lib.inference.null_distribution import ScoreMaps
from fda_lib.inference.sandwich import divide_or_zero, sum_products
from fda_lib.inference.second_order import average_residuals
from fda_lib.pointwise.design import StandardizedDesign
from fda_lib.pointwise.latent import LatentFit
from fda_lib.pointwise.least_squares import JITTER

# Relative singular values below RANK_TOLERANCE are rounding error, as in the subject means of a
# within-subject column.
RANK_TOLERANCE = 1e-8


class SubjectBases(NamedTuple):
    """Orthonormal (subject, column) bases of the subject means of a design."""

    nuisance: Floats  # spans the model under the null hypothesis
    tested: Floats  # spans the tested contrasts, orthogonalised against nuisance

    @classmethod
    def from_design(cls, design: StandardizedDesign, contrasts: Floats) -> SubjectBases:
        subject_sums = design.sum_by_subject(design.matrix.T).T
        subject_means = subject_sums / subject_sums[:, :1]
        nuisance_basis = linalg.orth(subject_means @ linalg.null_space(contrasts), RANK_TOLERANCE)
        tested_basis = subject_means @ contrasts.T
        tested_basis, r_factor = np.linalg.qr(
            tested_basis - nuisance_basis @ (nuisance_basis.T @ tested_basis)
        )
        return cls(nuisance_basis, tested_basis * np.sign(np.diag(r_factor)))


def draw_permutations(
    design: StandardizedDesign,
    bases: SubjectBases,
    strata: Ints,
    n_resamples: int,
    rng: np.random.Generator,
) -> Floats:
    """Return float32 (contrast, subject, resample) columns, permuted within the ``strata``.

    They are residualised on the nuisance columns again, and are orthonormal.
    """
    codes = design.subject_codes if not design.has_repeats else np.arange(design.n_subjects)
    sort_keys = rng.random((len(codes), n_resamples))[codes] + strata[:, None]
    row_indices = np.empty(sort_keys.shape, np.intp)
    row_indices[np.lexsort((codes, strata))] = np.argsort(sort_keys, axis=0)
    permuted_columns = bases.tested.T[:, row_indices]
    permuted_columns -= bases.nuisance @ (bases.nuisance.T @ permuted_columns)
    return np.ascontiguousarray(np.linalg.qr(permuted_columns.T)[0].T, dtype=np.float32)


def resample_by_permutation(
    design: StandardizedDesign,
    contrasts: Floats,
    bases: SubjectBases,
    strata: Ints,
    fit: LatentFit,
    columns: Floats,
) -> ScoreMaps:
    """Test standardised ``contrasts``, given the ``fit`` that constrains them to zero."""
    residuals = average_residuals(fit, design)
    if not design.has_repeats:
        weights = compute_row_weights(fit, design, fit.grams.tested_directions)
        scores = (expand_patterns(fit, weights) @ residuals[:, :, None])[:, :, 0]
        variance = fit.regression.residual_squares / fit.degrees_of_freedom
        # Permuting distributes a location's residuals over its missing rows too.
        residuals = residuals / np.sqrt(np.maximum(fit.counts, 1) / design.n_subjects)[:, None]
        # Where a small group has fewer observed rows than in a resample, its score has a heavier
        # tail. So the norm of scores is clipped at max_norms, its value under the resamples'
        # weights.
        max_norms, score_norms = np.linalg.norm([residuals @ bases.tested, scores], axis=2)
        scores *= np.divide(
            max_norms, score_norms, out=np.ones(len(scores)), where=max_norms < score_norms
        )[:, None]
    else:
        residuals = residuals - residuals @ bases.nuisance @ bases.nuisance.T
        scores = residuals @ bases.tested
        variance = (residuals**2).sum(axis=1) / (design.n_subjects - bases.nuisance.shape[1])
    is_estimable = find_estimable(fit, contrasts).all(axis=1) & (variance > 0)
    inverse_sd = 1 / np.sqrt(np.where(is_estimable, variance, np.nan))[:, None]
    resampled_scores = np.nan_to_num(residuals * inverse_sd).astype(np.float32) @ columns
    inverse_sd /= np.sqrt(_estimate_variance_ratio(fit, design, bases, strata).clip(1))[:, None]
    return ScoreMaps(scores * inverse_sd, np.ascontiguousarray(resampled_scores.transpose(1, 0, 2)))


def _estimate_variance_ratio(
    fit: LatentFit, design: StandardizedDesign, bases: SubjectBases, strata: Ints
) -> Floats:
    """Return the variance of the tested subjects over that of all subjects, at each location.

    Near a floor, or with a skewed response, the variance depends on the mean. A small group that
    differs in the covariates is then not exchangeable. So the squared residuals are regressed on
    the null model's fitted values within ``strata``. Without covariates the ratio is 1.
    """
    is_observed = design.sum_by_subject(1.0 - fit.missing) > 0
    residuals = average_residuals(fit, design)
    if fit.sorted_rows is None:
        # Unranked variance can grow faster than the other subjects predict. So the tested subjects
        # keep their null residuals, corrected for leverage, at some cost in power if confounded.
        nuisance_leverage = (bases.nuisance**2).sum(axis=1).clip(max=MAX_LEVERAGE)
        squares = residuals**2 / (1 - nuisance_leverage) * is_observed
    else:
        squares = (residuals - residuals @ bases.tested @ bases.tested.T) ** 2 * is_observed
    subject_sums = design.sum_by_subject(design.matrix.T)
    fitted = fit.regression.coefficients @ (subject_sums / subject_sums[0])
    stratum_means = divide_or_zero(
        sum_groups(fitted * is_observed, strata), sum_groups(1.0 * is_observed, strata)
    )
    fitted = (fitted - stratum_means[:, strata]) * is_observed
    total_squares = squares.sum(axis=1)
    slopes = divide_or_zero(
        sum_products(squares, fitted), sum_products(fitted, fitted) + JITTER * total_squares
    )
    leverage = (bases.tested**2).sum(axis=1)
    fitted_shift = divide_or_zero(fitted @ leverage, is_observed @ leverage)
    return 1 + divide_or_zero(slopes * fitted_shift * is_observed.sum(axis=1), total_squares)
