"""Goodness of fit and calibration of a normative model on held-out subjects."""

from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from scipy.special import ndtri

from fda_lib.core.progress import report_progress
from fda_lib.inputs.alignment import align_covariates
from fda_lib.inputs.covariates import select_columns
from fda_lib.inputs.layout import replace_attrs
from fda_lib.inputs.observations import is_irregular
from fda_lib.inputs.rows import Covariates, get_row_dim
from fda_lib.metrics.batches import map_batches

CENTILES = (0.05, 0.25, 0.5, 0.75, 0.95)


@report_progress
def evaluate_normative_model(
    model: Any, X: Covariates, Y: xr.DataArray, by: str | pd.Series | None = None
) -> xr.Dataset:
    """Evaluate a fitted model's fit and calibration at each location, on held-out subjects.

    Parameters
    ----------
    model : CopulaRegression, LinearRegression or FunctionOnFunction
        A fitted model.
    X : pandas.DataFrame
        Covariates of subjects that the model was not fitted on.
    Y : xarray.DataArray
        Their responses. NaN is ignored, and each scan counts once.
    by : str or pandas.Series, optional
        A column of ``X``, or a Series indexed like it, whose groups are evaluated separately.
        Bin a numeric one with ``pd.cut``.

    Returns
    -------
    xarray.Dataset
        With the locations of ``Y``, after a dimension for the groups of ``by``:

        - ``count``: the number of values.
        - ``explained_variance``: of the conditional mean.
        - ``msll``: the mean standardised log loss. It is the mean negative log density, minus that
          of a normal distribution with the mean and variance of all of ``Y`` at the location.
          Lower is better, and 0 means no improvement over that baseline.
        - ``z_mean``, ``z_sd``, ``z_skewness``, ``z_kurtosis`` (excess): ideally 0, 1, 0 and 0.
        - ``fraction_outside``: of the z-scores beyond ±1.96, ideally 0.05.
        - ``centile_error``: the mean absolute difference between 5, 25, 50, 75 and 95% and the
          fraction of the values below each of those centiles.

    References
    ----------
    Rasmussen and Williams (2006). Gaussian Processes for Machine Learning, section 2.5.

    Examples
    --------
    >>> study = fda.simulate.dti_cohort(random_state=0)
    >>> model = fda.CopulaRegression().fit(study.X[:150], study.Y[:150])
    >>> metrics = fda.metrics.evaluate_normative_model(model, study.X[150:], study.Y[150:])
    >>> metrics["msll"].dims, round(float(metrics["z_sd"].mean()), 1)
    (('node',), 1.0)
    """
    z_scores, row_dim = model.residuals(X, Y), get_row_dim(Y)
    aligned_covariates = align_covariates(X, Y).X
    predicted_mean = (
        model.predict_mean(X, at=Y) if is_irregular(Y) else model.predict_mean(aligned_covariates)
    )
    values = z_scores.copy(
        deep=False,
        data=Y.reindex_like(z_scores.drop_vars(row_dim, errors="ignore"), copy=False)
        .transpose(*z_scores.dims)
        .data,
    )
    groups = None
    if isinstance(by, str):
        groups = select_columns(aligned_covariates, [by])[by].rename(by)
    elif by is not None:
        groups = align_covariates(by.to_frame("by"), Y).X["by"].rename(by.name or "group")
    return map_batches(
        partial(_evaluate_locations, row_dim, groups),
        [dim for dim in z_scores.dims if dim != row_dim],
        z_scores,
        values,
        z_scores.copy(deep=False, data=predicted_mean.data),
        model.score_samples(X, Y),
    )


def _evaluate_locations(
    row_dim: str,
    groups: pd.Series | None,
    z_scores: xr.DataArray,
    values: xr.DataArray,
    predicted_mean: xr.DataArray,
    log_density: xr.DataArray,
) -> xr.Dataset:
    values = values.where(z_scores.notnull())
    variance = values.var(row_dim)
    baseline_log_density = (
        -((values - values.mean(row_dim)) ** 2 / variance + np.log(2 * np.pi * variance)) / 2
    )
    rows = xr.Dataset(
        {
            "z": z_scores,
            "values": values,
            "errors": values - predicted_mean,
            "loss": baseline_log_density - log_density,
        }
    )
    if groups is None:
        return _summarize_rows(rows, row_dim)
    group_codes, group_labels = pd.factorize(groups, sort=True, use_na_sentinel=False)
    summaries = [
        _summarize_rows(rows.isel({row_dim: group_codes == k}), row_dim)
        for k in range(len(group_labels))
    ]
    return xr.concat(summaries, pd.Index(np.asarray(group_labels), name=groups.name))


def _summarize_rows(rows: xr.Dataset, dim: str) -> xr.Dataset:
    z_scores, value_count = rows["z"], rows["z"].count(dim)
    z_mean, z_sd = z_scores.mean(dim), z_scores.std(dim)
    standardized_scores = (z_scores - z_mean) / z_sd
    squares = standardized_scores**2  # NumPy's higher powers are much slower than products
    centile_errors = [
        abs((z_scores < ndtri(centile)).sum(dim) / value_count - centile) for centile in CENTILES
    ]
    summaries = {
        "count": value_count,
        "explained_variance": 1 - rows["errors"].var(dim) / rows["values"].var(dim),
        "msll": rows["loss"].mean(dim),
        "z_mean": z_mean,
        "z_sd": z_sd,
        "z_skewness": (squares * standardized_scores).mean(dim),
        "z_kurtosis": (squares**2).mean(dim) - 3,
        "fraction_outside": (abs(z_scores) > ndtri(0.975)).sum(dim) / value_count,
        "centile_error": sum(centile_errors) / len(CENTILES),
    }
    return xr.Dataset({name: replace_attrs(summary, {}) for name, summary in summaries.items()})
