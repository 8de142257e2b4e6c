"""The container that data loaders and simulators return."""

from dataclasses import dataclass, field

import pandas as pd
import xarray as xr

from fda_lib.domains import Geometry


@dataclass(frozen=True, eq=False)
class Study:
    """Covariates and responses, with their provenance.

    Parameters
    ----------
    X : pandas.DataFrame
        Covariates, indexed by subject, or by scan with repeat visits.
    Y : xarray.DataArray
        Responses, with dimensions ``(subject, *locations)`` or ``(scan, *locations)``.
    credit : str
        The citation of the data, or a statement that it is simulated.
    domain : Mesh or MaskedVolume, optional
        The geometry of a ``vertex`` or ``voxel`` dimension.
    truth : xarray.Dataset, optional
        For simulated data, the generating parameters.

    Examples
    --------
    >>> fda.datasets.load_als_tracts().Y.sizes["subject"]
    48
    """

    X: pd.DataFrame = field(repr=False)
    Y: xr.DataArray = field(repr=False)
    credit: str
    domain: Geometry | None = None
    truth: xr.Dataset | None = field(default=None, repr=False)
