"""Checks that the location coordinates of a response match those of a domain or a fit."""

from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from fda_lib.core.arrays import Floats
from fda_lib.core.validation import format_labels
from fda_lib.domains import Geometry, MaskedVolume, Mesh
from fda_lib.inputs.rows import to_index

# Along a vertex or voxel dimension these identify a location, and so must match.
SPATIAL_COORDINATES = ("x", "y", "z", "hemisphere")
# In millimetres: above the rounding error of an affine in a header, and below any voxel size.
POSITION_TOLERANCE = 1e-2
# Relative to the extent of an axis: the rounding error of coordinates stored as float32.
AXIS_TOLERANCE = 1e-6
# The values of pandas' Index.inferred_type for positions that have no NumPy dtype.
AXIS_OBJECT_TYPES = (
    *("integer", "floating", "mixed-integer-float", "decimal"),
    *("date", "datetime", "timedelta", "period", "interval"),
)


def is_axis(index: pd.Index) -> bool:
    """Return whether labels are positions: numbers, times, or intervals of either."""
    return index.dtype.kind in "iufmM" or index.inferred_type in AXIS_OBJECT_TYPES


def to_positions(coordinate: Any) -> Floats:
    """Convert an axis coordinate to floats: times to seconds, and intervals to their midpoints."""
    index = to_index(coordinate)
    if isinstance(index, pd.IntervalIndex):
        index = index.mid
    if isinstance(index, pd.PeriodIndex):
        index = index.to_timestamp()
    if index.inferred_type in ("datetime64", "datetime", "date"):
        index = pd.to_datetime(index, utc=True) - pd.Timestamp(0, unit="s", tz="UTC")
    if index.dtype.kind == "m":
        index = index / pd.Timedelta(seconds=1)
    return np.array(index.to_numpy(np.float64, na_value=np.nan))


def check_unique_labels(dim: Hashable, index: pd.Index) -> None:
    if index.has_duplicates or index.hasnans or not len(index):
        raise ValueError(
            f"Y's {dim!r} needs one distinct label for each location, but has "
            f"{format_labels(index[index.duplicated() | index.isna()]) or 'none'}. "
            "Remove or relabel them."
        )


def check_matches_domain(domain: Geometry, Y: xr.DataArray) -> None:
    """Raise unless ``Y`` has a value for each of the domain's locations, in its order."""
    if not isinstance(domain, Mesh | MaskedVolume):
        raise TypeError(f"domain must be a fda.Mesh or fda.MaskedVolume, not {domain!r}.")
    dim = domain.dim
    if Y.sizes.get(dim) != domain.shape[0]:
        raise ValueError(
            f"The domain is {domain!r}, so the data needs a {dim!r} dimension of size "
            f"{domain.shape[0]}, but it has {dict(Y.sizes)}. Use the geometry that it was made on. "
            "To exclude locations, set them to NaN with .where and keep the size."
        )
    if is_axis(Y.get_index(dim)) and not Y.get_index(dim).is_monotonic_increasing:
        raise ValueError(f"{dim!r} must be in the domain's order. Restore it with sortby({dim!r}).")
    check_spatial_coordinates(Y, xr.Dataset(coords=domain.coords).coords, dim)


def check_spatial_coordinates(
    Y: xr.DataArray, expected: Mapping[Hashable, Any], dim: Hashable
) -> None:
    for name in SPATIAL_COORDINATES:
        if not all(
            name in coords and coords[name].dims == (dim,) for coords in (Y.coords, expected)
        ):
            continue
        actual, expected_values = Y[name].to_numpy(), expected[name].to_numpy()
        is_float = actual.dtype.kind == expected_values.dtype.kind == "f"
        is_different = (
            np.abs(actual - expected_values) > POSITION_TOLERANCE
            if is_float
            else actual != expected_values
        )
        if is_different.any():
            index = int(is_different.argmax())
            raise ValueError(
                f"Y is on another mesh, mask or affine: its {dim} {index} has {name} = "
                f"{actual[index]}, where {expected_values[index]} is expected. "
                "Resample it, or fit again."
            )


def reorder_locations(Y: xr.DataArray, dim: Hashable, fitted: pd.Index) -> xr.DataArray:
    """Return ``Y`` with the ``fitted`` labels along ``dim``, in their order."""
    labels = Y.get_index(dim)
    if labels.equals(fitted):
        return Y
    if is_axis(labels) and is_axis(fitted):
        actual, expected_values = to_positions(labels), to_positions(fitted)
        order = np.argsort(actual)[np.argsort(np.argsort(expected_values))]
        is_different = np.abs(actual[order] - expected_values) > AXIS_TOLERANCE * np.ptp(
            expected_values
        )
    else:
        order = labels.get_indexer_for(fitted)[: len(fitted)]
        is_different = order < 0
    if is_different.any():
        raise ValueError(
            f"Y's {dim!r} must be the fitted one, which has "
            f"{format_labels(fitted[is_different], 4)}, but it "
            f"has {format_labels(labels.difference(fitted), 4)}. Relabel or resample it, or fit "
            "again."
        )
    return Y.isel({dim: order})
