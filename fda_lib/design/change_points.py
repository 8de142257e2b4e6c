"""Abrupt changes in the error variance along a covariate, which a penalised spline would blur."""

import numpy as np
from scipy.linalg import solve_triangular
from scipy.special import softmax

from fda_lib.core.arrays import Bools, Floats
from fda_lib.design.splines import NaturalSplineBasis

# Change points are searched for on a uniform grid, so their knots disclose no subject's value.
N_CHANGE_POINTS = 64
# Heuristics: a change point needs MIN_SEGMENT_SUBJECTS subjects on each side, and a squared t
# statistic above MIN_CHANGE_STATISTIC, which about 2% of samples with a constant variance reach.
MIN_SEGMENT_SUBJECTS, MIN_CHANGE_STATISTIC = 8, 12.0
# The step must also have a lower AIC than the spline, and counts as N_STEP_PARAMETERS parameters: 1
# for its size, and 2 for the search over its position. Heuristic.
N_STEP_PARAMETERS = 3
# The third difference of the truncated cubics at these knots is a step from 0 to 1. Its derivative
# is a quadratic B-spline, with mean 0 and sd 1.
STEP_KNOTS, STEP_COEFFICIENTS = np.array([-3.0, -1, 1, 3]), np.array([1, -3, 3, -1]) / 48
# A row's variance is estimated from at most MAX_LOCATIONS standardised residuals, winsorised at
# MAX_ERROR. WHITENING_RIDGE is added to the diagonal of their correlation matrix. Heuristics.
MAX_LOCATIONS, MAX_ERROR, WHITENING_RIDGE = 128, 3.0, 0.05
VARIANCE_OFFSET = 0.02  # added before the logarithm, which shortens its lower tail


class ChangePointDetector:
    """Tests each row's log error variance, which all locations share, for a step.

    ``columns`` is (row, column) and ``responses`` is (location, row), both with weighted rows. The
    first ``n_terms`` columns, starting with the intercept, are the null model of the log variance.
    """

    def __init__(self, columns: Floats, n_terms: int, responses: Floats, missing: Bools) -> None:
        stride = -(-len(responses) // MAX_LOCATIONS)
        responses, basis = responses[::stride], np.linalg.qr(columns)[0]
        self.sqrt_weights, self.basis = columns[:, 0], basis[:, :n_terms]
        errors = (responses - responses @ basis @ basis.T) / self.sqrt_weights
        log_variances = _estimate_log_variances(errors, ~missing[::stride]) * self.sqrt_weights
        self.residuals = log_variances - self.basis @ (log_variances @ self.basis)

    def append_step(self, spline: NaturalSplineBasis, x: Floats) -> NaturalSplineBasis:
        """Return ``spline``, with a smooth step as its last column if ``x`` has a change point.

        The step's centre and width are the change point's posterior mean and sd.
        """
        sqrt_weights, basis, residuals = self.sqrt_weights, self.basis, self.residuals
        grid, spacing = np.linspace(
            spline.knots[0], spline.knots[-1], N_CHANGE_POINTS, retstep=True
        )
        steps = (x > grid[:, None]) * sqrt_weights
        upper_counts, n_subjects = steps @ sqrt_weights, sqrt_weights @ sqrt_weights
        squared_norms = upper_counts - ((steps @ basis) ** 2).sum(axis=1)
        is_testable = np.minimum(upper_counts, n_subjects - upper_counts) >= MIN_SEGMENT_SUBJECTS
        is_testable &= squared_norms > 1e-6
        explained = (steps @ residuals) ** 2 / np.where(is_testable, squared_norms, np.inf)
        degrees_of_freedom = max(n_subjects - basis.shape[1] - 1, 1)
        variance = (residuals @ residuals - explained.max()) / degrees_of_freedom
        if not explained.max() > MIN_CHANGE_STATISTIC * variance > 0:
            return spline
        spline_basis = np.linalg.qr(np.column_stack([basis, spline(x) * sqrt_weights[:, None]]))[0]
        spline_gains = (residuals @ spline_basis[:, basis.shape[1] :]) ** 2 / variance - 2
        if explained.max() / variance - 2 * N_STEP_PARAMETERS < np.cumsum(spline_gains).max():
            return spline
        posterior = softmax(explained / variance / 2)
        center = posterior @ grid
        return _append_step(
            spline, center, np.sqrt(posterior @ (grid - center) ** 2 + spacing**2 / 12)
        )


def _estimate_log_variances(errors: Floats, is_observed: Bools) -> Floats:
    """Return the log of each row's leave-one-out Mahalanobis distance, squared, per location.

    Whitening makes correlated locations independent, which increases the estimate's precision.
    """
    n_locations, n_rows = errors.shape
    errors = errors * is_observed
    errors /= np.sqrt(np.vecdot(errors, errors) / is_observed.sum(axis=1))[:, None] + 1e-100
    errors = errors.clip(-MAX_ERROR, MAX_ERROR)
    gram = errors @ errors.T + WHITENING_RIDGE * n_rows * np.eye(n_locations)
    whitened = solve_triangular(np.linalg.cholesky(gram), errors, lower=True, check_finite=False)
    leverages, counts = np.einsum("ij,ij->j", whitened, whitened), is_observed.sum(axis=0)
    variances = leverages / (1 - leverages) / np.maximum(counts, 1)
    variances /= variances[counts > 0].mean() + 1e-300
    return np.asarray(np.log(np.where(counts > 0, variances, 1) + VARIANCE_OFFSET))


def _append_step(spline: NaturalSplineBasis, center: float, sd: float) -> NaturalSplineBasis:
    knots = np.union1d(spline.knots, center + sd * STEP_KNOTS)
    step = np.maximum((knots[:, None] - center) / sd - STEP_KNOTS, 0) ** 3 @ STEP_COEFFICIENTS
    # A natural cubic spline is determined by its values at the knots.
    basis_values = NaturalSplineBasis(knots, np.eye(len(knots)))(knots)
    rotation = np.linalg.lstsq(basis_values, np.column_stack([spline(knots), step]))[0]
    return NaturalSplineBasis(knots, rotation)
