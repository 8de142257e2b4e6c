"""The unsmoothed fit: one pass over the responses, in blocks of locations.

The Kendall estimator is that of Xie (2021), section 2.2.
"""

from typing import NamedTuple

import numpy as np

from fda_lib.core.arrays import Bools, Floats, Ints, sum_groups, transpose_block
from fda_lib.core.parallel import BLOCK_VALUES, join_blocks
from fda_lib.marginals.ranks import sort_rows
from fda_lib.marginals.smooth_quantiles import OrderStatistics, select_order_statistics
from fda_lib.pointwise.design import StandardizedDesign
from fda_lib.pointwise.kendall import compute_covariate_ranks, compute_kendall_tau
from fda_lib.pointwise.latent import Method, fit_latent

# Replaces the non-positive eigenvalues of the sine-transformed correlation matrix. Heuristic: it
# bounds the condition number near 1000 times the number of covariates.
REPAIRED_EIGENVALUE = 1e-3
# Values per block with repeat visits. The mixed model makes more Python calls per block, so this is
# 15% faster than BLOCK_VALUES on the input of benchmarks/mixed_models.py.
REPEAT_BLOCK_VALUES = 2**19


class PointwiseEstimates(NamedTuple):
    """Estimates with locations along the first axis. Variances are NaN where there is no fit."""

    intercept: Floats
    slopes: Floats
    variance_factor: Floats  # slope variance / residual variance; inf if inestimable
    residual_variance: Floats
    noise: Floats  # (location, stratum, draw): random fields with the estimates' correlation
    counts: Ints
    quantile_table: Floats  # it has no columns in a linear model
    order_statistics: OrderStatistics | None = None  # for the default estimator's smooth marginals

    @property
    def estimable(self) -> Bools:
        """The (location, column) mask of estimable coefficients."""
        return np.isfinite(self.variance_factor) & np.isfinite(self.residual_variance)[:, None]


def fit_pointwise(
    values: Floats, design: StandardizedDesign, method: Method, n_draws: int
) -> tuple[PointwiseEstimates, Floats]:
    """Regress (row, location) ``values`` on the design.

    Returns the estimates, and the covariance of the design as ``method`` estimates it.
    """
    centered = design.matrix[:, 1:] * design.column_sd
    covariance: Floats = centered.T @ centered / len(centered)
    multipliers = np.ascontiguousarray(_draw_multipliers(design, n_draws).T)
    if method == "kendall":
        covariate_ranks = compute_covariate_ranks(centered.T)
        tau = compute_kendall_tau(sort_rows(transpose_block(centered)), covariate_ranks)
        covariance = _to_correlation(tau)

    def fit_block(block: Floats) -> PointwiseEstimates:
        fit = fit_latent(block, design, method)
        regression, grams, scale = fit.regression, fit.grams, fit.scale
        slopes = regression.coefficients[:, 1:] / design.column_sd / scale[:, None]
        if method == "kendall" and fit.sorted_rows is not None:
            correlations = np.sin(np.pi / 2 * compute_kendall_tau(fit.sorted_rows, covariate_ranks))
            slopes = correlations @ np.linalg.inv(covariance)
        noise = (multipliers @ regression.residuals.T).T
        noise /= (scale * np.sqrt(fit.degrees_of_freedom))[:, None]
        variance_factor = grams.variance_factor[grams.pattern, 1:] / design.column_sd**2
        order_statistics = None
        if method == "normal_scores" and fit.sorted_rows and fit.sorted_scores is not None:
            order_statistics = select_order_statistics(
                fit.sorted_rows, fit.sorted_scores, design.rows_per_subject
            )
        return PointwiseEstimates(  # smoothing reads whole maps, so each is contiguous
            intercept=fit.intercept,
            slopes=np.asfortranarray(slopes),
            variance_factor=np.asfortranarray(variance_factor),
            residual_variance=regression.residual_squares / scale**2 / fit.degrees_of_freedom,
            noise=np.asfortranarray(noise.reshape(len(slopes), -1, n_draws)),
            counts=fit.counts,
            quantile_table=fit.tabulate_quantiles(),
            order_statistics=order_statistics,
        )

    block_size = REPEAT_BLOCK_VALUES if design.has_repeats else BLOCK_VALUES
    return join_blocks(fit_block, values, size=block_size), covariance


def _to_correlation(tau: Floats) -> Floats:
    """Return ``sin(pi / 2 * tau)``, adjusted to be positive definite."""
    correlation = np.sin(np.pi / 2 * tau)
    np.fill_diagonal(correlation, 1.0)
    eigenvalues, eigenvectors = np.linalg.eigh(correlation)
    eigenvalues = np.where(eigenvalues > 1e-8, eigenvalues, REPAIRED_EIGENVALUE)
    psd_matrix: Floats = (eigenvectors * eigenvalues) @ eigenvectors.T
    return psd_matrix


def _draw_multipliers(design: StandardizedDesign, n_draws: int) -> Floats:
    """Draw wild-bootstrap signs, one for each subject, independently of the order of the rows."""
    columns, codes = design.matrix, design.subject_codes
    signs = np.random.default_rng(0).choice(np.array([-1.0, 1.0]), (design.n_subjects, n_draws))
    sorted_codes = codes[np.lexsort((codes, *columns.round(9).T[::-1]))]
    subject_ranks = np.unique(sorted_codes, return_index=True)[1].argsort().argsort()
    multipliers: Floats = signs[subject_ranks[codes]]
    if design.subject_design is None:
        return multipliers
    # The errors of between-subject and within-subject terms are correlated differently in space.
    weights = [1 / np.bincount(codes)[codes]]
    for column in design.subject_design.within_columns[:1]:
        weights.append(
            columns[:, column] - (sum_groups(columns[:, column], codes)[codes] * weights[0])
        )
    return np.hstack([row_weights[:, None] * multipliers for row_weights in weights])
