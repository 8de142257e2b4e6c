"""The regression of one block of locations on the design, on the latent scale."""

from typing import Literal, NamedTuple

import numpy as np

from fda_lib.core.arrays import Bools, Floats, Ints, transpose_block
from fda_lib.marginals import quantile_table
from fda_lib.marginals.ranks import SortedRows, compute_normal_scores, sort_rows
from fda_lib.pointwise import subject_transformation
from fda_lib.pointwise.design import StandardizedDesign
from fda_lib.pointwise.least_squares import (
    InverseGramMatrices,
    LeastSquaresResult,
    compute_residuals,
    invert_grams,
    solve_least_squares,
)
from fda_lib.pointwise.random_intercept import (
    RandomInterceptFit,
    RandomInterceptSolver,
    ResponseSums,
)
from fda_lib.pointwise.transformation import find_non_normal_locations, fit_transformation

# "winsorized" is the response clipped at OUTLIER_FENCE and standardised.
type Method = Literal["linear", "normal_scores", "kendall", "winsorized"]

# The clipping distance beyond the quartiles, in interquartile ranges: the outer fences of Tukey
# (1977).
OUTLIER_FENCE = 3.0


class LatentFit(NamedTuple):
    """Arrays are (location, row), with 0 where missing. Divide by ``scale`` to standardise."""

    scores: Floats  # the centred responses on the latent scale
    missing: Bools
    counts: Ints
    grams: InverseGramMatrices
    regression: LeastSquaresResult
    degrees_of_freedom: Floats  # of the residuals; NaN where there is no fit
    intercept: Floats
    scale: Floats
    transformed_locations: Ints  # where the transformation was fitted given the design
    sorted_rows: SortedRows | None = None  # None in a linear model
    sorted_scores: Floats | None = None  # it has one row if all locations share it
    random_intercept: RandomInterceptFit | None = None  # with repeat visits

    def tabulate_quantiles(self) -> Floats:
        """Return the quantile table, which has no columns for a linear model."""
        if self.sorted_rows is None or self.sorted_scores is None:
            return np.empty((len(self.scores), 0))
        counts = self.counts * np.isfinite(self.degrees_of_freedom)
        return quantile_table.tabulate_quantiles(
            self.sorted_rows.values, self.sorted_scores, counts
        )


def fit_latent(
    block: Floats, design: StandardizedDesign, method: Method, null_contrasts: Floats | None = None
) -> LatentFit:
    """Fit a (row, location) ``block``, with any standardised ``null_contrasts`` held at zero."""
    responses, columns = transpose_block(block), design.column_major_matrix
    (n_locations, n_rows), n_columns = responses.shape, columns.shape[1]
    sorted_rows = sorted_scores = random_intercept = None
    if method == "linear":
        missing = np.isnan(responses)
        counts = n_rows - missing.sum(axis=1)
        is_varying = np.fmax.reduce(responses, axis=1) > np.fmin.reduce(responses, axis=1)
        means = np.nansum(responses, axis=1) / np.maximum(counts, 1)
        scores = np.where(missing, 0.0, responses - means[:, None])
    else:
        order, values, counts = sorted_rows = sort_rows(responses)
        missing = np.isnan(responses) if counts.min() < n_rows else np.zeros(values.shape, bool)
        is_varying = values[np.arange(n_locations), counts - 1] > values[:, 0]
        scores, sorted_scores = compute_normal_scores(sorted_rows)
        if method == "winsorized":
            scores, sorted_scores = _winsorize_responses(responses, sorted_rows)
    is_fitted = is_varying & (counts > n_columns - design.n_nuisance_columns + 1)
    scale = np.ones(n_locations)
    transformed_locations: Ints = np.empty(0, np.intp)
    if subject_design := design.subject_design:
        solver = RandomInterceptSolver.from_missing(subject_design, missing, null_contrasts)
        if sorted_rows and sorted_scores is not None and method == "normal_scores":
            sorted_scores = np.broadcast_to(sorted_scores, scores.shape).copy()
            random_intercept = subject_transformation.fit_transformation(
                scores, sorted_scores, sorted_rows, solver
            )
            transformed_locations = np.flatnonzero(is_fitted)
        else:
            sums = ResponseSums.from_rows(scores[:, None], subject_design)
            random_intercept = solver.update_correlation(sums).fit(sums)
        regression = compute_residuals(scores, missing, columns, random_intercept.coefficients)
        grams = random_intercept.solver.grams
        degrees_of_freedom = random_intercept.solver.compute_degrees_of_freedom()
    else:
        grams = design.complete_grams._replace(pattern=np.zeros(n_locations, np.intp))
        if counts.min() < n_rows:
            grams = invert_grams(design.matrix, missing, design.n_nuisance_columns)
        grams = grams if null_contrasts is None else grams.constrain(null_contrasts)
        regression = solve_least_squares(scores, missing, columns, grams)
        if sorted_scores is not None and method == "normal_scores":
            transformed_locations = find_non_normal_locations(
                regression, counts * is_fitted, design.n_subjects
            )
        if sorted_scores is not None and len(transformed_locations):
            sorted_scores = np.broadcast_to(sorted_scores, scores.shape).copy()
            for j in transformed_locations:
                inverse_gram, rows = grams.inverse[grams.pattern[j]], order[j, : counts[j]]
                fit_transformation(scores[j], sorted_scores[j], rows, design.matrix, inverse_gram)
            regression = solve_least_squares(scores, missing, columns, grams)
        degrees_of_freedom = grams.degrees_of_freedom[grams.pattern]
    is_restandardized = method == "normal_scores" and (counts.min() < n_rows or design.has_repeats)
    if sorted_scores is not None and is_restandardized:
        # Standardise for the whole cohort, not only for the rows observed at this location.
        slopes = regression.coefficients[:, 1:]
        explained_variance = ((slopes @ (columns.T @ columns)[1:, 1:] / n_rows) * slopes).sum(
            axis=1
        )
        variance = explained_variance + regression.residual_squares / np.maximum(counts, 1)
        scale[is_fitted] = np.sqrt(variance[is_fitted])
        sorted_scores = sorted_scores - regression.coefficients[:, :1]
        sorted_scores *= 1 / scale[:, None]
    return LatentFit(
        scores=scores,
        missing=missing,
        counts=counts,
        grams=grams,
        regression=regression,
        degrees_of_freedom=np.where(is_fitted, np.maximum(degrees_of_freedom, 1), np.nan),
        intercept=means + regression.coefficients[:, 0] if method == "linear" else 0 * scale,
        scale=scale,
        transformed_locations=transformed_locations,
        sorted_rows=sorted_rows,
        sorted_scores=sorted_scores,
        random_intercept=random_intercept,
    )


def _winsorize_responses(responses: Floats, sorted_rows: SortedRows) -> tuple[Floats, Floats]:
    """Clip at ``OUTLIER_FENCE`` and standardise. Return the scores in row and in sorted order."""
    counts = np.maximum(sorted_rows.counts, 1)[:, None]
    quartiles = np.take_along_axis(sorted_rows.values, (counts - 1) * [1, 3] // 4, axis=1)
    fence_distance = np.where(np.diff(quartiles) > 0, OUTLIER_FENCE * np.diff(quartiles), np.inf)
    clipped_responses = responses.clip(
        quartiles[:, :1] - fence_distance, quartiles[:, 1:] + fence_distance
    )
    scores = np.nan_to_num(
        clipped_responses - np.nansum(clipped_responses, axis=1, keepdims=True) / counts
    )
    scores /= np.sqrt((scores**2).sum(axis=1, keepdims=True) / counts) + 1e-300
    return scores, np.take_along_axis(scores, sorted_rows.order, axis=1)
