"""Weighted ridge regression at each location of a block, resistant to outlying values.

Arrays are (location, row), with 0 where a value is missing.
"""

from typing import NamedTuple

import numpy as np

from fda_lib.core.arrays import Bools, Floats, Ints, compiled
from fda_lib.core.linalg import downdate_gram, invert_in_place
from fda_lib.pointwise.least_squares import find_patterns
from fda_lib.regression.shrinkage import JITTER, HierarchicalPrior

# Huber's (1964) threshold, in residual sds, is MAX_SELF_INFLUENCE / leverage, which bounds a row's
# influence on its fitted value. It is clipped to HUBER_THRESHOLD_RANGE, which is 90% to 99%
# efficient for normal errors.
HUBER_THRESHOLD_RANGE, MAX_SELF_INFLUENCE = (1.0, 2.0), 0.15
MAX_SQUARED_ERROR = 9.0  # squared standardised residuals are winsorised at 3 sds
WINSORIZED_VARIANCE = 0.995  # the mean of min(z², MAX_SQUARED_ERROR) for a standard normal z
# The log scale is fitted to absolute errors, which are more robust than squared errors, winsorised
# at MAX_ABSOLUTE_ERROR. LOG_SCALE_SCORE_FACTOR makes the derivative of the score with respect to
# the log scale 1 for normal errors.
MAX_ABSOLUTE_ERROR, LOG_SCALE_SCORE_FACTOR = 2.0, 1.132
# Huber iterations stop after MAX_ITERATIONS, or when the fit changes by at most TOLERANCE residual
# sds.
MAX_ITERATIONS, TOLERANCE = 8, 0.05
# The prior odds of the weak penalty, which applies to atypical locations such as those with a focal
# effect. Heuristic.
WEAK_PENALTY_PRIOR_ODDS = 0.01
# A ridge penalty, in units of subjects, that shrinks a coefficient to its prior mean where missing
# values make it inestimable.
MISSING_DATA_PENALTY = 0.1


class LatentRows(NamedTuple):
    """The responses of a block of locations."""

    values: Floats
    missing: Bools
    is_tied: Bools  # (location,): tied scores are non-normal, so their residuals are not clipped

    def subtract(self, offsets: Floats) -> LatentRows:
        values = self.values - offsets
        np.copyto(values, 0.0, where=self.missing)
        return self._replace(values=values)


class RidgeFit(NamedTuple):
    """The fit at each location. Residuals are divided by their row's scale."""

    coefficients: Floats
    residuals: Floats
    sd: Floats  # of the residuals, winsorised and not corrected for the degrees of freedom
    degrees_of_freedom: Floats  # the effective number of parameters


class _NormalEquations(NamedTuple):
    """For each pattern of missing values, and for the default and the weak penalty."""

    inverses: Floats  # (pattern, penalty, column, column)
    shared_cross: Floats  # (pattern, column): the cross products that all locations share
    log_odds: Floats  # (pattern,): of the weak penalty, before the log likelihood ratio
    degrees_of_freedom: Floats  # (pattern, penalty)


class RobustRidge:
    """A solver for one design, in which a row counts as ``weights`` independent subjects.

    A row's error sd is proportional to ``scales``. Huber's estimates under the default and the weak
    penalty are averaged by their posterior probabilities.
    """

    def __init__(
        self,
        columns: Floats,
        weights: Floats,
        scales: Floats,
        leverages: Floats,
        prior: HierarchicalPrior,
    ) -> None:
        self.prior, self.scales, self.n_subjects = prior, scales, weights.sum()
        self.thresholds = np.clip(MAX_SELF_INFLUENCE / leverages, *HUBER_THRESHOLD_RANGE)
        self.row_parameters = np.array([1 / scales, self.thresholds, leverages])
        self.by_column = np.ascontiguousarray(columns.T)
        self.whitened = np.ascontiguousarray(columns * (np.sqrt(weights) / scales)[:, None])
        self.weighted = np.ascontiguousarray(columns * (weights / scales**2)[:, None])
        self.excess_weights = self.weighted * scales[:, None]
        self.gram = self.whitened.T @ self.whitened
        self.complete = self._build_equations(np.zeros((1, len(columns)), dtype=bool))

    def _build_equations(self, patterns: Bools) -> _NormalEquations:
        prior, grams = self.prior, downdate_gram(self.gram, self.whitened, patterns)
        missing_penalty = np.diag(self.gram) * MISSING_DATA_PENALTY / self.n_subjects
        inverses = grams[:, None] + np.array([prior.penalty, prior.weak_penalty])
        diagonals = np.einsum("pqjj->pqj", inverses)
        diagonals += JITTER + missing_penalty * patterns.mean(axis=1)[:, None, None]
        log_determinants = invert_in_place(inverses.reshape(-1, *self.gram.shape))
        log_ratios = log_determinants[::2] - log_determinants[1::2] + prior.log_determinant_ratio
        return _NormalEquations(
            inverses=inverses,
            shared_cross=grams @ prior.unshrunk,
            log_odds=np.log(WEAK_PENALTY_PRIOR_ODDS) + log_ratios / 2,
            degrees_of_freedom=np.matvec(
                inverses.reshape(len(grams), 2, -1), grams.reshape(len(grams), -1)
            ),
        )

    def fit(self, rows: LatentRows) -> RidgeFit:
        equations, missing = self.complete, rows.missing
        pattern_indices: Ints = np.zeros(len(missing), np.intp)
        if missing.any():
            pattern_indices, patterns = find_patterns(missing)
            equations = self._build_equations(patterns)
        cross_products = rows.values @ self.weighted - equations.shared_cross[pattern_indices]
        if len(equations.inverses) == 1:
            coefficients = cross_products @ equations.inverses[0, 0]
        else:
            coefficients = np.matvec(equations.inverses[pattern_indices, 0], cross_products)
        coefficients += self.prior.shared
        residuals = coefficients @ self.by_column
        sd, probabilities = np.empty((2, len(missing)))
        _iterate_huber_updates(
            coefficients=coefficients,
            fitted=residuals,
            sd=sd,
            probabilities=probabilities,
            values=rows.values,
            missing=missing,
            is_tied=rows.is_tied,
            cross_products=cross_products,
            patterns=pattern_indices,
            by_column=self.by_column,
            excess_weights=self.excess_weights,
            row_parameters=self.row_parameters,
            inverses=equations.inverses,
            log_odds=equations.log_odds,
            covariance=self.gram / self.n_subjects,
            shared=self.prior.shared,
            buffers=np.empty((4, len(self.gram))),
        )
        default_df, weak_df = equations.degrees_of_freedom[pattern_indices].T
        return RidgeFit(
            coefficients, residuals, sd, default_df + probabilities * (weak_df - default_df)
        )


@compiled
def _iterate_huber_updates(
    coefficients: Floats,
    fitted: Floats,
    sd: Floats,
    probabilities: Floats,
    values: Floats,
    missing: Bools,
    is_tied: Bools,
    cross_products: Floats,
    patterns: Ints,
    by_column: Floats,
    excess_weights: Floats,
    row_parameters: Floats,
    inverses: Floats,
    log_odds: Floats,
    covariance: Floats,
    shared: Floats,
    buffers: Floats,
) -> None:
    """Update ``coefficients``, and overwrite ``fitted`` with the scaled residuals.

    ``sd`` receives their winsorised sd, and ``probabilities`` that of the weak penalty.
    """
    (n_columns, n_rows), clipped_rows = by_column.shape, np.empty(by_column.shape[1], np.uint64)
    inverse_scales, thresholds, leverages = row_parameters[0], row_parameters[1], row_parameters[2]
    robust_cross, default_fit, difference, step = buffers[0], buffers[1], buffers[2], buffers[3]
    for j in range(len(values)):
        residuals, pattern, previous_influence = fitted[j], patterns[j], 0.0
        threshold_factor = 1e6 if is_tied[j] else 1.0
        for iteration in range(MAX_ITERATIONS):
            if iteration:
                np.dot(coefficients[j], by_column, residuals)
            observed_count, total = 1e-100, 0.0
            for i in range(n_rows):
                observed_weight = 0.0 if missing[j, i] else 1.0
                residual = (values[j, i] - residuals[i]) * inverse_scales[i] * observed_weight
                residuals[i] = residual
                observed_count += observed_weight
                total += abs(residual)
            variance = (total / observed_count) * (total / observed_count) * np.pi / 2
            for _ in range(2):
                square_limit, total = MAX_SQUARED_ERROR * threshold_factor * variance, 0.0
                for i in range(n_rows):
                    square = residuals[i] * residuals[i]
                    total += square if square < square_limit else square_limit
                variance = total / observed_count / WINSORIZED_VARIANCE
            sd[j] = np.sqrt(variance)
            clip_scale, max_influence, n_clipped = sd[j] * threshold_factor, 0.0, np.uint64(0)
            for i in range(n_rows):  # without a branch, which would be mispredicted
                clipped_rows[n_clipped] = i
                n_clipped += np.uint64(abs(residuals[i]) > clip_scale * thresholds[i])
            for k in range(n_columns):
                robust_cross[k] = cross_products[j, k]
            for index in range(n_clipped):
                row = clipped_rows[index]
                excess = residuals[row] - np.copysign(clip_scale * thresholds[row], residuals[row])
                influence = abs(excess) * leverages[row]
                max_influence = influence if influence > max_influence else max_influence
                for k in range(n_columns):
                    robust_cross[k] -= excess * excess_weights[row, k]
            log_odds_ratio = squared_change = 0.0
            for k in range(n_columns):
                default = weak = 0.0
                for column in range(n_columns):
                    default += inverses[pattern, 0, k, column] * robust_cross[column]
                    weak += inverses[pattern, 1, k, column] * robust_cross[column]
                default_fit[k], difference[k] = default, weak - default
                log_odds_ratio += (weak - default) * robust_cross[k] / (2 * variance + 1e-300)
            probabilities[j] = probability = 1 / (1 + np.exp(-log_odds[pattern] - log_odds_ratio))
            for k in range(n_columns):
                estimate = shared[k] + default_fit[k] + probability * difference[k]
                step[k], coefficients[j, k] = estimate - coefficients[j, k], estimate
            for k in range(n_columns):
                for column in range(n_columns):
                    squared_change += step[k] * covariance[k, column] * step[column]
            # Also test max_influence, because squared_change is a mean over rows and can be small
            # while one row's fit still changes.
            if not (
                squared_change > TOLERANCE**2 * variance
                or abs(max_influence - previous_influence) > TOLERANCE * sd[j]
            ):
                break
            previous_influence = max_influence


@compiled
def compute_log_scale_scores(
    residuals: Floats, missing: Bools, sd: Floats, row_factors: Floats
) -> Floats:
    """Compute each value's Fisher scoring step for the log scale, which averages 0 by location."""
    scores = np.empty(residuals.shape)
    for j in range(len(residuals)):
        location_scores, inverse_sd, observed_count, error_sum = (
            scores[j],
            1 / (sd[j] + 1e-100),
            0.0,
            0.0,
        )
        for i in range(len(location_scores)):
            error = abs(residuals[j, i] * row_factors[i] * inverse_sd)
            error = error if error < MAX_ABSOLUTE_ERROR else MAX_ABSOLUTE_ERROR
            location_scores[i] = error
            observed_count += 0.0 if missing[j, i] else 1.0
            error_sum += error
        score_factor = LOG_SCALE_SCORE_FACTOR * observed_count / (error_sum + 1e-100)
        for i in range(len(location_scores)):
            location_scores[i] = location_scores[i] * score_factor - (
                0.0 if missing[j, i] else LOG_SCALE_SCORE_FACTOR
            )
    return scores
