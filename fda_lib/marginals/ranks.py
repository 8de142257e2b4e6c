"""Row-wise sorting, and the normal scores computed from it."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np
from scipy.special import ndtri

from fda_lib.core.arrays import Bools, Floats, Ints, compiled

# Insertion sort gives up on a row after this many moves per value, and argsort is used instead.
# Heuristic: about the cost of argsort.
MAX_INSERTION_MOVES = 8


class SortedRows(NamedTuple):
    """Rows in increasing order, with their argsort. The first ``counts`` entries are not NaN."""

    order: Ints
    values: Floats
    counts: Ints


def sort_rows(rows: Floats) -> SortedRows:
    """Sort each row of a contiguous float64 array, with NaN last."""
    # Sorting 32-bit keys, with the quantised value in the high bits and the index in the low bits,
    # is several times faster than argsort.
    n_index_bits, order = rows.shape[1].bit_length(), np.empty(rows.shape, np.int32)
    values, counts = np.empty(rows.shape), np.empty(len(rows), np.int64)
    is_sorted = np.empty(len(rows), bool)
    _pack_sort_keys(rows, n_index_bits, order, counts)
    order.sort(axis=1)
    _unpack_sort_keys(order, rows, n_index_bits, values, is_sorted)
    for row in np.flatnonzero(~is_sorted):
        order[row] = np.argsort(rows[row])
        values[row] = rows[row, order[row]]
    return SortedRows(order, values, counts)


@compiled
def _pack_sort_keys(rows: Floats, n_index_bits: int, keys: Ints, counts: Ints) -> None:
    """Quantise ``deviation / (scale + |deviation|)``, which is increasing and bounded."""
    nan_level = (1 << (31 - n_index_bits)) - 1.0
    for row in range(len(rows)):
        values, count, total, absolute_total = rows[row], 0, 0.0, 0.0
        for i in range(len(values)):
            count += values[i] == values[i]
            total += values[i] if values[i] == values[i] else 0.0
        counts[row], mean = count, total / count
        for i in range(len(values)):
            absolute_total += abs(values[i] - mean) if values[i] == values[i] else 0.0
        scale = absolute_total / count
        for i in range(len(values)):
            ratio = (values[i] - mean) / (scale + abs(values[i] - mean))
            level = ratio * (nan_level - 1) if abs(ratio) <= 1 else 0.0
            level = level if values[i] == values[i] else nan_level
            keys[row, i] = np.int32(level) << n_index_bits | i


@compiled
def _unpack_sort_keys(
    keys: Ints, rows: Floats, n_index_bits: int, values: Floats, is_sorted: Bools
) -> None:
    """Replace ``keys`` with the order. Values that share a level are sorted by insertion."""
    index_mask, max_moves = (1 << n_index_bits) - 1, MAX_INSERTION_MOVES * rows.shape[1]
    for row in range(len(rows)):
        indices, sorted_values, n_moves, largest = keys[row], values[row], 0, -np.inf
        for i in range(len(indices)):
            index = indices[i] & index_mask
            value, position = rows[row, np.uint64(index)], i
            if value < largest:
                while position > 0 and value < sorted_values[position - 1] and n_moves < max_moves:
                    sorted_values[position] = sorted_values[position - 1]
                    indices[position] = indices[position - 1]
                    position, n_moves = position - 1, n_moves + 1
            else:
                largest = value
            sorted_values[np.uint64(position)], indices[np.uint64(position)] = value, index
        is_sorted[row] = n_moves < max_moves


@lru_cache(maxsize=256)
def _compute_blom_scores(count: int, width: int) -> Floats:
    """Approximate the expected normal order statistics, scaled to unit variance and zero-padded.

    See Blom (1958), "Statistical Estimates and Transformed Beta-Variables".
    """
    scores = np.zeros(width)
    if count > 1:
        blom_scores = ndtri((np.arange(count) + 0.625) / (count + 0.25))
        scores[:count] = blom_scores / blom_scores.std()
    return scores


def compute_normal_scores(sorted_rows: SortedRows) -> tuple[Floats, Floats]:
    """Compute normal scores with mean 0 and variance 1 in each row.

    Returns two arrays. The first is in input order, with ties averaged and 0 for missing values.
    The second is in sorted order, with ties not averaged. It has one row if all counts are equal.
    """
    counts, row_length = sorted_rows.counts, sorted_rows.values.shape[1]
    unique_counts = np.flatnonzero(np.bincount(counts))
    scores_by_rank = np.array([_compute_blom_scores(n, row_length) for n in unique_counts.tolist()])
    if len(unique_counts) > 1:
        scores_by_rank = scores_by_rank.take(unique_counts.searchsorted(counts), 0)
    scores = np.empty(sorted_rows.values.shape)
    _scatter_scores(*sorted_rows, scores_by_rank.reshape(-1, row_length), scores)
    return scores, scores_by_rank


@compiled
def _scatter_scores(
    order: Ints, values: Floats, counts: Ints, scores_by_rank: Floats, scores: Floats
) -> None:
    """Restore the input order of ``scores_by_rank``, average ties, and rescale to variance 1."""
    for row in range(len(values)):
        rank_scores, n, n_ties = scores_by_rank[row % len(scores_by_rank)], counts[row], 0
        for i in range(n - 1):
            n_ties += values[row, i + 1] == values[row, i]
        for i in range(n if n_ties else 0, len(rank_scores)):  # with ties, only the missing values
            scores[row, np.uint32(order[row, i])] = rank_scores[i]
        if n_ties == 0:
            continue
        start, sum_of_squares = 0, 0.0
        while start < n:
            stop, score_sum = start + 1, rank_scores[start]
            while stop < n and values[row, stop] == values[row, start]:
                score_sum += rank_scores[stop]
                stop += 1
            mean_score = score_sum / (stop - start)
            for i in range(start, stop):
                scores[row, np.uint32(order[row, i])] = mean_score
            sum_of_squares += mean_score * score_sum
            start = stop
        inverse_sd = np.sqrt(n / sum_of_squares) if n_ties < n - 1 else 0.0
        for i in range(len(rank_scores)):
            scores[row, i] *= inverse_sd


def compute_vector_normal_scores(values: Floats) -> Floats:
    """Compute the normal scores of a one-dimensional array."""
    scores: Floats = compute_normal_scores(sort_rows(np.array([values], dtype=np.float64)))[0][0]
    return scores
