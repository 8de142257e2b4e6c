"""The transform of a block of responses to the latent scale of their smooth marginals."""

from typing import NamedTuple

import numpy as np
from scipy.special import ndtri

from fda_lib.core.arrays import Bools, Floats, compiled, transpose_block
from fda_lib.marginals.quantile_table import to_latent, to_response
from fda_lib.marginals.smooth_quantiles import QuantileSummary, SmoothMarginals, smooth_marginals
from fda_lib.regression.robust_ridge import LatentRows

# Before the first fit, absolute latent values are clipped at the larger of MIN_LATENT_LIMIT and 1 +
# the largest absolute value of the trimmed range.
MIN_LATENT_LIMIT = 4.0
# A location is tied if ties reduce the sd of its latent scores below MIN_UNTIED_SD, as 25% of
# values at a lower bound do. Its residuals then do not estimate the error scale or tail weights.
MIN_UNTIED_SD = 0.97


class LatentTransform(NamedTuple):
    """The map from responses to the smooth latent scale, with locations along the first axis."""

    marginals: SmoothMarginals
    score_sd: Floats  # below 1 where there are ties, which get their mean score
    clip_limits: Floats

    @classmethod
    def fit(
        cls, table: Floats, summary: QuantileSummary, skewness_prior: tuple[float, float]
    ) -> LatentTransform:
        """Fit the transform to the empirical quantile ``table`` and ``summary``."""
        marginals, score_sd = smooth_marginals(table, summary, skewness_prior), np.ones(len(table))
        is_tied = (marginals.table[:, 1:] == marginals.table[:, :-1]).any(axis=1)
        if len(tied_table := marginals.table[is_tied]):
            scores = np.repeat(ndtri(np.linspace(0.005, 0.995, 100))[:, None], len(tied_table), 1)
            tied_scores = to_latent(tied_table, to_response(tied_table, scores))
            score_sd[is_tied] = np.maximum(tied_scores.std(axis=0) / scores.std(axis=0), 0.1)
        max_scores = np.maximum(-summary.latent[:, 0], summary.latent[:, -1])
        return cls(marginals, score_sd, np.maximum(max_scores + 1, MIN_LATENT_LIMIT) / score_sd)

    @property
    def is_tied(self) -> Bools:
        return self.score_sd < MIN_UNTIED_SD

    def transform(self, block: Floats) -> Floats:
        """Map a (row, location) ``block`` to (location, row) latent values, NaN where missing."""
        latent = self.marginals.transform_rows(transpose_block(block))
        if len(tied_locations := np.flatnonzero(self.score_sd != 1)):
            latent[tied_locations] /= self.score_sd[tied_locations, None]
        return latent

    def clip(self, latent: Floats, is_excluded: Bools) -> LatentRows:
        """Clip ``latent`` in place, and mark the rows where ``is_excluded`` as missing."""
        missing = np.empty(latent.shape, bool)
        _clip_rows(latent, self.clip_limits, is_excluded, missing)
        return LatentRows(latent, missing, self.is_tied)


@compiled
def _clip_rows(latent: Floats, limits: Floats, is_excluded: Bools, missing: Bools) -> None:
    for j in range(len(latent)):
        limit = limits[j]
        for i in range(latent.shape[1]):
            value = latent[j, i]
            is_missing = (value != value) | is_excluded[i]
            value = limit if value > limit else -limit if value < -limit else value
            latent[j, i], missing[j, i] = 0.0 if is_missing else value, is_missing
