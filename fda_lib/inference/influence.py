"""The influence of each subject on an estimate. Bands and tests resample these values.

Subjects are independent, so this accounts for unequal variance, repeat visits and missing values.
An estimate is ``row weights @ fit.scores``, and a row's influence is its weight times its residual.
"""

from typing import Any

import numpy as np

from fda_lib.core.arrays import Bools, Floats
from fda_lib.pointwise import subject_transformation, transformation
from fda_lib.pointwise.design import StandardizedDesign
from fda_lib.pointwise.latent import LatentFit
from fda_lib.pointwise.least_squares import compute_leverages

# Heuristic: MAX_LEVERAGE limits the HC2 factor to 4.5 for a row that the design fits exactly.
MAX_LEVERAGE = 0.95


def expand_patterns(fit: LatentFit, by_pattern: Any) -> Any:
    """Index ``by_pattern`` by each location's pattern. A single pattern is left to broadcast."""
    return by_pattern if len(by_pattern) == 1 else by_pattern[fit.grams.pattern]


def find_estimable(fit: LatentFit, contrasts: Floats) -> Bools:
    """Return where each contrast is estimable, as (location, contrast)."""
    is_undetermined = np.isinf(fit.grams.variance_factor) @ (contrasts != 0).T
    is_fitted = np.isfinite(fit.degrees_of_freedom)[:, None]
    is_estimable: Bools = ~expand_patterns(fit, is_undetermined) & is_fitted
    return is_estimable


def compute_row_weights(fit: LatentFit, design: StandardizedDesign, directions: Floats) -> Floats:
    """Convert (pattern, contrast, column) ``directions`` to weights on the observed rows."""
    if fit.random_intercept:
        return fit.random_intercept.solver.compute_row_weights(directions)
    weights: Floats = directions.reshape(-1, directions.shape[-1]) @ design.matrix.T
    return weights.reshape(*directions.shape[:2], -1) * fit.grams.observed[:, None]


def compute_hc2_factors(fit: LatentFit, design: StandardizedDesign, weights: Floats) -> Floats:
    """Return the HC2 factors, which correct each subject's residuals for leverage.

    They broadcast against the (pattern, contrast, row) ``weights``. See MacKinnon and White (1985).
    """
    if fit.random_intercept:
        leverage = fit.random_intercept.solver.compute_leverages(weights)[
            :, :, design.subject_codes
        ]
    else:
        leverage = compute_leverages(design.matrix, fit.grams.inverse) * fit.grams.observed
        leverage = leverage[:, None]
    hc2_factors: Floats = 1 / np.sqrt(1 - np.minimum(leverage, MAX_LEVERAGE))
    return hc2_factors


def add_transformation_error(
    influence: Floats, fit: LatentFit, design: StandardizedDesign, weights: Floats
) -> None:
    """Add the fitted transformation's error to the (location, contrast, row) ``influence``."""
    if fit.sorted_rows is None or not len(fit.transformed_locations):
        return
    if fit.random_intercept:
        uncorrected_variance = (design.sum_by_subject(influence) ** 2).sum(axis=2, keepdims=True)
        influence += subject_transformation.compute_transformation_error(
            fit.scores,
            fit.regression.residuals,
            fit.sorted_rows,
            fit.missing,
            fit.random_intercept.solver,
            expand_patterns(fit, weights),
        )
        # Keep the variance at least uncorrected_variance: the correction would reduce it for an
        # estimate that sampling error has inflated.
        corrected_variance = (design.sum_by_subject(influence) ** 2).sum(axis=2, keepdims=True)
        influence *= np.sqrt(np.maximum(uncorrected_variance / (corrected_variance + 1e-300), 1))
        return
    for j in fit.transformed_locations:
        pattern, order = fit.grams.pattern[j], fit.sorted_rows.order[j, : fit.counts[j]]
        transformation.add_transformation_error(
            influence[j],
            fit.scores[j],
            fit.regression.residuals[j],
            order,
            design.matrix,
            fit.grams.inverse[pattern],
            weights[pattern],
        )


def compute_null_influence(
    fit: LatentFit, design: StandardizedDesign, weights: Floats
) -> tuple[Floats, Floats]:
    """Return the float32 (location, contrast, subject) influence on a score, and its variance.

    ``fit`` is under the null hypothesis, and ``weights`` are of its tested directions. The variance
    is for each location, and does not depend on the signs of the subjects' residuals.
    """
    hc2_weights = expand_patterns(fit, weights * compute_hc2_factors(fit, design, weights))
    influence = np.multiply(hc2_weights, fit.regression.residuals[:, None], dtype=np.float32)
    variance = fit.regression.residual_squares / fit.degrees_of_freedom
    if variance_components := fit.random_intercept:
        within_factor, between_factor = (
            expand_patterns(fit, _sum_squares(values)) / weights.shape[1]
            for values in (weights, design.sum_by_subject(weights))
        )
        variance = (
            within_factor * variance_components.within_variance
            + between_factor * variance_components.between_variance
        )
    if len(fit.transformed_locations):
        uncorrected_squares = _sum_squares(design.sum_by_subject(influence))
        add_transformation_error(influence, fit, design, weights)
        variance *= _sum_squares(design.sum_by_subject(influence)) / uncorrected_squares
    return design.sum_by_subject(influence).astype(np.float32, copy=False), variance


def _sum_squares(influence: Floats) -> Floats:
    squares: Floats = np.einsum("lki,lki->l", influence, influence, dtype=float) + 1e-200
    return squares
