"""Multi-output ridge regression, with the penalty selected by its held-out error.

See Hoerl and Kennard (1970), "Ridge regression: biased estimation for nonorthogonal problems".
"""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numpy as np

from fda_lib.core.arrays import Floats, compute_principal_axes
from fda_lib.regression.held_out import HeldOutBlocks

# The candidate penalties divided by the design's total sum of squares: from almost no shrinkage to
# almost complete shrinkage. The resolution is heuristic.
RELATIVE_PENALTIES = np.logspace(-6, 2, 25)
# The search tries every SEARCH_STRIDES[0]-th penalty, then the best one's neighbours at each later
# stride. It finds the minimum of a unimodal error in 11 evaluations.
SEARCH_STRIDES = (4, 2, 1)
# The scale model is used only if n_rows × its held-out R² exceeds MIN_SCALE_TEST_STATISTIC.
# Heuristic.
MIN_SCALE_TEST_STATISTIC = 12.0
# Added to each RMS residual, as a fraction of their mean, so that its log is finite. Heuristic.
RELATIVE_RMS_OFFSET = 1e-3


class Ridge(NamedTuple):
    """A fitted ridge regression with an unpenalised intercept."""

    intercept: Floats
    slopes: Floats  # (column, response)
    residuals: Floats  # (row, response): held out
    error: float  # the weighted mean square of the residuals
    penalty_index: int = 0  # in RELATIVE_PENALTIES


class RidgeSolver:
    """The decomposition of a design, which all responses and penalties share.

    Row weights are proportional to ``1 / scales**2``. Each row is held out with its entry of
    ``blocks``, or alone. ``is_orthogonal`` states that the centred columns are orthogonal.
    """

    def __init__(
        self,
        design: Floats,
        scales: Floats | None = None,
        *,
        blocks: HeldOutBlocks | None = None,
        is_orthogonal: bool = False,
    ) -> None:
        self.is_orthogonal = is_orthogonal
        self.sqrt_weights = (np.ones(len(design)) if scales is None else 1 / scales)[:, None]
        self.weights = self.sqrt_weights[:, 0] ** 2 / (self.sqrt_weights**2).sum()
        self.design_mean = self.weights @ design
        self.design = design - self.design_mean  # centred and weighted
        self.design *= self.sqrt_weights
        if is_orthogonal:
            self.singular_values = np.sqrt(np.einsum("ij,ij->j", self.design, self.design))
            self.left_vectors = self.design / self.singular_values
        else:
            self.left_vectors, self.singular_values = compute_principal_axes(self.design)
        eigenvalues = self.singular_values**2
        penalties = RELATIVE_PENALTIES[:, None] * eigenvalues.sum()
        self.factors = eigenvalues / (eigenvalues + penalties)  # (penalty, component)
        blocks = blocks or HeldOutBlocks.from_radius(len(design))
        self.error_weights = blocks.weights / blocks.weights.sum()
        diagonals = -blocks.compute_diagonals(self.left_vectors, self.factors)
        diagonals -= blocks.compute_diagonals(np.sqrt(self.weights)[:, None], np.ones((1, 1)))
        diagonals[:, 0] += 1
        self.get_held_out_map = cache(lambda index: blocks.build_map(diagonals[index]))

    def fit(self, responses: Floats, penalty_index: int | None = None) -> Ridge:
        """Fit (row, response) ``responses``, by default with the penalty of least error.

        The matrix products have the precision of ``responses``. The results are float64.
        """
        y_mean = np.einsum("i,ij->j", self.weights, responses)
        y = np.subtract(responses, y_mean, out=np.empty_like(responses))
        y *= self.sqrt_weights
        left_vectors, factors = (
            a.astype(y.dtype, copy=False) for a in (self.left_vectors, self.factors)
        )
        projected_responses = left_vectors.T @ y

        def compute_residuals(index: int) -> Floats:
            fitted = left_vectors @ (factors[index, :, None] * projected_responses)
            return np.asarray(self.get_held_out_map(index) @ np.subtract(y, fitted, out=fitted))

        def compute_error(residuals: Floats) -> float:
            return float(self.error_weights @ np.vecdot(residuals, residuals) / residuals.shape[1])

        if penalty_index is None:
            penalty_index = _find_minimum(lambda k: compute_error(compute_residuals(k)))
        residuals = compute_residuals(penalty_index)
        slopes = projected_responses * (self.factors[penalty_index] / self.singular_values)[:, None]
        if not self.is_orthogonal:
            slopes /= self.singular_values[:, None]
            slopes = np.linalg.multi_dot([self.design.T, self.left_vectors, slopes])
        error = compute_error(residuals)
        residuals /= self.sqrt_weights
        return Ridge(y_mean - self.design_mean @ slopes, slopes, residuals, error, penalty_index)


def _find_minimum(compute_error: Callable[[int], float]) -> int:
    """Return the index in ``RELATIVE_PENALTIES`` that minimises ``compute_error``."""
    compute_error, indices = cache(compute_error), range(len(RELATIVE_PENALTIES))
    best_index = min(indices[:: SEARCH_STRIDES[0]], key=compute_error)
    for stride in SEARCH_STRIDES[1:]:
        neighbors = (best_index - stride, best_index, best_index + stride)
        best_index = min((k for k in neighbors if k in indices), key=compute_error)
    return best_index


def fit_log_scale(solver: RidgeSolver, residuals: Floats) -> tuple[Floats, Floats]:
    """Regress the log RMS of each residual curve on the centred, unweighted design of ``solver``.

    Returns the (column,) slopes and the (row,) held-out predictions of the relative scale.
    They are 0 and 1 if there is too little evidence of heteroscedasticity.
    """
    rms = np.asarray(np.sqrt((residuals**2).mean(axis=1, keepdims=True)))
    log_rms = np.log(rms + RELATIVE_RMS_OFFSET * (rms.mean() or 1))
    fit = solver.fit(log_rms)
    if fit.error >= log_rms.var() * (1 - MIN_SCALE_TEST_STATISTIC / len(log_rms)):
        return np.zeros(len(fit.slopes)), np.ones(len(rms))
    return fit.slopes[:, 0], np.exp(log_rms - fit.residuals - fit.intercept)[:, 0]
