"""Fitting each nonconformity score, and choosing among them, on the training subjects alone.

``"sup"`` and ``"sd"`` are the scores of Xie (2021).
"""

from functools import partial
from typing import NamedTuple

import numpy as np
from scipy.special import softmax

from fda_lib.conformal.score import LatentScoreParameters, NonconformityScore
from fda_lib.conformal.shrinkage import list_marginals, refit_log_scale
from fda_lib.conformal.support import estimate_bounds
from fda_lib.core.arrays import Bools, Floats, Ints, compiled
from fda_lib.core.moments import compute_moments
from fda_lib.core.parallel import join_blocks
from fda_lib.inputs.layout import Layout
from fda_lib.inputs.sample import FunctionalSample
from fda_lib.marginals.marginal import QuantileMarginal
from fda_lib.regression.latent_model import LatentModel

SCORES = ("auto", "latent", "sd", "sup")
# Exponent 0 gives a scale proportional to each location's sd, and 1 a constant scale per panel.
# Pooling helps because outlier magnitudes are often independent of the sd, and sd estimates vary.
SCALE_POOLING_EXPONENTS = (0.0, 0.2, 0.4, 0.6, 0.8)
# Heuristics, checked by benchmarks/band_widths.py. Training widths have sampling error, so the
# exponent has a quadratic prior. The "sd" or "sup" score replaces "latent", and estimated marginal
# shapes replace normal ones, only if the log width decreases by MIN_LOG_WIDTH_IMPROVEMENT.
EXPONENT_PRIOR_MEAN, EXPONENT_PRIOR_WEIGHT = 0.4, 0.1
MIN_LOG_WIDTH_IMPROVEMENT = 0.04
# The exponents are averaged, with weights softmax(-penalised log width / LOG_WIDTH_TEMPERATURE).
LOG_WIDTH_TEMPERATURE = 0.02
MIN_LOO_VARIANCE_RATIO = 0.05  # of the leave-one-out to the full-sample variance. Heuristic.
MIN_RELATIVE_SD = 1e-3  # the minimum sd over the panel's mean sd, for nearly constant locations
# Scores are compared on a subsample of about SELECTION_VALUES values, or MIN_SELECTION_ROWS rows if
# that is larger. Band widths are averaged over at most MAX_WIDTH_ROWS rows.
SELECTION_VALUES, MIN_SELECTION_ROWS, MAX_WIDTH_ROWS = 2**21, 64, 16


class LocationStatistics(NamedTuple):
    """Summaries of the training values at each location."""

    counts: Floats
    minimum: Floats
    maximum: Floats
    mean: Floats
    sd: Floats


class ScoreSelectionSample(NamedTuple):
    """The training rows on which scores are compared."""

    layout: Layout
    design: Floats
    values: Floats
    subject_codes: Ints
    counts: Floats
    level: float

    def estimate_threshold(self, maxima: Floats) -> float:
        """Average the quantiles of the rows' ``maxima`` near ``level``, to reduce its variance."""
        probabilities = 1 - np.minimum((1 - self.level) * np.linspace(0.5, 3, 11), 0.9)
        return float(np.quantile(maxima[np.isfinite(maxima)], probabilities).mean())

    def compute_log_width(self, widths: Floats) -> float:
        """Return the mean log width of the panels, which may have different units."""
        weights = self.layout.domain.weights * np.isfinite(widths[self.layout.panels])
        panel_widths = (np.nan_to_num(widths[self.layout.panels]) * weights).sum(axis=1)
        return float(np.log(panel_widths[panel_widths > 0]).mean())

    def compute_band_log_width(self, score: NonconformityScore, threshold: float) -> float:
        design = self.design[:: -(-len(self.design) // MAX_WIDTH_ROWS)]
        widths = score.invert_scores(design, threshold) - score.invert_scores(design, -threshold)
        # A geometric mean, so that one very wide band does not outweigh the others.
        return self.compute_log_width(np.exp(np.log(np.maximum(widths, 1e-300)).mean(axis=0)))

    def estimate_loo_thresholds(
        self, scores: Floats, relative_sd: Floats, exponents: Floats
    ) -> list[float]:
        """Estimate the threshold of standardised ``scores`` for each pooling exponent."""
        maxima = _compute_loo_maxima(scores, self.counts, relative_sd, exponents)
        return list(map(self.estimate_threshold, maxima.T))


@compiled
def _compute_loo_maxima(
    scores: Floats, counts: Floats, relative_sd: Floats, exponents: Floats
) -> Floats:
    """Return the (row, exponent) maxima of ``abs(score) * relative_sd**e / ratio**(1 - e)``.

    ``ratio`` is the leave-one-out sd over the full-sample sd, and each e is from 0 to 1. A row with
    no score gives NaN. The powers are evaluated only where an upper bound exceeds a maximum so far.
    """
    maxima = np.full((len(scores), len(exponents)), np.nan)
    for i in range(len(scores)):
        least_maximum = -1.0
        for j in range(scores.shape[1]):
            score, sd = abs(scores[i, j]) + 1e-12, relative_sd[j]
            variance_ratio = (counts[j] - 1 - scores[i, j] ** 2) / max(counts[j] - 2, 1.0)
            variance_ratio = max(variance_ratio, MIN_LOO_VARIANCE_RATIO)
            if score**2 * max(sd**2, 1 / variance_ratio) > least_maximum * abs(least_maximum):
                least_maximum = np.inf
                for k, exponent in enumerate(exponents):
                    value = score * sd**exponent * variance_ratio ** ((exponent - 1) / 2)
                    maxima[i, k] = np.fmax(maxima[i, k], value)
                    least_maximum = min(least_maximum, maxima[i, k])
    return maxima


def select_subsample(sample: FunctionalSample) -> Bools:
    """Return a mask of evenly spaced subjects, limited to about ``SELECTION_VALUES`` values."""
    n_rows, n_locations = sample.values.shape
    fraction = max(MIN_SELECTION_ROWS, SELECTION_VALUES // n_locations) / n_rows
    return np.asarray(np.arange(sample.n_subjects) * fraction % 1 < fraction)


def fit_score(
    name: str, level: float, sample: FunctionalSample, model: LatentModel, design: Floats
) -> tuple[str, NonconformityScore]:
    """Fit the score ``name``, or for ``"auto"`` the narrowest, and return it with its name."""
    sup_score = NonconformityScore.from_scale(model, np.ones(len(model.intercept)))
    if name == "sup":
        return name, sup_score
    statistics = join_blocks(_compute_statistics, sample.values)
    sd_score = NonconformityScore.from_scale(model, statistics.sd)
    if name == "sd":
        return name, sd_score
    row_mask = select_subsample(sample)[sample.subject_codes]
    subsample = ScoreSelectionSample(
        sample.layout,
        design[row_mask],
        np.asarray(sample.values[row_mask]),
        sample.subject_codes[row_mask],
        statistics.counts,
        level,
    )
    bounds = _estimate_location_bounds(subsample, statistics)
    candidates = []
    for marginal in list_marginals(
        model,
        sample.layout.panels,
        sample.n_subjects,
        statistics.counts,
        statistics.mean,
        statistics.sd,
    ):
        refitted_model = refit_log_scale(
            model._replace(marginal=marginal),
            subsample.design,
            subsample.values,
            subsample.subject_codes,
        )
        mean, residual_sd = join_blocks(
            partial(_summarize_residuals, design), sample.values, refitted_model
        )
        centered_model = refitted_model._replace(intercept=refitted_model.intercept + mean)
        candidates.append(_fit_latent_score(subsample, centered_model, residual_sd, bounds))
    is_skewed = candidates[0][0] < candidates[-1][0] - MIN_LOG_WIDTH_IMPROVEMENT
    log_width, latent_score = candidates[0 if is_skewed else -1]
    if name == "latent":
        return name, latent_score
    residuals = np.abs(sup_score.compute_scores(subsample.design, subsample.values))
    (sd_threshold,) = subsample.estimate_loo_thresholds(
        residuals / statistics.sd, np.ones(len(statistics.sd)), np.zeros(1)
    )
    log_widths = {
        "latent": log_width - MIN_LOG_WIDTH_IMPROVEMENT,
        "sd": subsample.compute_log_width(2 * sd_threshold * sd_score.scale),
        "sup": subsample.compute_log_width(
            2 * subsample.estimate_threshold(np.fmax.reduce(residuals, axis=1)) * sup_score.scale
        ),
    }
    best_name = min(log_widths, key=log_widths.__getitem__)
    return best_name, {"latent": latent_score, "sd": sd_score, "sup": sup_score}[best_name]


def derive_score(name: str, model: LatentModel, design: Floats) -> tuple[str, NonconformityScore]:
    """Derive the score ``name`` from ``model``, for irregular data with no per-location sample."""
    ones, sd = np.ones(len(model.intercept)), model.residual_sd
    if name == "sup":
        return name, NonconformityScore.from_scale(model, ones)
    if name == "sd":
        explained_squares = ((model.slopes @ (design.T @ design)) * model.slopes).sum(axis=1)
        offsets = np.outer([-1, 1], np.sqrt(explained_squares / len(design) + sd**2))
        lower, upper = model.marginal.to_response(model.intercept + offsets)
        return name, NonconformityScore.from_scale(model, (upper - lower) / 2)
    bound = np.finfo(float).max / 2  # infinity cannot be interpolated
    unbounded_parameters = LatentScoreParameters(*np.outer([0, -bound, bound, 0], ones))
    return "latent", NonconformityScore.from_scale(model, sd)._replace(
        latent_parameters=unbounded_parameters
    )


def _compute_statistics(block: Floats) -> LocationStatistics:
    values = np.array(block, dtype=np.float64, order="C")
    counts, mean, sd = compute_moments(values)
    return LocationStatistics(counts, np.fmin.reduce(values), np.fmax.reduce(values), mean, sd)


def _summarize_residuals(
    design: Floats, block: Floats, model: LatentModel
) -> tuple[Floats, Floats]:
    """Return the mean and sd of the latent residuals, at the mean of the design."""
    residuals = model.compute_residuals(design, block) / model.predict_relative_scale(design)
    return compute_moments(residuals)[1:]


def _estimate_location_bounds(
    subsample: ScoreSelectionSample, statistics: LocationStatistics
) -> Floats:
    """Return the (2, location) bounds, which each panel's locations share."""
    bounds = np.empty((2, len(statistics.counts)))
    for panel in subsample.layout.panels:
        extremes = (
            np.fmin.reduce(statistics.minimum[panel]),
            np.fmax.reduce(statistics.maximum[panel]),
        )
        values = subsample.values[:, panel]
        bounds.T[panel] = estimate_bounds(values, subsample.subject_codes, *extremes)
    return bounds


def _fit_latent_score(
    subsample: ScoreSelectionSample,
    model: LatentModel,
    sd: Floats,
    bounds: Floats,
) -> tuple[float, NonconformityScore]:
    """Return the expected log width, and the score, with the best pooling exponent."""
    is_ranked = isinstance(model.marginal, QuantileMarginal)
    lower, upper = model.marginal.to_response(np.outer([-1.0, 1.0], np.ones(len(sd))))
    marginal_scale = np.maximum(upper - lower, 1e-300) / 2
    relative_sd = sd * marginal_scale
    relative_sd /= _average_panels(relative_sd, subsample.layout.panels)
    relative_sd = np.maximum(relative_sd, MIN_RELATIVE_SD)
    tail_variance = is_ranked / np.maximum(subsample.counts, 1)
    parameters = LatentScoreParameters(tail_variance, bounds[0], bounds[1], np.zeros(len(sd)))
    score = NonconformityScore.from_scale(model, sd)._replace(latent_parameters=parameters)
    scores = score.compute_scores(subsample.design, subsample.values)
    exponents = np.array(SCALE_POOLING_EXPONENTS)
    thresholds = subsample.estimate_loo_thresholds(scores, relative_sd, exponents)
    losses = EXPONENT_PRIOR_WEIGHT * (exponents - EXPONENT_PRIOR_MEAN) ** 2 + [
        subsample.compute_log_width(threshold * sd * marginal_scale * relative_sd**-exponent)
        for threshold, exponent in zip(thresholds, exponents, strict=True)
    ]
    exponent = float(softmax(-losses / LOG_WIDTH_TEMPERATURE) @ exponents)
    (threshold,) = subsample.estimate_loo_thresholds(scores, relative_sd, np.array([exponent]))
    parameters = parameters._replace(out_of_support_score=np.full(len(sd), 2 * threshold))
    scale = score.scale * relative_sd**-exponent
    score = score._replace(scale=scale, latent_parameters=parameters)
    return subsample.compute_band_log_width(score, threshold), score


def _average_panels(values: Floats, panels: Ints) -> Floats:
    """Return the mean of the finite ``values`` in each location's panel, or NaN if none."""
    means = np.full(len(values), np.nan)
    for panel in panels:
        if len(finite_values := values[panel][np.isfinite(values[panel])]):
            means[panel] = finite_values.mean()
    return means
