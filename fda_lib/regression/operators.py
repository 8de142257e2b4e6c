"""Estimators of the operator in function-on-function regression.

``scores`` has one (row, component) array of centred principal component scores for each covariate.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fda_lib.core.arrays import Floats, compute_principal_axes
from fda_lib.regression.held_out import HeldOutBlocks
from fda_lib.regression.ridge import RELATIVE_PENALTIES, Ridge, RidgeSolver, fit_log_scale
from fda_lib.regression.screening import compute_min_ridge_error

# The maximum number of frequencies, which bounds the cost of the fit. Heuristic.
MAX_FOURIER_FEATURES = 1024
# The prior variance of the nonlinear part, relative to that of the linear part. Heuristic.
FOURIER_PRIOR_VARIANCE = 0.6
# The nonlinear fit is used if its held-out error is below MAX_NONLINEAR_ERROR_RATIO times that
# of the linear fit. Heuristic.
MAX_NONLINEAR_ERROR_RATIO = 0.98
# Covariates are reweighted N_REWEIGHTING_ITERATIONS times by their contributions to the fit, plus
# RELATIVE_WEIGHT_OFFSET times the mean contribution so that no weight is 0. Heuristic.
N_REWEIGHTING_ITERATIONS, RELATIVE_WEIGHT_OFFSET = 2, 0.05
# By default, truncation retains eigenvalues of at least the largest / (FACTOR * n_rows**EXPONENT).
# Heuristic: Kuenzer (2021) gives no constants.
TRUNCATION_FACTOR, TRUNCATION_EXPONENT = 5, 0.45
# The ridge operator is tuned on at most SKETCH_SIZE random combinations of the locations, which
# preserve each squared error in expectation. Heuristic: the candidates share that sampling error.
SKETCH_SIZE = 64
# With over MAX_UNSCREENED_ROWS rows, the nonlinear part is tuned only if its error ratio is below
# MAX_SCREENING_ERROR_RATIO at one of N_SCREENING_PENALTIES relative penalties. They are spaced from
# the linear fit's, clipped to SCREENING_PENALTY_RANGE, down to the start of that range, which is
# the limit of single precision. Heuristic.
MAX_UNSCREENED_ROWS, MAX_SCREENING_ERROR_RATIO = 500, 0.995
N_SCREENING_PENALTIES, SCREENING_PENALTY_RANGE = 3, (1e-5, 0.1)


class RandomFourierFeatures(NamedTuple):
    """A linear map of the scores, and random features that approximate a Gaussian kernel.

    See Rahimi and Recht (2007), "Random features for large-scale kernel machines".
    """

    linear: Floats  # (score, column)
    frequencies: Floats  # (score, frequency)
    means: Floats  # (feature,): subtracted to centre the features
    prior_variance: float = FOURIER_PRIOR_VARIANCE

    def __call__(self, scores: Floats) -> Floats:
        """Return the (row, feature) matrix, in the precision of ``scores``."""
        (n_scores, n_linear), n_frequencies = self.linear.shape, self.frequencies.shape[1]
        features = np.empty((len(scores), n_linear + 2 * n_frequencies), scores.dtype)
        linear, cosines, sines = np.hsplit(features, [n_linear, n_linear + n_frequencies])
        diagonal = self.linear.diagonal()
        if n_scores == n_linear and np.count_nonzero(diagonal) == np.count_nonzero(self.linear):
            np.multiply(scores, diagonal, out=linear)
        else:
            linear[:] = scores @ self.linear
        angles = scores @ self.frequencies.astype(scores.dtype, copy=False)
        np.cos(angles, out=cosines)
        np.sin(angles, out=sines)
        features[:, n_linear:] *= (self.prior_variance / max(n_frequencies, 1)) ** 0.5
        if self.means.any():
            features -= self.means
        return features


class FittedOperator(NamedTuple):
    features: RandomFourierFeatures
    solver: RidgeSolver  # of the training rows' features, without weights
    fit: Ridge


def sketch_responses(responses: Floats, seed: int = 1) -> Floats:
    """Return at most ``SKETCH_SIZE`` combinations of the columns of ``responses``."""
    if (n_locations := responses.shape[1]) <= SKETCH_SIZE:
        return responses
    return responses @ np.random.default_rng(seed).standard_normal((n_locations, SKETCH_SIZE))


def fit_truncated_operator(
    scores: Sequence[Floats], responses: Floats, n_components: int | None
) -> FittedOperator:
    """Fit least squares on the leading joint principal components, with in-sample residuals.

    This is the estimator of Kuenzer (2021), "Estimating the conditional distribution in functional
    regression problems", a talk at the 25th Young Statisticians Meeting.
    """
    stacked_scores = np.hstack(scores)
    left_vectors, singular_values = compute_principal_axes(stacked_scores)
    if n_components is None:
        eigenvalues = singular_values**2
        max_ratio = TRUNCATION_FACTOR * len(stacked_scores) ** TRUNCATION_EXPONENT
        n_components = int(np.sum(eigenvalues * max_ratio >= eigenvalues[0]))
    left_vectors, singular_values = left_vectors[:, :n_components], singular_values[:n_components]
    features = RandomFourierFeatures(
        stacked_scores.T @ left_vectors / singular_values,
        np.empty((stacked_scores.shape[1], 0)),
        np.zeros(1),
    )
    mean, projected_responses = responses.mean(axis=0), left_vectors.T @ responses
    residuals = responses - mean - left_vectors @ projected_responses
    fit = Ridge(
        mean, projected_responses / singular_values[:, None], residuals, np.mean(residuals**2)
    )
    return FittedOperator(
        features, RidgeSolver(left_vectors * singular_values, is_orthogonal=True), fit
    )


def fit_ridge_operator(
    scores: Sequence[Floats],
    responses: Floats,
    sketch: Floats,
    nonlinear: bool,
    blocks: HeldOutBlocks,
) -> FittedOperator:
    """Fit ridge regression, with estimated covariate weights and inverse-variance row weights.

    Each row is held out with its entry of ``blocks``.
    """
    stacked_scores, column_counts = np.hstack(scores), [block.shape[1] for block in scores]
    weights, split_indices = np.ones(stacked_scores.shape[1]), np.cumsum(column_counts)[:-1]
    for _ in range(N_REWEIGHTING_ITERATIONS if len(scores) > 1 else 0):
        solver = RidgeSolver(stacked_scores * weights, blocks=blocks)
        slopes = solver.fit(sketch).slopes * weights[:, None]
        by_covariate = zip(scores, np.split(slopes, split_indices), strict=True)
        contributions = np.array([np.linalg.norm(x @ b) for x, b in by_covariate])
        weights = np.repeat(
            contributions + RELATIVE_WEIGHT_OFFSET * (contributions.mean() or 1), column_counts
        )
    weights /= np.sqrt(
        np.einsum("ij,ij->j", stacked_scores, stacked_scores) @ weights**2 / len(sketch)
    )
    features = RandomFourierFeatures(np.diag(weights), np.empty((len(weights), 0)), np.zeros(1))
    solver = RidgeSolver(stacked_scores * weights, blocks=blocks, is_orthogonal=len(scores) == 1)
    fit = solver.fit(sketch)
    if nonlinear:
        # Frequencies along the slopes of the tuning sketch itself would encode its responses.
        second_fit = solver.fit(sketch_responses(responses, seed=2), fit.penalty_index)
        frequencies = _sample_frequencies(solver.design, second_fit.slopes) * weights[:, None]
        nonlinear_features = features._replace(frequencies=frequencies)
        nonlinear = len(sketch) <= MAX_UNSCREENED_ROWS or (
            _screen_features(nonlinear_features, stacked_scores, sketch, fit.penalty_index, blocks)
            < MAX_SCREENING_ERROR_RATIO * fit.error
        )
    if nonlinear:
        nonlinear_solver = RidgeSolver(nonlinear_features(stacked_scores), blocks=blocks)
        nonlinear_fit = nonlinear_solver.fit(sketch)
        if nonlinear_fit.error < MAX_NONLINEAR_ERROR_RATIO * fit.error:
            features = nonlinear_features._replace(means=nonlinear_solver.design_mean)
            solver, fit = nonlinear_solver, nonlinear_fit
            solver.design_mean = np.zeros(len(features.means))
    log_scale_slopes, scales = fit_log_scale(solver, fit.residuals)
    weighted_solver = solver
    if log_scale_slopes.any():
        weighted_solver = RidgeSolver(solver.design, scales, blocks=blocks)
        fit = weighted_solver.fit(sketch)
    return FittedOperator(features, solver, weighted_solver.fit(responses, fit.penalty_index))


def _screen_features(
    features: RandomFourierFeatures,
    scores: Floats,
    sketch: Floats,
    penalty_index: int,
    blocks: HeldOutBlocks,
) -> float:
    """Return the least held-out error of ``features``, given the linear fit's penalty."""
    design = features(scores.astype(np.float32))
    design -= design.mean(axis=0, dtype=np.float64).astype(np.float32)
    max_penalty = np.clip(RELATIVE_PENALTIES[penalty_index], *SCREENING_PENALTY_RANGE)
    penalties = np.geomspace(SCREENING_PENALTY_RANGE[0], max_penalty, N_SCREENING_PENALTIES)
    return compute_min_ridge_error(design, sketch, np.unique(penalties), blocks)


def _sample_frequencies(design: Floats, slopes: Floats) -> Floats:
    """Sample Gaussian frequencies, a third of them in the column space of the linear ``slopes``.

    The proportion is heuristic: nonlinearity often lies along the directions of the linear fit.
    """
    rng, n_frequencies = np.random.default_rng(0), min(2 * len(design), MAX_FOURIER_FEATURES)
    axes, singular_values = compute_principal_axes(slopes)
    fitted_directions = axes * singular_values / (np.sqrt((design @ slopes).var(axis=0).sum()) or 1)
    aligned_frequencies = fitted_directions @ rng.standard_normal(
        (len(singular_values), n_frequencies // 3)
    )
    return np.hstack(
        [
            aligned_frequencies,
            rng.standard_normal((len(slopes), n_frequencies - n_frequencies // 3)),
        ]
    )
