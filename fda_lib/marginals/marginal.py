"""The increasing map between each location's responses and the latent scale.

A marginal is a tuple of arrays with locations along the first axis, so it can be sliced into
blocks. Its methods take and return (row, location) arrays.
"""

from typing import NamedTuple

import numpy as np

from fda_lib.core.arrays import Floats
from fda_lib.marginals import quantile_table


class IdentityMarginal(NamedTuple):
    """The marginal of a linear model, whose latent scale equals the response scale."""

    def to_response(self, latent: Floats) -> Floats:
        return latent

    def to_latent(self, values: Floats) -> Floats:
        return values

    def compute_slopes(self, latent: Floats) -> Floats:
        return np.ones_like(latent)

    def compute_expectation(
        self, location: Floats, scale: Floats, errors: Floats, weights: Floats
    ) -> Floats:
        return location + scale * (weights @ errors)


class QuantileMarginal(NamedTuple):
    """Linear interpolation between quantiles at fixed points of the latent scale."""

    quantiles: Floats  # (location, point of quantile_table.LATENT_GRID)

    def to_response(self, latent: Floats) -> Floats:
        return quantile_table.to_response(self.quantiles, latent)

    def to_latent(self, values: Floats) -> Floats:
        return quantile_table.to_latent(self.quantiles, values)

    def compute_slopes(self, latent: Floats) -> Floats:
        """Return the derivative of the response with respect to ``latent``; 0 at a point mass."""
        return quantile_table.compute_slopes(self.quantiles, latent)

    def compute_expectation(
        self, location: Floats, scale: Floats, errors: Floats, weights: Floats
    ) -> Floats:
        """Return the mean response, given a (node, location) quadrature of the latent error."""
        scale = np.array(scale)
        return quantile_table.compute_expected_response(
            self.quantiles, location, scale, errors, weights
        )


type Marginal = IdentityMarginal | QuantileMarginal
