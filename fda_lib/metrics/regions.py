"""Summaries by region."""

import xarray as xr

from fda_lib.core.validation import format_labels
from fda_lib.domains import Geometry
from fda_lib.inputs.layout import Layout
from fda_lib.metrics.batches import map_batches
from fda_lib.metrics.curves import align_labels, get_location_dims


def region_means(
    array: xr.DataArray, regions: str | xr.DataArray, domain: Geometry | None = None
) -> xr.DataArray:
    """Compute the mean in each region, weighted by length, area or volume.

    Parameters
    ----------
    array : xarray.DataArray
        Values with location dimensions, and optionally ``subject`` or ``term``. NaN is ignored.
    regions : str or xarray.DataArray
        The region label of each location, or the name of such a coordinate of ``array``.
    domain : Mesh or MaskedVolume, optional
        The geometry of a ``vertex`` or ``voxel`` dimension.

    Returns
    -------
    xarray.DataArray
        The means, with a final ``region`` dimension replacing the locations. A panel dimension
        that ``regions`` does not have, such as ``hemisphere``, is retained.

    Examples
    --------
    >>> Y = fda.datasets.load_als_tracts().Y
    >>> dict(fda.metrics.region_means(Y, "tract").sizes)
    {'subject': 48, 'region': 20}
    """
    if isinstance(regions, str):
        if regions not in array.coords:
            raise ValueError(
                f"regions must name a coordinate of array, one of {format_labels(array.coords)}; "
                f"got {regions!r}."
            )
        regions = array[regions]
    layout = Layout.from_dims(array, get_location_dims(array), domain)
    if extra_dims := set(regions.dims) - set(layout.template.dims):
        raise ValueError(
            f"regions must have only location dimensions; got {format_labels(extra_dims)}."
        )
    labels = align_labels(array, regions).reset_coords(drop=True).rename("region")
    weights = layout.restore_labels(layout.weights).reset_coords(drop=True)
    unlabelled_dims = [dim for dim in layout.space_dims if dim not in labels.dims]

    def average_batch(batch: xr.DataArray) -> xr.DataArray:
        total, weight = (
            xr.dot(terms, weights, dim=unlabelled_dims).groupby(labels).sum(skipna=False)
            for terms in (batch.fillna(0), batch.notnull())
        )
        means: xr.DataArray = total / weight.where(weight > 0)
        return means

    row_dims = [dim for dim in array.dims if dim not in layout.template.dims]
    means = map_batches(average_batch, row_dims, array)
    return means.rename(array.name).transpose(..., "region")
