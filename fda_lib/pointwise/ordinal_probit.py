"""The ordinal probit model, for locations where the response has a floor or a ceiling.

Tied normal scores compress the effects near a floor, so effects that are additive on the latent
scale appear to interact. The model of McCullagh (1980), JRSS B 42, 109-142, treats each value as
an interval on that scale instead. Its thresholds are free, so it depends only on ranks.
"""

import math
from typing import NamedTuple

import numpy as np
from scipy import linalg, special

from fda_lib.core.arrays import Floats, Ints, compiled, compiled_helper
from fda_lib.marginals.ranks import SortedRows
from fda_lib.pointwise.least_squares import JITTER

# Heuristic: a location is censored if its minimum or maximum is shared by MIN_CENSORED_FRACTION of
# the rows, and by at least MIN_CENSORED_ROWS.
MIN_CENSORED_FRACTION, MIN_CENSORED_ROWS = 0.03, 3
# Ranks are binned into N_CATEGORIES, which retains 97% of the information about a small effect.
N_CATEGORIES = 12
THRESHOLD_INDICES = np.arange(N_CATEGORIES - 1)[:, None]
# The prior precision of each standardised coefficient, in noise sd. It keeps the estimate finite
# if a whole group is censored.
PRIOR_PRECISION = 0.1
# The prior precision of each coefficient of the log sd. Heuristic: the sds of two equal groups
# differ by a factor of up to 2.7 with probability 0.68.
SCALE_PRIOR_PRECISION = 4.0
# Newton's method stops at a step of TOLERANCE. No step changes a coefficient by more than MAX_STEP.
MAX_ITERATIONS, TOLERANCE, MAX_STEP = 30, 1e-2, 1.0
INFINITE_THRESHOLD = 1e3  # the normal density is 0 here in double precision


class ProbitEstimates(NamedTuple):
    """Contrasts of the coefficients in latent sd, with locations along each first axis."""

    estimate: Floats  # (location, contrast)
    influence: Floats  # (location, contrast, row)
    covariance: Floats  # (location, contrast, contrast), if the rows are independent
    omitted_statistic: Floats  # the chi-square score statistic of the omitted scale columns


def find_censored_locations(sorted_rows: SortedRows) -> Ints:
    """Return the indices of the locations that vary and have a floor or a ceiling."""
    last = np.maximum(sorted_rows.counts - 1, 0)
    lag = np.maximum(np.ceil(MIN_CENSORED_FRACTION * sorted_rows.counts), MIN_CENSORED_ROWS) - 1
    ranks = (
        np.column_stack([0 * last, lag, last - lag, last]).astype(np.intp).clip(0, last[:, None])
    )
    minimum, low, high, maximum = np.take_along_axis(sorted_rows.values, ranks, axis=1).T
    return np.flatnonzero((minimum < maximum) & ((minimum == low) | (high == maximum)))


def fit_ordinal_probit(
    sorted_rows: SortedRows,
    columns: Floats,
    scale_columns: Floats,
    contrasts: Floats,
    is_constrained: bool,
    n_omitted: int = 0,
) -> ProbitEstimates:
    """Estimate ``contrasts`` of the coefficients of standardised (column, row) ``columns``.

    The log sd of the noise is linear in ``scale_columns``, except for the first ``n_omitted``,
    which are only scored. If ``is_constrained``, the model is fitted with the contrasts at 0. The
    estimate is then one Newton step from there, and its influence values are those of the
    efficient score.
    """
    categories, n_columns = _assign_categories(sorted_rows), len(columns)
    basis = linalg.null_space(contrasts) if is_constrained else np.eye(n_columns)
    fitted = _maximize_likelihood(categories, basis.T @ columns, scale_columns[n_omitted:])
    coefficients = fitted[:, : basis.shape[1]] @ basis.T
    other_parameters = np.pad(fitted[:, basis.shape[1] :], ((0, 0), (n_omitted, 0)))
    gradients, information = _differentiate_likelihood(
        categories, columns, scale_columns, np.hstack([coefficients, other_parameters])
    )
    omitted = np.s_[n_columns : n_columns + n_omitted]
    omitted_rows = np.linalg.inv(information)[:, omitted]
    steps = omitted_rows @ gradients.sum(axis=2, keepdims=True)
    omitted_statistic = (steps.mT @ np.linalg.solve(omitted_rows[:, :, omitted], steps))[:, 0, 0]
    gradients = np.delete(gradients, omitted, axis=1)
    information = np.delete(np.delete(information, omitted, axis=1), omitted, axis=2)
    noise_variance = np.exp(2 * other_parameters[:, : len(scale_columns)] @ scale_columns)
    latent_variance = noise_variance.mean(axis=1) + (coefficients @ columns).var(axis=1)
    latent_sd = np.sqrt(latent_variance)[:, None, None]
    directions = contrasts @ np.linalg.inv(information)[:, :n_columns] / latent_sd
    influence = directions @ gradients
    return ProbitEstimates(
        influence.sum(axis=2) if is_constrained else coefficients @ contrasts.T / latent_sd[:, 0],
        influence,
        directions[:, :, :n_columns] @ contrasts.T / latent_sd,
        omitted_statistic,
    )


def _assign_categories(sorted_rows: SortedRows) -> Ints:
    """Return consecutive (location, row) categories, or -1 if missing. Ties share a category."""
    order, values, counts = sorted_rows
    ranks = np.arange(values.shape[1])
    is_run_start = np.diff(values, prepend=-np.inf) > 0
    first_ranks = np.maximum.accumulate(ranks * is_run_start, axis=1)
    # A floor or a ceiling is a category of its own.
    bins = np.ceil(first_ranks * (N_CATEGORIES - 2) / counts[:, None])
    bins[(first_ranks == first_ranks[:, -1:]) & (first_ranks < counts[:, None] - 1)] = N_CATEGORIES
    bins[(first_ranks == 0) & (values[:, :1] < values[:, 1:2])] = 1
    sorted_categories = (np.diff(bins, prepend=bins[:, :1]) > 0).cumsum(axis=1)
    categories: Ints = np.empty_like(sorted_categories)
    np.put_along_axis(categories, order, np.where(np.isnan(values), -1, sorted_categories), axis=1)
    return categories


def _maximize_likelihood(categories: Ints, columns: Floats, scale_columns: Floats) -> Floats:
    """Return each location's coefficients, scale coefficients and upper category thresholds."""
    is_observed, n_coefficients = categories >= 0, len(columns) + len(scale_columns)
    is_below = is_observed[:, None] & (categories[:, None] <= THRESHOLD_INDICES)
    thresholds = special.ndtri(is_below.sum(axis=2) / is_observed.sum(axis=1, keepdims=True))
    parameters = np.pad(np.minimum(thresholds, INFINITE_THRESHOLD), ((0, 0), (n_coefficients, 0)))
    precisions, active = _get_precisions(columns, scale_columns), np.arange(len(categories))
    for _ in range(MAX_ITERATIONS):
        gradients, information = _differentiate_likelihood(
            categories[active], columns, scale_columns, parameters[active]
        )
        gradient = gradients.sum(axis=2) - precisions * parameters[active]
        steps = np.linalg.solve(information, gradient[:, :, None])[:, :, 0]
        step_norms = abs(steps[:, :n_coefficients]).max(axis=1)
        # A step at most halves the distance between two thresholds, so they remain in order.
        gaps = np.diff(parameters[active, n_coefficients:])
        gap_reductions = (-np.diff(steps[:, n_coefficients:]) / (gaps + 1e-300)).max(axis=1)
        damping = np.maximum(2 * gap_reductions, step_norms / MAX_STEP).clip(1)
        parameters[active] += steps / damping[:, None]
        if not len(active := active[step_norms > TOLERANCE]):
            break
    return parameters


def _get_precisions(columns: Floats, scale_columns: Floats) -> Floats:
    counts = len(columns), len(scale_columns), N_CATEGORIES - 1
    return np.repeat([PRIOR_PRECISION, SCALE_PRIOR_PRECISION, 0], counts)


def _differentiate_likelihood(
    categories: Ints, columns: Floats, scale_columns: Floats, parameters: Floats
) -> tuple[Floats, Floats]:
    """Return the (location, parameter, row) gradients and the information, with the prior's.

    The information is the Gauss-Newton approximation, whose omitted terms have mean 0.
    """
    coefficients, scale_coefficients, thresholds = np.split(
        parameters, np.cumsum([len(columns), len(scale_columns)]), axis=1
    )
    predictor, inverse_sd = coefficients @ columns, np.exp(-scale_coefficients @ scale_columns)
    edges = np.pad(thresholds, ((0, 0), (1, 1)), constant_values=INFINITE_THRESHOLD)
    edges[:, 0] *= -1
    gradients = np.zeros((*parameters.shape, categories.shape[1]))
    information = np.zeros((*parameters.shape, parameters.shape[1]))
    all_columns = np.vstack([columns, scale_columns])
    _accumulate_derivatives(
        categories, all_columns, len(columns), predictor, inverse_sd, edges, gradients, information
    )
    information += np.tril(information, -1).mT
    # JITTER keeps the information invertible for the thresholds of empty categories.
    return gradients, information + np.diag(_get_precisions(columns, scale_columns) + JITTER)


@compiled
def _accumulate_derivatives(
    categories: Ints,
    columns: Floats,
    n_mean_columns: int,
    predictor: Floats,
    inverse_sd: Floats,
    edges: Floats,
    gradients: Floats,
    information: Floats,
) -> None:
    """Fill the zeroed ``gradients`` and the lower triangle of ``information``, by the chain rule.

    A row's likelihood has four arguments: its predictor, its log sd, and its lower and upper edge.
    The first ``n_mean_columns`` of ``columns`` enter argument 0, and the others argument 1.
    """
    n_columns, n_rows = columns.shape
    score, weights = np.empty((4, n_rows)), np.empty((4, 4, n_rows))
    for j in range(len(categories)):
        for i in range(n_rows):
            category, scale = max(categories[j, i], 0), inverse_sd[j, i]
            lower = (edges[j, category] - predictor[j, i]) * scale
            upper = (edges[j, category + 1] - predictor[j, i]) * scale
            lower_ratio, upper_ratio = 0.0, 0.0
            if categories[j, i] >= 0:
                lower_ratio, upper_ratio = _compute_density_ratios(lower, upper)
            lower_jacobian, upper_jacobian = (
                (-scale, -lower, scale, 0.0),
                (-scale, -upper, 0.0, scale),
            )
            for a in range(4):
                score[a, i] = upper_ratio * upper_jacobian[a] - lower_ratio * lower_jacobian[a]
            for a in range(4):
                for b in range(a + 1):
                    weights[a, b, i] = (
                        score[a, i] * score[b, i]
                        + upper_ratio * upper * upper_jacobian[a] * upper_jacobian[b]
                        - lower_ratio * lower * lower_jacobian[a] * lower_jacobian[b]
                    )
            for a in range(2, 4):
                if 0 <= category + a - 3 < N_CATEGORIES - 1:  # the outermost edges are fixed
                    index = n_columns + category + a - 3
                    gradients[j, index, i] = score[a, i]
                    for k in range(n_columns):
                        information[j, index, k] += (
                            weights[a, int(k >= n_mean_columns), i] * columns[k, i]
                        )
                    information[j, index, index] += weights[a, a, i]
                    if a == 3 and category > 0:
                        information[j, index, index - 1] += weights[3, 2, i]
        for k in range(n_columns):
            a = int(k >= n_mean_columns)
            for i in range(n_rows):
                gradients[j, k, i] = score[a, i] * columns[k, i]
            for m in range(k + 1):
                b, total = int(m >= n_mean_columns), 0.0
                for i in range(n_rows):
                    total += weights[a, b, i] * columns[k, i] * columns[m, i]
                information[j, k, m] = total


@compiled_helper
def _compute_density_ratios(lower: float, upper: float) -> tuple[float, float]:
    """Return the normal density at each end of an interval, divided by its probability."""
    scale = (1 if lower > 0 else -1) / math.sqrt(2)  # the smaller tail has no cancellation error
    probability = abs(math.erfc(scale * upper) - math.erfc(scale * lower)) / 2
    normalizer = 1 / (math.sqrt(2 * math.pi) * max(probability, 1e-300))
    return math.exp(-lower * lower / 2) * normalizer, math.exp(-upper * upper / 2) * normalizer
