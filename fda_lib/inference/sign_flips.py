"""The score test that flips the signs of whole subjects' residuals.

It follows Hemerik, Goeman and Finos (2020). All resamples of a block are one matrix product.
"""

from typing import NamedTuple

import numpy as np

from fda_lib.core.arrays import Floats, Ints
from fda_lib.inference.influence import (
    compute_null_influence,
    compute_row_weights,
    expand_patterns,
    find_estimable,
)
from fda_lib.inference.null_distribution import ScoreMaps
from fda_lib.inference.second_order import average_residuals, correct_resamples, estimate_skewness
from fda_lib.inference.sign_matrix import PackedSigns, multiply_signs, pack_signs
from fda_lib.pointwise.design import StandardizedDesign
from fda_lib.pointwise.latent import LatentFit
from fda_lib.regression.problem import RegressionProblem

# Curvature is added to the error where its F statistic exceeds MIN_CURVATURE_F, which is Mallows's
# criterion.
MIN_CURVATURE_F = 2.0


class CurvatureColumns(NamedTuple):
    """The nuisance splines of the tested covariates."""

    indices: Ints  # among the standardised columns
    values: Floats  # (column, row), residualised on the other columns

    @classmethod
    def from_problem(cls, problem: RegressionProblem, contrasts: Floats) -> CurvatureColumns:
        design, matrix = problem.design, problem.standardized.matrix
        columns = zip(design.terms.values(), contrasts.any(axis=0), strict=False)
        tested_terms = {column for column, is_tested in columns if is_tested}
        is_selected = [
            ((name, 0),) in tested_terms
            for name, spline in design.nuisance_splines.items()
            for _ in spline.rotation.T
        ]
        indices = 1 + problem.n_terms + np.flatnonzero(is_selected)
        splines, other_columns = matrix[:, indices], np.delete(matrix, indices, axis=1)
        return cls(indices, (splines - other_columns @ (np.linalg.pinv(other_columns) @ splines)).T)


def draw_signs(
    design: StandardizedDesign, n_resamples: int, rng: np.random.Generator
) -> PackedSigns:
    """Return a random sign for each subject in each resample."""
    bits = rng.integers(0, 2, (design.n_subjects, n_resamples), np.int8)
    return pack_signs(design.reorder_subjects(bits.view(bool)))


def flip_signs(
    scores: Floats, influence: Floats, variance: Floats, signs: PackedSigns
) -> ScoreMaps:
    """Resample (location, contrast) ``scores``, and standardise their ``influence`` in place.

    A location whose ``variance`` is 0 or NaN is not estimable.
    """
    inverse_sd = 1 / np.sqrt(np.where(variance > 0, variance, np.nan))
    influence *= np.nan_to_num(inverse_sd).astype(np.float32)[:, None, None]
    return ScoreMaps(scores * inverse_sd[:, None], multiply_signs(influence, signs))


def resample_by_sign_flips(
    design: StandardizedDesign,
    contrasts: Floats,
    nuisance_basis: Floats | None,
    curvature: CurvatureColumns,
    fit: LatentFit,
    signs: PackedSigns,
) -> ScoreMaps:
    """Test standardised ``contrasts``, given the ``fit`` that constrains them to zero.

    Without a ``nuisance_basis``, the resamples get no second-order correction.
    """
    weights = compute_row_weights(fit, design, fit.grams.tested_directions)
    scores = (expand_patterns(fit, weights) @ fit.regression.residuals[:, :, None])[:, :, 0]
    influence, variance = compute_null_influence(fit, design, weights)
    variance[~find_estimable(fit, contrasts).all(axis=1) | (variance == 0)] = np.nan
    if len(curvature.indices):
        _add_curvature_error(influence, variance, fit, design, weights, curvature)
    maps = flip_signs(scores, influence, variance, signs)
    if nuisance_basis is not None:
        residuals = np.ascontiguousarray(average_residuals(fit, design))
        skewness = estimate_skewness(residuals, design.sum_by_subject(weights), variance, fit)
        correct_resamples(maps.resampled, influence, residuals, nuisance_basis, skewness)
    return maps


def _add_curvature_error(
    influence: Floats,
    variance: Floats,
    fit: LatentFit,
    design: StandardizedDesign,
    weights: Floats,
    curvature: CurvatureColumns,
) -> None:
    """Add the slope's covariate sampling error to ``influence`` and ``variance``, in place.

    The slope of a symmetric U is zero in the population, but not at the sampled covariate values.
    So the fitted curvature is part of each subject's influence, as in Buja et al. (2019), Models
    as Approximations I, Statistical Science 34, 523-544.
    """
    coefficients, columns = fit.regression.coefficients[:, curvature.indices], curvature.values
    explained_squares = ((coefficients @ (columns @ columns.T)) * coefficients).sum(axis=1)
    expected_null_squares = len(columns) * fit.regression.residual_squares / fit.degrees_of_freedom
    (nonlinear_indices,) = np.nonzero(
        (explained_squares > MIN_CURVATURE_F * expected_null_squares) & np.isfinite(variance)
    )
    if len(nonlinear_indices):
        shrinkage = np.sqrt(
            1
            - MIN_CURVATURE_F
            * expected_null_squares[nonlinear_indices]
            / explained_squares[nonlinear_indices]
        )
        fitted_curvature = (coefficients[nonlinear_indices] * shrinkage[:, None]) @ columns
        curvature_influence = design.sum_by_subject(
            weights[fit.grams.pattern[nonlinear_indices]] * fitted_curvature[:, None]
        )
        influence_squares = np.square(influence[nonlinear_indices], dtype=float).sum(axis=(1, 2))
        variance[nonlinear_indices] *= 1 + (curvature_influence**2).sum(axis=(1, 2)) / np.maximum(
            influence_squares, 1e-200
        )
        influence[nonlinear_indices] += curvature_influence
