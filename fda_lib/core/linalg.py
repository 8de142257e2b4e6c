"""Compiled linear algebra on small matrices, for which LAPACK's overhead would dominate.

These loops also compile several times faster than numba's ``@`` and ``np.linalg``.
"""

import numpy as np

from fda_lib.core.arrays import Bools, Floats, compiled, compiled_helper


@compiled_helper
def compute_dot(first: Floats, second: Floats) -> float:
    """Compute the inner product of two vectors."""
    total = 0.0
    for i in range(len(first)):
        total += first[i] * second[i]
    return total


def downdate_gram(gram: Floats, columns: Floats, patterns: Bools) -> Floats:
    """Return the Gram matrix of ``columns`` without the rows in each (pattern, row) mask."""
    grams = np.repeat(gram[None], len(patterns), axis=0)
    if patterns.any():
        _subtract_outer_products(
            grams, np.ascontiguousarray(columns), np.ascontiguousarray(patterns)
        )
    return grams


@compiled
def _subtract_outer_products(grams: Floats, columns: Floats, patterns: Bools) -> None:
    for pattern in range(len(patterns)):
        for i in range(len(columns)):
            if patterns[pattern, i]:
                for j in range(columns.shape[1]):
                    factor = columns[i, j]
                    for k in range(columns.shape[1]):
                        grams[pattern, j, k] -= factor * columns[i, k]


@compiled
def invert_in_place(matrices: Floats) -> Floats:
    """Invert a stack of positive definite matrices, and return their log determinants.

    This is Gauss-Jordan elimination, which needs no pivoting for such matrices (Goodnight 1979,
    "A tutorial on the SWEEP operator").
    """
    size = matrices.shape[1]
    log_determinants, pivot_row = np.empty(len(matrices)), np.empty(size)
    for index in range(len(matrices)):
        matrix, log_determinant = matrices[index], 0.0
        for k in range(size):
            log_determinant += np.log(abs(matrix[k, k]))
            inverse_pivot = 1 / matrix[k, k]
            for j in range(size):
                pivot_row[j] = matrix[k, j] * inverse_pivot
            for i in range(size):
                factor = matrix[i, k]
                for j in range(size):
                    matrix[i, j] -= factor * pivot_row[j]
                matrix[i, k] = -factor * inverse_pivot
            for j in range(size):
                matrix[k, j] = pivot_row[j]
            matrix[k, k] = inverse_pivot
        log_determinants[index] = log_determinant
    return log_determinants
