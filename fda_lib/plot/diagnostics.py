"""Diagnostic plots of fitted models."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
import xarray as xr
from matplotlib import pyplot as plt
from matplotlib.axes import Axes
from matplotlib.ticker import LogLocator, NullLocator
from scipy.special import ndtr, ndtri

from fda_lib.inputs.alignment import align_covariates
from fda_lib.inputs.covariates import is_numeric
from fda_lib.inputs.rows import get_row_dim
from fda_lib.inputs.values import to_float_matrix
from fda_lib.plot.axes import escape_mathtext, get_or_create_axes

QUANTILE_LEVELS = (0.05, 0.5, 0.95)
# Heuristics: N_BINS is the number of quantile bins of a numeric covariate, and MAX_LEGEND_ENTRIES
# is the maximum number of selected covariates for which a legend is drawn.
N_BINS, MAX_LEGEND_ENTRIES = 8, 8


def residuals(z: xr.DataArray, against: pd.Series | None = None, ax: Axes | None = None) -> Axes:
    """Plot residuals against normal quantiles, or their centiles against a covariate.

    Parameters
    ----------
    z : xarray.DataArray
        A model's ``residuals``, with dimensions ``(subject, *locations)``.
    against : pandas.Series, optional
        A covariate, indexed like ``X``. If given, the 5th, 50th and 95th centiles are plotted for
        each of its levels or quantile bins. They are constant if the model is correct.
    ax : matplotlib.axes.Axes, optional
        The axes to draw on. By default a new figure is created.

    Returns
    -------
    matplotlib.axes.Axes
        The axes of the plot.

    Examples
    --------
    >>> study = fda.simulate.dti_cohort(random_state=0)
    >>> z = fda.CopulaRegression().fit(study.X, study.Y).residuals(study.X, study.Y)
    >>> fda.plot.residuals(z, study.X["age"]).get_xlabel()
    'age'
    """
    ax = get_or_create_axes(ax)
    ax.set_ylabel("residual (sd)")
    if against is None:
        normal_quantiles = np.linspace(-3.2, 3.2, 33)
        ax.axline((0, 0), slope=1, color="0.6", linewidth=0.8)
        ax.plot(normal_quantiles, np.nanquantile(z, ndtr(normal_quantiles)), ".")
        ax.set_xlabel("normal quantile")
        return ax
    aligned_inputs = align_covariates(against.to_frame(), z)
    x = aligned_inputs.X.iloc[:, 0].reset_index(drop=True)
    values = to_float_matrix(z.transpose(get_row_dim(z), ...))
    groups = x.groupby(pd.qcut(x, N_BINS, duplicates="drop") if is_numeric(x) else x, observed=True)
    x_positions = [
        group.median() if is_numeric(x) else escape_mathtext(name) for name, group in groups
    ]
    centiles = [np.nanquantile(values[group.index], QUANTILE_LEVELS) for _, group in groups]
    for level in QUANTILE_LEVELS:
        ax.axhline(ndtri(level), color="0.6", linewidth=0.8)
    ax.plot(x_positions, centiles, "o-" if is_numeric(x) else "o", color="C0", markersize=4)
    ax.set_xlabel(escape_mathtext(against.name))
    return ax


def lasso_path(path: xr.Dataset, ax: Sequence[Axes] | None = None) -> list[Axes]:
    """Plot the coefficient norms and the held-out error along a regularisation path.

    Parameters
    ----------
    path : xarray.Dataset
        The ``path_`` of a :class:`~fda_lib.SparseCopulaRegression`, with dimensions
        ``(penalty, covariate)``.
    ax : sequence of matplotlib.axes.Axes, optional
        The two axes to draw on. By default a new figure is created.

    Returns
    -------
    list of matplotlib.axes.Axes
        The axes of the norms and of the error.

    Examples
    --------
    >>> study = fda.simulate.dti_cohort(random_state=0)
    >>> len(fda.plot.lasso_path(fda.SparseCopulaRegression().fit(study.X, study.Y).path_))
    2
    """
    norm_axes, error_axes = plt.subplots(1, 2, layout="constrained")[1] if ax is None else ax
    norms, selected_penalty = path["norm"], path.attrs["chosen"]
    is_selected = norms.sel(penalty=selected_penalty).to_numpy() > 0
    norm_axes.plot(path["penalty"], norms[:, ~is_selected], color="0.75", linewidth=0.6)
    for name in norms["covariate"].to_numpy()[is_selected]:
        norm_axes.plot(path["penalty"], norms.sel(covariate=name), label=escape_mathtext(name))
    if 0 < is_selected.sum() <= MAX_LEGEND_ENTRIES:
        norm_axes.legend(loc="lower left", bbox_to_anchor=(0, 0.1))
    error_axes.plot(path["penalty"], path["error"], ".-")
    for axes, name in (
        (norm_axes, "coefficient's norm (latent sd)"),
        (error_axes, "held-out error"),
    ):
        axes.axvline(selected_penalty, color="0.3", linestyle=":")
        axes.set(xscale="log", xlabel="penalty", ylabel=name)
        axes.xaxis.set_major_formatter("{x:g}")
        axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        axes.xaxis.set_minor_locator(NullLocator())
    return [norm_axes, error_axes]
