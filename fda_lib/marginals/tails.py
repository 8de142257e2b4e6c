"""The standardised error's distribution: a normal one with two tail weights.

The error is ``sinh(weight * z) / weight`` for a standard normal z. With equal weights this is
the symmetric S_U distribution of Johnson (1949), which resembles Student's t and has a closed-form
quantile function. A weight of 0 gives the normal distribution.
"""

import numpy as np

from fda_lib.core.arrays import Floats, compiled

MIN_TAIL_WEIGHT = 1e-8  # avoids 0 / 0; sinh(w z) / w then equals z to double precision
# The normal prior that regularises the tail weights. Heuristic: PRIOR_TAIL_WEIGHT gives about the
# kurtosis of Student's t with 20 degrees of freedom, and PRIOR_TAIL_WEIGHT_SD spans the range from
# normal tails to t with 5.
PRIOR_TAIL_WEIGHT, PRIOR_TAIL_WEIGHT_SD = 0.27, 0.15
TAIL_WEIGHT_RANGE = (0.01, 1.0)  # a tail weight of 1 gives a kurtosis of 36
# For speed, errors are clipped at +/-MAX_ERROR and binned with BIN_WIDTH on an arcsinh scale.
BIN_WIDTH, MAX_ERROR = 0.04, 30.0
# Newton's method stops when no parameter changes by more than TOLERANCE. MAX_STEP limits each
# change, since the loss is not quadratic far from its minimum.
MAX_ITERATIONS, TOLERANCE, MAX_STEP = 30, 1e-3, 0.3
MAX_LOG_FACTOR = 3.0
ARCTANH_COEFFICIENTS = tuple(1 / k for k in range(19, 0, -2))  # enough for double precision


def _select_weights(tail_weights: Floats, values: Floats) -> Floats:
    lower_weight, upper_weight = np.maximum(tail_weights, MIN_TAIL_WEIGHT).T
    return np.asarray(np.where(values < 0, lower_weight, upper_weight))


def to_error(tail_weights: Floats, z: Floats) -> Floats:
    """Map z-scores to standardised errors. ``tail_weights`` is (location, 2): lower, upper."""
    if not tail_weights.any():
        return z
    weights = _select_weights(tail_weights, z)
    return np.sinh(weights * z) / weights


def to_z(tail_weights: Floats, errors: Floats) -> Floats:
    """Map standardised errors to z-scores: the inverse of :func:`to_error`."""
    if not tail_weights.any():
        return errors
    lower, upper = np.maximum(tail_weights, MIN_TAIL_WEIGHT).T
    weights = np.array(np.broadcast_arrays(lower, upper, np.empty(errors.shape[-1]))[:2])
    rows = np.ascontiguousarray(errors, dtype=np.float64).reshape(-1, errors.shape[-1])
    return _invert_sinh(weights, rows).reshape(errors.shape)


@compiled
def _invert_sinh(weights: Floats, errors: Floats) -> Floats:
    """Compute ``arcsinh(weight * error) / weight``. Unlike a call to libm, this is vectorised.

    The logarithm is reduced to a power of 2 and the series of ``2 * arctanh(s)`` for |s| < 0.172.
    """
    z = np.empty(errors.shape)
    for i in range(len(errors)):
        for j in range(errors.shape[1]):
            error, lower_weight, upper_weight = errors[i, j], weights[0, j], weights[1, j]
            weight = lower_weight if error < 0 else upper_weight
            x = abs(weight * error)
            bounded = x if x < 1e17 else 1e17  # avoids overflow
            # arcsinh(x) is log(1 + excess).
            excess = x + x * bounded / (1 + np.sqrt(1 + bounded * bounded))
            exponent_bits = np.float64((1 + excess) * 2**0.5).view(np.int64) & (0x7FF << 52)
            power = np.int64(exponent_bits).view(np.float64)
            s = (excess if power == 1 else 1 + excess - power) / (1 + excess + power)
            series = 0.0
            for coefficient in ARCTANH_COEFFICIENTS:
                series = series * (s * s) + coefficient
            logarithm = 2 * s * series + np.log(2) * np.int32((exponent_bits >> 52) - 1023)
            z[i, j] = np.copysign(logarithm / weight, error) if x < 1e290 else error
    return z


def compute_error_log_density(tail_weights: Floats, errors: Floats) -> Floats:
    """Compute the log density of each standardised error."""
    jacobian = np.log1p((_select_weights(tail_weights, errors) * errors) ** 2)
    log_density: Floats = -(to_z(tail_weights, errors) ** 2 + jacobian + np.log(2 * np.pi)) / 2
    return log_density


def fit_tails(errors: Floats, weights: Floats) -> tuple[float, Floats]:
    """Fit a scale factor and the (1, 2) tail weights to ``errors`` by penalised likelihood.

    ``weights`` sum to the effective number of independent errors.
    """
    bins = np.round(np.arcsinh(errors.clip(-MAX_ERROR, MAX_ERROR)) / BIN_WIDTH).astype(int)
    masses = np.bincount(bins - bins.min(), weights)
    centers = np.sinh((np.arange(len(masses)) + bins.min()) * BIN_WIDTH)
    is_upper = centers >= 0
    masses_by_sign = np.stack([~is_upper, is_upper]) * masses
    # The parameters are the log factor and the two tail weights.
    lower_bounds, upper_bounds = np.transpose(
        [(-MAX_LOG_FACTOR, MAX_LOG_FACTOR), *[TAIL_WEIGHT_RANGE] * 2]
    )
    parameters = np.array([0.0, PRIOR_TAIL_WEIGHT, PRIOR_TAIL_WEIGHT])
    for _ in range(MAX_ITERATIONS):
        gradient, hessian = _differentiate_loss(parameters, centers, masses_by_sign)
        is_fixed = np.where(gradient > 0, parameters <= lower_bounds, parameters >= upper_bounds)
        hessian[is_fixed], hessian[:, is_fixed], gradient[is_fixed] = 0, 0, 0
        # Absolute eigenvalues give a descent direction where the loss is not convex.
        eigenvalues, eigenvectors = np.linalg.eigh(hessian)
        step = eigenvectors @ (gradient @ eigenvectors / (abs(eigenvalues) + 1e-9))
        step /= np.maximum(abs(step).max() / MAX_STEP, 1)
        parameters = (parameters - step).clip(lower_bounds, upper_bounds)
        if abs(step).max() < TOLERANCE:
            break
    return float(np.exp(parameters[0])), parameters[None, 1:]


def _differentiate_loss(
    parameters: Floats, errors: Floats, masses_by_sign: Floats
) -> tuple[Floats, Floats]:
    """Return the gradient and Hessian of the negative log posterior of ``fit_tails``."""
    tail_weights, errors = parameters[1:], errors * np.exp(-parameters[0])
    weights = np.where(errors < 0, *tail_weights)
    z, inverse_square = np.arcsinh(weights * errors) / weights, 1 / (1 + (weights * errors) ** 2)
    # The first and second derivatives of z and of the loss with respect to log |error|.
    z_slope = errors * np.sqrt(inverse_square)
    slope = z * z_slope + 1 - inverse_square
    curvature = z_slope**2 + (z * z_slope + 2 * (1 - inverse_square)) * inverse_square
    moments = [1 - slope, curvature, slope - z**2, curvature - 2 * z * z_slope, z * (z_slope - z)]
    factor_slope, factor_curvature, weight_slope, mixed, z_term = moments @ masses_by_sign.T
    prior_precision = PRIOR_TAIL_WEIGHT_SD**-2
    weight_gradient = weight_slope / tail_weights + prior_precision * (
        tail_weights - PRIOR_TAIL_WEIGHT
    )
    weight_curvature = (mixed - 2 * z_term - weight_slope) / tail_weights**2 + prior_precision
    hessian = np.diag([factor_curvature.sum(), *weight_curvature])
    hessian[0, 1:] = hessian[1:, 0] = -mixed / tail_weights
    return np.array([factor_slope.sum(), *weight_gradient]), hessian
