"""The change in the mean response of a copula model when covariates change, and its influence.

The response and its score are each a polynomial in the latent normal variable, so the model's mean
at any covariates follows from normal moments. This plug-in estimate is biased where the model is
misspecified, as when the groups of a skewed response differ in variance. Adding the regression of
the response's residuals removes that bias, as in augmented inverse-probability weighting (Robins,
Rotnitzky and Zhao, 1994). The correction is never shrunk: a bias too small to detect is still large
enough to make a simultaneous band undercover.
"""

from typing import NamedTuple

import numpy as np

from fda_lib.core.arrays import Floats
from fda_lib.inference.influence import (
    compute_hc2_factors,
    compute_row_weights,
    expand_patterns,
    find_estimable,
)
from fda_lib.inference.quantile_polynomial import (
    QuantileBasis,
    compute_normal_moments,
    differentiate_moments,
)
from fda_lib.inference.sandwich import (
    InfluenceValues,
    compute_degrees_of_freedom,
    compute_homoscedastic_variance,
    divide_or_zero,
    sum_products,
)
from fda_lib.pointwise.design import StandardizedDesign
from fda_lib.pointwise.latent import LatentFit

# A polynomial can decrease where the response is at a floor. Heuristic: its slope is at least
# MIN_SLOPE_FRACTION times the mean slope.
MIN_SLOPE_FRACTION = 0.1
# A sum of squares below TOLERANCE times its scale is treated as rounding error or ridge bias.
TOLERANCE = 1e-4


class Intervention(NamedTuple):
    """A change of covariates, and the groups that its effect is averaged over."""

    settings: Floats  # (2, row, column): the centred design before and after the change
    group_weights: Floats  # (group, row), each summing to 1
    combinations: Floats  # (result, group): each group, then any differences between groups

    @property
    def contrasts(self) -> Floats:
        """The mean change of the design, as (group, column)."""
        contrasts: Floats = self.group_weights @ (self.settings[1] - self.settings[0])
        return contrasts


class _QuantileFit(NamedTuple):
    """The polynomial of the response or of its score. Locations are along the first axis."""

    coefficients: Floats  # (location, 1, power)
    influence: Floats  # (location, power, subject)
    slope: Floats  # (location, group): the derivative of the mean by a latent shift


def compute_effect_influence(
    fit: LatentFit, design: StandardizedDesign, intervention: Intervention
) -> InfluenceValues:
    """Return the unsmoothed effects of a copula model, in the response's units."""
    assert fit.sorted_rows is not None
    assert fit.sorted_scores is not None
    order, values, counts = fit.sorted_rows
    basis = QuantileBasis.from_scores(fit.sorted_scores, order, counts)
    sorted_responses = np.where(basis.is_observed, values - values[:, :1], 0)
    sorted_scores = np.take_along_axis(fit.scores, order, axis=1)
    contrasts = design.standardize_contrasts(intervention.contrasts)
    weights = compute_row_weights(fit, design, contrasts @ fit.grams.inverse)
    row_weights = expand_patterns(fit, weights)
    hc2_weights = expand_patterns(fit, weights * compute_hc2_factors(fit, design, weights))

    offsets = _fit_dropout_offsets(fit, design, intervention.group_weights, row_weights)
    observed_moments, moments_before, moments_after = _compute_latent_moments(
        fit, design, intervention, offsets, _compute_mean_slope(basis, sorted_scores)
    )
    # change, measured_change and derivative are (location, group, power). measured_change is the
    # change in the moments that row_weights estimate.
    change, measured_change = moments_after - moments_before, row_weights @ observed_moments.mT
    derivative = differentiate_moments((moments_before + moments_after) / 2)

    def fit_quantiles(sorted_values: Floats) -> _QuantileFit:
        coefficients = basis.fit_coefficients(sorted_values)[:, None]
        min_slope = MIN_SLOPE_FRACTION * _compute_mean_slope(basis, sorted_values)
        return _QuantileFit(
            coefficients=coefficients,
            influence=design.sum_by_subject(basis.compute_influence(sorted_values)),
            slope=np.maximum(sum_products(derivative, coefficients), min_slope),
        )

    response_fit, score_fit = fit_quantiles(sorted_responses), fit_quantiles(sorted_scores)
    residuals = basis.restore_row_order(sorted_responses)[:, None]
    residuals = (residuals - response_fit.coefficients @ observed_moments) * ~fit.missing[:, None]
    estimate = sum_products(change, response_fit.coefficients) + sum_products(
        row_weights, residuals
    )
    residual_influence = design.sum_by_subject(hc2_weights * residuals)
    total_influence = residual_influence + (change - measured_change) @ response_fit.influence

    # The slope of the response on the score multiplies the effect of a latent shift, but not an
    # additive effect. ``dependence`` regresses the estimate's relative error on that of the slope.
    response_scale, score_scale = (
        divide_or_zero(derivative @ polynomial.influence, polynomial.slope[..., None])
        for polynomial in (response_fit, score_fit)
    )
    log_scale = response_scale - score_scale
    dependence = divide_or_zero(
        estimate * sum_products(total_influence, log_scale),
        estimate**2 * sum_products(log_scale, log_scale),
    )
    log_scale *= dependence.clip(0, 1)[..., None]

    combinations = intervention.combinations
    absolute_weights = abs(combinations)
    is_estimable = ~find_estimable(fit, contrasts) @ absolute_weights.T == 0
    variance = compute_homoscedastic_variance(fit, design, weights, residuals)
    return InfluenceValues(
        estimate=np.where(is_estimable, estimate @ combinations.T, np.nan),
        total=combinations @ total_influence,
        residual=combinations @ residual_influence,
        homoscedastic_variance=variance @ absolute_weights.T,
        degrees_of_freedom=compute_degrees_of_freedom(fit, design, combinations @ weights),
        log_scale=absolute_weights / absolute_weights.sum(axis=1, keepdims=True) @ log_scale,
    )


def _compute_mean_slope(basis: QuantileBasis, sorted_values: Floats) -> Floats:
    """Return the (location, 1) least-squares slope on the latent scores."""
    observed_mask, latent_scores = basis.powers[:, 0], basis.powers[:, 1]
    centered_scores = (
        latent_scores
        - observed_mask
        * divide_or_zero(latent_scores.sum(axis=1), observed_mask.sum(axis=1))[:, None]
    )
    slope = divide_or_zero(
        sum_products(centered_scores, sorted_values), sum_products(centered_scores, centered_scores)
    )
    return slope[:, None]


def _fit_dropout_offsets(
    fit: LatentFit, design: StandardizedDesign, group_weights: Floats, row_weights: Floats
) -> Floats:
    """Return the (location, row) part of each subject's mean residual predicted by dropout.

    A within-subject estimate depends on the retained subjects, at whose latent means the quantile
    function may be steeper. So in each group, the subjects' mean residuals are regressed on their
    sums of squared ``row_weights``.
    """
    if not design.has_repeats:
        return np.zeros((len(fit.counts), 1))
    visit_counts = design.sum_by_subject((~fit.missing).astype(float))[:, None]
    mean_residuals = divide_or_zero(
        design.sum_by_subject(fit.regression.residuals)[:, None], visit_counts
    )
    probabilities = design.sum_by_subject(group_weights) * (visit_counts > 0)
    probabilities = divide_or_zero(probabilities, probabilities.sum(axis=2, keepdims=True))

    def average_by_group(by_subject: Floats) -> Floats:
        return sum_products(probabilities, by_subject)[..., None]

    information = design.sum_by_subject(row_weights**2)
    total_information = information.sum(axis=2, keepdims=True)
    subject_sums = design.sum_by_subject(row_weights)
    is_within = sum_products(subject_sums, subject_sums)[..., None] < TOLERANCE * total_information
    centered_information = information - average_by_group(information)
    variance = (
        average_by_group(centered_information**2) + TOLERANCE * average_by_group(information) ** 2
    )
    fitted_means = (
        average_by_group(mean_residuals)
        + divide_or_zero(average_by_group(centered_information * mean_residuals), variance)
        * centered_information
    )
    offsets = (fitted_means * is_within)[..., design.subject_codes] * (group_weights > 0)
    return np.asarray(offsets.sum(axis=1))


def _compute_latent_moments(
    fit: LatentFit,
    design: StandardizedDesign,
    intervention: Intervention,
    offsets: Floats,
    attenuation: Floats,
) -> tuple[Floats, Floats, Floats]:
    """Return the (location, power, row) moments, then the groups' means at the two settings.

    Tied scores are censored latent values. To first order, their coefficients are the latent ones
    times ``attenuation``, the slope of the scores on the latent values.
    """
    coefficients = divide_or_zero(fit.regression.coefficients[:, 1:], attenuation)
    offsets = divide_or_zero(offsets, attenuation)
    means = coefficients @ design.matrix[:, 1:].T + offsets
    explained_variance = sum_products(means, means) / means.shape[1]
    shrinkage = 1 / np.sqrt(np.maximum(explained_variance, 1))[:, None]  # the latent variance is 1
    slopes, variances = (
        coefficients * shrinkage / design.column_sd,
        np.maximum(1 - explained_variance, 0),
    )
    moments_before, moments_after = (
        intervention.group_weights
        @ compute_normal_moments(slopes @ setting.T + offsets * shrinkage, variances).mT
        for setting in intervention.settings
    )
    return compute_normal_moments(means * shrinkage, variances), moments_before, moments_after
