"""Proper scoring rules for probability forecasts. Lower is better."""

from collections.abc import Callable
from functools import partial

import numpy as np
import xarray as xr

from fda_lib.core.arrays import Floats
from fda_lib.core.validation import check_open_unit_interval
from fda_lib.metrics.curves import align_labels


def align_forecasts(
    happened: xr.DataArray, probability: xr.DataArray
) -> tuple[xr.DataArray, xr.DataArray]:
    """Validate binary outcomes and their forecast probabilities, and align them by label."""
    if happened.dtype != bool:
        if not (is_valid := happened.isin([0, 1]) | happened.isnull()).all():
            value = happened.to_numpy()[~is_valid.to_numpy()][0]
            raise ValueError(f"happened must contain only True, False or NaN; got {value}.")
        happened = happened.astype(float, copy=False)
    if ((probability < 0) | (probability > 1)).any():
        raise ValueError(
            "probability must contain values from 0 to 1; got values from "
            f"{float(probability.min()):g} to {float(probability.max()):g}."
        )
    return happened, align_labels(happened, probability)


def brier_score(happened: xr.DataArray, probability: xr.DataArray) -> xr.DataArray:
    """Compute the Brier score, the squared error of each probability forecast.

    Parameters
    ----------
    happened : xarray.DataArray
        Binary outcomes with any dimensions, such as the result of calling an event on responses.
    probability : xarray.DataArray
        Forecast probabilities, with the same labels as ``happened``.

    Returns
    -------
    xarray.DataArray
        The scores, with the broadcast dimensions of the inputs. NaN outcomes give NaN.

    References
    ----------
    Brier (1950). Verification of forecasts expressed in terms of probability. Monthly Weather
    Review 78, 1–3.

    Examples
    --------
    >>> float(fda.metrics.brier_score(xr.DataArray([True]), xr.DataArray([0.5])).mean())
    0.25
    """
    return _score_forecasts(_compute_squared_errors, happened, probability).rename("brier_score")


def cross_entropy(
    happened: xr.DataArray, probability: xr.DataArray, clip: float = 1e-3
) -> xr.DataArray:
    """Compute the negative log probability that each forecast assigned to the outcome.

    Parameters
    ----------
    happened : xarray.DataArray
        Binary outcomes with any dimensions, such as the result of calling an event on responses.
    probability : xarray.DataArray
        Forecast probabilities, with the same labels as ``happened``.
    clip : float, default=1e-3
        Probabilities are clipped to ``[clip, 1 - clip]``, so that the loss is finite.

    Returns
    -------
    xarray.DataArray
        The losses in nats, with the broadcast dimensions of the inputs. NaN outcomes give NaN.

    Examples
    --------
    >>> float(fda.metrics.cross_entropy(xr.DataArray([True]), xr.DataArray([0.5])).mean().round(3))
    0.693
    """
    check_open_unit_interval("clip", clip)
    losses = _score_forecasts(partial(_compute_log_losses, clip), happened, probability)
    return losses.rename("cross_entropy")


def _score_forecasts(
    function: Callable[[Floats, Floats], Floats], happened: xr.DataArray, probability: xr.DataArray
) -> xr.DataArray:
    arrays = align_forecasts(happened, probability)
    scores: xr.DataArray = xr.apply_ufunc(
        function, *arrays, dask="parallelized", output_dtypes=[float], keep_attrs="drop_conflicts"
    )
    return scores


def _compute_squared_errors(happened: Floats, probability: Floats) -> Floats:
    errors = np.asarray(np.subtract(probability, happened, dtype=np.float64))
    return np.square(errors, out=errors)


def _compute_log_losses(clip: float, happened: Floats, probability: Floats) -> Floats:
    complements = np.logical_not(happened) if happened.dtype == bool else 1 - happened
    losses = np.asarray(np.subtract(probability, complements, dtype=np.float64))
    np.clip(np.abs(losses, out=losses), clip, 1 - clip, out=losses)
    return np.negative(np.log(losses, out=losses), out=losses)
