"""Detecting a delimited table's separator, header row and number format.

``csv.Sniffer``, CleverCSV and DuckDB find separators too, but each misreads a title above the
header, and none detects a decimal comma.
"""

import csv
import re
import unicodedata
from collections import Counter
from collections.abc import Collection
from typing import NamedTuple

import numpy as np
import pandas as pd

from fda_lib.io.columns import normalize_name

SAMPLE_LINES = 40  # heuristic: several times the length of an export's preamble
SAMPLE_COLUMNS = 200  # heuristic: bounds the time for a wide table
SEPARATORS = "\t;|, "
SPACE_SEPARATOR_WEIGHT = 0.5  # heuristic: spaces also occur inside titles and labels
FULL_ROW_QUANTILE = 0.75  # heuristic: of the filled-cell counts, so that missing values are ignored
LINE_PATTERN = re.compile(r"[^\r\n]*(?:\r\n?|\n)|.+")
NUMBER = re.compile(r"[-+]?\d*[.,]?\d+(?:[eE][-+]?\d+)?")
OPPOSITE_DECIMAL = {".": ",", ",": "."}


class Dialect(NamedTuple):
    separator: str
    header: list[str]
    n_leading_rows: int  # the rows up to and including the header
    sample_rows: list[list[str]]
    has_padding: bool  # spaces follow the separators


def detect_dialect(text: str, separator: str | None, key_names: Collection[str]) -> Dialect:
    """Find the layout of ``text``. A cell among the normalized ``key_names`` marks a header."""
    n_comments = 0
    lines: list[str] = []
    for match in LINE_PATTERN.finditer(text):
        line = match[0]
        if len(lines) == n_comments and (line.startswith("#") or not line.strip()):
            n_comments += 1
        elif len(lines) >= n_comments + SAMPLE_LINES:
            break
        lines.append(line.removeprefix("# ") if len(lines) < n_comments else line)
    separator = separator or _detect_separator(lines[n_comments:])
    rows = _split_lines(lines, separator)
    index = _find_header(rows, n_comments, key_names)
    has_padding = any(f"{separator} " in line for line in lines)
    return Dialect(separator, rows[index], index + 1, rows[index + 1 :], has_padding)


def _split_lines(lines: list[str], separator: str) -> list[list[str]]:
    if separator == " ":
        lines = [line.strip().replace("\t", " ") for line in lines]
    return list(csv.reader(lines, delimiter=separator, skipinitialspace=True))


def _detect_separator(lines: list[str]) -> str:
    """The separator that gives the most rows of one width."""

    def score_separator(separator: str) -> float:
        widths = Counter(len(row) for row in _split_lines(lines, separator) if len(row) > 1)
        return max(widths.values(), default=0) * (SPACE_SEPARATOR_WEIGHT if separator == " " else 1)

    text = "".join(lines)
    candidates = [separator for separator in SEPARATORS if separator in text]
    return candidates[0] if len(candidates) == 1 else max(candidates or ",", key=score_separator)


def _find_header(rows: list[list[str]], n_comments: int, key_names: Collection[str]) -> int:
    """The index of the first row with the data's cell count. An index column may be unnamed."""
    counts = np.array([sum(map(bool, map(str.strip, row))) for row in rows], dtype=int)
    indices = np.flatnonzero(counts)
    uncommented = indices[indices >= n_comments]
    if len(indices) < 2 or not len(uncommented):
        raise ValueError("it needs a header and a row of values.")
    min_cells = np.quantile(counts[uncommented], FULL_ROW_QUANTILE, method="lower")
    first_index = int(next(k for k in uncommented if counts[k] + (not rows[k][0]) >= min_cells))

    def has_key(index: int) -> bool:
        return any(normalize_name(cell) in key_names for cell in rows[index])

    if first_index == indices[0] or has_key(first_index):
        return first_index
    # The header precedes that row if it is commented out, or leaves some columns unnamed.
    prior_index = int(indices[indices < first_index][-1])
    has_same_width = len(rows[prior_index]) == len(rows[first_index])
    is_aligned = has_same_width and counts[prior_index] >= max(2, min_cells / 2)
    has_number = any(NUMBER.fullmatch(cell) for cell in rows[first_index])
    return prior_index if is_aligned and (has_key(prior_index) or has_number) else first_index


def detect_decimal(text: str, dialect: Dialect) -> str | None:
    """The decimal mark of a table's first rows or, if they do not show it, of all its ``text``."""
    separator = dialect.separator
    cells = "\n".join("\n".join(row[:SAMPLE_COLUMNS]) for row in dialect.sample_rows)
    if separator == "," and "," not in cells:
        return "." if _build_decimal_pattern(".", ",").search(text) else None
    return infer_majority_decimal(cells, "\t") or (
        None if separator == "," else infer_majority_decimal(text, separator)
    )


def infer_majority_decimal(text: str, separator: str) -> str | None:
    """The decimal mark of most numbers that cannot be read as thousands, if there are any."""
    comma_count, point_count = (
        len(_build_decimal_pattern(mark, separator).findall(text)) if mark in text else 0
        for mark in ",."
    )
    return "," if comma_count > point_count else "." if point_count else None


def _build_decimal_pattern(mark: str, separator: str) -> re.Pattern[str]:
    """Match a cell such as ``0.450``, ``61.5`` or ``1,450.000``, but not ``1.450``."""
    boundary, point = re.escape(f'{separator}\r\n" '), re.escape(mark)
    grouped = rf"\d{{1,3}}(?:[{OPPOSITE_DECIMAL[mark]}\xa0\u202f]\d{{3}})+{point}\d+"
    ungrouped = rf"(?![1-9]\d{{0,2}}{point}\d{{3}}(?![\deE]))\d*{point}\d+(?:[eE][-+]?\d+)?"
    return re.compile(rf"(?<![^{boundary}])-?(?:{ungrouped}|{grouped})(?![^{boundary}])")


def parse_numbers(cells: pd.Series, decimal: str) -> pd.Series:
    """Convert text, which may have thousands separators. Other text becomes NaN."""
    grouped = re.compile(
        rf"[-+]?[1-9]\d{{0,2}}(?:[{OPPOSITE_DECIMAL[decimal]} '’]\d{{3}})+(?:[{decimal}]\d*)?"  # noqa: RUF001
    )

    def to_plain_number(cell: str) -> str:
        cell = unicodedata.normalize("NFKC", cell).replace("−", "-")
        if grouped.fullmatch(cell):
            cell = re.sub(rf"[^-+\d{decimal}]", "", cell)
        return "" if OPPOSITE_DECIMAL[decimal] in cell else cell.replace(",", ".")

    return pd.to_numeric(cells.map(to_plain_number), errors="coerce")
