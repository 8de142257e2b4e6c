"""The signed nonconformity score at each location, and its inverse."""

from collections.abc import Callable
from typing import Literal, NamedTuple

import numpy as np

from fda_lib.core.arrays import Floats, Ints, compiled
from fda_lib.regression.latent_model import LatentModel
from fda_lib.regression.prediction_target import PredictionTarget

type Side = Literal["both", "lower", "upper"]
# From signs, which broadcast to (row, location): the lower (-1) or upper (1) limit. The scalar 0
# gives the centre.
type LimitFunction = Callable[[Ints | int], Floats]
SIGNS = {"both": (-1, 1), "lower": (-1,), "upper": (1,)}


class LatentScoreParameters(NamedTuple):
    """The further parameters of a score on the latent scale, for each location.

    The band is clipped to the support. The support is estimated, so a value outside it scores
    ``out_of_support_score`` and not infinity. A band with a larger threshold is not clipped.
    """

    tail_variance: Floats
    lower_bound: Floats
    upper_bound: Floats
    out_of_support_score: Floats


class NonconformityScore(NamedTuple):
    """A standardised signed residual. Every array has locations along its first axis."""

    latent_model: LatentModel
    scale: Floats  # NaN where the band is undefined
    site_offset: Floats  # nonzero only for a recalibrated band from a format 1 file
    latent_parameters: LatentScoreParameters | None = None  # None on the response's own scale

    @classmethod
    def from_scale(cls, latent_model: LatentModel, scale: Floats) -> NonconformityScore:
        scale = np.where(np.isnan(latent_model.intercept), np.nan, scale)
        return cls(latent_model, scale, np.zeros(len(scale)))

    def replace_model(self, adapted: LatentModel) -> NonconformityScore:
        """Return this score with its site-adapted model, ``adapted``, as ``latent_model``."""
        sd_ratios = adapted.residual_sd / self.latent_model.residual_sd
        scale = self.scale if self.latent_parameters is None else self.scale * sd_ratios
        return NonconformityScore(adapted, scale, np.zeros(len(scale)), self.latent_parameters)

    def interpolate_to(self, target: PredictionTarget) -> NonconformityScore:
        fields = target.interpolate((self.scale, self.site_offset, self.latent_parameters))
        return NonconformityScore(target.interpolate_model(self.latent_model), *fields)

    def compute_scores(self, design: Floats, values: Floats) -> Floats:
        values = np.ascontiguousarray(values, dtype=np.float64)
        location, scale = self.predict_location_scale(design)
        if (parameters := self.latent_parameters) is None:
            return (values - location) / scale
        latent = self.latent_model.marginal.to_latent(values)
        return _standardize_latent(values, latent, location, scale, np.array(parameters[1:]))

    def invert_scores(self, design: Floats, scores: Floats | float) -> Floats:
        """Return the responses for which ``compute_scores`` gives ``scores``."""
        location, scale = self.predict_location_scale(design)
        if (parameters := self.latent_parameters) is None:
            return location + scores * scale
        values = self.latent_model.marginal.to_response(location + scores * scale)
        bounds = parameters.lower_bound, parameters.upper_bound
        is_clipped = np.abs(scores) < parameters.out_of_support_score
        return np.clip(values, *bounds, out=values, where=is_clipped)

    def predict_location_scale(self, design: Floats) -> tuple[Floats, Floats]:
        """Return the value that scores 0 and the score's unit, on the score's own scale."""
        model, scale = self.latent_model, self.scale
        if (parameters := self.latent_parameters) is None:
            location = model.predict_quantile(design)
        else:
            location = model.predict_location(design)
            scale = _add_tail_variance(
                location,
                model.predict_relative_scale(design),
                np.array([scale, parameters.tail_variance]),
            )
        return location + self.site_offset * scale if self.site_offset.any() else location, scale


@compiled
def _add_tail_variance(location: Floats, relative_scale: Floats, parameters: Floats) -> Floats:
    """Return the score's unit. ``parameters`` is the scale and the tail variance at each location.

    The added term is a series expansion of a sample quantile's variance, which increases with
    ``abs(location)``. ``relative_scale`` may have one column of ones.
    """
    units, is_constant = np.empty(location.shape), relative_scale.shape[1] < location.shape[1]
    for i in range(len(location)):
        for j in range(location.shape[1]):
            square = location[i, j] * location[i, j]
            scale = parameters[0, j] * (1.0 if is_constant else relative_scale[i, j])
            units[i, j] = np.sqrt(scale * scale + square * (2 + square) * parameters[1, j] / 2)
    return units


@compiled
def _standardize_latent(
    values: Floats, latent: Floats, location: Floats, scale: Floats, clipping: Floats
) -> Floats:
    """``clipping`` is the two bounds and the out-of-support score at each location."""
    scores = np.empty(values.shape)
    for i in range(len(values)):
        for j in range(values.shape[1]):
            score, limit = (latent[i, j] - location[i, j]) / scale[i, j], clipping[2, j]
            score = -limit if (values[i, j] < clipping[0, j]) & (score > -limit) else score
            scores[i, j] = limit if (values[i, j] > clipping[1, j]) & (score < limit) else score
    return scores


def orient_residuals(scores: Floats, side: Side) -> Floats:
    """Orient signed ``scores`` so that they increase towards the band's limits on ``side``."""
    return np.abs(scores) if side == "both" else SIGNS[side][0] * scores
