"""A sorted sample as a polynomial in its latent scores, with the influence of each row on it.

Ties keep distinct scores, so a floor is a constant interval of the quantile function, not a point.
The coefficients are L-statistics, whose influence is an integral over the sample's spacings
(van der Vaart, 1998, Asymptotic Statistics, section 22.2).
"""

from typing import NamedTuple

import numpy as np

from fda_lib.core.arrays import Bools, Floats, Ints, compiled

# DEGREE is the lowest polynomial degree that represents both skewness and tail weight.
DEGREE = 3
# GRAM_JITTER keeps the Gram matrix invertible at a location with too few values to be fitted.
GRAM_JITTER = 1e-9


class QuantileBasis(NamedTuple):
    """Powers of the sorted latent scores. Arrays have locations along the first axis."""

    powers: Floats  # (location, power, rank), 0 beyond the observed ranks
    inverse_gram: Floats
    order: Ints  # the row of each rank
    is_observed: Bools  # (location, rank)

    @classmethod
    def from_scores(cls, sorted_scores: Floats, order: Ints, counts: Ints) -> QuantileBasis:
        is_observed = np.arange(order.shape[1]) < counts[:, None]
        powers = np.empty((len(order), DEGREE + 1, order.shape[1]))
        powers[:, 0] = is_observed
        for k in range(DEGREE):
            np.multiply(powers[:, k], sorted_scores, out=powers[:, k + 1])
        gram = powers @ powers.mT + GRAM_JITTER * np.eye(DEGREE + 1)
        return cls(powers, np.linalg.inv(gram), order, is_observed)

    def fit_coefficients(self, sorted_values: Floats) -> Floats:
        """Return the (location, power) least-squares coefficients."""
        coefficients: Floats = np.matvec(self.inverse_gram, np.matvec(self.powers, sorted_values))
        return coefficients

    def compute_influence(self, sorted_values: Floats) -> Floats:
        """Return the (location, power, row) influence on the coefficients."""
        counts = self.is_observed.sum(axis=1)
        return self.inverse_gram @ _integrate_powers(self.powers, sorted_values, self.order, counts)

    def restore_row_order(self, by_rank: Floats) -> Floats:
        """Reorder a (location, rank) array by row."""
        row_values = np.empty_like(by_rank)
        np.put_along_axis(row_values, self.order, by_rank, axis=1)
        return row_values


@compiled
def _integrate_powers(powers: Floats, sorted_values: Floats, order: Ints, counts: Ints) -> Floats:
    """Integrate each power up to each row's value by the trapezoidal rule, and centre it."""
    integrals, rank_integrals = np.zeros(powers.shape), np.zeros(powers.shape[2])
    for j in range(len(powers)):
        values, row_indices = sorted_values[j], order[j]
        for k in range(powers.shape[1]):
            power, integral, integral_sum = powers[j, k], 0.0, 0.0
            for i in range(1, counts[j]):
                integral += (power[i] + power[i - 1]) * (values[i] - values[i - 1]) / 2
                rank_integrals[i] = integral
                integral_sum += integral
            mean = integral_sum / max(counts[j], 1)
            for i in range(counts[j]):
                integrals[j, k, row_indices[i]] = rank_integrals[i] - mean
    return integrals


@compiled
def compute_normal_moments(means: Floats, variances: Floats) -> Floats:
    """Return the raw moments as (location, power, row), for one variance at each location."""
    moments = np.empty((len(means), DEGREE + 1, means.shape[1]))
    for j in range(len(means)):
        for i in range(means.shape[1]):
            previous_moment, current_moment = 0.0, 1.0
            for k in range(DEGREE + 1):
                moments[j, k, i] = current_moment
                previous_moment, current_moment = (
                    current_moment,
                    means[j, i] * current_moment + k * variances[j] * previous_moment,
                )
    return moments


def differentiate_moments(moments: Floats) -> Floats:
    """From moments along the last axis, return their derivatives with respect to a shift."""
    derivatives = np.zeros_like(moments)
    derivatives[..., 1:] = moments[..., :-1] * np.arange(1, DEGREE + 1)
    return derivatives
