"""Shrinkage of the model's marginals and log scale for a band.

A simultaneous band evaluates each marginal far beyond the observed range, and its width is set by
the location whose tail is most underestimated. So it needs more shrinkage than a centile does.
"""

import numpy as np
from scipy.special import ndtri

from fda_lib.core.arrays import Floats, Ints, compiled
from fda_lib.core.moments import compute_moments
from fda_lib.marginals.marginal import Marginal, QuantileMarginal
from fda_lib.marginals.quantile_table import LATENT_GRID, LATENT_STEP
from fda_lib.regression.latent_model import LatentModel

# A deviation d is multiplied by d**2 / (d**2 + factor * sampling variance). PANEL_SHRINKAGE_FACTOR
# applies to the panel's mean shape minus the normal shape, and LOCATION_SHRINKAGE_FACTOR to a
# location's shape minus the panel's mean. Heuristic; benchmarks/band_widths.py measures the widths.
PANEL_SHRINKAGE_FACTOR, LOCATION_SHRINKAGE_FACTOR = 4.0, 10.0
# The sampling variance of a shape is modelled as FACTOR * residual_sd**EXPONENT / n_subjects.
# Heuristic. A small residual sd means that most rank noise is shared with the covariates and
# cancels, and that a shape's bias is large relative to the residual sd. Both favour less shrinkage.
SHAPE_VARIANCE_FACTOR, SHAPE_VARIANCE_EXPONENT = 1.3, 6
# Avoids 0 / 0 when the residual sd and the deviation are both 0.
MIN_SHAPE_VARIANCE = 1e-9
# The minimum scale as a fraction of the range, for values that are almost all tied. Heuristic.
MIN_RELATIVE_SCALE = 1e-3
# Heuristic: a location has a normal shape if its count of values is below both MIN_SHAPE_COUNT and
# MIN_SHAPE_FRACTION times the largest count.
MIN_SHAPE_COUNT, MIN_SHAPE_FRACTION = 20, 0.75
# The log-scale slopes are multiplied by a gain that increases from 0 to 1 over this range of the
# score test's z-statistic. Heuristic: an overfitted scale degrades a band more than centiles.
SCALE_EVIDENCE_RANGE = (2.5, 4.0)
# The weight of the z-statistic's sd at the fit increases from 0 to 1/2 over this range of subject
# counts, since a small sample overfits it. Heuristic, checked by benchmarks/band_widths.py.
FITTED_SD_SUBJECT_RANGE = (50, 100)
MAX_SQUARED_ERROR = 9.0  # errors are winsorised at 3 sds in the log scale's fit
MAX_SCALE_STEP = 1.0  # a Fisher scoring step is unreliable if it more than doubles the slopes


def list_marginals(
    model: LatentModel, panels: Ints, n_subjects: int, counts: Floats, means: Floats, sds: Floats
) -> list[Marginal]:
    """Return the model's marginals with shrunk shapes, and with normal ones.

    ``counts``, ``means`` and ``sds`` are those of the training values at each location.
    """
    if not isinstance(model.marginal, QuantileMarginal):
        return [model.marginal]
    is_sparse = counts < min(MIN_SHAPE_COUNT, MIN_SHAPE_FRACTION * float(counts.max()))
    quantile_table = model.marginal.quantiles.copy()
    quantile_table[is_sparse] = means[is_sparse, None] + np.outer(sds[is_sparse], LATENT_GRID)
    shrunk_quantiles, normal_quantiles = quantile_table, quantile_table.copy()
    for panel in panels:
        if len(fitted_locations := panel[np.isfinite(model.intercept[panel])]):
            sd = model.residual_sd[fitted_locations]
            shrunk_quantiles[fitted_locations], normal_quantiles[fitted_locations] = _shrink_shapes(
                quantile_table[fitted_locations], sd, n_subjects
            )
    return [QuantileMarginal(shrunk_quantiles), QuantileMarginal(normal_quantiles)]


def refit_log_scale(
    model: LatentModel, design: Floats, values: Floats, subject_codes: Ints
) -> LatentModel:
    """Rescale the log scale's slopes for a model whose marginals have been replaced.

    A skewed marginal absorbs part of a trend in the scale, so the slopes that all locations share
    take one Fisher scoring step. Then all are shrunk according to ``SCALE_EVIDENCE_RANGE``.
    """
    slopes = model.log_scale_slopes
    constant_scale_model = model._replace(log_scale_slopes=slopes[:, :0])
    if not slopes.any():
        return constant_scale_model
    scales = model.predict_relative_scale(design)
    errors = model.compute_residuals(design, values)
    errors /= scales
    counts, scale_scores, null_scores, fitted_scores = _sum_scale_scores(
        errors,
        *compute_moments(errors)[1:],
        scales,
        (design @ slopes.T).clip(*model.log_scale_limits.T),
    )
    shared_slopes = slopes[np.isfinite(model.intercept)].mean(axis=0)
    shared_log_scale = (design - design.mean(axis=0)) @ shared_slopes
    information = 2 * counts @ shared_log_scale**2
    scoring_step = scale_scores @ shared_log_scale / (information + 1e-300)
    slopes = slopes + np.clip(scoring_step, -MAX_SCALE_STEP, MAX_SCALE_STEP) * shared_slopes
    # The statistic's sd under the null hypothesis includes the effect itself, which bounds the
    # statistic for a small subgroup, and its sd at the fit is too small. Use a geometric mean.
    null_terms, fitted_terms = (
        np.bincount(subject_codes, scores)[np.unique(subject_codes)]
        for scores in (null_scores, fitted_scores)
    )
    weight = np.interp(len(null_terms), FITTED_SD_SUBJECT_RANGE, [0, 0.5])
    sd = null_terms.std() ** (1 - weight) * fitted_terms.std() ** weight
    z_statistic = null_terms.sum() / (sd * np.sqrt(len(null_terms)) + 1e-300)
    gain = np.interp(z_statistic, SCALE_EVIDENCE_RANGE, [0, 1])
    return model._replace(log_scale_slopes=gain * slopes) if gain else constant_scale_model


@compiled
def _sum_scale_scores(
    errors: Floats, means: Floats, sds: Floats, scales: Floats, log_scales: Floats
) -> Floats:
    """Sum derivatives of the normal log likelihood in the log scale, at each location's fit.

    Returns, for each row: the count of values, the sum of the derivatives, and their sums weighted
    by ``log_scales`` under a constant scale and under ``scales``. It overwrites ``errors``.
    """
    n_rows, n_locations = errors.shape
    totals, sums = np.zeros((3, n_locations)), np.zeros((4, n_rows))
    for i in range(n_rows):
        for j in range(n_locations):
            square = ((errors[i, j] - means[j]) / sds[j]) ** 2
            square = MAX_SQUARED_ERROR if square > MAX_SQUARED_ERROR else square
            errors[i, j] = square
            if not np.isnan(square):
                totals[0, j] += 1
                totals[1, j] += square
                totals[2, j] += square * scales[i, j] ** 2
    for j in range(n_locations):  # the inverse mean squares
        totals[1, j] = totals[0, j] / (totals[1, j] + 1e-290)
        totals[2, j] = totals[0, j] / (totals[2, j] + 1e-290)
    for i in range(n_rows):
        count, score_sum, null_sum, fitted_sum = 0.0, 0.0, 0.0, 0.0
        for j in range(n_locations):
            square = errors[i, j]
            if not np.isnan(square):
                count += 1
                score_sum += square * totals[1, j] - 1
                null_sum += (square * scales[i, j] ** 2 * totals[2, j] - 1) * log_scales[i, j]
                fitted_sum += (square * totals[1, j] - 1) * log_scales[i, j]
        sums[0, i], sums[1, i], sums[2, i], sums[3, i] = count, score_sum, null_sum, fitted_sum
    return sums


def _shrink_shapes(table: Floats, residual_sd: Floats, n_subjects: int) -> tuple[Floats, Floats]:
    """Shrink the standardised quantile functions of a panel to their mean, and that to the normal.

    Each marginal retains its centre and scale, which may be discontinuous across locations.
    Returns two (location, latent point) tables: the shrunk one, and one with normal shapes.
    """
    # Weight only the observed range: up to the largest normal score of Blom (1958).
    max_latent = ndtri((n_subjects - 0.375) / (n_subjects + 0.25)) + LATENT_STEP / 2
    weights = np.exp(-(LATENT_GRID**2) / 2) * (np.abs(LATENT_GRID) < max_latent)
    weights /= weights.sum()
    center = (table @ weights)[:, None]
    slope = table @ (weights * LATENT_GRID) / (weights @ LATENT_GRID**2)
    scale = np.maximum(slope, MIN_RELATIVE_SCALE * np.ptp(table, 1))
    location_deviations = (table - center) / scale[:, None] - LATENT_GRID
    panel_deviation = location_deviations.mean(axis=0)
    location_deviations -= panel_deviation
    median_sd = np.median(np.minimum(residual_sd, 1))
    variance = median_sd**SHAPE_VARIANCE_EXPONENT * SHAPE_VARIANCE_FACTOR / n_subjects
    variance += MIN_SHAPE_VARIANCE
    panel_power = panel_deviation**2 @ weights
    location_power = (location_deviations**2 @ weights).mean()
    panel_gain = panel_power / (panel_power + PANEL_SHRINKAGE_FACTOR * variance)
    location_gain = location_power / (location_power + LOCATION_SHRINKAGE_FACTOR * variance)
    location_gain = min(location_gain, panel_gain)
    shapes = LATENT_GRID + panel_gain * panel_deviation + location_gain * location_deviations
    return center + scale[:, None] * shapes, center + scale[:, None] * LATENT_GRID
