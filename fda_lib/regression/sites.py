"""The offset and scale of a new site, from the errors of a few controls.

Each is shrunk towards its mean over the locations, as in ComBat (Johnson, Li and Rabinovic, 2007).
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from scipy.special import digamma, polygamma

from fda_lib.core.arrays import Bools, Floats, Ints, build_membership_matrix
from fda_lib.core.parallel import concatenate_locations, join_blocks, reduce_blocks, slice_locations
from fda_lib.marginals import tails
from fda_lib.regression.latent_model import LatentModel
from fda_lib.regression.outliers import MAD_TO_SD

MIN_CONTROLS = 3  # with fewer, an outlying control is confounded with the site
# Errors are winsorised at their median ± MAX_CENTERED_ERROR times the larger of the model's scale
# and the controls' robust sd. Heuristic: this is 3 sds if the sd is underestimated by a factor of
# 1.3.
MAX_CENTERED_ERROR = 4.0
# The prior sd of a site's log variance, averaged over locations: a factor of 1.3 in sd. Heuristic.
LOG_VARIANCE_PRIOR_SD = 0.5
# Shrinkage is limited to MAX_SHRINKAGE standard errors, which preserves a focal offset (Efron and
# Morris, 1972).
MAX_SHRINKAGE = 1.5
# A location's variance is not estimated if its fraction of tied values exceeds MAX_TIED_FRACTION.
MAX_TIED_FRACTION = 0.25
# Controls are rejected as being in other units if their sd differs from the predicted one by more
# than a factor of MAX_SD_RATIO, at the median location. Heuristic: it is below the factor of 10
# between centimetres and millimetres. With few controls the lower limit is smaller, so that it
# rejects controls in the right units with a probability of about FALSE_REJECTION_RATE at most.
MAX_SD_RATIO, FALSE_REJECTION_RATE = 8.0, 1e-4
# That median is over at most MAX_CHECKED_LOCATIONS evenly spaced locations. Heuristic.
MAX_CHECKED_LOCATIONS = 256
RANGE_Z_SCORE = 2.0  # the expected maximum of about 30 normal values


class _LocationMoments(NamedTuple):
    counts: Floats  # of subjects
    means: Floats
    mean_variances: Floats  # the sampling variance of each mean
    log_variances: Floats  # of the z-scores about the mean, bias-corrected; NaN if inestimable
    sd_ratios: Floats  # of the responses' sd to the predicted sd; NaN if not checked


class _ErrorMoments(NamedTuple):
    by_location: _LocationMoments
    by_subject: Floats  # (2, subject): the sum and the count of the centred errors


class SiteEffect(NamedTuple):
    """For each location: an offset in units of the scale, and a factor for the scale."""

    offset: Floats
    factor: Floats

    def apply(self, model: LatentModel, relative_scale: Floats | float = 1.0) -> LatentModel:
        """``relative_scale`` is the scale at the mean control row, divided by ``residual_sd``."""
        return model._replace(
            intercept=model.intercept + self.offset * model.residual_sd * relative_scale,
            residual_sd=model.residual_sd * self.factor,
        )


def adapt_latent_model(
    model: LatentModel, design: Floats, values: Any, subject_codes: Ints
) -> LatentModel:
    """Adapt ``model`` to the site of the controls' (row, location) ``values``."""
    compute_moments = partial(_compute_block_moments, design, subject_codes)
    has_values = join_blocks(lambda block: (~np.isnan(block).all(axis=0),), values)[0]
    locations = np.flatnonzero(has_values & np.isfinite(model.intercept))
    is_checked = np.zeros(len(has_values), bool)
    is_checked[locations[:: len(locations) // MAX_CHECKED_LOCATIONS + 1]] = True
    moments = reduce_blocks(compute_moments, _merge_moments, values, model, is_checked)
    effect = _shrink_moments(moments)
    return effect.apply(model, _predict_scale_at_mean(model, design) / model.residual_sd)


def estimate_common_effect(model: LatentModel, values: Floats, subject_codes: Ints) -> SiteEffect:
    """Estimate one effect for all locations from an irregular design's (1, observation) ``values``.

    ``model`` has one location for each observation, and no columns.
    """
    design = np.empty((1, 0))
    errors = model.compute_errors(design, values)
    sd_ratios = _compute_sd_ratios(values.T, lambda z: model.predict_quantile(design, z).T)
    return _shrink_moments(_compute_moments(errors.T, np.zeros((1, 2)), subject_codes, sd_ratios))


def _compute_sd_ratios(values: Floats, predict_quantile: Callable[[float], Floats]) -> Floats:
    """Divide the spread of (row, location) ``values`` by the predicted one; NaN if either is 0.

    Of the ratios of median absolute deviations and of ranges, return the one nearer 1. The first
    is unstable with a floor or two modes, and the second with an outlier.
    """

    def compute_ratio(compute_spread: Callable[[Floats], Floats], z: float) -> Floats:
        limits = [predict_quantile(sign * z) for sign in (-1, 1)]
        predictions = np.where(np.isnan(values), np.nan, limits).reshape(-1, values.shape[1])
        spreads = np.array([compute_spread(values), compute_spread(predictions)])
        observed, predicted = np.where(spreads > 0, spreads, np.nan)
        return np.asarray(observed / predicted)

    mad_ratio = compute_ratio(
        lambda rows: _compute_medians(abs(rows - _compute_medians(rows))), 1 / MAD_TO_SD
    )
    range_ratio = compute_ratio(
        lambda rows: np.fmax.reduce(rows) - np.fmin.reduce(rows), RANGE_Z_SCORE
    )
    is_range_nearer = abs(np.log(range_ratio)) < abs(np.log(mad_ratio))
    return np.asarray(np.where(is_range_nearer, range_ratio, mad_ratio))


def _check_units(sd_ratios: Floats, subject_counts: Floats) -> None:
    is_estimable = np.isfinite(sd_ratios) & (subject_counts > 1)
    if not is_estimable.any():
        return
    sd_ratio, n_subjects = np.median(
        [sd_ratios[is_estimable], subject_counts[is_estimable]], axis=1
    )
    # A median absolute deviation is below r with a probability of about r ** (n_subjects // 2).
    min_ratio = min(1 / MAX_SD_RATIO, FALSE_REJECTION_RATE ** (1 / (n_subjects // 2)))
    if not min_ratio < sd_ratio < MAX_SD_RATIO:
        raise ValueError(
            f"Y must be in the units of the training data, but the controls' sd is {sd_ratio:.3g} "
            "times the predicted sd, which is too far from 1 for a site effect. Convert Y to the "
            "training units, and check that it is the same measure."
        )


def _predict_scale_at_mean(model: LatentModel, design: Floats) -> Floats:
    return np.asarray(model.predict_scale(design.mean(axis=0)[None])[0])


def _compute_medians(values: Floats) -> Floats:
    """Compute each column's median, ignoring NaN. It is 0 for a column with no value."""
    sorted_values, counts = np.sort(values, axis=0), np.count_nonzero(~np.isnan(values), axis=0)
    middle_ranks = np.stack([(counts - 1) // 2, counts // 2])
    medians = np.take_along_axis(sorted_values, middle_ranks, axis=0).mean(axis=0)
    return np.asarray(np.where(np.isfinite(medians), medians, 0))


def _compute_block_moments(
    design: Floats, subject_codes: Ints, values: Floats, model: LatentModel, is_checked: Bools
) -> _ErrorMoments:
    residuals = model.compute_residuals(design, values)
    # The offset is constant on the latent scale. Dividing it by each row's own scale would count
    # the variation of that scale as the site's variance.
    medians, scale_at_mean = _compute_medians(residuals), _predict_scale_at_mean(model, design)
    errors = (residuals - medians) / model.predict_scale(design) + medians / scale_at_mean
    sd_ratios = np.full(len(is_checked), np.nan)
    if is_checked.any():
        predict_quantile = partial(slice_locations(model, is_checked).predict_quantile, design)
        sd_ratios[is_checked] = _compute_sd_ratios(values[:, is_checked], predict_quantile)
    moments = _compute_moments(errors, model.tail_weights, subject_codes, sd_ratios)
    latent = model.predict_location(design) + residuals
    tied_fractions = (model.marginal.compute_slopes(latent) == 0).mean(axis=0)
    moments.by_location.log_variances[tied_fractions > MAX_TIED_FRACTION] = np.nan
    sd_ratios[(tied_fractions > MAX_TIED_FRACTION) & (sd_ratios < 1)] = np.nan
    return moments


def _compute_moments(
    errors: Floats, tail_weights: Floats, subject_codes: Ints, sd_ratios: Floats
) -> _ErrorMoments:
    membership, is_observed = build_membership_matrix(subject_codes), np.isfinite(errors)
    row_counts = membership @ is_observed.astype(float)
    subject_counts = (row_counts > 0).sum(axis=0)
    degrees_of_freedom = np.where(subject_counts > 1, subject_counts - 1, np.nan)

    def average_subjects(row_values: Floats) -> Floats:
        return np.asarray(
            membership @ np.where(is_observed, row_values, 0) / np.maximum(row_counts, 1)
        )

    medians = _compute_medians(errors)
    clip_limits = MAX_CENTERED_ERROR * np.maximum(
        MAD_TO_SD * _compute_medians(abs(errors - medians)), 1
    )
    clipped_errors = errors.clip(medians - clip_limits, medians + clip_limits)
    means = average_subjects(clipped_errors).sum(axis=0) / np.maximum(subject_counts, 1)
    centered_errors, sd = average_subjects(clipped_errors - means), np.ones(len(means))
    for _ in range(2):  # z-scores are not proportional to errors, so the scale is iterated
        z = tails.to_z(tail_weights, (clipped_errors - means) / sd)
        sd *= np.sqrt(average_subjects(z**2).sum(axis=0) / degrees_of_freedom)
        sd[~(sd > 0)] = np.nan
    bias = digamma(degrees_of_freedom / 2) - np.log(degrees_of_freedom / 2)
    mean_variances = (centered_errors**2).sum(axis=0) / degrees_of_freedom / subject_counts
    is_used = (row_counts > 0) & (subject_counts > 1)
    return _ErrorMoments(
        _LocationMoments(subject_counts, means, mean_variances, 2 * np.log(sd) - bias, sd_ratios),
        np.stack([(centered_errors * is_used).sum(axis=1), is_used.sum(axis=1)]),
    )


def _merge_moments(blocks: Sequence[_ErrorMoments]) -> _ErrorMoments:
    by_location, by_subject = zip(*blocks, strict=True)
    return _ErrorMoments(concatenate_locations(by_location), np.sum(by_subject, axis=0))


def _compute_posterior(
    estimates: Floats, noise_variances: Floats, mean: float
) -> tuple[Floats, Floats]:
    """Return the posterior means and variances. A NaN estimate gets the prior."""
    is_estimable = np.isfinite(estimates + noise_variances)
    deviations = np.where(is_estimable, estimates - mean, 0)
    noise_variances = np.where(is_estimable, noise_variances, 1e9)
    prior_variance = 0.0
    if is_estimable.any():
        # The estimated prior variance is itself noisy when there are few locations.
        min_variance = noise_variances[is_estimable].mean() * np.sqrt(2 / is_estimable.sum())
        prior_variance = max(
            (deviations[is_estimable] ** 2 - noise_variances[is_estimable]).mean(), min_variance
        )
    shrinkage_weights = noise_variances / (noise_variances + prior_variance + 1e-300)
    max_shrinkage = MAX_SHRINKAGE * np.sqrt(noise_variances)
    return mean + deviations - (shrinkage_weights * deviations).clip(
        -max_shrinkage, max_shrinkage
    ), shrinkage_weights * prior_variance


def _shrink_moments(moments: _ErrorMoments) -> SiteEffect:
    subject_counts, means, mean_variances, log_variances, sd_ratios = moments.by_location
    error_sums, location_counts = moments.by_subject
    is_estimable = subject_counts > 1
    if (n_subjects := np.count_nonzero(location_counts)) < MIN_CONTROLS:
        raise ValueError(
            f"Adapting to a site needs at least {MIN_CONTROLS} controls who are observed at "
            f"fitted locations, but Y has {n_subjects}."
        )
    _check_units(sd_ratios, subject_counts)
    # The error component that is common to all locations is not reduced by averaging over them.
    shared_variance = (
        np.var(error_sums[location_counts > 0] / location_counts[location_counts > 0], ddof=1)
        / n_subjects
    )
    total_variance = (mean_variances * subject_counts)[is_estimable].mean() / n_subjects
    shared_fraction = min(shared_variance / (total_variance + 1e-300), 1.0)
    location_variances = (
        total_variance
        * (1 - shared_fraction)
        * n_subjects
        / np.where(is_estimable, subject_counts, np.nan)
    )
    offset, offset_variance = _compute_posterior(
        means, location_variances, float(means[is_estimable].mean())
    )

    noise_variances, prior_mean = (
        polygamma(1, np.where(is_estimable, subject_counts - 1, np.nan) / 2),
        0.0,
    )
    if (has_variance := np.isfinite(log_variances)).any():
        correlation = max(shared_fraction**2, 1 / has_variance.sum())  # of two log variances
        mean_sampling_variance = noise_variances[has_variance].mean() * correlation
        prior_mean = log_variances[has_variance].mean() / (
            1 + mean_sampling_variance / LOG_VARIANCE_PRIOR_SD**2
        )
    log_variance, posterior_variance = _compute_posterior(
        log_variances, noise_variances, prior_mean
    )
    variance = np.exp(log_variance + posterior_variance / 2) + offset_variance + shared_variance
    return SiteEffect(offset, np.sqrt(variance))
