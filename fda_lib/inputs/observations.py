"""Irregular designs: a long table in which each subject has its own locations."""

from collections.abc import Hashable

import numpy as np
import xarray as xr

from fda_lib.core.arrays import Floats
from fda_lib.core.validation import format_labels
from fda_lib.inputs.coordinates import to_positions

# The grid that stores an irregular fit. Heuristic: steps of 0.5% are below any length scale used.
N_KNOTS = 201


def is_irregular(at: object) -> bool:
    return isinstance(at, xr.DataArray) and "observation" in at.dims


def get_location_name(Y: xr.DataArray) -> Hashable:
    """Return the name of the coordinate that holds the location of each observation."""
    candidates = [
        name
        for name, coord in Y.coords.items()
        if coord.dims == ("observation",) and coord.dtype.kind in "iuf"
        if name not in ("observation", "subject")
    ]
    if Y.dims != ("observation",) or len(candidates) != 1:
        raise ValueError(
            "An irregular design has the one dimension 'observation', with 'subject' and one "
            f"numeric location along it. Y has the dimensions {format_labels(Y.dims)} and the "
            "locations "
            f"{format_labels(candidates) or 'none'}. Remove extra coordinates with Y.drop_vars."
        )
    return candidates[0]


def get_positions(Y: xr.DataArray) -> Floats:
    name = get_location_name(Y)
    values = to_positions(Y[name])
    if len(invalid := np.flatnonzero(~np.isfinite(values))):
        raise ValueError(
            f"Each observation needs a finite {name!r}, but those of "
            f"{format_labels(dict.fromkeys(Y['subject'].values[invalid]))} lack one. Fill it in or "
            "drop them."
        )
    return values


def build_knot_template(Y: xr.DataArray) -> xr.DataArray:
    """Return an empty response on the uniform grid that stores the fit of these observations."""
    name, points = get_location_name(Y), get_positions(Y)
    if not np.ptp(points):
        raise ValueError(f"{name!r} must vary between observations, but is always {points[0]:g}.")
    knots = xr.Variable([name], np.linspace(points.min(), points.max(), N_KNOTS), Y[name].attrs)
    return xr.DataArray(np.empty((0, N_KNOTS)), {name: knots}, ("subject", name), Y.name, Y.attrs)
