"""The locations where unequal variance biases an interaction of normal scores.

A noisy cell lengthens one tail of the marginal. Normal scores compress that tail, so effects that
are additive on the latent scale appear to interact.
"""

import numpy as np
from scipy import special

from fda_lib.core.arrays import Bools, Floats
from fda_lib.inference.sandwich import divide_or_zero, sum_products
from fda_lib.pointwise.design import StandardizedDesign
from fda_lib.pointwise.latent import LatentFit

# Variances are unequal if their test has a p-value below MAX_VARIANCE_P_VALUE. Tuned on 2 × 2
# designs of 160 subjects: 0.1 left more bias at an sd ratio of 1.5, and 0.3 cost more power.
MAX_VARIANCE_P_VALUE = 0.2
# An estimated bias below MAX_RELATIVE_BIAS standard errors is ignored. It is half the limit in
# ``transformation``, because normal scores shrink the differences in variance.
MAX_RELATIVE_BIAS = 0.1


def is_variance_unequal(statistic: Floats, n_columns: int) -> Bools:
    """Return where the chi-square ``statistic`` of ``n_columns`` scale columns is significant."""
    return np.asarray(statistic > special.chdtri(n_columns, MAX_VARIANCE_P_VALUE))


def is_biased_by_variance(
    fit: LatentFit, design: StandardizedDesign, contrasts: Floats, scale_columns: Floats
) -> Bools:
    """Return at which locations unequal variance biases standardised ``contrasts``.

    The variance is modelled as linear in the centred (column, row) ``scale_columns``, and tested as
    in Koenker (1981), Journal of Econometrics 17, 107-112.
    """
    weights = design.matrix @ design.complete_grams.inverse[0, :, 1:] @ contrasts.T
    directions, scale_basis = np.linalg.qr(weights)[0], np.linalg.qr(scale_columns.T)[0]
    is_observed, counts = ~fit.missing, np.maximum(fit.counts, 1)
    residuals = fit.regression.residuals
    squares = (residuals - residuals @ directions @ directions.T) ** 2 * is_observed
    mean_squares = squares.sum(axis=1) / counts
    squares -= mean_squares[:, None] * is_observed
    slopes = squares @ scale_basis * (len(scale_basis) / counts)[:, None]
    means = fit.regression.coefficients[:, 1:] @ design.matrix[:, 1:].T
    bias = _estimate_bias(means, slopes @ scale_basis.T, directions)
    is_biased = sum_products(bias, bias) > MAX_RELATIVE_BIAS**2 * mean_squares
    subject_squares = design.sum_by_subject(squares)
    statistic = divide_or_zero(
        sum_products(slopes, slopes) * counts**2 / len(scale_basis),
        sum_products(subject_squares, subject_squares),
    )
    return np.asarray(is_biased & is_variance_unequal(statistic, len(scale_columns)))


def _estimate_bias(means: Floats, variances: Floats, directions: Floats) -> Floats:
    """Return the bias of normal scores along (row, contrast) ``directions``, up to its sign.

    The centred (location, row) ``means`` and ``variances`` add skewness and kurtosis to the
    marginal, which normal scores remove by the first two Cornish-Fisher terms.
    """
    squared_means, n_rows = means**2, len(directions)
    skewness = 3 * sum_products(means, variances) / n_rows
    kurtosis = 3 * sum_products(2 * squared_means + variances, variances) / n_rows
    quadratic_term = (squared_means + variances) @ directions
    cubic_term = (means * (squared_means + 3 * variances)) @ directions
    return np.asarray(skewness[:, None] / 6 * quadratic_term + kurtosis[:, None] / 24 * cubic_term)
