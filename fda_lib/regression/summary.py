"""Tabular and HTML summaries of a fitted regression."""

from html import escape
from itertools import product

import numpy as np
import pandas as pd
import xarray as xr

from fda_lib.core.arrays import Floats
from fda_lib.inputs.layout import Layout

MAX_ROWS = 24


def build_summary(layout: Layout, coef: xr.DataArray, smoothing: xr.Dataset) -> pd.DataFrame:
    maps = coef.to_numpy().reshape(-1, layout.template.size)[:, layout.panels]
    maps = maps.reshape(-1, layout.panels.shape[1])
    weights = np.isfinite(maps) * layout.domain.weights
    weight_sums = np.where(weights.any(axis=1), weights.sum(axis=1), np.nan)
    flat_peak_indices = np.abs(np.nan_to_num(maps)).argmax(axis=1)
    peak_indices = (
        np.unravel_index(flat_peak_indices, layout.domain.shape) if layout.space_dims else ()
    )
    dims = ["term", *layout.panel_dims]
    comparisons = {
        name: np.repeat(coef[name].to_numpy(), len(layout.panels))
        for name in {"comparison"} & set(coef.coords)
    }
    summary_table = pd.DataFrame(
        {
            **comparisons,
            "mean": (np.nan_to_num(maps) * weights).sum(axis=1) / weight_sums,
            "peak": maps[np.arange(len(maps)), flat_peak_indices],
            **{
                f"peak {dim}": layout.template[dim].to_numpy()[index]
                for dim, index in zip(layout.space_dims, peak_indices, strict=True)
            },
            **{str(name): setting.to_numpy().ravel() for name, setting in smoothing.items()},
        },
        pd.MultiIndex.from_tuples(product(*(coef[d].to_numpy() for d in dims)), names=dims),
    )
    return (
        summary_table
        if layout.panel_dims
        else summary_table.set_axis(summary_table.index.get_level_values(0))
    )


def describe_fit(
    layout: Layout, n_subjects: int, counts: xr.DataArray, intercept: Floats
) -> list[str]:
    shape_description = " × ".join(f"{size} ({dim})" for dim, size in layout.template.sizes.items())
    notes = [f"Subjects: {n_subjects}. Locations: {shape_description or 1}."]
    if (min_count := int(counts.min())) < (max_count := int(counts.max())):
        notes.append(f"Curves observed at a location: {min_count} to {max_count}.")
    if n_unfitted := int(np.isnan(intercept).sum()):
        notes.append(f"Constant or empty locations, omitted: {n_unfitted}.")
    return notes


def format_html(title: str, notes: list[str], table: pd.DataFrame) -> str:
    if len(table) > MAX_ROWS:
        notes = [*notes, f"The first {MAX_ROWS} of the {len(table)} rows of summary():"]
    table_html = table.head(MAX_ROWS).to_html(
        float_format="{:.3g}".format, border=0, na_rep="", index_names=False
    )
    notes_html = escape(" ".join(notes))
    return f"<div><p><strong>{escape(title)}</strong><br>{notes_html}</p>{table_html}</div>"
