"""Estimates with their influence values, whose sum of squares is the sandwich variance."""

from typing import NamedTuple

import numpy as np

from fda_lib.core.arrays import Floats
from fda_lib.inference.influence import (
    add_transformation_error,
    compute_hc2_factors,
    compute_row_weights,
    expand_patterns,
    find_estimable,
)
from fda_lib.pointwise.design import StandardizedDesign
from fda_lib.pointwise.latent import LatentFit


class InfluenceValues(NamedTuple):
    """Estimates as (location, contrast), and influence values with a last axis of subjects."""

    estimate: Floats
    total: Floats
    # The residuals' contribution to ``total``. The latent scale term reduces the variance of an
    # estimate that sampling error has inflated, so ``residual`` gives a lower bound on the
    # variance.
    residual: Floats
    homoscedastic_variance: Floats
    degrees_of_freedom: Floats  # of the sandwich variance, if the noise is homoscedastic
    log_scale: Floats | None = None  # the influence on the log of the estimate's scale factor

    @classmethod
    def from_fit(
        cls, fit: LatentFit, design: StandardizedDesign, contrasts: Floats
    ) -> InfluenceValues:
        """Return the influence on standardised ``contrasts`` of the coefficients."""
        weights = compute_row_weights(fit, design, contrasts @ fit.grams.inverse)
        hc2_weights = weights * compute_hc2_factors(fit, design, weights)
        residuals, scale = fit.regression.residuals[:, None], fit.scale[:, None]
        row_influence = expand_patterns(fit, hc2_weights) * residuals
        add_transformation_error(row_influence, fit, design, weights)
        row_influence /= scale[:, None]
        estimate = fit.regression.coefficients @ contrasts.T / scale
        total_influence = residual_influence = design.sum_by_subject(row_influence)
        if fit.sorted_rows is not None:  # the latent scale is set by this sample's variance
            excess_squares = np.square(fit.scores)
            excess_squares -= ~fit.missing
            slopes = -estimate / (2 * np.maximum(fit.counts, 1)[:, None])
            total_influence = slopes[..., None] * design.sum_by_subject(excess_squares)[:, None]
            total_influence += residual_influence
        variance = compute_homoscedastic_variance(fit, design, weights, residuals)
        return cls(
            estimate=np.where(find_estimable(fit, contrasts), estimate, np.nan),
            total=total_influence,
            residual=residual_influence,
            homoscedastic_variance=variance / scale**2,
            degrees_of_freedom=compute_degrees_of_freedom(fit, design, weights),
        )


def sum_products(first: Floats, second: Floats) -> Floats:
    """Return inner products along the last axis. For influence values, these are covariances."""
    products: Floats = np.vecdot(first, second)
    return products


def divide_or_zero(numerator: Floats, denominator: Floats) -> Floats:
    """Divide where ``denominator`` is positive, and return 0 where it is not or is NaN."""
    is_positive = denominator > 0
    return np.where(is_positive, numerator / np.where(is_positive, denominator, 1), 0)


def compute_homoscedastic_variance(
    fit: LatentFit, design: StandardizedDesign, weights: Floats, residuals: Floats
) -> Floats:
    """Return the variance of (pattern, contrast, row) ``weights`` times the noise.

    The noise has the pooled variance of the (location, 1 or contrast, row) ``residuals``, and
    their pooled covariance between the rows of a subject.
    """
    residual_squares = sum_products(residuals, residuals)
    variance: Floats = residual_squares / fit.degrees_of_freedom[:, None]
    row_norms = expand_patterns(fit, sum_products(weights, weights))
    if not design.has_repeats:
        return variance * np.asarray(row_norms)
    residual_sums, weight_sums = design.sum_by_subject(residuals), design.sum_by_subject(weights)
    visit_counts = design.sum_by_subject((~fit.missing).astype(float))[:, None]
    # Estimated from the deviations, the within-subject variance is positive. The total variance
    # minus a pairwise covariance need not be, if the visits are unbalanced and highly correlated.
    within_squares = residual_squares - divide_or_zero(residual_sums**2, visit_counts).sum(axis=2)
    within_variance = divide_or_zero(within_squares, np.maximum(visit_counts - 1, 0).sum(axis=2))
    covariance = variance - within_variance.clip(0, variance)
    subject_norms = expand_patterns(fit, sum_products(weight_sums, weight_sums))
    return np.asarray((variance - covariance) * row_norms + covariance * subject_norms)


def compute_degrees_of_freedom(
    fit: LatentFit, design: StandardizedDesign, weights: Floats
) -> Floats:
    """Return Satterthwaite's degrees of freedom for (pattern, contrast, row) ``weights``."""
    effective_size = expand_patterns(fit, compute_effective_size(design.sum_by_subject(weights**2)))
    degrees_of_freedom: Floats = np.minimum(effective_size - 1, fit.degrees_of_freedom[:, None])
    return degrees_of_freedom


def compute_effective_size(variances: Floats) -> Floats:
    """Return the effective number of terms in ``variances``, along the last axis."""
    return divide_or_zero(variances.sum(axis=-1) ** 2, sum_products(variances, variances))
