"""Errors of curves, and the coverage and width of bands."""

import operator
from collections.abc import Callable, Hashable

import numpy as np
import pandas as pd
import xarray as xr
from scipy import stats

from fda_lib.core.validation import format_labels
from fda_lib.domains import Geometry
from fda_lib.inputs.alignment import align_covariates
from fda_lib.inputs.layout import Layout
from fda_lib.inputs.rows import normalize_labels, to_index
from fda_lib.inputs.values import check_numeric
from fda_lib.metrics.batches import map_batches


def align_labels(reference: xr.DataArray, other: xr.DataArray) -> xr.DataArray:
    """Reindex ``other`` like ``reference``. Raise if an inner join would drop labels."""
    check_numeric(reference)
    if "subject" in reference.dims and "scan" in other.dims:
        raise ValueError(
            "Y has a 'subject' dimension, but the predictions are labelled by scan. "
            "Call X, Y = fda.align(X, Y) before predicting."
        )
    for name in {"subject", "scan"} & set(other.dims) & set(reference.coords):
        if name not in reference.dims or not other.get_index(name).equals(reference.indexes[name]):
            other = _match_row_labels(reference, other, name)
    common_dims = set(reference.dims) & set(other.dims)
    if all(reference.get_index(dim).equals(other.get_index(dim)) for dim in common_dims):
        return other
    for dim in common_dims:
        unmatched_labels = reference.get_index(dim).symmetric_difference(other.get_index(dim))
        if len(unmatched_labels):
            raise ValueError(
                f"Both arrays must have the same {dim!r} labels; got "
                f"{format_labels(unmatched_labels)} in only one. "
                "Call fda.align before predicting, or select with .sel."
            )
    return other.reindex_like(reference)


def _match_row_labels(reference: xr.DataArray, other: xr.DataArray, dim: str) -> xr.DataArray:
    """Relabel ``other`` like ``reference``, and repeat subjects for each scan."""
    labels = np.atleast_1d(reference[dim])
    reference_labels = dict(zip(normalize_labels(pd.Index(labels)), labels, strict=True))
    label_pairs = zip(normalize_labels(other[dim]), other.get_index(dim), strict=True)
    other = other.assign_coords(
        {dim: pd.Index([reference_labels.get(*pair) for pair in label_pairs])}
    )
    return (
        other
        if dim in reference.dims or not reference[dim].ndim
        else other.sel({dim: reference[dim]})
    )


def get_location_dims(array: xr.DataArray) -> list[Hashable]:
    """Return the dimensions that do not index subjects, scans, terms or the times of a series."""
    row_dims = {"subject", "scan", "term"} & set(array.dims) or {"time"}
    return [dim for dim in array.dims if dim not in row_dims]


def average_over_domain(
    function: Callable[..., xr.DataArray], domain: Geometry | None, *arrays: xr.DataArray
) -> xr.DataArray:
    """Average ``function(*arrays)`` over its observed locations, by length, area or volume."""
    arrays = xr.align(*arrays, join="exact", copy=False)
    if any(not set(array.dims) <= set(arrays[0].dims) for array in arrays):
        return average_over_domain(lambda array: array, domain, function(*arrays))
    if "observation" in arrays[0].dims:
        return function(*arrays).groupby("subject").mean()
    dims = get_location_dims(arrays[0])
    layout = Layout.from_dims(arrays[0], dims, domain)
    weights = xr.Variable(layout.template.dims, layout.weights.reshape(layout.template.shape))

    def average_batch(*batches: xr.DataArray) -> xr.DataArray:
        array = function(*batches)
        is_observed = array.variable.notnull()
        total_weight = xr.dot(is_observed, weights, dim=dims)
        total = xr.dot(array.fillna(0).variable, weights, dim=dims)
        mean = total / total_weight.where(total_weight > 0)
        coords = {name: c for name, c in array.coords.items() if set(c.dims) <= set(mean.dims)}
        return xr.DataArray(mean, coords)

    return map_batches(average_batch, [dim for dim in arrays[0].dims if dim not in dims], *arrays)


def prediction_error(
    Y: xr.DataArray, predicted: xr.DataArray, domain: Geometry | None = None
) -> xr.DataArray:
    """Compute the mean squared error of each curve, over its observed locations.

    Locations are weighted by length, area or volume.

    Parameters
    ----------
    Y : xarray.DataArray
        Observed responses, with dimensions ``(subject, *locations)``.
    predicted : xarray.DataArray
        Predictions, with the same labels as ``Y``.
    domain : Mesh or MaskedVolume, optional
        The geometry of a ``vertex`` or ``voxel`` dimension.

    Returns
    -------
    xarray.DataArray
        The error in squared units of ``Y``, with dimension ``subject``, or ``scan`` or ``time`` if
        ``Y`` has that instead.

    Examples
    --------
    >>> Y = fda.simulate.dti_cohort(random_state=0).Y
    >>> float(fda.metrics.prediction_error(Y, Y + 0.1).mean().round(6))
    0.01
    """
    errors = average_over_domain(lambda y, x: (y - x) ** 2, domain, Y, align_labels(Y, predicted))
    return errors.rename("prediction_error")


def rmise(
    estimate: xr.DataArray, truth: xr.DataArray, domain: Geometry | None = None
) -> xr.DataArray:
    """Compute the root mean integrated squared error of each term.

    Parameters
    ----------
    estimate : xarray.DataArray
        Estimated coefficients, with dimensions ``(term, *locations)``.
    truth : xarray.DataArray
        True coefficients, with the same labels as ``estimate``.
    domain : Mesh or MaskedVolume, optional
        The geometry of a ``vertex`` or ``voxel`` dimension.

    Returns
    -------
    xarray.DataArray
        The error, with dimension ``term``. The measure of the domain is normalised to 1.

    Examples
    --------
    >>> truth = fda.simulate.dti_cohort(random_state=0).truth["coef"]
    >>> fda.metrics.rmise(truth + 0.1, truth).values.round(6)
    array([0.1, 0.1, 0.1])
    """
    return (prediction_error(estimate, truth, domain) ** 0.5).rename("rmise")


def covered(Y: xr.DataArray, band: xr.Dataset) -> xr.DataArray:
    """Test whether the band contains every observed value of each subject.

    Parameters
    ----------
    Y : xarray.DataArray
        Observed responses, with dimensions ``(subject, *locations)``. NaN is ignored.
    band : xarray.Dataset
        The ``lower`` and ``upper`` limits, with the same labels as ``Y``.

    Returns
    -------
    xarray.DataArray
        Booleans, with dimension ``subject``, or ``time`` for a series. With repeat visits, a
        subject is covered only if every scan is.

    Examples
    --------
    >>> Y = fda.simulate.dti_cohort(random_state=0).Y
    >>> band = xr.Dataset({"lower": Y - 0.1, "upper": Y + 0.1})
    >>> bool(fda.metrics.covered(Y, band).all())
    True
    """
    is_outside = (align_labels(Y, band["lower"]) > Y) | (align_labels(Y, band["upper"]) < Y)
    is_covered = ~is_outside.any([dim for dim in get_location_dims(Y) if dim != "observation"])
    if {"scan", "observation"} & set(Y.dims):
        is_covered = is_covered.groupby("subject").all()
    return is_covered.rename("covered")


def coverage(Y: xr.DataArray, band: xr.Dataset, by: pd.Series | None = None) -> pd.DataFrame:
    """Compute the fraction of subjects that the band covers, with its exact 95% interval.

    Parameters
    ----------
    Y : xarray.DataArray
        Observed responses, with dimensions ``(subject, *locations)``. NaN is ignored.
    band : xarray.Dataset
        The ``lower`` and ``upper`` limits, with the same labels as ``Y``.
    by : pandas.Series, optional
        A grouping covariate, indexed like ``X``. Bin a numeric one with ``pd.cut``.

    Returns
    -------
    pandas.DataFrame
        One row for each level of ``by``, or the single row ``all``. The columns are the number of
        ``subjects``, the ``coverage``, and the ``lower`` and ``upper`` limits of its interval.

    References
    ----------
    Clopper and Pearson (1934). The use of confidence or fiducial limits illustrated in the case
    of the binomial. Biometrika 26, 404–413.

    Examples
    --------
    >>> study = fda.datasets.load_als_tracts()
    >>> band = xr.Dataset({"lower": study.Y - 0.1, "upper": study.Y + 0.1})
    >>> fda.metrics.coverage(study.Y, band, by=study.X["group"]).round(2)
           subjects  coverage  lower  upper
    group
    CTRL         24       1.0   0.86    1.0
    ALS          24       1.0   0.86    1.0
    """
    if by is None:
        row_dim = "subject" if "subject" in Y.coords else "time"
        by = pd.Series("all", to_index(Y[row_dim]).unique().rename(row_dim))
    aligned_data = align_covariates(by.to_frame("by"), Y)
    subject_table = (
        aligned_data.X.assign(subject=aligned_data.subject_labels[aligned_data.subject_codes])
        .reset_index(drop=True)
        .drop_duplicates()
    )
    subject_table["covered"] = covered(Y, band).to_series()[subject_table["subject"]].to_numpy()
    groups = subject_table.groupby("by", observed=True, dropna=False)["covered"]
    n_subjects, n_covered = groups.size(), groups.sum()
    intervals = [
        stats.binomtest(k, n).proportion_ci() for k, n in zip(n_covered, n_subjects, strict=True)
    ]
    coverage_table = pd.DataFrame({"subjects": n_subjects, "coverage": n_covered / n_subjects})
    coverage_table[["lower", "upper"]] = intervals
    return coverage_table.rename_axis(by.name)


def band_width(band: xr.Dataset, domain: Geometry | None = None) -> xr.DataArray:
    """Compute the width of each band, averaged over the domain.

    Parameters
    ----------
    band : xarray.Dataset
        The ``lower`` and ``upper`` limits, with dimensions ``(subject, *locations)``.
    domain : Mesh or MaskedVolume, optional
        The geometry of a ``vertex`` or ``voxel`` dimension.

    Returns
    -------
    xarray.DataArray
        The mean width in the units of the response, with the non-location dimensions of ``band``.

    Examples
    --------
    >>> Y = fda.simulate.dti_cohort(random_state=0).Y
    >>> band = xr.Dataset({"lower": Y - 0.1, "upper": Y + 0.1})
    >>> float(fda.metrics.band_width(band).mean().round(6))
    0.2
    """
    return average_over_domain(operator.sub, domain, band["upper"], band["lower"]).rename(
        "band_width"
    )
