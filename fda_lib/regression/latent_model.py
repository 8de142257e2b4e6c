"""The distribution of the response given the covariates, as arrays."""

from typing import NamedTuple

import numpy as np
from scipy.special import log_ndtr

from fda_lib.core.arrays import Floats
from fda_lib.marginals import tails
from fda_lib.marginals.marginal import Marginal

# The z-scores at which predict_mean evaluates its quadrature.
QUADRATURE_NODES = np.linspace(-5.0, 5.0, 41)


class LatentModel(NamedTuple):
    """A location-scale model on a latent scale, with locations along each array's first axis.

    The response is ``marginal.to_response(location + scale * to_error(z))`` for a standard normal
    z. Methods take a centred (row, column) ``design``, and return (row, location) arrays.
    """

    intercept: Floats  # NaN where nothing could be fitted
    slopes: Floats
    residual_sd: Floats  # the scale at the mean of the design
    marginal: Marginal
    log_scale_slopes: Floats  # without columns, the scale is constant
    log_scale_limits: Floats  # (location, 2): bounds on the design's effect on the log scale
    tail_weights: Floats  # (location, 2): of the lower and the upper tail; 0 is normal

    @classmethod
    def from_normal_errors(
        cls, intercept: Floats, slopes: Floats, residual_sd: Floats, marginal: Marginal
    ) -> LatentModel:
        """Build a model whose latent errors are normal, with a constant scale."""
        zeros = np.zeros((len(intercept), 2))
        return cls(intercept, slopes, residual_sd, marginal, zeros[:, :0], zeros, zeros)

    def predict_location(self, design: Floats) -> Floats:
        """Return the median on the latent scale."""
        return design @ self.slopes.T + self.intercept

    def predict_relative_scale(self, design: Floats) -> Floats:
        """Return the scale divided by ``residual_sd``: one column of ones if it is constant."""
        if not self.log_scale_slopes.size:
            return np.ones((len(design), 1))
        log_scale: Floats = design @ self.log_scale_slopes.T
        np.clip(log_scale, *np.ascontiguousarray(self.log_scale_limits.T), out=log_scale)
        return np.exp(log_scale, out=log_scale)

    def predict_scale(self, design: Floats) -> Floats:
        """Return the scale of the latent error."""
        return self.predict_relative_scale(design) * self.residual_sd

    def to_error(self, z: Floats) -> Floats:
        """Map z-scores to standardised errors."""
        return tails.to_error(self.tail_weights, z)

    def to_z(self, errors: Floats) -> Floats:
        """Map standardised errors to z-scores."""
        return tails.to_z(self.tail_weights, errors)

    def predict_quantile(self, design: Floats, z: float = 0.0) -> Floats:
        """Return the response whose z-score is ``z``."""
        latent = self.predict_location(design)
        if z:
            latent += self.predict_scale(design) * self.to_error(np.full(len(self.intercept), z))
        return self.marginal.to_response(latent)

    def predict_mean(self, design: Floats) -> Floats:
        errors = self.to_error(np.outer(QUADRATURE_NODES, np.ones(len(self.intercept))))
        weights = np.exp(-(QUADRATURE_NODES**2) / 2)
        location, scale = self.predict_location(design), self.predict_scale(design)
        return self.marginal.compute_expectation(location, scale, errors, weights / weights.sum())

    def compute_residuals(self, design: Floats, values: Floats) -> Floats:
        """Return the residuals on the latent scale."""
        latent = self.marginal.to_latent(np.array(values, dtype=np.float64, order="C"))
        return latent - self.predict_location(design)

    @np.errstate(divide="ignore", invalid="ignore")  # a constant location has a scale of 0
    def compute_errors(self, design: Floats, values: Floats) -> Floats:
        """Return the latent residuals divided by the predicted scale."""
        return self.compute_residuals(design, values) / self.predict_scale(design)

    def compute_z_scores(self, design: Floats, values: Floats) -> Floats:
        return self.to_z(self.compute_errors(design, values))

    def compute_log_density(self, design: Floats, values: Floats) -> Floats:
        """Return the log density, or the log probability of a value that has a point mass."""
        values = np.array(values, dtype=np.float64, order="C")
        latent, scale = self.marginal.to_latent(values), self.predict_scale(design)
        errors = (latent - self.predict_location(design)) / scale
        slopes = self.marginal.compute_slopes(latent)
        with np.errstate(divide="ignore", invalid="ignore"):
            log_density = tails.compute_error_log_density(self.tail_weights, errors)
            log_density -= np.log(scale * slopes)
            if (is_tied := slopes == 0).any():
                lower_log_cdf, upper_log_cdf = (
                    log_ndtr(self.compute_z_scores(design, np.nextafter(values, direction)))
                    for direction in (-np.inf, np.inf)
                )
                log_density[is_tied] = (
                    upper_log_cdf + np.log(-np.expm1(lower_log_cdf - upper_log_cdf))
                )[is_tied]
        return log_density
