"""The shared priors of a location-scale model, estimated on a subsample of its locations.

Arrays are (location, row) on the latent scale, with 0 where a value is missing.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from fda_lib.core.arrays import Bools, Floats, Ints, build_membership_matrix
from fda_lib.marginals.tails import fit_tails
from fda_lib.regression.robust_ridge import (
    MAX_SQUARED_ERROR,
    LatentRows,
    RidgeFit,
    RobustRidge,
    compute_log_scale_scores,
)
from fda_lib.regression.shrinkage import fit_hierarchical_prior, invert_penalized_gram

MAX_ITERATIONS = 5
# Iteration stops when the maximum change in the shared location is below LOCATION_TOLERANCE
# residual sds, and the sd of the change in the shared log scale is below LOG_SCALE_TOLERANCE.
LOCATION_TOLERANCE, LOG_SCALE_TOLERANCE = 0.05, 0.03
# The degrees of freedom subtracted from each group of the log scale. A single coefficient then
# needs a z-score of about 2 to be kept.
LOG_SCALE_SPARSITY = 0.5
# Location-specific log-scale slopes are fitted only if shrinkage retains more than
# MIN_LOCATION_SCALE_FRACTION of some coefficient. Heuristic: sampling error in the prior alone
# gives a fraction of about 0.1.
MIN_LOCATION_SCALE_FRACTION = 0.25
# Leverages are clipped at MAX_LEVERAGE. Heuristic: above it, sampling error dominates the
# leave-one-out residual. A lower limit underestimates the scale of a group of three.
MAX_LEVERAGE = 0.9
# In fit_pooled_tails, the weight of outlying rows decreases linearly to 0 as their fraction reaches
# CONTAMINATION_FRACTION, and their errors are winsorised at MAX_OUTLIER_ERROR. Both are heuristic.
CONTAMINATION_FRACTION, MAX_OUTLIER_ERROR = 0.04, 6.0


@dataclass(frozen=True, eq=False, kw_only=True)
class WeightedDesign:
    """The predictors of the location and log scale. Each subject has a total weight of 1."""

    location_columns: Floats  # (row, column): a column of ones, then centred columns
    scale_columns: Floats
    location_penalties: Floats  # (group, column, column)
    max_location_precisions: Floats  # (group,)
    scale_penalties: Floats
    subject_codes: Ints

    @cached_property
    def weights(self) -> Floats:
        return np.asarray(1 / np.bincount(self.subject_codes)[self.subject_codes])

    def compute_leverages(self, columns: Floats, penalty: Floats) -> Floats:
        """Compute the weight of each row's subject in the row's own fitted value.

        The rows of ``columns`` are weighted already.
        """
        subject_sums = columns
        if self.weights.min() < 1:
            subject_sums = (build_membership_matrix(self.subject_codes) @ columns)[
                self.subject_codes
            ]
        leverages = np.vecdot(
            columns @ invert_penalized_gram(columns.T @ columns, penalty), subject_sums
        )
        return np.asarray(leverages.clip(1e-9, MAX_LEVERAGE))


class LocationEstimates(NamedTuple):
    """Each location's coefficients, the intercept first."""

    location_coefficients: Floats
    scale_coefficients: Floats
    residual_sd: Floats  # inflated to estimate the out-of-sample sd


class PooledModel(NamedTuple):
    """The priors and row weights under which each location is fitted."""

    design: WeightedDesign
    solver: RobustRidge
    leverages: Floats
    scale_projection: Floats  # (row, column): from log-scale scores to location-specific slopes
    scale_offset: Floats  # the shared coefficients minus the projection of the shared scores

    def fit_locations(self, rows: LatentRows) -> LocationEstimates:
        fit, weights, missing = self.solver.fit(rows), self.design.weights, rows.missing
        scale_coefficients = np.tile(self.scale_offset, (len(missing), 1))
        if self.scale_projection.any():
            leverage_factors = 1 / (1 - self.leverages)
            scores = compute_log_scale_scores(fit.residuals, missing, fit.sd, leverage_factors)
            scale_coefficients += scores @ self.scale_projection
        subject_counts = weights.sum() - missing @ weights if missing.any() else weights.sum()
        inflation_factor = subject_counts / np.maximum(subject_counts - fit.degrees_of_freedom, 1)
        return LocationEstimates(fit.coefficients, scale_coefficients, fit.sd * inflation_factor)


class PooledFit(NamedTuple):
    """A pooled model, with its fit to the subsample that it was estimated from."""

    model: PooledModel
    ridge: RidgeFit
    loo_log_scales: Floats  # (location, row): each fitted without its row's subject


def count_independent_locations(residuals: Floats) -> float:
    """Estimate the effective number of independent locations in (location, row) ``residuals``."""
    n_locations, n_rows = residuals.shape
    unit_residuals = residuals / (np.linalg.norm(residuals, axis=1, keepdims=True) + 1e-300)
    squared_correlation_sum = ((unit_residuals @ unit_residuals.T) ** 2).sum() - n_locations * (
        n_locations - 1
    ) / n_rows
    return float(n_locations**2 / np.clip(squared_correlation_sum, n_locations, n_locations**2))


def fit_pooled_model(
    design: WeightedDesign, rows: LatentRows, imputed: Floats, n_independent: float
) -> PooledFit:
    """Alternate between the priors of the location and of the log scale.

    ``imputed`` is ``rows`` with fitted values where they are missing.
    """
    columns, scale_columns = design.location_columns, design.scale_columns
    weights = design.weights
    sqrt_weights = np.sqrt(weights)[:, None]
    whitened_scale_columns = scale_columns * sqrt_weights
    n_subjects, log_scales = float(weights @ (~rows.missing).mean(axis=0)), np.zeros(len(columns))
    sparsity = LOG_SCALE_SPARSITY, LOG_SCALE_SPARSITY / n_independent
    shared_fit = np.full(len(columns), np.inf)
    for _ in range(MAX_ITERATIONS):
        scales = np.exp(log_scales)
        row_factors = sqrt_weights / scales[:, None]
        whitened_columns = columns * row_factors
        prior = fit_hierarchical_prior(
            whitened_columns,
            imputed.T * row_factors,
            design.location_penalties,
            n_subjects,
            max_precisions=design.max_location_precisions,
        )
        leverages = design.compute_leverages(whitened_columns, prior.penalty)
        shared_leverages = design.compute_leverages(whitened_columns, prior.shared_penalty)
        solver = RobustRidge(
            columns, weights, scales, np.maximum(leverages, shared_leverages), prior
        )
        ridge_fit = solver.fit(rows)
        clip_limits = np.outer(np.where(rows.is_tied, np.inf, ridge_fit.sd), solver.thresholds)
        imputed = (
            ridge_fit.coefficients @ columns.T
            + ridge_fit.residuals.clip(-clip_limits, clip_limits) * scales
        )
        leverages += np.maximum(shared_leverages - leverages, 0) / n_independent
        scores = compute_log_scale_scores(
            ridge_fit.residuals, rows.missing, ridge_fit.sd, 1 / (1 - leverages)
        )
        scores[rows.is_tied] = 0  # ties at a bound reduce the residuals, regardless of the scale
        responses = (scores + log_scales).T * sqrt_weights
        scale_prior = fit_hierarchical_prior(
            whitened_scale_columns, responses, design.scale_penalties, n_subjects, sparsity
        )
        previous_log_scales, log_scales = log_scales, scale_columns[:, 1:] @ scale_prior.shared[1:]
        previous_fit, shared_fit = shared_fit, columns @ prior.shared
        location_change = abs(shared_fit - previous_fit).max() / (ridge_fit.sd.mean() + 1e-100)
        if (
            location_change < LOCATION_TOLERANCE
            and (log_scales - previous_log_scales).std() < LOG_SCALE_TOLERANCE
        ):
            break
    weighted_columns, shared_scores = scale_columns * weights[:, None], scores.mean(axis=0)
    projection = weighted_columns @ invert_penalized_gram(
        scale_columns.T @ weighted_columns, scale_prior.penalty
    )
    projection *= (projection * scale_columns)[:, 1:].sum(axis=0).max(
        initial=0
    ) > MIN_LOCATION_SCALE_FRACTION
    offset = scale_prior.shared - shared_scores @ projection
    loo_log_scales = (scores @ projection + offset)[:, 1:] @ scale_columns[:, 1:].T
    for penalty, component in (
        (scale_prior.shared_penalty, shared_scores),
        (scale_prior.penalty, scores - shared_scores),
    ):
        slope_leverages = (
            design.compute_leverages(whitened_scale_columns, penalty) - 1 / weights.sum()
        )
        loo_log_scales -= slope_leverages * component
    model = PooledModel(design, solver, leverages, projection, offset)
    return PooledFit(model, ridge_fit, loo_log_scales)


def fit_pooled_tails(
    fit: PooledFit, latent: Floats, is_outlier: Bools, n_independent: float
) -> tuple[float, Floats]:
    """Fit a factor for the residual sds, and the tail weights, to leave-one-out errors.

    ``latent`` is not clipped, includes the outlying rows, and has NaN where missing.
    """
    design, ridge_fit = fit.model.design, fit.ridge
    subject_counts = ((np.isfinite(latent) & ~is_outlier) @ design.weights)[:, None]
    errors = (latent - ridge_fit.coefficients @ design.location_columns.T) / (
        ridge_fit.sd[:, None] + 1e-100
    )
    squared_errors = np.minimum((errors / fit.model.solver.scales) ** 2, MAX_SQUARED_ERROR)
    loo_variances = np.maximum(subject_counts - squared_errors, subject_counts / 10) / np.maximum(
        subject_counts - 1, 1
    )
    errors *= np.maximum(subject_counts - ridge_fit.degrees_of_freedom[:, None], 1) / subject_counts
    errors /= np.sqrt(loo_variances) * (1 - fit.model.leverages) * np.exp(fit.loo_log_scales)
    errors[:, is_outlier] = errors[:, is_outlier].clip(-MAX_OUTLIER_ERROR, MAX_OUTLIER_ERROR)
    outlier_weight = max(1 - is_outlier.mean() / CONTAMINATION_FRACTION, 0)
    weights = design.weights * np.where(is_outlier, outlier_weight, 1) * n_independent / len(latent)
    is_observed = np.isfinite(errors)
    return fit_tails(errors[is_observed], np.broadcast_to(weights, errors.shape)[is_observed])
