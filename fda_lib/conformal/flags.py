"""The nonconformity scores of ``p_diffuse``, ``p_overall`` and ``region_p_value``.

The focal score is the band's: the largest over locations. The diffuse score is the largest
standardised mean z-score over a fixed family of regions. The overall score is the larger of the
two on a common scale. Each is a function of one subject's data that is fixed by the training
subjects, so each has the guarantee of the conformal method that ranks it.

The overall score of the values in any set of locations is at most that of the whole curve. So
ranking it against the whole curves' scores controls the family-wise error over any regions, and
nothing is stored but the sorted scores.
"""

from functools import partial
from typing import NamedTuple

import numpy as np

from fda_lib.conformal.calibration import MaxScores
from fda_lib.conformal.regions import RegionFamily, reduce_regions
from fda_lib.conformal.score import Side, orient_residuals
from fda_lib.core.arrays import Floats, compiled, compute_group_maxima
from fda_lib.core.moments import compute_moments
from fda_lib.inputs.sample import FunctionalSample, IrregularSample
from fda_lib.regression.latent_model import LatentModel
from fda_lib.regression.model import BaseRegression, build_sample_target

# Heuristics, chosen on lesions simulated in the lifespan tracts, as in benchmarks/flag_rates.py.
# z-scores are clipped to ±Z_LIMIT, which bounds a local artefact's influence on a region's mean.
Z_LIMIT = 3.0
# The variance of a region's mean is shrunk towards its partition's pooled variance, with a prior
# weight of VARIANCE_PRIOR_SUBJECTS subjects.
VARIANCE_PRIOR_SUBJECTS = 10
# The ratio of the focal to the diffuse false positive rate. It exceeds 1 because focal lesions
# resemble artefacts, which lowers the power to detect them.
FOCAL_WEIGHT = 1.5
MIN_SCALE = 1e-9  # avoids division by zero when all training scores are equal


class FlagScore(NamedTuple):
    """Parameters that standardise the diffuse score, and map both scores to a common scale."""

    regions: RegionFamily
    z_limit: float
    means: Floats  # of each region's mean z-score
    variances: Floats
    tail_offsets: Floats  # for the focal and the diffuse score
    tail_scales: Floats

    @classmethod
    def fit(
        cls, model: BaseRegression, sample: FunctionalSample, focal_scores: Floats, side: Side
    ) -> FlagScore:
        """Fit to the training ``sample``, whose subjects have these ``focal_scores``."""
        regions = RegionFamily.from_layout(model.layout_)
        averages, sampling_factors = _average_z_scores(model, sample, regions, Z_LIMIT)
        counts, means, sd = compute_moments(np.ascontiguousarray(averages))
        variances, counts = np.nan_to_num(sd**2), np.maximum(counts - 1, 0)
        for codes in regions.region_codes.T:
            region_indices = np.unique(codes[codes >= 0])
            sums_of_squares = counts[region_indices] * variances[region_indices]
            prior_squares = (
                VARIANCE_PRIOR_SUBJECTS
                * sums_of_squares.sum()
                / max(counts[region_indices].sum(), 1)
            )
            variances[region_indices] = sums_of_squares + prior_squares
        variances = np.maximum(variances / (counts + VARIANCE_PRIOR_SUBJECTS), MIN_SCALE)
        score = cls(regions, Z_LIMIT, means, variances, np.zeros(2), np.ones(2))
        region_scores = score._standardize_averages(sample, averages, sampling_factors, side)
        tail_parameters = map(
            _fit_exponential_tail, (focal_scores, np.fmax.reduce(region_scores, axis=1))
        )
        offsets, scales = np.transpose(list(tail_parameters))
        return score._replace(
            tail_offsets=offsets - scales * np.log([FOCAL_WEIGHT, 1]), tail_scales=scales
        )

    def score_regions(
        self,
        model: BaseRegression,
        sample: FunctionalSample,
        side: Side,
        z_sums: Floats | None = None,
    ) -> Floats:
        """Return the (subject, region) diffuse scores, which are NaN where nothing is observed.

        The z-scores are also added to any (location, row) ``z_sums``, for a sample in memory.
        """
        averages = _average_z_scores(model, sample, self.regions, self.z_limit, z_sums)
        return self._standardize_averages(sample, *averages, side)

    def combine_scores(self, focal: Floats, diffuse: Floats) -> Floats:
        """Return the larger of the two scores' weighted negative log tail probabilities."""
        offsets, scales = self.tail_offsets, self.tail_scales
        overall_scores: Floats = np.fmax(
            (focal - offsets[0]) / scales[0], (diffuse - offsets[1]) / scales[1]
        )
        return overall_scores

    def calibrate(
        self, model: BaseRegression, sample: FunctionalSample, focal: MaxScores, side: Side
    ) -> dict[str, MaxScores]:
        """Return the calibration subjects' diffuse and overall scores."""
        diffuse_scores = MaxScores.from_scores(self.score_regions(model, sample, side))
        overall_scores = MaxScores(*map(self.combine_scores, focal, diffuse_scores, strict=True))
        return {"diffuse": diffuse_scores.round_up(), "overall": overall_scores.round_up()}

    def _standardize_averages(
        self, sample: FunctionalSample, averages: Floats, sampling_factors: Floats, side: Side
    ) -> Floats:
        # Missing values add sampling error, in proportion to the variance within the region.
        variances = self.variances + np.maximum(1 - self.variances, 0) * sampling_factors
        scores = orient_residuals((averages - self.means) / np.sqrt(variances), side)
        return compute_subject_maxima(sample, scores)


def compute_subject_maxima(sample: FunctionalSample, row_values: Floats) -> Floats:
    """Reduce a result of ``reduce_regions`` to each subject's maximum over their scans."""
    if isinstance(sample, IrregularSample):
        return row_values
    return compute_group_maxima(row_values, sample.subject_codes)


def _average_z_scores(
    model: BaseRegression,
    sample: FunctionalSample,
    regions: RegionFamily,
    z_limit: float,
    z_sums: Floats | None = None,
) -> tuple[Floats, Floats]:
    """Return the (row, region) mean clipped z-scores, and 1 / observed size - 1 / full size."""
    target = build_sample_target(model, sample, warn=False)
    cell_codes, weights = regions.cell_codes, model.layout_.weights
    weights = weights / weights.mean()
    region_sizes = regions.sum_cells(np.bincount(cell_codes, weights))
    if is_irregular := isinstance(sample, IrregularSample):
        cell_codes, weights = np.zeros(target.n_locations, np.intp), np.ones(1)
    cell_sums = reduce_regions(
        np.add,
        partial(_weight_z_scores, target.design, z_limit),
        sample,
        cell_codes,
        target.interpolate_model(model.latent_model_),
        weights,
        z_sums,
        n_regions=len(regions.region_codes),
    )
    z_score_sums, observed_sizes = regions.sum_cells(np.nan_to_num(cell_sums))
    if is_irregular:  # observations have no region but the whole domain
        observed_sizes[:, 1:] = 0
    averages = z_score_sums / np.where(observed_sizes > 0, observed_sizes, np.nan)
    sampling_factors = 1 / np.maximum(observed_sizes, 1) - 1 / np.maximum(region_sizes, 1)
    return averages, np.maximum(sampling_factors, 0)


def _weight_z_scores(
    design: Floats,
    z_limit: float,
    values: Floats,
    model: LatentModel,
    weights: Floats,
    z_sums: Floats | None,
) -> Floats:
    """Return the terms of the numerator and the denominator of a weighted mean, stacked."""
    z_scores = model.compute_z_scores(design, values)
    if z_sums is not None:
        z_sums += z_scores.T
    return _stack_terms(z_scores, np.array(np.broadcast_to(weights, values.shape[1])), z_limit)


@compiled
def _stack_terms(z_scores: Floats, weights: Floats, z_limit: float) -> Floats:
    terms = np.empty((2, len(z_scores), len(weights)))
    for i in range(len(z_scores)):
        for j in range(len(weights)):
            z, weight = z_scores[i, j], weights[j]
            z = z_limit if z > z_limit else -z_limit if z < -z_limit else z
            terms[0, i, j] = 0.0 if np.isnan(z) else z * weight
            terms[1, i, j] = 0.0 if np.isnan(z) else weight
    return terms


def _fit_exponential_tail(scores: Floats) -> tuple[float, float]:
    """Return the median of the finite ``scores``, and their mean excess over it."""
    finite_scores = scores[np.isfinite(scores)]
    median = float(np.median(finite_scores)) if len(finite_scores) else 0.0
    return median, max(
        2 * np.maximum(finite_scores - median, 0).sum() / max(len(finite_scores), 1), MIN_SCALE
    )
