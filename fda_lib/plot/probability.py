"""Calibration plots of probability forecasts."""

from typing import Any

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from scipy import stats

from fda_lib.core.arrays import Floats
from fda_lib.core.parallel import split_blocks
from fda_lib.core.validation import check_positive_integer
from fda_lib.metrics.probability import align_forecasts
from fda_lib.plot.axes import get_or_create_axes


def reliability(
    happened: xr.DataArray,
    probability: xr.DataArray,
    bins: int = 10,
    ax: Axes | None = None,
    **style: Any,
) -> Axes:
    """Plot a reliability diagram: observed frequency against forecast probability.

    The error bars are exact 95% binomial intervals, which assume independent outcomes.

    Parameters
    ----------
    happened : xarray.DataArray
        Binary outcomes, with any dimensions. NaN is ignored.
    probability : xarray.DataArray
        Forecast probabilities, with the same labels as ``happened``.
    bins : int, default=10
        The number of equal-width probability bins.
    ax : matplotlib.axes.Axes, optional
        The axes to draw on. By default a new figure is created.
    **style : dict
        Keyword arguments for ``Axes.errorbar``.

    Returns
    -------
    matplotlib.axes.Axes
        The axes of the plot.

    Examples
    --------
    >>> fda.plot.reliability(xr.DataArray([True, False]), xr.DataArray([0.9, 0.2])).get_xlabel()
    'forecast probability'
    """
    check_positive_integer("bins", bins)
    arrays = xr.broadcast(*align_forecasts(happened, probability))
    outcomes, forecasts = (array.to_numpy().ravel() for array in arrays)
    sums = _sum_bins(outcomes, forecasts, bins)
    counts, event_counts, forecast_sums = sums[:, sums[0] > 0]
    forecast, frequency = forecast_sums / counts, event_counts / counts
    intervals = [
        stats.binomtest(int(k), int(n)).proportion_ci()
        for k, n in zip(event_counts, counts, strict=True)
    ]
    ax = get_or_create_axes(ax)
    if not ax.lines:
        ax.plot([0, 1], [0, 1], color="0.6", linewidth=0.8)
    style = {"marker": "o", "markersize": 4, "elinewidth": 0.8, **style}
    ax.errorbar(forecast, frequency, np.abs(np.transpose(intervals) - frequency), **style)
    ax.set(xlabel="forecast probability", ylabel="observed frequency", aspect="equal")
    return ax


def _sum_bins(outcomes: Floats, forecasts: Floats, n_bins: int) -> Floats:
    """Return each bin's number of forecasts, sum of outcomes and sum of forecasts."""
    sums = np.zeros((3, n_bins))
    for block in split_blocks(len(outcomes), 1):
        pairs = np.array([outcomes[block], forecasts[block]], dtype=np.float64)
        pairs = pairs.compress(~np.isnan(pairs).any(axis=0), axis=1)
        indices = np.minimum((pairs[1] * n_bins).astype(np.intp), n_bins - 1)
        sums += [np.bincount(indices, weights, n_bins) for weights in (None, *pairs)]
    return sums
