"""Converting each tool's layout of tract profiles to one long table."""

import re
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from fda_lib.core.validation import format_labels, warn
from fda_lib.io.columns import (
    NODE_NAMES,
    TRACT_NAMES,
    UNNAMED,
    find_column,
    find_session_column,
    find_subject_column,
    get_float_matrix,
    get_labels,
    get_numbers,
    is_row_number,
    normalize_name,
)
from fda_lib.io.file_patterns import SubjectFile, get_subject
from fda_lib.io.metric_names import find_metric, get_metric, list_known_metrics, remove_metric

UNNAMED_TRACT = "tract"
LOCATION_COLUMN = r"^(?P<tract>.*?)(?P<separator>[_ .]?)(?P<node>(?:^-)?\d+(?:[.,]\d+)?)$"
# Heuristics that distinguish a short tract from scores such as CDR_1 and CDR_2. It has this many
# nodes, or starts at the longest tract's first node and exceeds this fraction of its length.
MIN_TRACT_NODES, MIN_TRACT_FRACTION = 10, 0.25


def parse_tracula_name(path: Path) -> re.Match[str] | None:
    return re.fullmatch(
        r"(?P<tract>.+?)(\.avg\d+[^.]*)?\.(?P<metric>[A-Za-z_]+)\.(?i:txt)", path.name
    )


def to_long_table(
    table: pd.DataFrame, file: SubjectFile, metric: str, subject: str | None
) -> tuple[pd.DataFrame, bool]:
    """A table of subject, session, tract, node and value, and whether it named the ``metric``."""
    node_column, id_column = find_column(table, NODE_NAMES), find_subject_column(table, subject)
    if not node_column and not id_column:
        return _melt_profile_columns(table, file), False
    if metric_column := find_column(table, ["metric", "measure"]):
        metrics = table[metric_column]
        table = table[metrics == get_metric(metrics.dropna().unique(), metric)].drop(
            columns=metric_column
        )
    session_column = find_session_column(table, id_column)
    tract_column = find_column(table, TRACT_NAMES)
    keys: dict[str, Any] = {
        "subject": get_labels(table, id_column) if id_column else get_subject(file),
        "session": table[session_column] if session_column else file.session,
        "tract": get_labels(table, tract_column) if tract_column else UNNAMED_TRACT,
    }
    if not node_column:
        key_columns = list(filter(None, (id_column, session_column, tract_column)))
        long_table, is_named = _melt_location_columns(table.drop(columns=key_columns), keys, metric)
        return long_table, is_named or bool(metric_column)
    get_labels(table, node_column)
    value_column = find_metric(table.columns, metric)
    is_named = bool(value_column or metric_column)
    value_column = (
        value_column or find_column(table, ["value"]) or get_metric(table.columns, metric)
    )
    zero_codes = np.zeros(len(table), np.int8)
    keys = {
        name: pd.Categorical.from_codes(zero_codes, [key]) if isinstance(key, str) else key
        for name, key in keys.items()
    }
    numeric_columns = {
        "node": get_numbers(table, node_column),
        "value": get_numbers(table, value_column),
    }
    return pd.DataFrame(keys | numeric_columns, copy=False), is_named


def _melt_profile_columns(table: pd.DataFrame, file: SubjectFile) -> pd.DataFrame:
    """Melt a table with a column for each subject (TRACULA) or for each bundle (TractSeg)."""
    tracula = parse_tracula_name(file.path)
    if len(table.select_dtypes("number").columns) < table.shape[1] / 2 or not (
        tracula or file.subject
    ):
        raise ValueError(
            f"expected columns such as subjectID and nodeID, but it has "
            f"{format_labels(table.columns)}. Name the ID column with subject= or, for a file of "
            "one subject, put {subject} in the pattern."
        )
    table = _drop_columns(table, list(filter(UNNAMED.fullmatch, table.columns)))
    values = get_float_matrix(table)
    is_index = (np.diff(values, axis=0) == 1).all(axis=0) & (len(table) > 2)
    table, values = _drop_columns(table, table.columns[is_index].tolist()), values[:, ~is_index]
    names = table.columns.repeat(len(table))
    if tracula:
        keys = {"subject": names, "session": "", "tract": tracula["tract"]}
    else:
        keys = {"subject": file.subject, "session": file.session, "tract": names}
    nodes = np.tile(np.arange(len(table)), table.shape[1])
    return pd.DataFrame({**keys, "node": nodes, "value": values.T.ravel()})


def _melt_location_columns(
    table: pd.DataFrame, keys: dict[str, Any], metric: str
) -> tuple[pd.DataFrame, bool]:
    """Melt a table with a column for each location, such as ``12``, ``node12`` or ``CST_L_12``."""
    if "Unnamed: 0" in table and is_row_number(table["Unnamed: 0"]):
        table = table.drop(columns="Unnamed: 0")
    names = table.columns.to_series()
    locations = names[~names.str.fullmatch(UNNAMED)].str.extract(LOCATION_COLUMN).dropna()
    locations = locations[locations["tract"].duplicated(keep=False)]
    if locations.empty:
        raise ValueError(
            "expected a nodeID column, or a column for each location such as CST_0 and CST_1, "
            f"but it has {format_labels(table.columns)}."
        )
    locations["node"] = pd.to_numeric(locations["node"].str.replace(",", "."))
    locations = _select_tracts(locations)
    tracts, recognized = locations["tract"], locations.index
    without_metric = {prefix: remove_metric(prefix, metric) for prefix in tracts.unique()}
    prefixes = [
        p
        for p, remainder in without_metric.items()
        if remainder is not None or list_known_metrics([p])
    ]
    # One tract may be abbreviated like a metric. Metrics are in at least half of the names.
    if is_named := 2 * len(prefixes) >= len(without_metric):
        recognized, tracts = recognized[tracts.isin(prefixes)], tracts.map(without_metric).dropna()
        if tracts.empty:
            raise ValueError(
                f"metric={metric!r} must name one of {format_labels(list_known_metrics(prefixes))}."
            )
    table = _drop_columns(table, table.columns.difference(recognized, sort=False).tolist())
    is_unnamed = tracts.map(normalize_name).isin(["", "x", "v", *NODE_NAMES])
    tracts = tracts.mask(is_unnamed, UNNAMED_TRACT)
    rows, columns = np.indices((len(table), len(tracts))).reshape(2, -1)
    keys = {name: pd.Series(key, table.index).array[rows] for name, key in keys.items()}
    if tracts.nunique() > 1 or keys["tract"][0] == UNNAMED_TRACT:
        keys["tract"] = pd.Categorical(tracts, tracts.unique())[columns]
    nodes = locations["node"][tracts.index].to_numpy()[columns]
    values = get_float_matrix(table[tracts.index]).ravel()
    return pd.DataFrame({**keys, "node": nodes, "value": values}), is_named


def _select_tracts(locations: pd.DataFrame) -> pd.DataFrame:
    """Keep the groups of numbered columns that resemble the longest group."""
    groups = locations.groupby("tract", sort=False).agg(
        length=("node", "size"), separator=("separator", "first"), start=("node", "min")
    )
    sorted_groups = groups.sort_values(
        ["length", "separator", "start"], ascending=[False, False, True]
    )
    length, separator, start = sorted_groups.iloc[0]
    is_comparable = (groups["start"] == start) & (groups["length"] > MIN_TRACT_FRACTION * length)
    is_tract = (groups["separator"] == separator) & (
        is_comparable | (groups["length"] >= MIN_TRACT_NODES)
    )
    return locations[locations["tract"].map(is_tract)]


def _drop_columns(table: pd.DataFrame, names: list[str]) -> pd.DataFrame:
    if names:
        warn(f"These columns are not tract profiles, and were omitted: {format_labels(names)}.")
    return table.drop(columns=names)
