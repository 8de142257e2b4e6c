"""Linear interpolation as a sparse matrix."""

import numpy as np
from scipy import sparse

from fda_lib.core.arrays import Floats


def build_interpolation_matrix(
    knots: Floats, points: Floats, period: float | None = None
) -> sparse.csr_array:
    """Return (point, knot) weights. Knots may be unsorted, and extrapolation is constant."""
    order = np.argsort(knots)
    sorted_knots = knots[order]
    if period is not None:
        points = (points - sorted_knots[0]) % period + sorted_knots[0]
        order, sorted_knots = (
            np.append(order, order[0]),
            np.append(sorted_knots, sorted_knots[0] + period),
        )
    fractional_index = np.interp(points, sorted_knots, np.arange(len(order)))
    left_index = fractional_index.astype(np.intp)
    right_index = np.minimum(left_index + 1, len(order) - 1)
    weights = np.r_[1 - (fractional_index - left_index), fractional_index - left_index]
    index = np.tile(np.arange(len(points)), 2), order[np.r_[left_index, right_index]]
    matrix = sparse.csr_array((weights, index), shape=(len(points), len(knots)))
    matrix.eliminate_zeros()  # a NaN at one knot must not propagate to the adjacent knot
    return matrix
