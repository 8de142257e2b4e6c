"""Selection of the length scale, penalty and threshold for smoothing pointwise estimates.

In the kernel's eigenbasis, the penalised RKHS fit multiplies each component by the gain
``eigenvalue / (eigenvalue + ridge)``, so one power spectrum gives the criterion at every penalty.
"""

from collections.abc import Sequence
from itertools import chain, product
from typing import NamedTuple, Protocol

import numpy as np

from fda_lib.core.arrays import Floats, Ints

# For a unit-variance kernel, PENALTIES ranges from interpolation to shrinkage to almost 0.
# STEPS_PER_DECADE is heuristic.
STEPS_PER_DECADE = 5
PENALTIES = np.logspace(-10, 3, 13 * STEPS_PER_DECADE + 1)
# The candidate thresholds, in standard errors of the fit. Heuristic.
THRESHOLDS = (2.5, 4.0)
# The number of locations per degree of freedom of the high-resolution candidate. Heuristic.
LOCATIONS_PER_DEGREE_OF_FREEDOM = 5
# The upper bound on (fit / threshold)², which avoids overflow. At MAX_SQUARED_RATIO, the shrinkage
# factor rounds to 1.
MAX_SQUARED_RATIO = 1e8
# Added to a denominator to avoid 0 / 0. It is negligible in any units.
DIVISION_EPSILON = 1e-200


class Spectrum(NamedTuple):
    """The (map, eigenvalue) decomposition of squared norms in the kernel's eigenbasis."""

    eigenvalues: Floats
    power: Floats
    multiplicity: Floats


class Smoother(Protocol):
    """Kernel ridge regression on one panel, at each candidate length scale. Maps are rows."""

    length_scales: Floats
    size: int  # the number of observed locations
    weights: Floats  # (location,): the weights of the squared error

    def compute_spectra(self, maps: Sequence[Floats], n_exact: int) -> list[Spectrum]:
        """Compute a spectrum per length scale. Power may be approximate for ``maps[n_exact:]``."""

    def smooth(self, maps: Sequence[Floats], scale_indices: Ints, ridges: Floats) -> Floats:
        """Smooth each map with its length scale and ridge. Returns (map, location)."""


class SmoothingResult(NamedTuple):
    """Smoothed maps, with the hyperparameters of each. A threshold of 0 means a linear fit."""

    maps: Floats
    length_scale: Floats
    penalty: Floats
    threshold: Floats

    @classmethod
    def from_unsmoothed(cls, maps: Floats) -> SmoothingResult:
        n_maps = len(maps)
        return cls(maps.copy(), np.full(n_maps, np.nan), np.zeros(n_maps), np.zeros(n_maps))


def smooth_by_sure(
    smoother: Smoother, maps: Floats, noise: Floats, variances: Floats, n_terms: int
) -> SmoothingResult:
    """Smooth each map with the hyperparameters that minimise Stein's unbiased risk estimate.

    ``maps`` and their sampling ``variances`` are (map, location). ``noise`` is (1 or map, draw,
    location): random fields of any scale with the spatial correlation of the sampling error. The
    maps after the first ``n_terms`` are nuisance coefficients, and are not thresholded.

    See Stein (1981), "Estimation of the mean of a multivariate normal distribution".
    """
    scale_indices, penalties, noise_fractions = _select_candidates(
        smoother, maps, noise, variances, n_terms
    )
    (n_maps, n_candidates), weights = scale_indices.shape, smoother.weights
    candidate_indices = np.nonzero(
        (np.arange(n_candidates) == 0) | (np.arange(n_maps) < n_terms)[:, None]
    )
    repeated_maps = [maps[k] for k in candidate_indices[0]]
    smoothed_maps = smoother.smooth(
        repeated_maps,
        scale_indices[candidate_indices],
        smoother.size * penalties[candidate_indices],
    )
    fits = smoothed_maps[: n_terms * n_candidates].reshape(n_terms, n_candidates, maps.shape[1])
    kernel_fits = smoothed_maps[candidate_indices[1] == 0]
    result = SmoothingResult(
        kernel_fits,
        smoother.length_scales[scale_indices[:, 0]],
        penalties[:, 0].copy(),
        np.zeros(n_maps),
    )
    # A linear smoother cannot both preserve a peak and suppress noise elsewhere, so the
    # undersmoothed candidates are also evaluated, with smooth thresholding.
    candidates, thresholds = np.array([(0, 0), *product(range(1, n_candidates), THRESHOLDS)]).T
    candidates = candidates.astype(int)
    for k, (estimate, variance) in enumerate(zip(maps[:n_terms], variances, strict=False)):
        covariance_fractions, variance_fractions = noise_fractions[k, candidates].T
        candidate_fits = fits[k, candidates]
        factors = _compute_shrinkage_factors(
            candidate_fits, np.outer(thresholds**2 * variance_fractions, variance)
        )
        factors[0] = 1
        candidate_fits *= factors
        # Stein's estimate up to a constant: the squared error, plus twice the fit's covariance
        # with `estimate`, which is proportional to the derivative of the thresholded fit.
        covariances = covariance_fractions * (factors * (5 - 4 * factors) @ (weights * variance))
        if best := ((candidate_fits - estimate) ** 2 @ weights + 2 * covariances).argmin():
            result.maps[k], result.threshold[k] = candidate_fits[best], thresholds[best]
            result.length_scale[k] = smoother.length_scales[scale_indices[k, candidates[best]]]
            result.penalty[k] = penalties[k, candidates[best]]
    return result


def _compute_shrinkage_factors(fits: Floats, squared_thresholds: Floats) -> Floats:
    """Compute the smooth thresholding factors ``fits**4 / (fits**4 + thresholds**4)``."""
    squared_ratios = np.minimum(
        fits**2 / (squared_thresholds + DIVISION_EPSILON), MAX_SQUARED_RATIO
    )
    return np.asarray(1 - 1 / (1 + squared_ratios**2))


def _select_candidates(
    smoother: Smoother, maps: Floats, noise: Floats, variances: Floats, n_terms: int
) -> tuple[Ints, Floats, Floats]:
    """Select the minimum-risk linear fit of each map, and two undersmoothed candidates.

    Returns (map, candidate) scale indices and penalties, and (map, candidate, 2) fractions of the
    map's variance: its covariance with the fit, and the variance of the fit.
    """
    n_maps, weights = len(maps), smoother.weights
    simulated_variance = np.einsum("mdl,mdl->ml", noise, noise) @ weights / noise.shape[1]
    noise_scale = (variances @ weights / (simulated_variance + DIVISION_EPSILON))[:, None]
    risks, noise_fractions, degrees_of_freedom = [], [], []
    for spectrum in smoother.compute_spectra([*maps, *chain(*noise)], n_terms):
        map_power, draw_power = spectrum.power[:n_maps], spectrum.power[n_maps:]
        noise_power = draw_power.reshape(*noise.shape[:2], -1).mean(axis=1) * noise_scale
        eigenvalues = spectrum.eigenvalues[:, None]
        gain = eigenvalues / (eigenvalues + smoother.size * PENALTIES)
        covariances = noise_power @ gain
        risks.append(map_power @ (1 - gain) ** 2 + 2 * covariances)
        noise_fractions.append(
            np.array([covariances, noise_power @ gain**2])
            / (noise_power.sum(axis=1)[:, None] + DIVISION_EPSILON)
        )
        degrees_of_freedom.append(spectrum.multiplicity @ gain)
    best_index = np.hstack(risks).argmin(axis=1)
    undersmoothed_index = best_index - np.minimum(best_index % len(PENALTIES), STEPS_PER_DECADE)
    # For a localised effect, the fits at best_index and undersmoothed_index can both be almost
    # constant, so add a high-resolution candidate.
    middle_scale_index = len(degrees_of_freedom) // 2
    target_degrees_of_freedom = smoother.size / LOCATIONS_PER_DEGREE_OF_FREEDOM
    closest_penalty_index = np.abs(
        degrees_of_freedom[middle_scale_index] - target_degrees_of_freedom
    ).argmin()
    high_resolution_index = np.full(
        n_maps, middle_scale_index * len(PENALTIES) + closest_penalty_index
    )
    candidate_indices = np.column_stack([best_index, undersmoothed_index, high_resolution_index])
    scale_indices, penalty_indices = np.divmod(candidate_indices, len(PENALTIES))
    candidate_fractions = np.concatenate(noise_fractions, axis=2)[
        :, np.arange(n_maps)[:, None], candidate_indices
    ]
    return (
        scale_indices,
        PENALTIES[penalty_indices],
        np.moveaxis(np.maximum(candidate_fractions, 0), 0, -1),
    )


def smooth_by_joint_gcv(
    smoother: Smoother,
    maps: Floats,
    covariance: Floats,
    residual_variance: float,
    n_subjects: int,
    penalties: Floats,
) -> tuple[SmoothingResult, Floats]:
    """Smooth all maps with the one of ``penalties`` that minimises GCV, as in Xie (2021).

    ``covariance`` is that of the design, and ``residual_variance`` is that of the unsmoothed fit,
    summed over locations. Returns the result, and the GCV at each penalty.

    For generalised cross-validation, see Craven and Wahba (1979), "Smoothing noisy data with spline
    functions".
    """
    # The system (covariance ⊗ K + λm I) is block diagonal in the eigenbasis of covariance.
    variances, eigenvectors = np.linalg.eigh(covariance)
    rotated_maps = eigenvectors.T @ maps
    ridges = smoother.size * penalties[:, None] / variances
    gcv_curves = []
    for spectrum in smoother.compute_spectra(list(rotated_maps), len(rotated_maps)):
        gain = spectrum.eigenvalues / (spectrum.eigenvalues + ridges[:, :, None])
        loss = residual_variance + ((1 - gain) ** 2 * spectrum.power).sum(axis=2) @ variances
        hat_trace = (gain @ spectrum.multiplicity).sum(axis=1) / smoother.size
        gcv_curves.append(loss / (1 - hat_trace / n_subjects) ** 2)
    scale_index, penalty_index = divmod(int(np.argmin(gcv_curves)), len(penalties))
    scale_indices = np.full(len(maps), scale_index)
    smoothed_maps = eigenvectors @ smoother.smooth(
        list(rotated_maps), scale_indices, ridges[penalty_index]
    )
    selected_penalties = np.full(len(maps), penalties[penalty_index])
    length_scales, thresholds = smoother.length_scales[scale_indices], np.zeros(len(maps))
    result = SmoothingResult(smoothed_maps, length_scales, selected_penalties, thresholds)
    return result, gcv_curves[scale_index]
