"""Varying-coefficient regression for irregular designs, where each observation has a location.

A coefficient is piecewise linear between equally spaced knots on [0, 1]. The observations enter
only through sparse sums over the knots, so the cost is linear in their number. For the model, see
Hastie and Tibshirani (1993), "Varying-coefficient models".
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from scipy import sparse

from fda_lib.core.arrays import Floats, Ints, build_membership_matrix
from fda_lib.core.interpolation import build_interpolation_matrix
from fda_lib.smoothing.eigenbases import Correlation
from fda_lib.smoothing.selection import PENALTIES, SmoothingResult

# Basis functions with a gain below MIN_GAIN are omitted from the linear system. Heuristic.
MIN_GAIN = 1e-3
# Eigenvalues below MIN_RELATIVE_EIGENVALUE × the largest are treated as rounding error.
MIN_RELATIVE_EIGENVALUE = 1e-12
# The pilot fit has about n_observations ** PILOT_RANK_EXPONENT degrees of freedom per column, and
# selection and fitting then alternate N_SELECTION_ITERATIONS times. Heuristic.
PILOT_RANK_EXPONENT, N_SELECTION_ITERATIONS = 0.25, 2


class KernelBasis(NamedTuple):
    """Functions of unit RKHS norm that are orthogonal over the observations."""

    length_scale: float
    functions: Floats  # (knot, function)
    eigenvalues: Floats  # the mean square of each function over the observations


@lru_cache(maxsize=32)
def _factorize_kernel(correlation: Correlation, length_scale: float, n_knots: int) -> Floats:
    knots = np.linspace(0, 1, n_knots)
    eigenvalues, vectors = np.linalg.eigh(
        correlation(np.abs(knots[:, None] - knots) / length_scale)
    )
    is_nonzero = eigenvalues > MIN_RELATIVE_EIGENVALUE * eigenvalues[-1]
    kernel_factor: Floats = vectors[:, is_nonzero] * np.sqrt(eigenvalues[is_nonzero])
    return kernel_factor


class IrregularSolver:
    """Penalised regression on ``columns`` (intercept first), observed at ``points`` in [0, 1]."""

    def __init__(
        self,
        correlation: Correlation,
        length_scales: Floats,
        n_knots: int,
        points: Floats,
        columns: Floats,
        subjects: Ints,
    ) -> None:
        self.interpolation_matrix = build_interpolation_matrix(np.linspace(0, 1, n_knots), points)
        self._columns, n_points = columns, len(points)
        self._membership_matrix = build_membership_matrix(subjects)
        self._precision = np.linalg.inv(columns.T @ columns / n_points)
        self._influence = columns @ self._precision
        # The Gram matrix of any two columns is tridiagonal in the knots.
        self._diagonals = [
            np.stack(
                [
                    (weight_products.T @ (columns * column[:, None])).T / n_points
                    for column in columns.T
                ]
            )
            for weight_products in (
                self.interpolation_matrix.power(2),
                self.interpolation_matrix[:, :-1].multiply(self.interpolation_matrix[:, 1:]),
            )
        ]
        self._bases, gram = [], self.interpolation_matrix.T @ self.interpolation_matrix / n_points
        for scale in length_scales:
            kernel_factor = _factorize_kernel(correlation, scale, n_knots)
            eigenvalues, vectors = np.linalg.eigh(kernel_factor.T @ (gram @ kernel_factor))
            is_nonzero = eigenvalues > MIN_RELATIVE_EIGENVALUE * eigenvalues[-1]
            self._bases.append(
                KernelBasis(scale, kernel_factor @ vectors[:, is_nonzero], eigenvalues[is_nonzero])
            )

    def predict_values(self, maps: Floats) -> Floats:
        fitted_values: Floats = np.einsum(
            "ik,ik->i", self.interpolation_matrix @ maps.T, self._columns
        )
        return fitted_values

    def fit(self, values: Floats, penalty: float | None) -> SmoothingResult:
        """Fit ``values``. If ``penalty`` is None, select per-column penalties by estimated risk.

        The intercept's penalty is always selected: with one observation per location, the
        unpenalised intercept is not identifiable.
        """
        mean, n_columns = values.mean(), self._columns.shape[1]
        values, pilot_basis = values - mean, self._bases[len(self._bases) // 2]
        # The risk estimate needs residuals, which a low-rank pilot fit provides.
        rank = min(int(len(values) ** PILOT_RANK_EXPONENT), len(pilot_basis.eigenvalues))
        maps = self._solve_penalized_system(
            values,
            [pilot_basis] * n_columns,
            np.full(n_columns, pilot_basis.eigenvalues[-rank]),
            decouple=True,
        )
        for _ in range(N_SELECTION_ITERATIONS):
            residuals = values - self.predict_values(maps)
            bases, selected_penalties = zip(
                *(self._select_smoothing(k, maps[k], residuals) for k in range(n_columns)),
                strict=True,
            )
            penalties = np.array(selected_penalties)
            if penalty is not None:
                penalties[1:] = penalty
            maps = self._solve_penalized_system(values, bases, penalties, decouple=penalty is None)
        maps[0] += mean
        return SmoothingResult(
            maps, np.array([basis.length_scale for basis in bases]), penalties, np.zeros(n_columns)
        )

    def _select_smoothing(
        self, column: int, coefficients: Floats, residuals: Floats
    ) -> tuple[KernelBasis, float]:
        """Minimise Stein's risk estimate for one column, with noise clustered by subject."""
        scores = self._influence[:, column] * residuals / len(residuals)
        unsmoothed_moments = self.interpolation_matrix.T @ (
            self.interpolation_matrix @ coefficients / len(residuals) + scores
        )
        subject_scores = (
            self._membership_matrix @ sparse.diags_array(scores) @ self.interpolation_matrix
        )
        covariance = (subject_scores.T @ subject_scores).toarray()
        risks = []
        for _, functions, eigenvalues in self._bases:
            power = (unsmoothed_moments @ functions) ** 2 / eigenvalues
            noise_power = ((covariance @ functions) * functions).sum(axis=0) / eigenvalues
            gain = eigenvalues / (eigenvalues + PENALTIES[:, None])
            risks.append((gain**2 - 2 * gain) @ power + 2 * gain @ noise_power)
        scale_index, penalty_index = divmod(int(np.argmin(risks)), len(PENALTIES))
        return self._bases[scale_index], float(PENALTIES[penalty_index])

    def _solve_penalized_system(
        self, values: Floats, bases: Sequence[KernelBasis], penalties: Floats, decouple: bool
    ) -> Floats:
        """Solve penalised least squares. With ``decouple``, a penalty biases only its column."""
        mixing_matrix = self._precision if decouple else np.eye(len(bases))
        diagonal, off_diagonal = (
            np.tensordot(mixing_matrix, band, axes=1)[..., None] for band in self._diagonals
        )
        cross_products = (
            self.interpolation_matrix.T
            @ (self._columns * values[:, None])
            @ mixing_matrix
            / len(values)
        )
        gram_diagonal = np.diag(mixing_matrix @ np.linalg.inv(self._precision))
        min_eigenvalues = MIN_GAIN * penalties / gram_diagonal
        functions = [
            basis.functions[:, basis.eigenvalues >= min(min_eigenvalue, basis.eigenvalues[-1])]
            for basis, min_eigenvalue in zip(bases, min_eigenvalues, strict=True)
        ]
        blocks = [
            [
                row_basis.T
                @ _multiply_tridiagonal(diagonal[j, k], off_diagonal[j, k], column_basis)
                for k, column_basis in enumerate(functions)
            ]
            for j, row_basis in enumerate(functions)
        ]
        right_hand_side = np.concatenate(
            [matrix.T @ column for matrix, column in zip(functions, cross_products.T, strict=True)]
        )
        ranks = [matrix.shape[1] for matrix in functions]
        system = np.block(blocks) + np.diag(np.repeat(penalties, ranks))
        solutions = np.split(np.linalg.solve(system, right_hand_side), np.cumsum(ranks)[:-1])
        return np.stack(list(map(np.matmul, functions, solutions, strict=True)))


def _multiply_tridiagonal(diagonal: Floats, off_diagonal: Floats, right: Floats) -> Floats:
    product = diagonal * right
    product[1:] += off_diagonal * right[:-1]
    product[:-1] += off_diagonal * right[1:]
    return product
