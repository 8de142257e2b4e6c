"""Reading a delimited file or a worksheet into a DataFrame."""

import io
import re
import unicodedata
import zipfile
from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from fda_lib.core.validation import check_choice, format_labels, warn
from fda_lib.io.columns import (
    FREESURFER_HEADER,
    NODE_NAMES,
    SESSION_NAMES,
    SUBJECT_NAMES,
    TRACT_NAMES,
    UNNAMED,
    normalize_name,
)
from fda_lib.io.dialect import (
    Dialect,
    detect_decimal,
    detect_dialect,
    infer_majority_decimal,
    parse_numbers,
)
from fda_lib.io.files import MAX_LINE_BYTES, TextSample, check_table_size, read_text_sample

MISSING_IDS = ("", "N/A", "n/a", "NaN", "nan", "NAN", "NULL", "null", "#N/A", "<NA>")
MISSING_VALUES = (*MISSING_IDS, "NA", "na")  # as an ID, NA is a pair of initials
PADDED_CELL = re.compile(r"\0(?:[\s'\0]|[^\0]*\s\0)")  # among cells that are joined by NUL
NUMERIC_CHARACTERS = re.compile(r"[-−+\d\s.,'’．eE\0]*")  # noqa: RUF001
LEADING_ZERO = re.compile(r"\x000\d+\0")
AMBIGUOUS_NUMBER = r"-?[1-9]\d{0,2}[.,]\d{3}"


class TableOptions(NamedTuple):
    """The arguments that every table reader takes."""

    subject: str | None = None
    sheet: str | int | None = None
    sep: str | None = None
    decimal: str | None = None
    encoding: str | None = None


def is_workbook(file: Path) -> bool:
    return file.suffix.lower() == ".xlsx"


def list_sheets(file: Path) -> list[str]:
    """The names of a workbook's worksheets."""
    with zipfile.ZipFile(file) as archive:
        check_table_size(sum(member.file_size for member in archive.infolist()))
    with pd.ExcelFile(file, engine="openpyxl") as workbook:
        return list(workbook.sheet_names)


def read_table(file: Path, options: TableOptions, keep_leading_zeros: bool = False) -> pd.DataFrame:
    """Read a table whose index counts the rows below the header.

    Subject, session and tract columns are categorical text, so that ``007`` is not ``7``. With
    ``keep_leading_zeros``, any other column that has a code such as ``002`` is text too.
    """
    if options.decimal is not None:
        check_choice("decimal", options.decimal, ".,")
    separator = " " if options.sep == r"\s+" else options.sep
    if separator is not None and len(separator) != 1:
        raise ValueError(f"sep must be one character, not {separator!r}.")
    if is_workbook(file):
        text = _read_worksheet(file, options.sheet, options.decimal)
        options = options._replace(decimal=".")
        sample, separator = TextSample(text, text[-MAX_LINE_BYTES:], "utf-8"), "\t"
    else:
        sample = read_text_sample(file, options.encoding)
    id_names = {*SUBJECT_NAMES, *TRACT_NAMES, normalize_name(options.subject or "id")}
    dialect = detect_dialect(sample.head, separator, {*id_names, *NODE_NAMES})
    names = _name_columns(dialect)
    normalized = dict(zip(names, map(normalize_name, names), strict=True))
    ids = [
        name
        for name in names
        if normalized[name] in id_names or FREESURFER_HEADER.fullmatch(name) or name == "Unnamed: 0"
    ]
    labels = ids + [name for name in names if normalized[name] in SESSION_NAMES]
    decimal = options.decimal or detect_decimal(sample.head, dialect)
    default_decimal = "," if dialect.separator == ";" else "."
    parse = partial(
        _parse_rows,
        lambda: io.StringIO(sample.head) if is_workbook(file) else file,
        dialect,
        names=names,
        decimal=decimal or default_decimal,
        encoding=sample.encoding,
        na_values=MISSING_VALUES,
    )
    table = parse(dtype=dict.fromkeys(labels, object))
    _check_complete(table, sample.tail, dialect)
    if dialect.separator == " " and table.iloc[:, len(dialect.header) - 1].hasnans:
        # Whitespace cannot delimit an empty cell, so a short row has shifted values.
        last_cells = parse(dtype=object, na_values=[""]).iloc[:, len(dialect.header) - 1]
        if last_cells.hasnans:
            raise ValueError(
                f"row {last_cells.isna().argmax() + 1} below the header has too few values. "
                "Write NA for a missing one."
            )
    if decimal is None and dialect.separator != " ":
        _check_unambiguous(parse(dtype=object).drop(columns=labels), dialect.separator)
    if keep_leading_zeros and (candidates := _find_integer_columns(table, dialect)):
        for name, cells in parse(dtype=object, usecols=candidates).items():
            if _has_leading_zero(cells.dropna().str.strip().unique().tolist()):
                table[name] = cells
    for name in [name for name, dtype in table.dtypes.items() if dtype.kind == "O"]:
        column = _clean_text(table[name], MISSING_VALUES, dialect)
        if name in ids and column.codes.min(initial=0) < 0:
            cells = parse(dtype=object, usecols=[name], na_values=MISSING_IDS)[name]
            column = _clean_text(cells, MISSING_IDS, dialect)
        if name in labels:
            table[name] = column
        elif keep_leading_zeros and _has_leading_zero(column.categories.tolist()):
            table[name] = column.astype("str")
        else:
            table[name] = _convert_text(column, decimal or default_decimal)
    return _drop_empty(table)


def _read_worksheet(file: Path, sheet: str | int | None, decimal: str | None) -> str:
    """A worksheet as tab-separated text with decimal points. The default is the first table."""
    names = list_sheets(file)
    if sheet is not None and sheet not in (*names, *range(len(names))):
        raise ValueError(f"sheet must be one of {format_labels(names, 20)}, not {sheet!r}.")
    sheets = pd.read_excel(
        file, names if sheet is None else [sheet], header=None, dtype=object, keep_default_na=False
    )
    # A cover sheet has fewer than two rows or columns.
    table_sheets = [name for name, cells in sheets.items() if min(cells.shape) > 1] or list(sheets)
    if table_sheets[1:]:
        warn(
            f"Read the sheet {table_sheets[0]!r} of {file}, and omitted "
            f"{format_labels(table_sheets[1:])}. Select one with sheet=."
        )
    cells = sheets[table_sheets[0]]
    # The decimal mark applies only to numbers that are stored as text.
    text = [cell for cell in pd.unique(cells.to_numpy().ravel()) if isinstance(cell, str)]
    formatted = pd.Series(filter(re.compile("[.,]").search, text), dtype=object)
    if (decimal or infer_majority_decimal("\n".join(formatted), "\t")) == ",":
        numbers = parse_numbers(formatted, ",").set_axis(formatted).dropna().to_dict()
        cells = cells.map(lambda cell: numbers.get(cell, cell))
    return str(cells.to_csv(sep="\t", header=False, index=False))


def _name_columns(dialect: Dialect) -> list[str]:
    header = [_clean_cell(cell) for cell in dialect.header]
    if "\0" in "".join(header):
        raise ValueError("its header has NUL characters. Pass its encoding=, such as 'utf-16-le'.")
    if repeated := [name for name, count in Counter(header).items() if name and count > 1]:
        raise ValueError(f"its columns must differ, but it repeats {format_labels(repeated)}.")
    # An extra column absorbs a separator at the end of each row, or exposes surplus values.
    extra_names = [""] * any(len(row) > len(header) for row in dialect.sample_rows)
    return [
        name or f"Unnamed: {k}" + ".0" * (f"Unnamed: {k}" in header)
        for k, name in enumerate(header + extra_names)
    ]


def _parse_rows(
    open_source: Callable[[], Path | io.StringIO], dialect: Dialect, **arguments: object
) -> pd.DataFrame:
    try:
        return pd.read_csv(
            open_source(),
            sep=r"\s+" if dialect.separator == " " else dialect.separator,
            skiprows=dialect.n_leading_rows,
            skipinitialspace=dialect.has_padding,
            keep_default_na=False,
            **arguments,
        )
    except pd.errors.ParserError as error:
        raise ValueError(
            "a row has an unclosed quote, or more values than the header "
            f"({str(error).strip()}). Correct it, or pass sep=."
        ) from error


def _check_complete(table: pd.DataFrame, tail: str, dialect: Dialect) -> None:
    header, separator = dialect.header, dialect.separator
    has_surplus = table.shape[1] > len(header) and table.iloc[:, -1].notna().any()
    if has_surplus or not isinstance(table.index, pd.RangeIndex):
        raise ValueError(
            f"a row has more values than the header's {len(header)} ({format_labels(header)}). "
            "Name every column and quote text that holds the separator, or pass sep=."
        )
    content = tail.rstrip("\r\n\0\x1a ")
    last_line = content[max(content.rfind("\n"), content.rfind("\r")) + 1 :]
    n_values = len(last_line.split(None if separator == " " else separator))
    # A terminated row may omit its empty last cells, but a single cell is a footnote.
    is_terminated = "\n" in tail[len(content) :] or "\r" in tail[len(content) :]
    n_required = min(len(header) - (not header[-1]), 2 if is_terminated else len(header))
    if n_values < n_required and not last_line.count('"') % 2:
        raise ValueError(
            f"it is truncated, or ends in a note: its last row, {last_line[:40]!r}, has "
            f"{n_values} of {len(header)} values."
        )


def _check_unambiguous(cells: pd.DataFrame, separator: str) -> None:
    """Raise at a number such as ``1.450``, in a table in which no other shows the decimal mark."""
    for name, column in cells.items():
        values = pd.Series(column.dropna().unique(), dtype=object).str.strip()
        is_integer = values.str.fullmatch(r"-?\d{1,3}")
        ambiguous = values[values.str.fullmatch(AMBIGUOUS_NUMBER)]
        if ambiguous.empty or not NUMERIC_CHARACTERS.fullmatch("\0".join(values)):
            continue
        # A semicolon implies a decimal comma, and others a point. Integers make that ambiguous.
        has_point = "." in ambiguous.iloc[0]
        is_implied = has_point != (separator == ";")
        if not is_implied or (separator != "," and is_integer.any()):
            raise ValueError(
                f"{ambiguous.iloc[0]!r} in the column {name!r} is ambiguous: its mark may be a "
                "decimal mark or a thousands separator. Pass decimal='.' or decimal=','."
            )


def _find_integer_columns(table: pd.DataFrame, dialect: Dialect) -> list[str]:
    """The numeric columns that may hold integers, which are floats if a value is missing."""
    first_row = next(iter(dialect.sample_rows), [])
    decimal_indices = {k for k, cell in enumerate(first_row) if "." in cell or "," in cell}
    dtypes = enumerate(table.dtypes.items())
    return [name for k, (name, dtype) in dtypes if k not in decimal_indices and dtype.kind in "iuf"]


def _has_leading_zero(cells: list[str]) -> bool:
    return bool(LEADING_ZERO.search("\0".join(["", *cells, ""])))


def _clean_cell(cell: str) -> str:
    """Compose accents, and remove padding or the apostrophe that escapes a formula."""
    cell = cell[1:] if cell[:2] in ("'-", "'=", "'+", "'@") else cell.strip().rstrip("\0")
    return unicodedata.normalize("NFC", cell)


def _clean_text(column: pd.Series, missing: tuple[str, ...], dialect: Dialect) -> pd.Categorical:
    """The cleaned cells, with their categories in order of appearance."""
    codes, unique_cells = pd.factorize(np.asarray(column), size_hint=1024)
    cells = list(map(str, unique_cells))
    joined_cells = "\0".join(["", *cells, ""])
    if "\n" in joined_cells or "\r" in joined_cells:
        # Rows between two unmatched quotes become one cell, which holds a row's separators.
        for cell in filter(re.compile("[\r\n]").search, cells):
            if cell.count(dialect.separator) >= len(dialect.header) - 1:
                raise ValueError(
                    f"an unclosed quote in the column {column.name!r}, before {cell[:30]!r}, "
                    "joins several rows into one cell. Close or remove it."
                )
    is_text = pd.api.types.infer_dtype(unique_cells) == "string"
    if not is_text or not joined_cells.isascii() or PADDED_CELL.search(joined_cells):
        cleaned = pd.Series(map(_clean_cell, cells), dtype=object)
        new_codes, unique_cells = pd.factorize(cleaned.mask(cleaned.isin(missing)))
        codes = np.append(new_codes, -1)[codes]
    return pd.Categorical.from_codes(codes, unique_cells, validate=False)


def _convert_text(column: pd.Categorical, decimal: str) -> Any:
    """Numbers if every cell is one, Booleans likewise, and otherwise text."""
    cells = column.categories.tolist()
    values = pd.array(cells, dtype="str")
    if NUMERIC_CHARACTERS.fullmatch("\0".join(cells)):
        numbers = parse_numbers(pd.Series(cells, dtype=object), decimal)
        values = values if numbers.hasnans else numbers.to_numpy()
    elif set(cells) <= {"True", "False"}:
        values = np.array(cells) == "True"
    return pd.api.extensions.take(values, column.codes.astype(np.intp), allow_fill=True)


def _drop_empty(table: pd.DataFrame) -> pd.DataFrame:
    """Drop empty unnamed columns and empty rows."""
    unnamed = filter(UNNAMED.fullmatch, table.columns.tolist())
    if empty := [name for name in unnamed if table[name].isna().all()]:
        table = table.drop(columns=empty)
    if table.shape[1] and table.iloc[:, 0].hasnans:
        table = table.dropna(how="all")
        # The empty rows made these columns floats.
        is_integer = (table.select_dtypes("float") % 1 == 0).all()
        table = table.astype(dict.fromkeys(is_integer.index[is_integer], int))
    if table.empty:
        raise ValueError("it has a header but no values.")
    return table
