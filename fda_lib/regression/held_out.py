"""Held-out residuals of a penalised least-squares fit, in closed form.

Each row is left out with the rows that resemble it, since otherwise the error rewards interpolating
them. With repeat visits those are its subject's. In a series they are its neighbours, which is the
h-block cross-validation of Burman, Chow and Nolan (1994), "A cross-validatory method for dependent
data".

If M maps the responses to the in-sample residuals r, the residuals of the rows B in a fit without
them are ``solve(M[B, B], r[B])``. B is contiguous, so only a few diagonals of M are needed.
"""

from typing import NamedTuple

import numpy as np
from scipy import sparse

from fda_lib.core.arrays import Floats, Ints
from fda_lib.core.linalg import invert_in_place
from fda_lib.core.parallel import split_blocks

# The radius covers the lags before the responses' autocorrelation falls below MIN_AUTOCORRELATION.
# It is at most MAX_RADIUS, which bounds the cost, and one for each ROWS_PER_RADIUS rows, so that
# about a quarter of the rows is held out at most. Heuristic.
MIN_AUTOCORRELATION, MAX_RADIUS, ROWS_PER_RADIUS = 0.1, 15, 8


class HeldOutBlocks(NamedTuple):
    """Row i is left out with the rows from ``starts[i]`` up to, but excluding, ``stops[i]``."""

    starts: Ints
    stops: Ints
    weights: Floats  # of each row in an average of errors: they sum to 1 for each subject

    @classmethod
    def from_radius(cls, n_rows: int, radius: int = 0) -> HeldOutBlocks:
        rows = np.arange(n_rows)
        return cls(
            np.maximum(rows - radius, 0), np.minimum(rows + radius + 1, n_rows), np.ones(n_rows)
        )

    @classmethod
    def from_subjects(cls, sorted_codes: Ints) -> HeldOutBlocks:
        starts, stops = (sorted_codes.searchsorted(sorted_codes + k) for k in (0, 1))
        return cls(starts, stops, 1 / (stops - starts))

    def compute_diagonals(self, factor: Floats, weights: Floats) -> Floats:
        """Return diagonals of ``factor @ diag(w) @ factor.T`` for each row w of ``weights``.

        The result is (w, offset, row). Its entry is that of ``row`` and ``row + offset``, or 0.
        """
        width = int((self.stops - self.starts).max())
        diagonals = np.zeros((len(weights), width, len(factor)))
        for block in split_blocks(*factor.shape):
            for offset in range(width):
                shifted = factor[block.start + offset : block.stop + offset]
                rows = slice(block.start, block.start + len(shifted))
                diagonals[:, offset, rows] = weights @ (factor[rows] * shifted).T
        return diagonals

    def build_map(self, diagonals: Floats) -> sparse.csr_array:
        """Return the map from in-sample to held-out residuals, given M's diagonals."""
        if len(diagonals) == 1:
            return sparse.diags_array(1 / diagonals[0], format="csr")
        sizes = self.stops - self.starts
        row_starts = np.r_[0, np.cumsum(sizes)]
        coefficients, columns = np.empty(row_starts[-1]), np.empty(row_starts[-1], np.intp)
        for size in np.unique(sizes).tolist():
            rows, positions = np.flatnonzero(sizes == size), np.arange(size)
            starts, block_indices = np.unique(self.starts[rows], return_inverse=True)
            first_rows = starts[:, None, None] + np.minimum.outer(positions, positions)
            inverses = diagonals[abs(positions[:, None] - positions), first_rows].copy(order="C")
            invert_in_place(inverses)
            entries = row_starts[rows, None] + positions
            coefficients[entries] = inverses[block_indices, rows - self.starts[rows]]
            columns[entries] = self.starts[rows, None] + positions
        return sparse.csr_array((coefficients, columns, row_starts))

    def sum_other_rows(self, values: Floats) -> Floats:
        """Sum weighted (row, location) ``values`` over the rows outside each row's block."""
        sums = np.cumulative_sum(values * self.weights[:, None], axis=0, include_initial=True)
        return np.asarray(sums[self.starts] + (sums[-1] - sums[self.stops]))


def select_radius(responses: Floats) -> int:
    """Return the radius for a series of (time, location) ``responses``."""
    deviations = responses - responses.mean(axis=0)
    min_product = MIN_AUTOCORRELATION * np.vdot(deviations, deviations)
    max_radius = min(MAX_RADIUS, len(responses) // ROWS_PER_RADIUS)
    for lag in range(1, max_radius + 1):
        if abs(np.vdot(deviations[lag:], deviations[:-lag])) <= min_product:
            return lag - 1
    return max_radius
