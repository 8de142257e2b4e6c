"""The rows and locations that a fitted model is evaluated at."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import xarray as xr
from scipy import sparse

from fda_lib.core.arrays import Floats
from fda_lib.core.parallel import fill_blocks, map_arrays
from fda_lib.inputs.layout import Layout
from fda_lib.inputs.observations import get_location_name, get_positions
from fda_lib.regression.latent_model import LatentModel


class PredictionTarget(NamedTuple):
    """A design, the interpolation from the fitted locations, and the labelling of results."""

    design: Floats
    n_locations: int
    restore_labels: Callable[[Floats], xr.DataArray]
    interpolation_matrix: sparse.csr_array | None = None  # None at the fitted locations
    observation_design: Floats | None = None  # in an irregular design, a row for each location
    lazy: bool = False

    @classmethod
    def from_grid(
        cls, layout: Layout, design: Floats, row_coords: dict[str, Any], at: Any
    ) -> PredictionTarget:
        target, scalar_dims = (layout, []) if at is None else layout.select_points(at)
        return cls(
            design,
            target.template.size,
            lambda values: target.restore_labels(values, row_coords).squeeze(scalar_dims),
            None if at is None else layout.build_interpolator(target),
            lazy=layout.lazy,
        )

    @classmethod
    def from_observations(cls, layout: Layout, design: Floats, Y: xr.DataArray) -> PredictionTarget:
        """Evaluate each row of ``design`` at its own location, as a single long row."""
        if layout.panel_dims or layout.space_dims != (get_location_name(Y),):
            raise ValueError(
                f"The model is fitted on {dict(layout.template.sizes)}, but the observations lie "
                f"along {get_location_name(Y)!r} alone. Rename it, or fit on one curve."
            )
        target, _ = layout.select_points(get_positions(Y), bounded=False)
        matrix = layout.build_interpolator(target)
        return cls(np.empty((1, 0)), Y.size, lambda values: Y.copy(data=values[0]), matrix, design)

    def interpolate[Tree](self, by_location: Tree) -> Tree:
        """Interpolate a nested tuple of arrays that have locations along the first axis."""
        matrix = self.interpolation_matrix
        return by_location if matrix is None else map_arrays(matrix.dot, by_location)

    def interpolate_model(self, model: LatentModel) -> LatentModel:
        model = self.interpolate(model)
        if self.observation_design is None:
            return model
        design, sd, no_slopes = self.observation_design, model.residual_sd, model.slopes[:, :0]
        if model.log_scale_slopes.size:
            sd = sd * np.exp(
                np.vecdot(model.log_scale_slopes, design).clip(*model.log_scale_limits.T)
            )
        intercept = model.intercept + np.vecdot(model.slopes, design)
        return model._replace(
            intercept=intercept, slopes=no_slopes, residual_sd=sd, log_scale_slopes=no_slopes
        )

    def evaluate(self, function: Callable[..., Floats], *by_location: Any) -> xr.DataArray:
        """Compute ``function(*by_location)`` in blocks of locations, and label the result."""
        shape = len(self.design), self.n_locations
        return self.restore_labels(fill_blocks(function, shape, *by_location, lazy=self.lazy))
