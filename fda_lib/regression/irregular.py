"""The estimate when each subject is observed at their own locations.

No location has a sample to rank. So all values are ranked together, their mean and sd along the
curve are removed, and the standardised values are ranked again within overlapping windows.
"""

from itertools import pairwise

import numpy as np
from scipy import sparse
from scipy.special import ndtri

from fda_lib.core.arrays import Floats
from fda_lib.core.interpolation import build_interpolation_matrix
from fda_lib.inputs.observations import N_KNOTS, get_positions
from fda_lib.inputs.sample import IrregularSample
from fda_lib.marginals import quantile_table
from fda_lib.marginals.marginal import IdentityMarginal, Marginal, QuantileMarginal
from fda_lib.marginals.ranks import compute_normal_scores, sort_rows
from fda_lib.regression.latent_model import LatentModel
from fda_lib.regression.problem import RegressionEstimate, RegressionProblem
from fda_lib.smoothing.irregular import IrregularSolver
from fda_lib.smoothing.kernels import GRID_SCALES
from fda_lib.smoothing.selection import SmoothingResult

MIN_OBSERVATIONS_PER_COLUMN = 5
# There are WINDOW_COUNT_FACTOR * n ** WINDOW_COUNT_EXPONENT windows. The exponent is the usual
# rate that balances a local estimate's bias and variance, and the factor is heuristic.
WINDOW_COUNT_FACTOR, WINDOW_COUNT_EXPONENT = 1.3, 0.2


def estimate_irregular_model(
    problem: RegressionProblem, sample: IrregularSample
) -> RegressionEstimate:
    kernel, penalty = problem.kernel, problem.penalty
    if problem.method == "kendall" or penalty in ("gcv", 0):
        raise ValueError(
            "correlation='kendall', penalty='gcv' and penalty=0 need shared locations, but Y has "
            "an 'observation' dimension. Use the defaults, or bin it on a grid."
        )
    values: Floats = np.asarray(sample.values[0], dtype=np.float64)
    points, is_observed = get_positions(sample.Y), ~np.isnan(values)
    points = ((points - points.min()) / np.ptp(points))[is_observed]
    values, design = values[is_observed], problem.matrix[is_observed]
    columns = np.column_stack([np.ones(len(values)), design])
    min_count = MIN_OBSERVATIONS_PER_COLUMN * columns.shape[1]
    if len(values) < min_count or not np.ptp(values):
        raise ValueError(
            f"This formula needs at least {min_count} observed values that are not all equal, "
            f"but Y has {len(values)}, of which {len(set(values))} are distinct."
        )
    length_scales = (
        GRID_SCALES[1:5] if kernel.length_scale is None else np.array([kernel.length_scale])
    )
    subject_codes = sample.subject_codes[is_observed]
    solver = IrregularSolver(kernel, length_scales, N_KNOTS, points, columns, subject_codes)
    n_windows = max(int(WINDOW_COUNT_FACTOR * len(values) ** WINDOW_COUNT_EXPONENT), 2)
    window_centers = np.unique(np.quantile(points, np.linspace(0, 1, n_windows)))
    window_weights = build_interpolation_matrix(window_centers, points)
    windows_to_knots = build_interpolation_matrix(window_centers, np.linspace(0, 1, N_KNOTS))

    def fit_response(response: Floats, penalty: float | None) -> tuple[SmoothingResult, Floats]:
        """Return the coefficients, and the residual variance at each knot."""
        result = solver.fit(response, penalty)
        squared_residuals = (response - solver.predict_values(result.maps)) ** 2
        return result, windows_to_knots @ (
            squared_residuals @ window_weights / window_weights.sum(axis=0)
        )

    marginal: Marginal = IdentityMarginal()
    if problem.method != "linear":
        sorted_rows = sort_rows(values[None])
        (scores,), sorted_scores = compute_normal_scores(sorted_rows)
        pooled_table = quantile_table.tabulate_quantiles(
            sorted_rows.values, sorted_scores, sorted_rows.counts
        )
        pilot_fit, variance = fit_response(scores, None)
        mean, slopes = pilot_fit.maps[0], pilot_fit.maps[1:]
        sd = np.sqrt((slopes * (design.T @ design @ slopes)).sum(0) / len(values) + variance)
        standardized_scores = (scores - solver.interpolation_matrix @ mean) / (
            solver.interpolation_matrix @ sd
        )
        values, window_tables = _rank_in_windows(standardized_scores, window_weights)
        score_table = mean[:, None] + sd[:, None] * (windows_to_knots @ window_tables)
        quantiles = quantile_table.to_response(pooled_table, score_table.reshape(-1, 1))
        marginal = QuantileMarginal(quantiles.reshape(score_table.shape))
    result, variance = fit_response(values, None if isinstance(penalty, str) else penalty)
    return RegressionEstimate(
        latent_model=LatentModel.from_normal_errors(
            result.maps[0], result.maps[1:].T, np.sqrt(variance), marginal
        ),
        slopes=result.maps[1:].T,
        estimable=np.ones((N_KNOTS, design.shape[1]), dtype=bool),
        counts=np.bincount((points * (N_KNOTS - 1)).round().astype(int), minlength=N_KNOTS),
        smoothing=SmoothingResult(*(field[None, 1:] for field in result)),
        gcv=None,
        pointwise=None,
    )


def _rank_in_windows(values: Floats, window_weights: sparse.csr_array) -> tuple[Floats, Floats]:
    """Return normal scores from each window's weighted ranks, and each window's quantile table."""
    scores = np.zeros(len(values))
    quantile_tables = []
    weights_by_window = sparse.csr_array(window_weights.T)
    for start, stop in pairwise(weights_by_window.indptr):
        row_indices = weights_by_window.indices[start:stop]
        weights = weights_by_window.data[start:stop]
        unique_values, inverse_indices = np.unique(values[row_indices], return_inverse=True)
        value_weights = np.bincount(inverse_indices, weights)
        # Blom's plotting positions, for weighted ranks.
        latent_scores = ndtri(
            (np.cumsum(value_weights) - value_weights / 2 + 0.125) / (value_weights.sum() + 0.25)
        )
        scores[row_indices] += weights * latent_scores[inverse_indices]
        counts = np.array([len(value_weights)])
        quantile_tables.append(
            quantile_table.tabulate_quantiles(unique_values[None], latent_scores[None], counts)
        )
    return scores, np.vstack(quantile_tables)
