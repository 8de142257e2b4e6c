"""Two public studies of white-matter tract profiles."""

from collections.abc import Sequence

import pandas as pd
import xarray as xr

from fda_lib.core.validation import format_labels
from fda_lib.datasets.bundled import BUNDLED_DIRECTORY
from fda_lib.datasets.study import Study

METRIC_UNITS = {"fa": "", "md": "µm²/ms", "rd": "µm²/ms", "ad": "µm²/ms"}


def _load_tract_study(name: str, metric: str | Sequence[str]) -> tuple[pd.DataFrame, xr.DataArray]:
    metrics = [metric.lower()] if isinstance(metric, str) else [key.lower() for key in metric]
    if unsupported_metrics := set(metrics) - set(METRIC_UNITS):
        raise ValueError(
            f"metric must be among {format_labels(METRIC_UNITS)}; "
            f"got {format_labels(unsupported_metrics)}."
        )
    path = BUNDLED_DIRECTORY / f"{name}_profiles.nc"
    profiles = xr.load_dataset(path, engine="scipy").astype(float)
    if isinstance(metric, str):
        Y = profiles[metrics[0]].rename(metric.upper()).assign_attrs(units=METRIC_UNITS[metrics[0]])
    else:
        Y = profiles[metrics].to_dataarray("metric").transpose("subject", ...)
    return pd.read_csv(BUNDLED_DIRECTORY / f"{name}_subjects.csv", index_col="subject"), Y


def load_lifespan_tracts(metric: str | Sequence[str] = "fa") -> Study:
    """Load tract profiles of 77 healthy people aged 6 to 50.

    Parameters
    ----------
    metric : {"fa", "md", "rd", "ad"} or sequence of them, default="fa"
        Fractional anisotropy, or mean, radial or axial diffusivity. A sequence adds a ``metric``
        dimension after ``subject``.

    Returns
    -------
    Study
        ``Y`` has dimensions ``(subject, tract, node)``: 20 tracts of 100 nodes, with a few missing
        values. ``X`` has ``age``, ``sex`` (one missing) and ``iq`` (14 missing).

    Examples
    --------
    >>> dict(fda.datasets.load_lifespan_tracts().Y.sizes)
    {'subject': 77, 'tract': 20, 'node': 100}
    """
    credit = "Yeatman, Wandell and Mezer (2014), doi:10.1038/ncomms5932, via AFQ-Insight (BSD-3)."
    return Study(*_load_tract_study("lifespan", metric), credit)


def load_als_tracts(metric: str | Sequence[str] = "fa") -> Study:
    """Load tract profiles of 24 people with amyotrophic lateral sclerosis and 24 controls.

    Parameters
    ----------
    metric : {"fa", "md", "rd", "ad"} or sequence of them, default="fa"
        Fractional anisotropy, or mean, radial or axial diffusivity. A sequence adds a ``metric``
        dimension after ``subject``.

    Returns
    -------
    Study
        ``Y`` has dimensions ``(subject, tract, node)``: 20 tracts of 100 nodes. ``X`` has ``group``
        (the reference ``CTRL``, or ``ALS``), ``age`` and ``sex``, and for patients ``alsfrs`` (a
        functional rating) and ``duration``.

    Examples
    --------
    >>> fda.datasets.load_als_tracts().X["group"].value_counts().to_dict()
    {'CTRL': 24, 'ALS': 24}
    """
    X, Y = _load_tract_study("als", metric)
    X["group"] = pd.Categorical(X["group"], ["CTRL", "ALS"])
    return Study(X, Y, "Sarica et al. (2017), doi:10.1002/hbm.23412, via AFQ-Insight (BSD-3).")
