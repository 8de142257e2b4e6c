"""Second-order corrections to the null distribution of sign flips.

Flipped scores are symmetric and have a fixed denominator. In groups of unequal size, a true score
is skewed if the residuals are, and its denominator decreases with its magnitude if the variances
differ. Both make its tail heavier. ``benchmarks/error_rates.py`` has a design for each.
"""

import numpy as np

from fda_lib.core.arrays import Floats, Ints, compiled
from fda_lib.inference.influence import expand_patterns
from fda_lib.pointwise.design import StandardizedDesign
from fda_lib.pointwise.latent import LatentFit
from fda_lib.pointwise.least_squares import JITTER

# The Cornish-Fisher map is increasing for |z| < 3 / skewness, which is 5 at MAX_SKEWNESS.
MAX_SKEWNESS = 0.6
# COVARIANCE_RIDGE keeps the float32 covariance of standardised scores invertible.
COVARIANCE_RIDGE = 1e-4


def correct_resamples(
    resampled: Floats,
    influence: Floats,
    residuals: Floats,
    nuisance_basis: Floats,
    skewness: Floats | None = None,
) -> None:
    """Correct the (location, contrast, resample) sign flips of ``influence``, in place.

    ``resampled`` and ``influence`` are already standardised. ``residuals`` are by subject, and
    ``nuisance_basis`` is the orthonormal (subject, column) basis of the null model.
    """
    if skewness is None:
        skewness = np.zeros((len(influence), *influence.shape[1:2] * 3), np.float32)
    covariance = influence @ influence.mT
    covariance += COVARIANCE_RIDGE * np.eye(influence.shape[1], dtype=np.float32)
    _apply_corrections(
        resampled,
        covariance,
        skewness,
        _estimate_variance_loss(residuals, influence, covariance, nuisance_basis),
    )


def average_residuals(fit: LatentFit, design: StandardizedDesign) -> Floats:
    """Return the (location, subject) mean of the observed residuals, or 0 if there are none."""
    if not design.has_repeats:
        return fit.regression.residuals
    visit_counts = design.sum_by_subject(1.0 - fit.missing)
    means: Floats = design.sum_by_subject(fit.regression.residuals) / np.maximum(visit_counts, 1)
    return means


def estimate_skewness(
    residuals: Floats, weights: Floats, variance: Floats, fit: LatentFit
) -> Floats:
    """Return the third cumulants of the standardised scores, with three contrast axes."""
    n_contrasts, weights = weights.shape[1], np.ascontiguousarray(weights)
    weight_cubes = np.stack(
        [(weights * weights[:, [c]]) @ weights.mT for c in range(n_contrasts)], 1
    )
    # An effect in a small group is not skewness, so it is removed from the residuals first.
    inverse_gram = np.linalg.inv(weights @ weights.mT + JITTER * np.eye(n_contrasts))
    slopes = (expand_patterns(fit, inverse_gram @ weights) @ residuals[:, :, None])[:, :, 0]
    third_moments = _compute_third_moments(residuals, weights, fit.grams.pattern, slopes)
    scales = np.nan_to_num(third_moments / variance**1.5)
    norms = expand_patterns(fit, np.sqrt((weight_cubes**2).sum(axis=(1, 2, 3)) / n_contrasts))
    scales /= np.maximum(abs(scales) * norms / MAX_SKEWNESS, 1)
    return np.asarray(scales[:, None, None, None] * expand_patterns(fit, weight_cubes), np.float32)


def _estimate_variance_loss(
    residuals: Floats, influence: Floats, covariance: Floats, nuisance_basis: Floats
) -> Floats:
    """Return the (location, contrast, contrast) quadratic form of a resample's variance loss.

    Refitting the null model to a resample would remove the projection of its flipped residuals on
    ``nuisance_basis``. The form gives the fraction of their sum of squares that the regression of
    that projection on the resampled scores explains.
    """
    products = _multiply_by_unit_residuals(influence, residuals).reshape(-1, len(nuisance_basis))
    cross_covariance = products @ nuisance_basis.astype(np.float32)
    slopes = np.linalg.solve(covariance, cross_covariance.reshape(*influence.shape[:2], -1))
    variance_loss: Floats = slopes @ slopes.mT
    return variance_loss


@compiled
def _multiply_by_unit_residuals(influence: Floats, residuals: Floats) -> Floats:
    """Return ``influence`` times each location's ``residuals``, which are scaled to a norm of 1."""
    products = np.empty(influence.shape, np.float32)
    for j in range(len(residuals)):
        sum_of_squares = 0.0
        for i in range(residuals.shape[1]):
            sum_of_squares += residuals[j, i] * residuals[j, i]
        inverse_norm = 1 / np.sqrt(sum_of_squares) if sum_of_squares > 0 else 1.0
        for c in range(influence.shape[1]):
            for i in range(residuals.shape[1]):
                products[j, c, i] = influence[j, c, i] * np.float32(residuals[j, i] * inverse_norm)
    return products


@compiled
def _compute_third_moments(
    residuals: Floats, weights: Floats, patterns: Ints, slopes: Floats
) -> Floats:
    """Return the mean cube of ``residuals - slopes @ weights``. A missing residual is 0."""
    moments, errors = np.empty(len(residuals)), np.empty(residuals.shape[1])
    for j in range(len(residuals)):
        cube_sum = n_observed = 0.0
        for i in range(len(errors)):
            errors[i] = residuals[j, i]
            n_observed += 1.0 if residuals[j, i] != 0 else 0.0
        for c in range(weights.shape[1]):
            slope, column = slopes[j, c], weights[patterns[j], c]
            for i in range(len(errors)):
                errors[i] -= slope * column[i]
        for i in range(len(errors)):
            cube_sum += errors[i] * errors[i] * errors[i]
        moments[j] = cube_sum / max(n_observed, 1.0)
    return moments


@compiled
def _apply_corrections(
    resampled: Floats, covariance: Floats, skewness: Floats, variance_loss: Floats
) -> None:
    """With ``q[d, e] = z[d] * z[e] - covariance[d, e]``, add two sums over d and e to each z[c].

    They are ``skewness[c, d, e] * q[d, e] / (6 * sd)``, the first term of the expansion of Cornish
    and Fisher (1938), and ``z[c] * variance_loss[d, e] * q[d, e] / 2``.
    """
    n_locations, n_contrasts, n_resamples = resampled.shape
    z = np.empty((n_contrasts, n_resamples), np.float32)
    for j in range(n_locations):
        total_variance = 0.0
        for c in range(n_contrasts):
            total_variance += covariance[j, c, c]
            for b in range(n_resamples):
                z[c, b] = resampled[j, c, b]
        sd = np.sqrt(total_variance / n_contrasts)
        for c in range(n_contrasts):
            for d in range(n_contrasts):
                for e in range(d + 1):
                    multiplicity, mean = 1 if d == e else 2, covariance[j, d, e]
                    shift = np.float32(multiplicity * skewness[j, c, d, e] / (6 * sd))
                    scale_correction = np.float32(multiplicity * variance_loss[j, d, e] / 2)
                    for b in range(n_resamples):
                        q = z[d, b] * z[e, b] - mean
                        resampled[j, c, b] += (shift + scale_correction * z[c, b]) * q
