"""The maps and summaries that ``assess`` returns beside its p-values."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import xarray as xr

from fda_lib.conformal.fitted_score import FittedScore
from fda_lib.conformal.score import SIGNS, LimitFunction, Side
from fda_lib.core.arrays import Floats, Ints
from fda_lib.core.parallel import is_lazy, map_blocks, split_blocks
from fda_lib.core.validation import format_labels, warn
from fda_lib.domains import Geometry
from fda_lib.inputs.layout import replace_attrs
from fda_lib.inputs.rows import get_row_dim
from fda_lib.inputs.sample import FunctionalSample, IrregularSample
from fda_lib.metrics.curves import align_labels, average_over_domain, get_location_dims
from fda_lib.metrics.regions import region_means
from fda_lib.regression.latent_model import LatentModel
from fda_lib.regression.model import BaseRegression, build_sample_target

# The minimum divisor: a band's half-width is 0 where it is clipped to the response's range.
DIVISION_EPSILON = 1e-200
# Values per batch of rows in measure_exceedance. Heuristic: each temporary array is 4 MB.
MAX_BATCH_VALUES = 2**19


def compute_deviations(
    sample: FunctionalSample,
    prepare_limits: Callable[..., LimitFunction],
    by_location: Sequence[Any],
) -> xr.DataArray:
    """Divide each residual by the distance from the band's centre to its limit on that side."""
    deviations = map_blocks(partial(_divide_residuals, prepare_limits), sample.values, *by_location)
    return _label_map(sample, deviations, long_name="deviation", units="band limits")


def compute_z_scores(
    models: Sequence[BaseRegression], sample: FunctionalSample, z_sums: Floats | None
) -> xr.DataArray:
    """Average the z-scores of the folds' ``models``, or divide their (location, row) ``z_sums``."""
    attrs = {"long_name": "z-score", "units": "sd"}
    if z_sums is not None:
        z_sums /= len(models)
        return _label_map(sample, z_sums.T, **attrs)
    targets = [build_sample_target(model, sample, warn=False) for model in models]
    latent_models = [
        target.interpolate_model(model.latent_model_)
        for target, model in zip(targets, models, strict=True)
    ]
    average_z_scores = partial(_average_z_scores, [target.design for target in targets])
    z_scores = map_blocks(average_z_scores, sample.values, *latent_models)
    return _label_map(sample, z_scores, **attrs)


def count_unscored_values(fitted: FittedScore, sample: FunctionalSample) -> Ints:
    """Count each row's values at locations that have no band, and warn if there are any."""
    is_unscored = np.isnan(fitted.prepare_inputs(sample)[1].scale)
    is_observed = ~np.isnan(sample.values[:, is_unscored])
    unscored_counts: Ints = np.asarray(is_observed.sum(axis=1))
    n_values = unscored_counts.sum()
    if isinstance(sample, IrregularSample):
        codes = sample.subject_codes
        unscored_counts = np.bincount(
            codes[is_unscored][np.asarray(is_observed[0])], minlength=sample.n_subjects
        )[codes]
    if unscored_counts.any():
        subjects = sample.subject_labels[np.unique(sample.subject_codes[unscored_counts > 0])]
        warn(
            f"{n_values} values of {format_labels(subjects)} are ignored by the p-values: "
            "the reference data is constant or missing at their locations, so there is no band. "
            "They are counted in n_unscored, and have a NaN deviation. Check them, or set them to "
            "NaN."
        )
    return unscored_counts


def get_region_labels(
    regions: str | xr.DataArray, deviation: xr.DataArray, Y: xr.DataArray
) -> xr.DataArray:
    """Return the label of each location, in the order of ``deviation``."""
    if isinstance(regions, str):
        coords = {**Y.coords, **deviation.coords}
        if regions not in coords:
            raise ValueError(
                f"regions must name a coordinate of Y, one of {format_labels(coords)}; "
                f"got {regions!r}."
            )
        regions = coords[regions]
    if not regions.dims or set(regions.dims) - set(get_location_dims(deviation)):
        raise ValueError(
            f"regions must lie along the locations, {format_labels(get_location_dims(deviation))}; "
            f"got the dimensions {regions.dims}."
        )
    return align_labels(deviation, regions)


def measure_exceedance(
    deviation: xr.DataArray, side: Side, labels: xr.DataArray | None, geometry: Geometry | None
) -> dict[str, xr.DataArray]:
    """Return the fraction of each row that is outside the band, and that of each region."""
    if labels is not None and "region" in set(deviation.dims) - set(labels.dims):
        deviation = deviation.rename(region="region_coordinate")
    if deviation.ndim > 1 and not is_lazy(deviation.data):
        batches = split_blocks(len(deviation), deviation[0].size, MAX_BATCH_VALUES)
        by_batch = [_measure_rows(deviation[rows], side, labels, geometry) for rows in batches]
        return {
            name: xr.concat([b[name] for b in by_batch], deviation.dims[0]) for name in by_batch[0]
        }
    return _measure_rows(deviation, side, labels, geometry)


def _measure_rows(
    deviation: xr.DataArray, side: Side, labels: xr.DataArray | None, geometry: Geometry | None
) -> dict[str, xr.DataArray]:
    oriented_deviation = abs(deviation) if side == "both" else SIGNS[side][0] * deviation
    is_outside = (oriented_deviation > 1).where(deviation.notnull())
    fractions = {"share_outside": average_over_domain(lambda array: array, geometry, is_outside)}
    if get_row_dim(deviation) != "observation":
        if labels is not None:
            fractions["region_share_outside"] = region_means(is_outside, labels, geometry)
        return fractions
    if labels is not None:
        by_region = is_outside.assign_coords(region=labels.variable).groupby(["subject", "region"])
        fractions["region_share_outside"] = by_region.mean()
    return {name: array.sel(subject=deviation["subject"]) for name, array in fractions.items()}


def build_report(arrays: dict[str, xr.DataArray]) -> xr.Dataset:
    """Merge ``arrays``. A coordinate of the maps gets a suffix if its name collides."""
    z, reserved_names = arrays["z"], set(arrays)
    if "region_p_value" in arrays and "region" in z.coords:
        regions = arrays["region_p_value"].get_index("region")
        if "region" not in z.dims or set(z.get_index("region")) != set(regions):
            reserved_names.add("region")
    new_names = {name: f"{name}_coordinate" for name in reserved_names & {*z.coords, *z.dims}}
    maps = {name: arrays[name].rename(new_names) for name in ("z", "deviation")}
    # The maps come first, so that a shared dimension keeps the order of Y.
    return xr.Dataset(maps).assign({name: arrays[name] for name in arrays if name not in maps})[
        list(arrays)
    ]


def _label_map(sample: FunctionalSample, values: Floats, **attrs: str) -> xr.DataArray:
    return replace_attrs(sample.restore_labels(values), attrs)


def _divide_residuals(
    prepare_limits: Callable[..., LimitFunction], values: Floats, *by_location: Any
) -> Floats:
    compute_limit = prepare_limits(*by_location)
    center = compute_limit(0)
    signs = np.where(values > center, 1, -1)
    half_widths = signs * (compute_limit(signs) - center)
    deviations: Floats = (values - center) / np.maximum(half_widths, DIVISION_EPSILON)
    return deviations


def _average_z_scores(designs: Sequence[Floats], values: Floats, *models: LatentModel) -> Floats:
    pairs = zip(designs, models, strict=True)
    z_score_sum = sum(model.compute_z_scores(design, values) for design, model in pairs)
    return np.asarray(z_score_sum / len(models))
