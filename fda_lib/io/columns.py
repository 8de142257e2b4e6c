"""Finding a table's columns by name, and validating their cells."""

import re
import unicodedata
from collections.abc import Hashable, Iterable
from functools import lru_cache

import numpy as np
import pandas as pd

from fda_lib.core.validation import format_labels, warn
from fda_lib.inputs.matching import SUBJECT_COLUMNS

# The usual column names, in order of priority, as `normalize_name` spells them.
SUBJECT_NAMES = (*SUBJECT_COLUMNS, "recordid", "fsidbase", "fsid")
# ADNI's VISCODE differs between study phases (bl, v03, 4_bl), and its VISCODE2 does not.
SESSION_NAMES = ("sessionid", "session", "ses", "viscode2", "viscode", "visit", "fsid")
TRACT_NAMES = ("tractid", "tract", "bundle", "bundleid", "tractname")
NODE_NAMES = ("nodeid", "node", "position", "location", "point", "pointid")
# The header of the ID column from aparcstats2table and from asegstats2table.
FREESURFER_HEADER = re.compile(r"(?:(?P<side>[lr]h)\..+\.|Measure:)(?P<metric>\w+)", re.IGNORECASE)
UNNAMED = re.compile(r"Unnamed: \d+(?:\.\d+)*")
SUMMARY_LABEL = re.compile(
    r"(?:(?:grand|group|overall|sub)\W?)?(?:totals?|sum|mean|average|median|variance|minimum"
    r"|maximum|count|st(?:d|andard)?\W*dev(?:iation)?)(?:$|[^\w-])|# ",
    re.IGNORECASE,
)
SUMMARY_ABBREVIATIONS = ("sd", "std", "se", "sem", "avg", "min", "max", "n")
N_SUMMARY_ROWS = 12  # heuristic: the rows checked at each end; describe() writes 8


@lru_cache(maxsize=4096)
def normalize_name(name: Hashable) -> str:
    """Keep the letters and digits of ``name``, in lower case."""
    return re.sub(r"[\W_]", "", unicodedata.normalize("NFKC", str(name)).casefold())


def find_column(table: pd.DataFrame, names: Iterable[str]) -> str | None:
    """The column that has the first of the normalized ``names``, if any."""
    columns = {normalize_name(column): str(column) for column in reversed(table.columns.tolist())}
    return next((columns[name] for name in names if name in columns), None)


def get_column_name(table: pd.DataFrame, name: str) -> str:
    """The table's spelling of a column that the caller named."""
    column = name if name in table.columns else find_column(table, [normalize_name(name)])
    if column is None:
        raise ValueError(f"it has no column {name!r}, but has {format_labels(table.columns, 20)}.")
    return column


def find_subject_column(table: pd.DataFrame, subject: str | None) -> str | None:
    """The column ``subject``, one with a usual name, or an unnamed first column of text."""
    if subject is not None:
        return get_column_name(table, subject)
    if column := next(filter(FREESURFER_HEADER.fullmatch, table.columns.tolist()), None):
        return str(column)
    if column := find_column(table, SUBJECT_NAMES):
        # Sub is also the subiculum, whose values are fractional.
        is_measure = re.fullmatch(r"\d+[.,]\d*[1-9]\d*", str(table[column].iloc[0]))
        fallback_column = is_measure and find_column(table.drop(columns=column), SUBJECT_NAMES)
        return fallback_column or column
    first_column = str(table.columns[0])
    is_unnamed_text = UNNAMED.fullmatch(first_column) and not is_row_number(table[first_column])
    return first_column if is_unnamed_text else None


def find_session_column(table: pd.DataFrame, subject_column: str | None) -> str | None:
    names = [name for name in SESSION_NAMES if name != normalize_name(subject_column)]
    return find_column(table, names)


def is_row_number(column: pd.Series) -> bool:
    """Whether ``column`` could be a saved integer index."""
    return bool(column.dropna().astype(str).str.fullmatch(r"0|[1-9]\d*").all())


def get_numbers(table: pd.DataFrame, column: str) -> pd.Series:
    """A column that must hold numbers or missing values."""
    if table[column].dtype.kind in "iuf":
        return table[column]
    numbers = pd.to_numeric(table[column].astype(object), errors="coerce")
    if len(text := table[column][numbers.isna() & table[column].notna()]):
        # A column with decimal commas is text throughout, so name a cell that is not a number.
        invalid = text[~text.astype(str).str.fullmatch(r"[-+\d.,eE]+")]
        text = invalid if len(invalid) else text
        raise ValueError(
            f"{column!r} must hold numbers, but has {text.iloc[0]!r} in row {text.index[0] + 1} "
            "below the header. Correct it, or leave it empty."
        )
    return numbers


def get_float_matrix(table: pd.DataFrame) -> np.typing.NDArray[np.float64]:
    """The (row, column) values of columns that must all hold numbers."""
    converted = {name: get_numbers(table, name) for name in table.select_dtypes(exclude="number")}
    return np.array(table.assign(**converted), dtype=np.float64)


def get_labels(table: pd.DataFrame, column: str) -> pd.Series:
    """A column that must have a value in each row, and no summary row."""
    labels = table[column]
    if labels.hasnans:
        raise ValueError(
            f"{column!r} is empty in row {labels.index[labels.isna()][0] + 1} below the header. "
            "Fill it in, or remove the row."
        )
    if labels.dtype.kind in "iuf":
        return labels
    cells = labels.array
    end_labels = list(dict.fromkeys(map(str, [*cells[:N_SUMMARY_ROWS], *cells[-N_SUMMARY_ROWS:]])))
    summaries = list(filter(SUMMARY_LABEL.match, end_labels))
    # Among IDs without digits, SD may be initials.
    if summaries or re.search(r"\d", "".join(end_labels)):
        tail_labels = dict.fromkeys(map(str, cells[-len(SUMMARY_ABBREVIATIONS) :]))
        summaries += [
            label for label in tail_labels if normalize_name(label) in SUMMARY_ABBREVIATIONS
        ]
    if summaries:
        raise ValueError(
            f"{column!r} has {format_labels(summaries)}, which looks like a summary or a note and "
            "not data. Remove those rows."
        )
    return labels


def get_sessions(table: pd.DataFrame, column: str | None, default: str) -> list[str]:
    """Each row's session: that of ``column``, where a missing one is ``""``, or ``default``."""
    if column is None:
        return [default] * len(table)
    return list(table[column].astype(object).fillna(""))


def warn_if_misspelled(name: str, labels: Iterable[str]) -> None:
    """Warn of distinct labels that differ only in case, character width or a final period."""
    spellings: dict[str, list[str]] = {}
    for label in labels:
        key = unicodedata.normalize("NFKC", label).casefold().rstrip(".")
        spellings.setdefault(key, []).append(label)
    if variants := [label for group in spellings.values() if len(group) > 1 for label in group]:
        warn(
            f"{name!r} has the similar labels {format_labels(variants)}, which are kept distinct. "
            "If they are the same, spell them identically."
        )
