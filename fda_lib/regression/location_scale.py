"""The predictive model of the default copula regression.

The coefficient estimator depends only on ranks, so it is sensitive to each subject, whereas
predictions must be smooth. This second pass over the responses fits, at each location, a smooth
marginal, penalised curves and a log scale, under priors that are estimated across locations.
"""

from typing import cast

import numpy as np

from fda_lib.core.arrays import Bools, Floats, Ints
from fda_lib.core.parallel import join_blocks, limit_blas_threads, slice_locations
from fda_lib.design.matrix import Design
from fda_lib.design.prediction_design import PilotFit, find_within_columns, select_prediction_design
from fda_lib.marginals.marginal import QuantileMarginal
from fda_lib.marginals.quantile_table import to_latent
from fda_lib.marginals.smooth_quantiles import (
    OrderStatistics,
    QuantileSummary,
    fit_skewness_prior,
    summarize_quantiles,
)
from fda_lib.pointwise.estimates import PointwiseEstimates, fit_pointwise
from fda_lib.regression.latent_block import LatentTransform
from fda_lib.regression.latent_model import LatentModel
from fda_lib.regression.outliers import find_outlying_rows, select_excluded_rows
from fda_lib.regression.pooling import (
    LocationEstimates,
    WeightedDesign,
    count_independent_locations,
    fit_pooled_model,
    fit_pooled_tails,
)
from fda_lib.regression.problem import RegressionProblem
from fda_lib.regression.robust_ridge import RobustRidge
from fda_lib.regression.shrinkage import invert_penalized_gram

# The maximum number of locations from which the priors are estimated. Heuristic: it covers all
# regions of a cortical atlas, and takes about as long to fit as one block.
MAX_POOLED_LOCATIONS = 160
# The bound on the absolute log relative scale: covariates change the scale by a factor of at most
# e².
MAX_LOG_SCALE = 2.0


@limit_blas_threads()
def fit_location_scale(
    problem: RegressionProblem, pointwise: PointwiseEstimates, smoothed_slopes: Floats
) -> tuple[Design, LatentModel]:
    """Fit the predictive model, from the rank-based estimates before and after smoothing."""
    values, rank_slopes = problem.sample.values, pointwise.slopes
    summary = _summarize_quantiles(problem, pointwise)
    locations = _select_locations(problem, pointwise, summary)
    subsample = np.array(values[:, locations], dtype=np.float64, order="C")
    pilot_estimates = slice_locations(pointwise, locations)
    fitted = pilot_estimates.slopes @ problem.matrix.T
    residuals = to_latent(pilot_estimates.quantile_table, subsample).T - fitted
    is_outlier = find_outlying_rows(subsample.T, fitted, pilot_estimates)
    is_excluded = select_excluded_rows(is_outlier, problem.sample.X.index)
    if is_excluded.any():
        masked_values = np.where(is_excluded[:, None], np.nan, values)
        pointwise, _ = fit_pointwise(masked_values, problem.standardized, problem.method, 1)
        pilot_estimates = slice_locations(pointwise, locations)
        summary = _summarize_quantiles(problem, pointwise)

    n_independent = count_independent_locations(np.nan_to_num(residuals * ~is_outlier))
    skewness_prior = fit_skewness_prior(slice_locations(summary, locations), n_independent)
    transform = join_blocks(
        lambda table, summary: LatentTransform.fit(table.T, summary, skewness_prior),
        pointwise.quantile_table.T,
        summary,
    )
    pilot_transform = slice_locations(transform, locations)
    unclipped = pilot_transform.transform(subsample)
    rows = pilot_transform.clip(unclipped.copy(), is_excluded)
    # Pooled least squares would bias the within-subject slopes, so they are fixed as estimated.
    is_pilot_within = find_within_columns(problem.design)
    within_slopes = np.nan_to_num(smoothed_slopes[:, is_pilot_within])
    imputed_values = np.where(rows.missing, pilot_estimates.slopes @ problem.matrix.T, rows.values)
    pilot = PilotFit(
        design=problem.design,
        matrix=problem.matrix,
        subject_codes=problem.sample.subject_codes,
        responses=imputed_values - within_slopes[locations] @ problem.matrix.T[is_pilot_within],
        missing=rows.missing,
    )
    design, matrix, is_within, location, scale = select_prediction_design(pilot, problem.sample.X)
    weighted_design = WeightedDesign(
        location_columns=location.columns,
        location_penalties=location.penalties,
        max_location_precisions=location.max_precisions,
        scale_columns=scale.columns,
        scale_penalties=scale.penalties,
        subject_codes=problem.sample.subject_codes,
    )
    within_columns = matrix[:, is_within].T
    offsets = within_slopes[locations] @ within_columns
    rows = rows.subtract(offsets)
    pooled_fit = fit_pooled_model(weighted_design, rows, imputed_values - offsets, n_independent)
    sd_factor, tail_weights = fit_pooled_tails(
        pooled_fit, unclipped - offsets, is_outlier, n_independent
    )

    pooled_model = pooled_fit.model  # without the subsample, which Dask would send to each worker

    def fit_block(block: Floats, transform: LatentTransform, slopes: Floats) -> LocationEstimates:
        rows = transform.clip(transform.transform(block), is_excluded)
        rows = rows.subtract(slopes @ within_columns) if slopes.size else rows
        return pooled_model.fit_locations(rows)

    block_estimates = join_blocks(fit_block, values, transform, within_slopes)
    coefficients, term_indices = (
        block_estimates.location_coefficients,
        np.flatnonzero(~design.is_within),
    )
    _transfer_smoothing(
        coefficients,
        rank_slopes[:, term_indices],
        smoothed_slopes[:, term_indices],
        pooled_model.solver,
        location.penalties[np.isinf(location.max_precisions)].any(axis=(0, 1)),
    )
    slopes = coefficients[:, 1:] @ location.basis.T
    slopes[:, is_within] = within_slopes
    log_scale_slopes = block_estimates.scale_coefficients[:, 1:] @ scale.basis.T
    is_fitted, is_untied = np.isfinite(pointwise.residual_variance), ~transform.is_tied[:, None]
    residual_sd = block_estimates.residual_sd * np.where(transform.is_tied, 1, sd_factor)
    return design, LatentModel(
        intercept=np.where(is_fitted, coefficients[:, 0], np.nan),
        slopes=slopes,
        residual_sd=np.where(is_fitted, residual_sd, np.nan),
        marginal=QuantileMarginal(transform.marginals.table),
        log_scale_slopes=log_scale_slopes * is_untied,
        log_scale_limits=np.tile([-MAX_LOG_SCALE, MAX_LOG_SCALE], (len(is_fitted), 1)),
        tail_weights=tail_weights * is_untied,
    )


def _summarize_quantiles(
    problem: RegressionProblem, pointwise: PointwiseEstimates
) -> QuantileSummary:
    statistics = cast(OrderStatistics, pointwise.order_statistics)  # normal scores have them
    n_rows, rows_per_subject = len(problem.matrix), problem.standardized.rows_per_subject
    return summarize_quantiles(statistics, pointwise.residual_variance, n_rows, rows_per_subject)


def _select_locations(
    problem: RegressionProblem, pointwise: PointwiseEstimates, summary: QuantileSummary
) -> Ints:
    """Select evenly spaced locations with high counts, preferring those without ties."""
    locations = problem.sample.layout.panels.ravel()
    locations = locations[np.isfinite(pointwise.residual_variance[locations])]
    counts = pointwise.counts[locations]
    locations = locations[counts >= counts.max() / 2]
    is_untied = np.isfinite(summary.skewness[locations])
    locations = locations[is_untied] if is_untied.any() else locations
    n_selected = min(len(locations), MAX_POOLED_LOCATIONS)
    return np.sort(np.take(locations, np.linspace(0, len(locations) - 1, n_selected).astype(int)))


def _transfer_smoothing(
    coefficients: Floats,
    rank_slopes: Floats,
    smoothed_slopes: Floats,
    solver: RobustRidge,
    is_shrunk: Bools,
) -> None:
    """Smooth the terms outside ``is_shrunk`` in place, and refit the other columns given them.

    These terms have nearly the same errors as ``rank_slopes``, so ``rank_slopes - smoothed_slopes``
    is subtracted from ``coefficients``, scaled by a projection factor in [0, 1].
    """
    gram, penalty = solver.gram, solver.prior.penalty
    term_indices = 1 + np.flatnonzero(~is_shrunk[1 : rank_slopes.shape[1] + 1])
    unsmoothed_slopes = np.nan_to_num(rank_slopes[:, term_indices - 1])
    smoothing_residuals = np.nan_to_num(unsmoothed_slopes - smoothed_slopes[:, term_indices - 1])
    rank_cross_products = (smoothing_residuals * unsmoothed_slopes).sum(axis=0)
    model_cross_products = (smoothing_residuals * coefficients[:, term_indices]).sum(axis=0)
    smoothing_residuals *= np.clip(
        model_cross_products / np.maximum(rank_cross_products, 1e-100), 0, 1
    )
    other_columns = np.setdiff1d(np.arange(len(gram)), term_indices)
    block_indices = np.ix_(other_columns, other_columns)
    update_matrix = -np.eye(len(gram))[term_indices]
    update_matrix[:, other_columns] = gram[
        np.ix_(term_indices, other_columns)
    ] @ invert_penalized_gram(gram[block_indices], penalty[block_indices])
    coefficients += smoothing_residuals @ update_matrix
