"""Smooth marginals for prediction, robust to single outlying subjects.

A location's quantile function is Tukey's g distribution (Hoaglin, 1985), a shifted lognormal with
skewness parameter g. Where its misfit is large, as with ties, bimodality or two bounds, the
empirical quantile function with trimmed extremes is used instead.
"""

from functools import lru_cache
from typing import NamedTuple

import numpy as np
from scipy.special import ndtr, ndtri, softmax

from fda_lib.core.arrays import Floats, Ints, compiled
from fda_lib.marginals.quantile_table import LATENT_GRID, to_latent, to_response
from fda_lib.marginals.ranks import SortedRows

N_ANCHORS = 9
MAX_ANCHOR_SCORE = 2.3  # the largest |normal score| of an anchor; the tails beyond are pooled
ANCHOR_POSITIONS = np.linspace(-1, 1, N_ANCHORS)
ANCHOR_MASSES = softmax(-((MAX_ANCHOR_SCORE * ANCHOR_POSITIONS) ** 2) / 2)
# The cubic polynomial that is orthonormal under ANCHOR_MASSES. Its coefficient is positive for a
# heavy-tailed distribution.
ANCHOR_CUBIC = ANCHOR_POSITIONS**3 - ANCHOR_POSITIONS * np.average(
    ANCHOR_POSITIONS**2, weights=ANCHOR_MASSES * ANCHOR_POSITIONS**2
)
ANCHOR_CUBIC /= np.sqrt(ANCHOR_MASSES @ ANCHOR_CUBIC**2)
TRIMMED_RANK = 1.5  # the outermost quantile is between the second and third most extreme subjects
MAX_NONLINEAR_SCORE = 3.0  # beyond this |z|, the g distribution is linear and thus unbounded
# A minimum or maximum is treated as a bound if at least MIN_BOUND_SUBJECTS subjects, and at least
# MIN_BOUND_FRACTION of the rows, are tied at it.
MIN_BOUND_SUBJECTS, MIN_BOUND_FRACTION = 3, 0.02
# The g distribution's misfit is n_subjects times its mean squared error in residual variances:
# about 1 under the model. The empirical quantiles' weight increases from 0 to 1 over MISFIT_RANGE.
# Heuristic: their approximately 25 free parameters reduce the held-out likelihood as much as a
# misfit near the midpoint of MISFIT_RANGE.
MISFIT_RANGE = (8.0, 24.0)
# The maximum mean squared error from heavy tails, in residual variances, that is excluded from the
# misfit because the error distribution models it. Student's t with 3 degrees of freedom has about
# this value.
MAX_HEAVY_TAIL_ERROR = 0.05
MAX_SKEWNESS_SHIFT = 2.0  # in standard errors: limited translation (Efron and Morris, 1972)
# With fewer than MIN_LIMITED_SHIFT_SUBJECTS subjects, the estimate of g has heavy-tailed error, so
# MAX_SKEWNESS_SHIFT does not apply.
MIN_LIMITED_SHIFT_SUBJECTS = 20
MAX_SERIES_SKEWNESS = 1.0  # for |g| <= MAX_SERIES_SKEWNESS, `_invert_g` has an error below 0.002


class QuantileSummary(NamedTuple):
    """Selected order statistics of each location, with locations along the first axis."""

    latent: Floats  # (location, anchor); the first and last anchors are at TRIMMED_RANK
    values: Floats
    bounds: Floats  # (location, 2): the lower and upper bounds; infinite if unbounded
    skewness: Floats  # the estimate of g; NaN where there are ties or no fit
    skewness_variance: Floats  # the sampling variance of `skewness`
    n_subjects: Floats
    residual_variance: Floats  # on the latent scale


class OrderStatistics(NamedTuple):
    """The latent scores and values at the ranks of ``_tabulate_ranks``, as (location, rank)."""

    latent: Floats
    values: Floats
    counts: Ints


@lru_cache(maxsize=16)
def _tabulate_ranks(n_rows: int, rows_per_subject: float) -> Floats:
    """Return the fractional ranks that a summary needs, for each count from 0 to ``n_rows``.

    They are the anchors, the two extremes, and the two ranks up to which a bound must be tied.
    """
    n = np.maximum(np.arange(n_rows + 1), 2)[:, None]
    trimmed_rank = np.minimum((TRIMMED_RANK + 0.5) * rows_per_subject - 0.5, (n - 1) / 4)
    max_score = np.minimum(-ndtri((trimmed_rank + 0.625) / (n + 0.25)), MAX_ANCHOR_SCORE)
    anchor_ranks = ndtr(max_score * ANCHOR_POSITIONS) * (n + 0.25) - 0.625
    min_depth, last = round((MIN_BOUND_SUBJECTS - 1) * rows_per_subject), n - 1
    depth = np.minimum(np.maximum(np.floor(MIN_BOUND_FRACTION * last), min_depth), last)
    return np.hstack(
        [trimmed_rank, anchor_ranks, last - trimmed_rank, 0 * n, last, depth, last - depth]
    )


def select_order_statistics(
    sorted_rows: SortedRows, latent: Floats, rows_per_subject: float
) -> OrderStatistics:
    """Interpolate the sorted values and their ``latent`` scores at the ranks of a summary."""
    _, values, counts = sorted_rows
    ranks = _tabulate_ranks(values.shape[1], rows_per_subject)[counts]
    lower_ranks, upper_ranks = ranks.astype(np.intp), np.ceil(ranks).astype(np.intp)

    def interpolate_ranks(rows: Floats) -> Floats:
        offsets = np.arange(0, rows.size, rows.shape[1])[:, None]  # `latent` may have one row
        lower = rows.take(lower_ranks + offsets)
        return lower + (ranks - lower_ranks) * (rows.take(upper_ranks + offsets) - lower)

    return OrderStatistics(interpolate_ranks(latent), interpolate_ranks(values), counts)


def summarize_quantiles(
    statistics: OrderStatistics, residual_variance: Floats, n_rows: int, rows_per_subject: float
) -> QuantileSummary:
    """Estimate each location's skewness and bounds."""
    latent, values = statistics.latent[:, :-4], statistics.values[:, :-4]
    extremes, inner_values = statistics.values[:, -4:-2], statistics.values[:, -2:]
    ranks = _tabulate_ranks(n_rows, rows_per_subject)[statistics.counts, 1 : N_ANCHORS + 1]
    skewness, information = _estimate_skewness(latent[:, 1:-1], values[:, 1:-1], ranks)
    variance = residual_variance.clip(1e-6, 1)
    return QuantileSummary(
        latent=latent,
        values=values,
        bounds=np.where(extremes == inner_values, extremes, [-np.inf, np.inf]),
        skewness=skewness,
        skewness_variance=variance * rows_per_subject / np.maximum(information, 1e-6),
        n_subjects=statistics.counts / rows_per_subject,
        residual_variance=variance,
    )


@np.errstate(divide="ignore", invalid="ignore")
def _estimate_skewness(z: Floats, y: Floats, ranks: Floats) -> tuple[Floats, Floats]:
    """Estimate g and its information, from the (location, anchor) quantiles.

    The log slope of the g distribution's quantile function is linear in z, with slope g.
    """
    log_slopes = np.log((y[:, 1:] - y[:, :-1]) / (z[:, 1:] - z[:, :-1]))
    weights = ranks[:, 1:] - ranks[:, :-1] + 1e-9  # the log of k spacings has variance 1 / k
    midpoints = _center_rows((z[:, 1:] + z[:, :-1]) / 2, weights)
    weights *= midpoints
    information = np.vecdot(weights, midpoints)
    skewness = np.vecdot(weights, log_slopes) / information
    return np.where(np.isfinite(skewness), skewness, np.nan), information


def _center_rows(rows: Floats, weights: Floats) -> Floats:
    return np.asarray(rows - (np.vecdot(rows, weights) / np.einsum("ij->i", weights))[:, None])


def fit_skewness_prior(summary: QuantileSummary, n_independent: float) -> tuple[float, float]:
    """Estimate the mean and variance of g over ``n_independent`` effective locations."""
    is_finite = np.isfinite(summary.skewness + summary.residual_variance)
    if not is_finite.any():
        return 0.0, 0.0
    skewness, sampling_variance = (
        summary.skewness[is_finite],
        summary.skewness_variance[is_finite].mean(),
    )
    mean = skewness.mean()
    mean *= mean**2 / (mean**2 + sampling_variance / n_independent)
    # The variance estimate is imprecise for small n_independent, so it has a lower bound.
    prior_variance = max(
        np.mean((skewness - mean) ** 2) - sampling_variance,
        sampling_variance / np.sqrt(n_independent) / 2,
    )
    return float(mean), float(prior_variance)


class SmoothMarginals(NamedTuple):
    table: Floats
    inverse_parameters: Floats  # (location, 8), as `_invert_g` takes them; NaN to use `table`

    def transform_rows(self, rows: Floats) -> Floats:
        """Map (location, row) responses to the latent scale, in place."""
        _invert_g(rows, self.inverse_parameters)
        if len(locations := np.flatnonzero(np.isnan(self.inverse_parameters[:, 0]))):
            responses = np.ascontiguousarray(rows[locations].T)
            rows[locations] = to_latent(self.table[locations], responses).T
        return rows


@np.errstate(all="ignore")  # a location with ties or no fit has NaN parameters
def smooth_marginals(
    table: Floats, summary: QuantileSummary, skewness_prior: tuple[float, float]
) -> SmoothMarginals:
    """Smooth each row of the empirical quantile ``table``."""
    g = _shrink_skewness(summary, *skewness_prior)
    offset, scale, misfit = _fit_g(g, summary)
    min_misfit, max_misfit = MISFIT_RANGE
    empirical_weights = np.where(
        np.isfinite(misfit) & (scale > 0) & np.isfinite(table[:, 0]),
        np.maximum((misfit - min_misfit) / (max_misfit - min_misfit), 0),
        1,
    )
    smoothed_table = _evaluate_g(g[:, None], LATENT_GRID)[0]
    smoothed_table *= scale[:, None]
    smoothed_table += offset[:, None]
    lower_bounds, upper_bounds = summary.bounds.T
    is_parametric = (empirical_weights == 0) & np.isinf(lower_bounds) & np.isinf(upper_bounds)
    if len(locations := np.flatnonzero(~is_parametric)):
        empirical = _trim_tails(
            table[locations], summary.latent[locations], summary.values[locations]
        )
        weights = empirical_weights[locations, None]
        mixture = weights * empirical + (1 - weights) * smoothed_table[locations]
        smoothed_table[locations] = np.where(weights < 1, mixture, empirical).clip(
            lower_bounds[locations, None], upper_bounds[locations, None]
        )
    limits, slopes = _evaluate_g(g[:, None], np.array([-1, 1]) * MAX_NONLINEAR_SCORE)
    # Reciprocals are precomputed; otherwise the compiler divides in the inner loop.
    parameters = np.column_stack([offset, 1 / scale, g, 4 / g, limits, 1 / slopes])
    parameters[~is_parametric | (np.abs(g) > MAX_SERIES_SKEWNESS)] = np.nan
    return SmoothMarginals(smoothed_table, parameters)


def _shrink_skewness(summary: QuantileSummary, prior_mean: float, prior_variance: float) -> Floats:
    """Return the posterior mean of g, with limited translation. It is never 0."""
    sampling_variance = summary.skewness_variance
    is_precise = summary.n_subjects >= MIN_LIMITED_SHIFT_SUBJECTS
    max_shift = np.where(is_precise, MAX_SKEWNESS_SHIFT * np.sqrt(sampling_variance), np.inf)
    prior_weight = sampling_variance / (sampling_variance + prior_variance)
    shift = ((prior_mean - summary.skewness) * prior_weight).clip(-max_shift, max_shift)
    g = summary.skewness + shift
    return np.where(np.abs(g) < 1e-6, 1e-6, g)


def _evaluate_g(g: Floats, z: Floats) -> tuple[Floats, Floats]:
    """Return the standard g distribution's quantiles and their slopes at the normal scores z."""
    clipped_z = z.clip(-MAX_NONLINEAR_SCORE, MAX_NONLINEAR_SCORE)
    slopes, inverse_g = np.exp(g * clipped_z), 1 / g
    quantiles = inverse_g + (z - clipped_z)
    quantiles *= slopes
    quantiles -= inverse_g
    return quantiles, slopes


@compiled
def _invert_g(rows: Floats, parameters: Floats) -> None:
    """Invert the g distribution in place. Unlike a logarithm or a search, a series vectorises."""
    for j in range(len(rows)):
        offset, inverse_scale, g, factor, lower_limit, upper_limit, lower_slope, upper_slope = (
            parameters[j]
        )
        for i in range(rows.shape[1] if offset == offset else 0):
            x = (rows[j, i] - offset) * inverse_scale
            clipped_x = x if x > lower_limit else lower_limit
            clipped_x = clipped_x if clipped_x < upper_limit else upper_limit
            root = np.sqrt(1 + g * clipped_x)
            s = (root - 1) / (root + 1)  # log(root) is 2 artanh(s)
            t = s * s
            series = 1 + t * (1 / 3 + t * (1 / 5 + t * (1 / 7 + t * (1 / 9 + t * (1 / 11)))))
            tail = (x - clipped_x) * (lower_slope if x < 0 else upper_slope)
            rows[j, i] = factor * s * series + tail


def _fit_g(g: Floats, summary: QuantileSummary) -> tuple[Floats, Floats, Floats]:
    """Fit the offset and scale by least squares in latent units. Also return the misfit."""
    standard_quantiles, slopes = _evaluate_g(g[:, None], summary.latent[:, 1:-1])
    weights, values = ANCHOR_MASSES / slopes**2, summary.values[:, 1:-1]
    x, y = _center_rows(standard_quantiles, weights), _center_rows(values, weights)
    weights *= x
    scale = np.vecdot(weights, y) / np.vecdot(weights, x)
    offset = (values - y)[:, 0] - scale * (standard_quantiles - x)[:, 0]
    residuals = (y / scale[:, None] - x) / slopes
    cubic_coefficient = residuals @ (ANCHOR_MASSES * ANCHOR_CUBIC)
    # The error distribution models only heavy tails: subtract their error, but count that of light
    # tails twice.
    squared_error = residuals**2 @ ANCHOR_MASSES + np.where(
        cubic_coefficient < 0,
        cubic_coefficient**2,
        -np.minimum(cubic_coefficient**2, MAX_HEAVY_TAIL_ERROR * summary.residual_variance),
    )
    return offset, scale, summary.n_subjects * squared_error / summary.residual_variance


def _trim_tails(table: Floats, latent: Floats, values: Floats) -> Floats:
    """Extrapolate ``table`` from each end of a summary, with the adjacent latent unit's slope."""
    for end, direction in ((0, 1.0), (-1, -1.0)):
        start, value = latent[:, end, None], values[:, end, None]
        slope = to_response(table, start.T + direction).T - value
        distances = (LATENT_GRID - start) * direction
        table = np.where(distances < 0, value + slope * distances, table)
    return table
