"""The limits of a cross-conformal band: order statistics of the folds' inverted scores.

Each fold's limits are sorted, because its scores are. So the outermost ``rank`` of all limits are
the first few of each fold, and only those at the boundary need to be evaluated.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from fda_lib.conformal.score import NonconformityScore
from fda_lib.core.arrays import Bools, Floats, Ints, compiled
from fda_lib.marginals.marginal import QuantileMarginal
from fda_lib.marginals.quantile_table import LATENT_GRID, _interpolate_quantile

# Locations per tile. Heuristic: their limits fit in the L1 cache, and their tables in the L2.
TILE_SIZE = 32


class FoldInverses(NamedTuple):
    """The terms of each fold's ``NonconformityScore.invert_scores``, for a block of locations."""

    locations: Floats  # (fold, row, location)
    scales: Floats
    is_ranked: Bools  # (fold,): whether its table applies
    tables: Floats  # (fold × location, latent point)
    clipping: Floats  # (fold, location, 3): the two bounds, and the score from which they lapse

    @classmethod
    def from_scores(
        cls, designs: Sequence[Floats], scores: Sequence[NonconformityScore]
    ) -> FoldInverses:
        n_folds, n_rows, n_locations = len(scores), len(designs[0]), len(scores[0].scale)
        inverses = cls(
            np.empty((n_folds, n_rows, n_locations)),
            np.empty((n_folds, n_rows, n_locations)),
            np.zeros(n_folds, bool),
            np.empty((n_folds * n_locations, len(LATENT_GRID))),
            np.zeros((n_folds, n_locations, 3)),
        )
        for k, (design, score) in enumerate(zip(designs, scores, strict=True)):
            inverses.locations[k], inverses.scales[k] = score.predict_location_scale(design)
            if score.latent_parameters is not None:
                inverses.clipping[k] = np.transpose(score.latent_parameters[1:])
                if isinstance(marginal := score.latent_model.marginal, QuantileMarginal):
                    inverses.is_ranked[k] = True
                    inverses.tables[k * n_locations : (k + 1) * n_locations] = marginal.quantiles
        return inverses

    def select_limits(self, fold_scores: Sequence[Floats], rank: int, signs: Ints | int) -> Floats:
        """Return the ``rank``-th outermost limit on the side of ``signs``, which are -1 or 1.

        ``fold_scores`` are increasing. If ``signs`` is 0, return the median of the folds' centres.
        """
        if not np.any(signs):
            return _compute_centers(*self)
        sizes = np.array([len(scores) + 2 for scores in fold_scores])
        scores = np.concatenate([[np.inf, *scores[::-1], -np.inf] for scores in fold_scores])
        top_indices = np.argsort(-scores, kind="stable")[: len(sizes) + rank]
        top_folds = np.repeat(np.arange(len(sizes)), sizes)[top_indices]
        stops = np.cumsum(sizes) - sizes + np.bincount(top_folds)
        signs = np.full(self.locations.shape[1:], signs, np.int8)
        return _select_limits(*self, scores, np.tile(stops, 2 * TILE_SIZE).astype(np.uint32), signs)


@compiled
def _compute_centers(
    locations: Floats, scales: Floats, is_ranked: Bools, tables: Floats, clipping: Floats
) -> Floats:
    """Take the median over the folds by an insertion sort, which is vectorised over locations."""
    n_folds, n_rows, n_locations = locations.shape
    centers, ordered = np.empty((n_rows, n_locations)), np.zeros((n_folds, TILE_SIZE))
    for start in range(0, n_locations, TILE_SIZE):
        width = min(TILE_SIZE, n_locations - start)
        for i in range(n_rows):
            for slot in range(width):
                centers[i, start + slot] = 0.0
            for k in range(n_folds):
                for slot in range(width):
                    j = np.uint64(start + slot)
                    value = locations[k, i, j]
                    if is_ranked[k]:
                        table_index: Any = np.uint64(k * n_locations) + j
                        value = _interpolate_quantile(tables, table_index, value)
                    if clipping[k, j, 2] > 0:
                        value = min(max(value, clipping[k, j, 0]), clipping[k, j, 1])
                    ordered[k, slot] = value
                    centers[i, j] += 0 * (locations[k, i, j] + scales[k, i, j])  # propagates NaN
                for position in range(k):
                    for slot in range(TILE_SIZE):
                        other, value = ordered[position, slot], ordered[k, slot]
                        ordered[position, slot] = other if other < value else value
                        ordered[k, slot] = other if other > value else value
            for slot in range(width):
                middle_sum = ordered[(n_folds - 1) // 2, slot] + ordered[n_folds // 2, slot]
                centers[i, start + slot] += middle_sum / 2
    return centers


@compiled
def _select_limits(
    locations: Floats,
    scales: Floats,
    is_ranked: Bools,
    tables: Floats,
    clipping: Floats,
    scores: Floats,
    stops: Ints,
    signs: Ints,
) -> Floats:
    """Exchange limits between the folds until the selected ones are the outermost.

    Each fold's ``scores`` decrease from infinity to minus infinity, and are selected up to an entry
    of the flat (tile location, side, fold) ``stops``. Each search continues from the previous row's
    result. The searches of a tile advance together, so that no branch depends on the data.
    """
    n_folds, n_rows, n_locations = locations.shape
    limits, pending = np.empty(signs.shape), np.empty(TILE_SIZE, np.uint32)
    inner_limits, next_limits = np.zeros((n_folds, TILE_SIZE)), np.zeros((n_folds, TILE_SIZE))
    innermost, outermost = np.empty(TILE_SIZE), np.empty(TILE_SIZE)
    sources, targets = np.zeros(TILE_SIZE, np.uint64), np.zeros(TILE_SIZE, np.uint64)
    nan_terms, one = np.empty(TILE_SIZE), np.uint32(1)

    def get_limit(k: Any, i: Any, j: Any, index: Any) -> float:
        """Return the limit of ``scores[index]``, times its sign."""
        sign, score = np.float64(signs[i, j]), scores[index]
        value = locations[k, i, j] + scales[k, i, j] * (sign * score)
        if is_ranked[k]:
            value = _interpolate_quantile(tables, np.uint64(k) * np.uint64(n_locations) + j, value)
        if abs(score) < clipping[k, j, 2]:
            value = min(max(value, clipping[k, j, 0]), clipping[k, j, 1])
        limit: float = sign * value if abs(score) < np.inf else score
        return limit

    def get_stop_index(k: Any, i: Any, j: Any, slot: Any) -> Any:
        return np.uint64((2 * np.int64(slot) + (signs[i, j] > 0)) * n_folds + np.int64(k))

    for start in range(0, n_locations, TILE_SIZE):
        width = min(TILE_SIZE, n_locations - start)
        for row in range(n_rows):
            i = np.uint64(row)
            for slot in range(width):
                nan_terms[slot] = 0.0
            for k in range(n_folds):
                for slot in range(width):
                    j = np.uint64(start + slot)
                    stop = stops[get_stop_index(k, i, j, slot)]
                    inner_limits[k, slot] = get_limit(k, i, j, np.uint32(stop - one))
                    next_limits[k, slot] = get_limit(k, i, j, stop)
                    nan_terms[slot] += 0 * (locations[k, i, j] + scales[k, i, j])
            while True:
                for slot in range(TILE_SIZE):
                    innermost[slot], outermost[slot] = np.inf, -np.inf
                for k in range(n_folds):
                    for slot in range(TILE_SIZE):
                        limit, best = inner_limits[k, slot], innermost[slot]
                        sources[slot] = np.uint64(k) if limit < best else sources[slot]
                        innermost[slot] = limit if limit < best else best
                    for slot in range(TILE_SIZE):
                        limit, best = next_limits[k, slot], outermost[slot]
                        targets[slot] = np.uint64(k) if limit > best else targets[slot]
                        outermost[slot] = limit if limit > best else best
                n_pending = 0
                for slot in range(width):
                    pending[n_pending] = slot
                    is_misordered = outermost[slot] + nan_terms[slot] > innermost[slot]
                    n_pending += is_misordered & (sources[slot] != targets[slot])
                if n_pending == 0:
                    break
                for position in range(n_pending):
                    lane = pending[position]
                    j, source, target = np.uint64(start + lane), sources[lane], targets[lane]
                    removed, added = (
                        get_stop_index(source, i, j, lane),
                        get_stop_index(target, i, j, lane),
                    )
                    stops[removed] -= one
                    stops[added] += one
                    next_limits[source, lane] = innermost[lane]
                    inner_limits[target, lane] = outermost[lane]
                    inner_index = np.uint32(stops[removed] - one)
                    inner_limits[source, lane] = get_limit(source, i, j, inner_index)
                    next_limits[target, lane] = get_limit(target, i, j, stops[added])
            for slot in range(width):
                limits[i, start + slot] = signs[i, start + slot] * innermost[slot] + nan_terms[slot]
    return limits
