"""The curves that an event is evaluated on."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from fda_lib.core.arrays import Floats, Ints, transpose_block
from fda_lib.core.parallel import (
    concatenate_locations,
    is_lazy,
    rechunk_by_location,
    reduce_blocks,
)
from fda_lib.events import exceedance
from fda_lib.marginals.marginal import IdentityMarginal, Marginal, QuantileMarginal
from fda_lib.marginals.quantile_table import LATENT_GRID, LATENT_STEP

# The number of values that a user's function receives at once. Heuristic: they fit in the L2 cache.
MAX_BATCH_VALUES = 2**18


class CurveBatch(NamedTuple):
    """The curves ``marginal.to_response(offsets[row] + scales[row] * errors[:, draw])``.

    There is one for each row and draw, so they are not stored: a threshold is mapped to the scale
    of ``errors`` instead. The methods return (row, draw) arrays, and skip missing values.
    """

    errors: Floats  # (location, draw), C-contiguous; NaN only in a batch from `from_values`
    offsets: Floats  # (row, location); NaN in every row at a location that has no model
    scales: Floats  # positive; may have a single column
    marginal: Marginal

    @classmethod
    def from_values(cls, values: Floats) -> CurveBatch:
        """Wrap (location, curve) ``values`` as the draws of a single row."""
        return cls(values, np.zeros((1, len(values))), np.ones((1, 1)), IdentityMarginal())

    def sum_observed_weights(self, weights: Floats) -> Floats:
        return exceedance.sum_observed_weights(self.errors, weights * ~np.isnan(self.offsets[0]))

    def sum_locations(self, weights: Floats) -> Floats:
        """Compute the weighted sum of each curve."""
        errors, offsets = self.errors, self.offsets
        scales = np.array(np.broadcast_to(self.scales, offsets.shape), order="C")
        if isinstance(self.marginal, QuantileMarginal):
            return exceedance.sum_responses(
                errors, offsets, scales, self.marginal.quantiles, weights
            )
        weights = weights * ~np.isnan(offsets[0])
        error_sums = np.nan_to_num(scales * weights) @ np.nan_to_num(errors)
        return np.asarray(error_sums + np.nan_to_num(offsets * weights).sum(axis=1, keepdims=True))

    def compute_exceedance_fraction(self, threshold: Floats, weights: Floats, sign: int) -> Floats:
        """Compute the observed weight fraction above ``threshold``, or below if ``sign`` is -1."""
        thresholds = self._to_error_scale(threshold, sign)
        exceeding_weights = exceedance.sum_exceeding_weights(self.errors, thresholds, weights, sign)
        with np.errstate(invalid="ignore"):
            return exceeding_weights / self.sum_observed_weights(weights)

    def compute_longest_run(
        self, threshold: Floats, weights: Floats, sign: int, paths: Ints
    ) -> Floats:
        """Compute the longest contiguous exceedance along any of ``paths``, as a fraction of it."""
        thresholds = self._to_error_scale(threshold, sign)
        return exceedance.compute_longest_run(self.errors, thresholds, weights, sign, paths)

    def apply_function(self, function: Callable[[Floats], Any]) -> Any:
        """Apply ``function``, which reduces (curve, location) responses to (curve,), in batches."""
        (n_locations, n_draws), columns = self.errors.shape, []
        draw_step = min(max(MAX_BATCH_VALUES // n_locations, 1), n_draws)
        row_step = max(MAX_BATCH_VALUES // (draw_step * n_locations), 1)
        for first_draw in range(0, n_draws, draw_step):
            errors, results = (
                transpose_block(self.errors[:, first_draw : first_draw + draw_step]),
                [],
            )
            for first_row in range(0, len(self.offsets), row_step):
                rows = slice(first_row, first_row + row_step)
                latent = self.scales[rows, None] * errors
                latent += self.offsets[rows, None]
                results.append(function(self.marginal.to_response(latent.reshape(-1, n_locations))))
            columns.append(np.concatenate(results).reshape(-1, len(errors)))
        return np.hstack(columns)

    def _to_error_scale(self, threshold: Floats, sign: int) -> Floats:
        if isinstance(self.marginal, QuantileMarginal):
            # The grid is symmetric, so negating and reversing a table mirrors the marginal.
            table = sign * self.marginal.quantiles[:, ::sign]
            threshold = sign * _find_upper_crossing(table, sign * threshold)
        return (threshold - self.offsets) / self.scales


def map_curves(function: Callable[[Floats], Any], curves: Floats, size: int) -> Any:
    """Concatenate ``function(block)`` over blocks of whole (curve, location) ``curves``.

    Each block is a C-contiguous float64 (location, curve) array of about ``size`` values.
    ``curves`` may be a Dask array.
    """
    return reduce_blocks(
        lambda block: function(transpose_block(block.T)),
        concatenate_locations,
        rechunk_by_location(curves.T) if is_lazy(curves) else curves.T,
        size=size,
    )


def _find_upper_crossing(table: Floats, threshold: Floats) -> Floats:
    """Return the latent value above which each location's quantiles exceed ``threshold``."""
    indices = ((table <= threshold[:, None]).sum(axis=1) - 1).clip(0, len(LATENT_GRID) - 2)
    lower, upper = np.take_along_axis(table, indices[:, None] + [0, 1], axis=1).T
    is_at_upper_bound = (threshold == upper) & (upper == lower)
    with np.errstate(divide="ignore", invalid="ignore"):  # a flat tail never crosses
        fractions = np.where(is_at_upper_bound, np.inf, (threshold - lower) / (upper - lower))
    crossings: Floats = LATENT_GRID[indices] + LATENT_STEP * fractions
    return crossings
