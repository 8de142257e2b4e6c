"""Confidence limits around unsmoothed estimates, by a multiplier bootstrap of influence values.

The bootstrap sets the pointwise level that gives simultaneous coverage (Chernozhukov, Chetverikov
and Kato, 2013). Each limit is then Student's t with a sandwich variance. A sample without the tail
values of its population has both a large error and an underestimated variance, so three corrections
are pooled over locations: a variance floor, the skewness, and the scale error.
"""

from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

import numpy as np
from scipy import special

from fda_lib.core.arrays import Bools, Floats
from fda_lib.core.parallel import concatenate_locations
from fda_lib.inference.sandwich import (
    InfluenceValues,
    compute_effective_size,
    divide_or_zero,
    sum_products,
)
from fda_lib.pointwise.design import StandardizedDesign
from fda_lib.pointwise.latent import LatentFit

# Limits are infinite if the variance has fewer than MIN_DEGREES_OF_FREEDOM, as in a group of one or
# two, or if the t quantile exceeds MAX_CRITICAL_VALUE. Heuristics: such limits are uninformative.
MIN_DEGREES_OF_FREEDOM, MAX_CRITICAL_VALUE = 1.5, 100.0
# A location is tied if one value spans TIED_VIGINTILE_COUNT of the 20 intervals between its
# vigintiles. Heuristic: if a value has probability below 0.2, a group of 8 is constant at that
# value with probability under 3e-6.
TIED_VIGINTILE_COUNT = 4
# The variance of the log scale is at least SCALE_VARIANCE_FACTOR times its mean over the locations.
# Tuned on lognormal responses (log sd 1 and 1.5, 60 to 100 subjects, 3 to 200 locations), where a
# factor of 1.5 gave 94% to 98% coverage and no pooling 43% to 95%.
SCALE_VARIANCE_FACTOR = 1.75
# Heuristics for a location that one outlier dominates. MAX_LOG_SCALE_SD bounds the sd of its log
# scale, so that it does not inflate the pooled variance. MAX_SCALE_FACTOR bounds the factor by
# which the scale error multiplies a limit.
MAX_LOG_SCALE_SD, MAX_SCALE_FACTOR = 0.6, 20.0
# The mean absolute skewness is clipped at MAX_SAMPLE_SKEWNESS, since one outlier brings it near 1.
# This is its value for the mean of 30 lognormal values with a log sd of 2.
MAX_SAMPLE_SKEWNESS = 0.62
# With 48 ELLIPSE_ANGLES, the error of a maximum over the ellipse is under 0.3% of the half-width.
ELLIPSE_ANGLES = np.linspace(0, 2 * np.pi, 48, endpoint=False)


def _find_tied_locations(fit: LatentFit) -> Bools:
    if fit.sorted_rows is None:
        values = np.sort(np.where(fit.missing, np.nan, fit.scores), axis=1)
    else:
        values = fit.sorted_rows.values
    indices = np.outer(fit.counts - 1, np.linspace(0, 1, 21)).round().astype(np.intp)
    vigintiles, lag = np.take_along_axis(values, indices, axis=1), TIED_VIGINTILE_COUNT
    is_tied: Bools = (vigintiles[:, lag:] == vigintiles[:, :-lag]).any(axis=1)
    return is_tied


class SamplingErrors(NamedTuple):
    """Moments of the errors, as (location, contrast).

    The truth is ``(estimate + additive error) * exp(scale error)``.
    """

    estimate: Floats
    total_variance: Floats
    additive_variance: Floats
    scale_variance: Floats
    covariance: Floats
    skewness: Floats
    degrees_of_freedom: Floats
    homoscedastic_variance: Floats
    variance_ratio: Floats  # the sandwich variance divided by homoscedastic_variance
    residual_degrees_of_freedom: Floats  # (location, 1)
    is_tied: Bools  # (location, 1)
    is_linear: Bools  # (location, 1): the response is not ranked


class BootstrapSummary(NamedTuple):
    """Standard errors, bootstrap maxima and sums over the locations."""

    errors: SamplingErrors
    variance_contributions: Floats  # (contrast, subject): fractions, summed over the locations
    contribution_counts: Floats  # (contrast, subject): the number of locations in that sum
    maxima: Floats  # (contrast, draw): the largest squared z

    @classmethod
    def from_influence(
        cls,
        influence: InfluenceValues,
        fit: LatentFit,
        design: StandardizedDesign,
        multipliers: Floats | None,
    ) -> BootstrapSummary:
        """Summarise a block. Without (subject, draw) ``multipliers`` there are no maxima."""
        estimate, total_influence, residual_influence = (
            influence.estimate,
            influence.total,
            influence.residual,
        )
        is_estimable = np.isfinite(estimate)
        additive_variance = total_variance = sum_products(total_influence, total_influence)
        residual_variance = sum_products(residual_influence, residual_influence)
        normalized_influence = normalize_influence(total_influence, is_estimable)
        scale_variance = covariance = np.zeros_like(estimate)
        if (log_scale := influence.log_scale) is not None:
            log_scale_sd = np.sqrt(sum_products(log_scale, log_scale))[..., None]
            log_scale = log_scale / np.maximum(log_scale_sd / MAX_LOG_SCALE_SD, 1)
            additive_influence = total_influence - estimate[..., None] * log_scale
            additive_variance = sum_products(additive_influence, additive_influence)
            covariance = sum_products(additive_influence, log_scale)
            scale_variance = sum_products(log_scale, log_scale)
        n_subjects = total_influence.shape[2]
        errors = SamplingErrors(
            estimate=estimate,
            total_variance=total_variance,
            additive_variance=np.maximum(additive_variance, residual_variance),
            scale_variance=scale_variance,
            covariance=covariance,
            skewness=divide_or_zero(
                sum_products(residual_influence**2, residual_influence), residual_variance**1.5
            ),
            degrees_of_freedom=influence.degrees_of_freedom,
            homoscedastic_variance=influence.homoscedastic_variance,
            variance_ratio=divide_or_zero(residual_variance, influence.homoscedastic_variance),
            residual_degrees_of_freedom=np.fmin(fit.degrees_of_freedom, n_subjects)[:, None],
            is_tied=_find_tied_locations(fit)[:, None],
            is_linear=np.full((len(estimate), 1), fit.sorted_rows is None),
        )
        is_observed = ~fit.missing
        if design.has_repeats:
            is_observed = design.sum_by_subject(1.0 * is_observed) > 0
        if multipliers is None:
            multipliers = np.empty((n_subjects, 0), np.float32)
        draws = (
            by_location @ multipliers for by_location in normalized_influence.transpose(1, 0, 2)
        )
        return cls(
            errors=errors,
            variance_contributions=np.einsum(
                "lki,lki->ki", normalized_influence, normalized_influence, dtype=float
            ),
            contribution_counts=is_estimable.T.astype(float) @ is_observed,
            maxima=np.stack([np.square(z, out=z).max(axis=0) for z in draws]),
        )

    @classmethod
    def merge_blocks(cls, blocks: Sequence[BootstrapSummary]) -> BootstrapSummary:
        errors, contributions, counts, maxima = zip(*blocks, strict=True)
        return cls(
            errors=concatenate_locations(errors),
            variance_contributions=reduce(np.add, contributions),
            contribution_counts=reduce(np.add, counts),
            maxima=reduce(np.maximum, maxima),
        )

    def compute_limits(self, level: float, multipliers: Floats | None) -> tuple[Floats, Floats]:
        """Return the lower and upper limits, which are pointwise without ``multipliers``."""
        errors = self.errors
        tail_probability: Floats = np.full(len(self.maxima), (1 - level) / 2)
        if multipliers is not None:
            tail_probability = self._compute_tail_probability(level, multipliers)
        # A pointwise interval without a scale error is Welch's, with no first-order skewness term.
        skewness: Floats = np.zeros_like(tail_probability)
        if multipliers is not None or errors.scale_variance.any():
            skewness = self._average_locations(errors.skewness)
        t_quantile = _compute_t_quantile(self._estimate_degrees_of_freedom(), tail_probability)
        is_bounded = errors.degrees_of_freedom >= MIN_DEGREES_OF_FREEDOM
        is_bounded &= t_quantile <= MAX_CRITICAL_VALUE
        is_bounded |= errors.homoscedastic_variance == 0  # as for a contrast of zeros
        t_quantile = np.where(is_bounded, t_quantile, 1.0)
        # The Cornish-Fisher term of a studentised mean (Johnson, 1978). It never narrows the band.
        z_quantile, sd = -special.ndtri(tail_probability), np.sqrt(errors.additive_variance)
        skewness_shift = skewness * (2 * z_quantile**2 + 1) / 6
        outward_skewness = self._estimate_outward_skewness(multipliers is not None)
        outward_shift = outward_skewness * (2 * z_quantile * t_quantile + 1) / 6
        relative_estimate = divide_or_zero(errors.estimate, t_quantile * sd)
        min_half_width, limits = self._compute_min_half_width(tail_probability), []
        for sign in (-1, 1):
            # outward_shift is tapered to 0 where Student's limit is at 0, so it costs no power.
            taper = np.clip(1 + sign * relative_estimate, 0, 1)
            critical_value = t_quantile + np.maximum(sign * skewness_shift, taper * outward_shift)
            half_width = np.maximum(critical_value * sd, min_half_width)
            limit = self._maximize_over_ellipse(sign, half_width, t_quantile)
            limit = sign * np.where(is_bounded, limit, np.inf)
            limits.append(np.where(np.isnan(errors.estimate), np.nan, limit))
        return limits[0], limits[1]

    def _average_locations(self, by_location: Floats) -> Floats:
        is_estimable = np.isfinite(self.errors.estimate)
        return divide_or_zero(by_location.sum(axis=0, where=is_estimable), is_estimable.sum(axis=0))

    def _estimate_outward_skewness(self, is_simultaneous: bool) -> Floats:
        """Return the skewness of a linear model's estimates away from zero, or 0 for other models.

        A skewed response has more variance where its mean is further into the tail, so an estimate
        is skewed in the direction of the effect, which can differ between locations. The sample
        skewness g of a sum is below 1 however long the tail is. Dividing by (1 - |g|)**2 corrects
        that. It is an empirical fit to the simulated quantiles of the studentised mean of 10 to 400
        lognormal, gamma and Pareto values.
        """
        errors = self.errors
        signed_skewness = errors.skewness * np.sign(errors.estimate) * errors.is_linear
        skewness = self._average_locations(signed_skewness).clip(0, MAX_SAMPLE_SKEWNESS)
        magnitude = self._average_locations(abs(errors.skewness)).clip(0, MAX_SAMPLE_SKEWNESS)
        corrected_skewness: Floats = skewness / (1 - magnitude) ** 2
        # To first order, skewness does not change the coverage of a two-sided pointwise interval.
        return corrected_skewness if is_simultaneous else corrected_skewness - skewness

    def _estimate_degrees_of_freedom(self) -> Floats:
        """Return each variance's degrees of freedom, given the subjects' pooled contributions.

        If a small group has a large variance, few subjects contribute most of the error. A subject
        that is often missing contributes more at each location where it is observed.
        """
        errors, contributions = self.errors, self.variance_contributions
        effective_size = divide_or_zero(
            contributions.sum(axis=1) ** 2 / np.isfinite(errors.estimate).sum(axis=0).clip(1),
            divide_or_zero(contributions**2, self.contribution_counts).sum(axis=1),
        )
        # Heuristic: above 5 subjects, use effective_size - 2 (at least 4) and not effective_size -
        # 1, since normalising each location underestimates their contribution.
        pooled = np.maximum(effective_size - 2, np.minimum(effective_size - 1, 4))
        mean_size = self._average_locations(errors.degrees_of_freedom) + 1
        relative_size = np.minimum(divide_or_zero(errors.degrees_of_freedom + 1, mean_size), 1)
        scaled = np.maximum((pooled + 1) * relative_size - 1, np.minimum(pooled, 2))
        return np.asarray(np.minimum(errors.degrees_of_freedom, scaled))

    def _compute_tail_probability(self, level: float, multipliers: Floats) -> Floats:
        """Return the one-sided pointwise probability that gives simultaneous coverage ``level``."""
        # Multipliers of fixed norm give the joint distribution of t statistics. Normal multipliers
        # would overestimate the correlation between locations, especially in a small group.
        contributions = self.variance_contributions
        variance_fractions = divide_or_zero(contributions, contributions.sum(axis=1, keepdims=True))
        effective_size = np.maximum(compute_effective_size(variance_fractions), 2)
        statistics = divide_or_zero(self.maxima, variance_fractions @ multipliers**2)
        critical_value = np.quantile(statistics, level, axis=1)
        two_sided_probability = special.betaincc(
            0.5, (effective_size - 1) / 2, np.minimum(critical_value / effective_size, 1)
        )
        tail_probability: Floats = (
            np.clip(two_sided_probability, (1 - level) / len(self.errors.estimate), 1 - level) / 2
        )
        return tail_probability

    def _compute_min_half_width(self, tail: Floats) -> Floats:
        """Return the lower bound on the half-width: that of the pooled-variance interval.

        The variance is multiplied by the mean ``variance_ratio`` if that is below 1, as for a small
        group with low variance. Tied locations are not scaled, since a group can be constant there.
        """
        errors = self.errors
        variance_ratio = np.minimum(self._average_locations(errors.variance_ratio), 1)
        variance = np.where(errors.is_tied, 1, variance_ratio) * errors.homoscedastic_variance
        t_quantile = _compute_t_quantile(errors.residual_degrees_of_freedom, tail)
        return np.asarray(t_quantile * np.sqrt(variance))

    def _maximize_over_ellipse(self, sign: int, half_width: Floats, critical: Floats) -> Floats:
        """Return the largest ``sign * truth`` over the confidence ellipse of the two errors."""
        errors = self.errors
        pooled_variance = SCALE_VARIANCE_FACTOR * self._average_locations(errors.scale_variance)
        correlated_error = critical * divide_or_zero(
            errors.covariance, np.sqrt(errors.additive_variance)
        )
        squared_radius = critical**2 * np.maximum(errors.scale_variance, pooled_variance)
        independent_error = np.sqrt(np.maximum(squared_radius - correlated_error**2, 0))
        maximum = np.full_like(half_width, -np.inf)
        for cosine, sine in zip(np.cos(ELLIPSE_ANGLES), np.sin(ELLIPSE_ANGLES), strict=True):
            scale = np.minimum(
                np.exp(correlated_error * cosine + independent_error * sine), MAX_SCALE_FACTOR
            )
            np.maximum(maximum, sign * (errors.estimate + half_width * cosine) * scale, out=maximum)
        return maximum


def normalize_influence(influence: Floats, is_estimable: Bools) -> Floats:
    """Scale to unit variance, as float32. A contrast that is not estimable gets zeros."""
    norms = np.sqrt(sum_products(influence, influence))
    is_valid = (is_estimable & (norms > 0))[..., None]
    normalized_influence = np.zeros(influence.shape, np.float32)
    return np.divide(influence, norms[..., None], out=normalized_influence, where=is_valid)


def _compute_t_quantile(degrees_of_freedom: Floats, tail: Floats) -> Floats:
    """Return (location, contrast) upper quantiles, once per rounded ``degrees_of_freedom``."""
    rounded_values = np.fmax(degrees_of_freedom, 1).round(1)
    unique_values, inverse_indices = np.unique(rounded_values, return_inverse=True)
    quantiles: Floats = -special.stdtrit(unique_values[:, None], tail)[
        inverse_indices, np.arange(len(tail))
    ]
    return quantiles
