"""Marginal quantile functions, tabulated on a fixed grid of the latent scale.

A table has the dimensions (location, latent point), and is interpolated linearly.
"""

import numpy as np

from fda_lib.core.arrays import Floats, Ints, compiled, compiled_helper

# The latent grid, in standard deviations. It covers the normal scores of any sample of less than
# 6e8 subjects. The step is a heuristic compromise between interpolation error and model size.
LATENT_LIMIT, LATENT_STEP = 6.0, 0.2
LATENT_GRID = np.linspace(-LATENT_LIMIT, LATENT_LIMIT, round(2 * LATENT_LIMIT / LATENT_STEP) + 1)
# Locations per tile. Their tables occupy 31 kB and remain in the CPU cache during a loop over rows.
TILE_SIZE = 64
NORMAL_TOLERANCE = 16 * np.finfo(float).eps  # the relative rounding error of a linear table


def tabulate_quantiles(values: Floats, latent: Floats, counts: Ints) -> Floats:
    """Interpolate sorted ``values`` against their ``latent`` scores, and extrapolate linearly.

    Both are (location, rank), with ``counts`` observed entries in each row. ``latent`` may have one
    row for all locations. The table is NaN at a location where ``counts`` is less than 2.
    """
    quantile_table = np.full((len(values), len(LATENT_GRID)), np.nan)
    _fill_table(values, latent, counts, np.zeros(len(LATENT_GRID), np.int64), quantile_table)
    return quantile_table


@compiled
def _fill_table(
    values: Floats, latent: Floats, counts: Ints, search_starts: Ints, quantile_table: Floats
) -> None:
    """Each linear search starts from its result for the previous row, in ``search_starts``."""
    for row in range(len(values)):
        n = counts[row]
        if n < 2:
            continue
        y, z = values[row], latent[row % len(latent)]
        # Extrapolate with the secant over the outermost latent unit, to reduce its variance.
        last = n - 1
        lower_index, upper_index = 0, last
        while lower_index < last and z[lower_index] < z[0] + 1:
            lower_index += 1
        while upper_index > 0 and z[upper_index] >= z[last] - 1:
            upper_index -= 1
        lower_slope = (y[lower_index] - y[0]) / (z[lower_index] - z[0])
        upper_slope = (y[last] - y[upper_index]) / (z[last] - z[upper_index])
        for k in range(len(LATENT_GRID)):
            point = LATENT_GRID[k]
            if point <= z[0]:
                quantile_table[row, k] = y[0] + lower_slope * (point - z[0])
            elif point >= z[last]:
                quantile_table[row, k] = y[last] + upper_slope * (point - z[last])
            else:
                i = min(search_starts[k], n - 2)
                while z[i] >= point:
                    i -= 1
                while z[i + 1] < point:
                    i += 1
                search_starts[k] = i
                quantile_table[row, k] = y[i] + (y[i + 1] - y[i]) * (point - z[i]) / (
                    z[i + 1] - z[i]
                )


@compiled_helper
def _interpolate_quantile(table: Floats, location: int, latent: float) -> float:
    fractional_index = (latent + LATENT_LIMIT) * (1 / LATENT_STEP)
    # Branchless, so that calling loops are vectorised. NaN propagates.
    k = np.int32(min(fractional_index, len(LATENT_GRID) - 2.0) if fractional_index > 0 else 0.0)
    lower_quantile, upper_quantile = (
        table[location, np.uint32(k)],
        table[location, np.uint32(k + 1)],
    )
    value: float = lower_quantile + (upper_quantile - lower_quantile) * (fractional_index - k)
    return value


@compiled
def to_response(table: Floats, latent: Floats) -> Floats:
    """Transform a (row, location) array from the latent scale to the response scale."""
    values = np.empty(latent.shape)
    for start in range(0, len(table), TILE_SIZE):
        for i in range(len(latent)):
            for j in range(start, min(start + TILE_SIZE, len(table))):
                values[i, j] = _interpolate_quantile(table, j, latent[i, j])
    return values


def find_normal_parameters(table: Floats) -> tuple[Floats, Floats] | None:
    """Return the means and sds if every row is NaN or a normal quantile function, or else None."""
    means, sds = (table[:, -1] + table[:, 0]) / 2, (table[:, -1] - table[:, 0]) / (2 * LATENT_LIMIT)
    tolerances = NORMAL_TOLERANCE * (abs(means) + LATENT_LIMIT * sds)
    for points in (slice(1, 2), slice(None)):  # one point rejects most tables
        errors = table[:, points] - means[:, None] - sds[:, None] * LATENT_GRID[points]
        if (abs(errors) > tolerances[:, None]).any():
            return None
    return None if (sds <= tolerances).any() else (means, sds)


def to_latent(table: Floats, values: Floats) -> Floats:
    """Invert :func:`to_response`. A tied value maps to the mean of its latent interval."""
    if parameters := find_normal_parameters(table):
        return (values - parameters[0]) / parameters[1]
    latent, tied_means = np.empty(values.shape), np.empty(table.shape)
    is_run_start = np.ones(table.shape, bool)
    np.not_equal(table[:, 1:], table[:, :-1], out=is_run_start[:, 1:])
    if len(tied_locations := np.flatnonzero(~is_run_start.all(axis=1))):
        runs = np.cumsum(is_run_start[tied_locations]) - 1
        points = np.tile(LATENT_GRID, len(tied_locations))
        densities = np.tile(np.exp(-(LATENT_GRID**2) / 2), len(tied_locations))
        run_means = np.bincount(runs, densities * points) / np.bincount(runs, densities)
        tied_means[tied_locations] = run_means[runs].reshape(len(tied_locations), -1)
    _search_table(table, tied_means, values, np.zeros(TILE_SIZE, np.uint64), latent)
    return latent


@compiled
def _search_table(
    table: Floats, tied_means: Floats, values: Floats, lower_indices: Ints, latent: Floats
) -> None:
    last_index = len(LATENT_GRID) - 1
    for start in range(0, len(table), TILE_SIZE):
        tile = table[start : start + TILE_SIZE]
        for i in range(len(values)):
            row, span = values[i, start : start + TILE_SIZE], last_index
            # Interleaved branchless binary searches hide the latency of the comparisons.
            while span > 1:
                half_span = np.uint64(span >> 1)
                for j in range(len(row)):
                    lower_indices[j] += half_span * np.uint64(
                        tile[j, lower_indices[j] + half_span] < row[j]
                    )
                span -= span >> 1
            for j in range(len(row)):
                k, lower_indices[j] = np.int64(lower_indices[j]), 0
                offset, increment = row[j] - tile[j, k], tile[j, k + 1] - tile[j, k]
                fraction = offset / (increment if increment != 0 else abs(offset) + (offset == 0))
                latent[i, start + j] = (k + fraction) * LATENT_STEP - LATENT_LIMIT
                if k + 2 <= last_index and tile[j, k + 2] == row[j]:
                    latent[i, start + j] = tied_means[start + j, k + 1]


@compiled
def compute_slopes(table: Floats, latent: Floats) -> Floats:
    """Compute the derivative of :func:`to_response` at a (row, location) array."""
    slopes = np.empty(latent.shape)
    for i in range(len(latent)):
        for j in range(len(table)):
            fractional_index = (latent[i, j] + LATENT_LIMIT) / LATENT_STEP
            k = int(min(fractional_index, len(LATENT_GRID) - 2.0)) if fractional_index > 0 else 0
            slopes[i, j] = (table[j, k + 1] - table[j, k]) / LATENT_STEP + 0 * fractional_index
    return slopes


@compiled
def compute_expected_response(
    table: Floats, location: Floats, scale: Floats, errors: Floats, weights: Floats
) -> Floats:
    """Average the responses at ``location + scale * error``, by quadrature.

    ``location`` and ``scale`` are (row, location). ``errors`` is (node, location). The grid
    indices have a loop of their own, which is vectorised.
    """
    n_rows, n_segments = len(location), table.shape[1] - 1
    means, columns = np.empty(location.shape), np.empty((4, n_rows))
    offsets, scales, positions, sums = columns[0], columns[1], columns[2], columns[3]
    indices, slopes = np.empty(n_rows, np.int32), np.empty(n_segments)
    for j in range(len(table)):
        for segment in range(n_segments):
            slopes[segment] = table[j, segment + 1] - table[j, segment]
        for i in range(n_rows):
            offsets[i] = (location[i, j] + LATENT_LIMIT) / LATENT_STEP
            scales[i], sums[i] = scale[i, j] / LATENT_STEP, 0.0
        for k in range(len(errors)):
            error, weight = errors[k, j], weights[k]
            for i in range(n_rows):
                position = offsets[i] + scales[i] * error
                clipped = position if position > 0 else 0.0
                indices[i] = np.int32(clipped if clipped < n_segments - 1.0 else n_segments - 1.0)
                positions[i] = position - indices[i]
            for i in range(n_rows):
                index = np.uint32(indices[i])
                sums[i] += weight * (table[j, index] + slopes[index] * positions[i])
        for i in range(n_rows):
            means[i, j] = sums[i]
    return means
