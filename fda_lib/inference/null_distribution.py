"""Resampled statistic maps in batches, and their reduction to corrected p-values.

Max-T follows Westfall and Young (1993). The false discovery rate is the plug-in estimate from a
null distribution that is pooled over locations, as in Storey and Tibshirani (2003).
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial, reduce
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from fda_lib.core.arrays import Floats, Ints, compiled
from fda_lib.core.parallel import BLOCK_VALUES, map_threads
from fda_lib.inference.sign_matrix import PackedSigns
from fda_lib.inference.tfce import WeightedGraph, compute_tfce, compute_tfce_maxima

# Thresholds are multiplied by TIE_FACTOR, so that a resampled statistic equal to the observed one
# counts as an exceedance despite float32 rounding.
TIE_FACTOR = 1 - 1e-5
# Heuristics. A batch of whole maps has MAX_BATCH_VALUES float32 values, which is 537 MB: 1,000
# resamples of 134,000 locations. Each batch refits every location, so it has at least
# MIN_BATCH_RESAMPLES resamples.
MAX_BATCH_VALUES, MIN_BATCH_RESAMPLES = 2**27, 128
# The pooled null histogram has N_BINS bins, indexed by the bits of a float32 squared score above
# BIN_SHIFT: 256 per power of two from 2**-12 (FIRST_BIN) to 2**12. Binning increases a p-value near
# 0.001 by under 3%.
BIN_SHIFT, FIRST_BIN, N_BINS = 15, (127 - 12) << 8, 24 << 8


class ScoreMaps(NamedTuple):
    """The standardised scores of a block of locations."""

    observed: Floats  # (location, contrast), NaN where not estimable
    resampled: Floats  # float32 (location, contrast, resample), 0 where not estimable


class Reducer(NamedTuple):
    """A summary of the resampled maps, computed by block of locations and batch of resamples."""

    reduce_block: Callable[[ScoreMaps, Floats], Any]  # also given the (location, resample) squares
    merge_blocks: Callable[[Sequence[Any]], Any]
    merge_batches: Callable[[Sequence[Any]], Any]
    finish_batch: Callable[[Any], Any] = np.asarray


class NullDistribution(NamedTuple):
    """The maps that ``resample(block, draws)`` gives for each block of locations."""

    reduce_blocks: Callable[..., Any]  # called with (function, combine, n_resamples=)
    resample: Callable[[Any, Any], ScoreMaps]
    draws: Floats | PackedSigns  # with resamples along the last axis
    n_contrasts: int

    def reduce(self, reducers: Mapping[str, Reducer], batch_size: int) -> dict[str, Any]:
        """Return each reducer's result, holding the maps of at most one batch at a time."""
        batches = [
            self._reduce_batch(reducers, self.draws[..., start : start + batch_size])
            for start in range(0, self.draws.shape[-1], batch_size)
        ]
        return {
            name: reducer.merge_batches([batch[name] for batch in batches])
            for name, reducer in reducers.items()
        }

    def _reduce_batch(
        self, reducers: Mapping[str, Reducer], draws: Floats | PackedSigns
    ) -> dict[str, Any]:
        resample, draws = self.resample, draws.copy(order="C")

        def reduce_block(block: Any) -> dict[str, Any]:
            maps = resample(block, draws)
            squares = _sum_squares(maps.resampled)
            return {name: reducer.reduce_block(maps, squares) for name, reducer in reducers.items()}

        def merge_blocks(blocks: Sequence[dict[str, Any]]) -> dict[str, Any]:
            return {
                name: reducer.merge_blocks([block[name] for block in blocks])
                for name, reducer in reducers.items()
            }

        n_resamples = draws.shape[-1] * self.n_contrasts
        merged_results = self.reduce_blocks(reduce_block, merge_blocks, n_resamples=n_resamples)
        return {
            name: reducer.finish_batch(merged_results[name]) for name, reducer in reducers.items()
        }


def compute_test_results(null: NullDistribution, graph: WeightedGraph | None) -> dict[str, Floats]:
    """Return the flat maps of a test and its scalar ``p_global``, with TFCE on any ``graph``."""
    batch_size = n_resamples = null.draws.shape[-1]
    sum_arrays = partial(reduce, np.add)
    reducers = {
        "observed": Reducer(
            lambda maps, _: maps.observed, np.concatenate, lambda batches: batches[0]
        ),
        "pointwise": Reducer(_count_pointwise, np.concatenate, sum_arrays),
        "pooled": Reducer(lambda _, squares: _count_bins(squares.ravel()), sum_arrays, sum_arrays),
        "max-T": Reducer(
            lambda _, squares: squares.max(axis=0), partial(reduce, np.maximum), np.concatenate
        ),
    }
    if graph is not None:
        reducers["TFCE"] = _make_tfce_reducer(graph)
        batch_size = max(MAX_BATCH_VALUES // len(graph.weights), MIN_BATCH_RESAMPLES)
    reductions = null.reduce(reducers, batch_size)
    scores = reductions["observed"]
    squares = (scores**2).sum(axis=1)
    if np.isnan(squares).all():
        raise ValueError("The term is not estimable at any location. Check Y for missing values.")
    p_uncorrected = np.where(
        np.isnan(squares), np.nan, (1 + reductions["pointwise"]) / (1 + n_resamples)
    )
    results = {
        "statistic": scores[:, 0] if null.n_contrasts == 1 else squares,
        "p_corrected": _compare_with_maxima(squares, reductions["max-T"]),
        "p_fdr": np.maximum(
            _estimate_fdr(squares, reductions["pooled"], n_resamples), p_uncorrected
        ),
        "p_uncorrected": p_uncorrected,
    }
    maxima = [np.r_[np.nanmax(squares), reductions["max-T"]]]
    if graph is not None:
        tfce = compute_tfce(_to_heights(scores, squares), graph)
        results |= {"tfce": tfce, "p_tfce": _compare_with_maxima(abs(tfce), reductions["TFCE"])}
        maxima.append(np.r_[np.nanmax(abs(tfce)), reductions["TFCE"]])
    return results | {"p_global": _combine_maxima(maxima)}


def _count_at_least(values: Floats, thresholds: Floats) -> Ints:
    return len(values) - np.searchsorted(np.sort(values), thresholds * TIE_FACTOR)


def _compare_with_maxima(observed: Floats, maxima: Floats) -> Floats:
    p_values = (1 + _count_at_least(maxima, observed)) / (1 + len(maxima))
    return np.where(np.isnan(observed), np.nan, p_values)


def _combine_maxima(maxima: Sequence[Floats]) -> Floats:
    """Calibrate the smallest p-value of several ``maxima``. Index 0 of each is the observed one."""
    min_counts = np.min([_count_at_least(values, values) for values in maxima], axis=0)
    return np.asarray(np.mean(min_counts <= min_counts[0]))


def _estimate_fdr(squares: Floats, bin_counts: Ints, n_resamples: int) -> Floats:
    """Return step-up adjusted ratios of expected null exceedances to observed exceedances."""
    is_estimable = ~np.isnan(squares)
    order = np.flatnonzero(is_estimable)[np.argsort(squares[is_estimable])]
    bins = _to_bins((squares[order] * TIE_FACTOR).astype(np.float32))
    n_null_exceedances = np.cumsum(bin_counts[::-1])[::-1][bins]
    # The observed statistic counts as one of the resamples.
    fdr_estimates = (1 + n_null_exceedances / _count_at_least(squares[order], squares[order])) / (
        1 + n_resamples
    )
    fdr = np.full(len(squares), np.nan)
    fdr[order] = np.minimum.accumulate(fdr_estimates).clip(max=1)
    return fdr


def _to_heights(scores: Floats, squares: Floats) -> Floats:
    """Return a signed z or, for a joint test, the positive part of Fisher's normalised chi."""
    if scores.shape[1] == 1:
        return scores[:, 0]
    heights: Floats = np.maximum(np.sqrt(2 * squares) - (2 * scores.shape[1] - 1) ** 0.5, 0)
    return heights


def _make_tfce_reducer(graph: WeightedGraph) -> Reducer:
    def transpose_block(maps: ScoreMaps, squares: Floats) -> list[Floats]:
        return [np.ascontiguousarray(_to_heights(maps.resampled, squares).T)]

    def compute_maxima(blocks: Sequence[Floats]) -> Floats:
        n_maps = max(BLOCK_VALUES // len(graph.weights), 1)  # per task

        def run_task(start: int) -> Floats:
            maps = np.concatenate([block[start : start + n_maps] for block in blocks], axis=1)
            return compute_tfce_maxima(maps, graph)

        starts = range(0, len(blocks[0]), n_maps)
        return np.concatenate(map_threads(run_task, starts, "TFCE"))

    return Reducer(
        transpose_block, lambda lists: list(chain(*lists)), np.concatenate, compute_maxima
    )


def _count_pointwise(maps: ScoreMaps, squares: Floats) -> Ints:
    thresholds = (maps.observed**2).sum(axis=1) * TIE_FACTOR
    return _count_exceedances(squares, thresholds.astype(np.float32))


@compiled
def _sum_squares(resampled: Floats) -> Floats:
    n_locations, n_contrasts, n_resamples = resampled.shape
    squares = np.zeros((n_locations, n_resamples), np.float32)
    for j in range(n_locations):
        for c in range(n_contrasts):
            for b in range(n_resamples):
                squares[j, b] += resampled[j, c, b] * resampled[j, c, b]
    return squares


@compiled
def _count_exceedances(squares: Floats, thresholds: Floats) -> Ints:
    exceedance_counts = np.empty(len(squares), np.int64)
    for j in range(len(squares)):
        n_exceedances = 0
        for b in range(squares.shape[1]):
            n_exceedances += squares[j, b] >= thresholds[j]
        exceedance_counts[j] = n_exceedances
    return exceedance_counts


@compiled
def _to_bins(squares: Floats) -> Ints:
    bits, bins = squares.view(np.int32), np.empty(len(squares), np.uint16)
    for i in range(len(bits)):
        bins[i] = min(max((bits[i] >> BIN_SHIFT) - FIRST_BIN, 0), N_BINS - 1)
    return bins


@compiled
def _count_bins(squares: Floats) -> Ints:
    bins, bin_counts = _to_bins(squares), np.zeros(N_BINS, np.int64)
    for i in range(len(bins)):
        bin_counts[bins[i]] += 1
    return bin_counts
