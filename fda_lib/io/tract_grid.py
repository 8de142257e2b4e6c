"""Validating a long table of tract profiles, and pivoting it to an array."""

import numpy as np
import pandas as pd
import xarray as xr

from fda_lib.core.arrays import Ints
from fda_lib.core.validation import format_labels
from fda_lib.io.columns import normalize_name, warn_if_misspelled
from fda_lib.io.file_patterns import describe_conflict
from fda_lib.io.files import check_memory
from fda_lib.io.scans import label_rows, resolve_scans

KEYS = ["subject", "session", "tract", "node"]


def _factorize_labels(labels: pd.Series) -> tuple[Ints, pd.Index]:
    """Integer codes in order of appearance, and the distinct labels."""
    if labels.dtype == "category" and not labels.hasnans:  # read_table keeps that order
        codes = labels.cat.codes.to_numpy()
        if (
            len(labels.cat.categories) == 1
            or np.bincount(codes, minlength=len(labels.cat.categories)).all()
        ):
            return codes, labels.cat.categories
    codes, unique_labels = pd.factorize(labels.astype(object).fillna(""))
    return codes, unique_labels


def pivot_profiles(long_table: pd.DataFrame) -> xr.DataArray:
    """The (subject or scan, tract, node) array. An outer index level holds each row's file."""
    (id_codes, ids), (session_codes, sessions), (tract_codes, tracts) = (
        _factorize_labels(long_table[key]) for key in KEYS[:3]
    )
    rows, pairs = id_codes, np.arange(len(ids))
    if len(sessions) > 1:
        rows, pairs = pd.factorize(id_codes * np.int64(len(sessions)) + session_codes)
    node_codes, nodes = pd.factorize(long_table["node"].to_numpy(), sort=True, size_hint=1024)
    if len(set(map(normalize_name, tracts))) < len(tracts):
        raise ValueError(
            f"Spell each tract in one way, unlike {format_labels(sorted(tracts), 60)}."
        )
    warn_if_misspelled("subject", ids)
    shape = len(pairs), len(tracts), len(nodes)
    check_memory(16.0 * np.prod(shape, dtype=float))
    flat_indices = (rows * np.int64(shape[1]) + tract_codes) * shape[2] + node_codes
    counts = np.bincount(flat_indices, minlength=np.prod(shape))
    if counts.max() > 1:
        duplicates = long_table[flat_indices == counts.argmax()]
        subject, _, tract, node = duplicates[KEYS].iloc[0]
        message = f"{subject!r} has {len(duplicates)} values for {tract!r}, node {node}"
        if long_table.index.nlevels > 1:
            raise ValueError(f"{message} in {describe_conflict(duplicates.index.unique(0))}")
        raise ValueError(f"{message}.")
    lengths = counts.reshape(shape)[:, tract_codes[-1]].sum(axis=1)
    short_rows = np.flatnonzero((lengths > 0) & (lengths < lengths.max())).tolist()
    if short_rows == [rows[-1]] and node_codes[-1] + 1 == lengths[rows[-1]]:
        raise ValueError(
            f"it seems truncated: its last profile, of {ids[id_codes[-1]]!r}, has "
            f"{lengths[rows[-1]]} of {lengths.max()} nodes. If that is right, add rows with empty "
            "values."
        )
    values = np.full(len(counts), np.nan)
    values[flat_indices] = long_table["value"]
    dim, coords = label_rows(
        *resolve_scans(
            ids[pairs // len(sessions)].tolist(), sessions[pairs % len(sessions)].tolist()
        )
    )
    nodes = nodes.astype(int) if (nodes % 1 == 0).all() else nodes
    coords |= {"tract": np.array(tracts, dtype=str), "node": nodes}
    return xr.DataArray(values.reshape(shape), coords, (dim, "tract", "node"))
