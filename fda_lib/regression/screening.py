"""Inexpensive checks of whether more columns would lower a regression's held-out error.

Each avoids an eigendecomposition, whose cost is cubic, when the answer is no.
"""

import numpy as np
from scipy import linalg

from fda_lib.core.arrays import RANK_TOLERANCE, Floats
from fda_lib.core.parallel import split_blocks
from fda_lib.regression.held_out import HeldOutBlocks

# Values per block of columns. Heuristic: large enough for efficient matrix products.
BLOCK_VALUES = 2**21
# Avoids 0 / 0 for a row with a leverage of 1.
MIN_LEVERAGE_COMPLEMENT = 1e-6


def estimate_error_reduction(basis: Floats, columns: Floats, responses: Floats) -> float:
    """Estimate the fraction of the leave-one-out error that adding ``columns`` would remove.

    The error is that of least squares on an intercept and the orthonormal ``basis``. The estimate
    is for the best step along the residuals' derivative with respect to the inverse of a ridge
    penalty on ``columns``. All three arrays are centred. The cost is linear in each dimension.
    """
    divisors = 1 - 1 / len(basis) - np.vecdot(basis, basis)
    divisors = np.maximum(divisors, MIN_LEVERAGE_COMPLEMENT)[:, None]
    residuals = responses - basis @ (basis.T @ responses)
    products, squared_norms = np.zeros(residuals.shape), np.zeros(len(basis))
    for block in split_blocks(columns.shape[1], len(columns), BLOCK_VALUES):
        remainder = columns[:, block] - basis @ (basis.T @ columns[:, block])
        products += remainder @ (remainder.T @ residuals)
        squared_norms += np.vecdot(remainder, remainder)
    residuals /= divisors
    step = (products - squared_norms[:, None] * residuals) / divisors
    inner_product = np.vdot(step, residuals)
    if inner_product <= 0 or squared_norms.sum() < RANK_TOLERANCE * np.linalg.norm(columns) ** 2:
        return 0.0
    return float((inner_product / np.linalg.norm(step) / np.linalg.norm(residuals)) ** 2)


def compute_min_ridge_error(
    design: Floats, responses: Floats, relative_penalties: Floats, blocks: HeldOutBlocks
) -> float:
    """Return the least held-out mean squared error, by Cholesky factors in single precision.

    ``design`` is a centred float32 array. The penalties are relative to its sum of squares.
    """
    n_rows, is_wide = len(design), design.shape[1] >= len(design)
    sd = np.sqrt(responses.var(axis=0).mean()) or 1
    y = ((responses - responses.mean(axis=0)) / sd).astype(np.float32)
    gram = design @ design.T if is_wide else design.T @ design
    total_squares, errors = np.trace(gram), []
    ones = np.ones((1, len(gram)), np.float32)
    mean_diagonals = blocks.compute_diagonals(np.ones((n_rows, 1)), np.ones((1, 1)))[0] / n_rows
    if is_wide:  # a large prior variance for the intercept
        gram += total_squares / n_rows
    for relative_penalty in relative_penalties.astype(np.float32):
        penalty, factor = relative_penalty * total_squares, gram.copy().T
        factor[np.diag_indices(len(gram))] += penalty
        factor = linalg.cholesky(factor, lower=True, overwrite_a=True, check_finite=False)
        inverse, _ = linalg.lapack.strtri(factor, lower=True, overwrite_c=True)
        if is_wide:
            residuals = penalty * (inverse.T @ (inverse @ y))
            diagonals = penalty * blocks.compute_diagonals(inverse.T, ones)[0]
            diagonals -= mean_diagonals * relative_penalty / (1 + relative_penalty)
        else:
            whitened = linalg.blas.strmm(1, inverse, design.T, lower=True).T
            residuals = y - whitened @ (whitened.T @ y)
            diagonals = -blocks.compute_diagonals(whitened, ones)[0] - mean_diagonals
            diagonals[0] += 1
        squares = (blocks.build_map(diagonals) @ residuals) ** 2
        errors.append(float(np.average(squares.mean(axis=1), weights=blocks.weights)))
    return float(min(errors) * sd**2)
