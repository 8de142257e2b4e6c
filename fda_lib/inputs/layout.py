"""Flattening labelled responses once, and restoring their labels once."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from typing import Any

import numpy as np
import xarray as xr
from scipy import sparse

from fda_lib.core.arrays import Floats, Ints
from fda_lib.core.interpolation import build_interpolation_matrix
from fda_lib.core.parallel import is_lazy
from fda_lib.core.validation import format_labels
from fda_lib.domains import Domain, Geometry, Grid, MaskedVolume, Mesh
from fda_lib.inputs.coordinates import (
    check_matches_domain,
    check_spatial_coordinates,
    check_unique_labels,
    is_axis,
    reorder_locations,
    to_positions,
)
from fda_lib.inputs.observations import build_knot_template
from fda_lib.inputs.rows import get_labels, get_row_dim, to_index
from fda_lib.inputs.values import to_float_matrix

type Names = str | Sequence[str] | None
type Periodic = Names | Mapping[str, float]

# A point may be one grid step beyond an axis, or this fraction of its extent if that is more.
EXTRAPOLATION_FRACTION = 0.05
ATLAS_DIMS = ("region", "roi", "parcel")  # numbers along these are codes, not positions
IRREGULAR_DESIGN_ERROR = (
    "Expected curves on shared locations, but Y has an 'observation' dimension. "
    "Bin the observations on a grid, with NaN for missing values."
)


def as_name_list(names: Periodic) -> list[str]:
    return [names] if isinstance(names, str) else list(names or ())


def replace_attrs(array: xr.DataArray, attrs: Mapping[Any, Any]) -> xr.DataArray:
    """Return a view of ``array`` with other attributes. ``drop_attrs`` would copy the data."""
    view = array.copy(deep=False)
    view.attrs = dict(attrs)
    return view


@dataclass(frozen=True, eq=False)
class Layout:
    """A response's locations: panels over one domain, flattened in the order of Y."""

    template: xr.DataArray  # the locations' coordinates, and Y's name and attributes
    panel_dims: tuple[Hashable, ...]
    space_dims: tuple[Hashable, ...]
    domain: Domain
    lazy: bool = False  # the response is a Dask array, so predictions should be too
    row_ids: tuple[Any, ...] = ()  # arrays of Y's subject and scan IDs, which save redacts

    @classmethod
    def from_response(
        cls,
        Y: xr.DataArray,
        panels: Names = None,
        domain: Geometry | None = None,
        periodic: Periodic = None,
    ) -> Layout:
        row_ids = tuple(
            Y.coords.variables[name].to_numpy() for name in ("subject", "scan") if name in Y.coords
        )
        if get_row_dim(Y) == "observation":
            Y = build_knot_template(Y)
        row_dim, variables = get_row_dim(Y), Y.coords.variables
        dims = [dim for dim in Y.dims if dim != row_dim]
        for option, names in {"panels": panels, "periodic": periodic}.items():
            if unknown := set(as_name_list(names)) - set(dims):
                raise ValueError(
                    f"{option} must be among Y's location dimensions ({format_labels(dims)}), "
                    f"not {format_labels(unknown)}."
                )
        for dim in dims:
            check_unique_labels(dim, Y.get_index(dim))
        template = xr.DataArray(
            np.broadcast_to(0.0, [Y.sizes[dim] for dim in dims]),
            {name: coord for name, coord in variables.items() if row_dim not in coord.dims},
            dims,
            Y.name,
            # A Dataset renames its variables, so the name also goes where plots look for it.
            {"long_name": str(Y.name), **Y.attrs} if Y.name else Y.attrs,
        )
        space_dims: list[Hashable]
        if domain is None:
            space_dims = _find_axis_dims(
                Y, [dim for dim in dims if dim not in as_name_list(panels)]
            )
        else:
            check_matches_domain(domain, Y)
            space_dims = [domain.dim]
        panel_dims = tuple(dim for dim in dims if dim not in space_dims)
        return cls(
            template,
            panel_dims,
            tuple(space_dims),
            domain or _build_grid(Y, space_dims, periodic),
            is_lazy(Y.data),
            row_ids,
        )

    @classmethod
    def from_dims(
        cls, array: xr.DataArray, dims: Sequence[Hashable], domain: Geometry | None
    ) -> Layout:
        """Return the layout of any array whose locations lie along ``dims``."""
        coords = {
            key: c.variable
            for key, c in array.coords.items()
            if c.dims and set(c.dims) <= set(dims)
        }
        empty = np.empty((0, *(array.sizes[dim] for dim in dims)))
        return cls.from_response(xr.DataArray(empty, coords, ("subject", *dims)), domain=domain)

    @property
    def geometry(self) -> Geometry | None:
        return self.domain if isinstance(self.domain, Mesh | MaskedVolume) else None

    @cached_property
    def panels(self) -> Ints:
        """The flat indices of each panel's locations, as (panel, location)."""
        index = np.arange(self.template.size).reshape(self.template.shape)
        order = self.template.get_axis_num((*self.panel_dims, *self.space_dims))
        return index.transpose(order).reshape(-1, int(np.prod(self.domain.shape)))

    @property
    def weights(self) -> Floats:
        """The length, area or volume of each location."""
        weights = np.empty(self.template.size)
        weights[self.panels] = self.domain.weights
        return weights

    @property
    def grid(self) -> Grid:
        if not isinstance(self.domain, Grid):
            raise ValueError(
                f"Only grids have points between their locations, not {self.domain!r}."
            )
        return self.domain

    def select_points(
        self, at: Any = None, bounded: bool = True, **coordinates: Any
    ) -> tuple[Layout, list[str]]:
        """Return the layout at other points of the grid, and the axes given as a scalar."""
        periods = dict(zip(self.space_dims, self.grid.periods, strict=True))
        if at is not None and not isinstance(at, Mapping):  # the only axis needs no name
            at = {self.space_dims[0] if len(self.space_dims) == 1 else "unnamed": at}
        requested = {**(at or {}), **coordinates}
        if unknown := set(requested) - set(self.space_dims):
            raise ValueError(
                f"Give points along the axes {format_labels(self.space_dims)}, not "
                f"{format_labels(unknown)}."
            )
        for dim, points in requested.items():
            fitted, positions = to_positions(self.template[dim]), to_positions(points)
            margin = float(np.ptp(fitted)) * max(
                1 / max(len(fitted) - 1, 1), EXTRAPOLATION_FRACTION
            )
            margin = margin if bounded and periods[dim] is None else np.inf
            if not np.all(
                (positions >= fitted.min() - margin) & (positions <= fitted.max() + margin)
            ):
                raise ValueError(
                    f"{dim!r} must be within the fitted range, {fitted.min():g} to "
                    f"{fitted.max():g}, but runs from {positions.min():g} to {positions.max():g}."
                )
        points = {dim: to_index(labels) for dim, labels in requested.items()}
        dependent_coords = [
            key for key, coord in self.template.coords.items() if set(coord.dims) & set(points)
        ]
        template = self.template.drop_vars(dependent_coords)
        template = template.isel({dim: np.zeros(len(p), int) for dim, p in points.items()})
        template = template.assign_coords({dim: (dim, p) for dim, p in points.items()})
        grid = Grid(
            tuple(to_positions(template[dim]) for dim in self.space_dims), self.grid.periods
        )
        scalar_dims = [dim for dim, labels in requested.items() if np.ndim(labels) == 0]
        return replace(self, template=template, domain=grid), scalar_dims

    def build_interpolator(self, target: Layout) -> sparse.csr_array:
        """Return the linear interpolation to a layout from :meth:`select_points`."""
        source_grid, target_grid = self.grid, target.grid
        axes = map(
            build_interpolation_matrix,
            source_grid.axes,
            target_grid.axes,
            source_grid.periods,
            strict=True,
        )
        by_panel = reduce(sparse.kron, axes, sparse.eye_array(len(self.panels))).tocsr()
        return by_panel[np.argsort(target.panels.ravel())][:, np.argsort(self.panels.ravel())]

    def flatten(self, Y: xr.DataArray) -> Floats:
        """Return ``Y`` as (row, location), after checking that it is on these locations."""
        row_dim, expected = get_row_dim(Y), dict(self.template.sizes)
        if row_dim == "observation":
            raise ValueError(IRREGULAR_DESIGN_ERROR)
        sizes = {dim: size for dim, size in Y.sizes.items() if dim != row_dim}
        if sizes != expected:
            raise ValueError(
                f"Y must be on the fitted locations, {expected}, but has {sizes}. "
                "Resample it to those, or fit again."
            )
        for dim in sizes:
            Y = reorder_locations(Y, dim, self.template.get_index(dim))
            check_spatial_coordinates(Y, self.template.coords, dim)
        return to_float_matrix(Y.transpose(row_dim, *expected))

    def restore_labels(
        self,
        values: Any,
        leading: Mapping[str, Any] | None = None,
        name: str | None = None,
        units: str | None = None,
    ) -> xr.DataArray:
        """Label an array whose last axis is the flat locations. By default it is in Y's units."""
        template, leading = self.template, leading or {}
        return xr.DataArray(
            values.reshape((*values.shape[:-1], *template.shape)),
            {**template.coords.variables, **leading},
            (*leading, *template.dims),
            name or template.name,
            template.attrs if units is None else {"units": units},
        )

    def restore_panel_labels(
        self, arrays: Mapping[str, Floats], items: Mapping[str, Any]
    ) -> xr.Dataset:
        """Label (panel, item) arrays, and put the items first."""
        coords = {dim: self.template[dim].variable for dim in self.panel_dims}
        shape = [self.template.sizes[dim] for dim in self.panel_dims]
        variables = {
            name: ((*items, *coords), values.T.reshape(values.shape[1], *shape))
            for name, values in arrays.items()
        }
        return xr.Dataset(variables, {**items, **coords})


def _find_axis_dims(Y: xr.DataArray, dims: Sequence[Hashable]) -> list[Hashable]:
    for dim, kind in {"vertex": "Mesh", "voxel": "MaskedVolume"}.items():
        if dim in dims:
            raise ValueError(
                f"A {dim!r} dimension is not a curve, and needs its geometry. "
                f"Pass domain=fda.{kind}(...), or a study's .domain."
            )
    # Sorted, so that the order of dimensions changes nothing.
    return sorted((d for d in dims if d not in ATLAS_DIMS and is_axis(Y.get_index(d))), key=str)


def _build_grid(Y: xr.DataArray, dims: Sequence[Hashable], periodic: Periodic) -> Grid:
    axes = tuple(to_positions(get_labels(Y, dim)) for dim in dims)
    periods: list[float | None] = []
    for dim, axis in zip(dims, axes, strict=True):
        period = None
        if dim in as_name_list(periodic):
            uniform_period = float(np.ptp(axis)) * len(axis) / max(len(axis) - 1, 1)
            period = periodic[str(dim)] if isinstance(periodic, Mapping) else uniform_period
            if not period > np.ptp(axis):
                raise ValueError(
                    f"The period of {dim!r} must exceed its extent, {np.ptp(axis):g}, but is "
                    f"{period:g}. If the last location repeats the first, drop it."
                )
        periods.append(period)
    return Grid(axes, tuple(periods))
