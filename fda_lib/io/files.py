"""File access for every reader and writer: limits, decoding, error context and atomic writes."""

import io
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import charset_normalizer
import psutil
from pandas.io.common import get_handle

from fda_lib.core.validation import format_labels

type PathLike = str | os.PathLike[str]

MAX_TABLE_BYTES = 2 * 10**9  # heuristic: pandas needs several times a table's size in memory
SAMPLE_BYTES = 2**22  # set by benchmarks/reading.py: decoding it adds about 2% to a larger table
MAX_LINE_BYTES = 2**20  # heuristic: a row of 50,000 full-precision numbers
# What spreadsheets save. Among all code pages, a few accents do not identify the right one.
DETECTED_ENCODINGS = ["utf_8", "utf_16", "cp1252"]


class TextSample(NamedTuple):
    """The first ``SAMPLE_BYTES`` of a text file, its last lines, and its encoding."""

    head: str
    tail: str
    encoding: str


@contextmanager
def open_for_reading(path: PathLike) -> Iterator[Path]:
    """Yield an existing file, and add its name to any error that reading it raises."""
    file = Path(path).expanduser()
    if not file.is_file():
        raise FileNotFoundError(f"Expected a file at {file}, but there is none.")
    try:
        if not file.stat().st_size:
            raise ValueError("it is empty. Regenerate it, or exclude it.")
        yield file
    except Warning:  # raised by the caller's warning filter
        raise
    except UnicodeDecodeError as error:
        raise ValueError(f"Cannot decode {file}: {error}. Pass its encoding=.") from error
    except ValueError as error:
        raise ValueError(f"Cannot read {file}: {error}") from error
    except Exception as error:  # parsers of damaged files raise many exception types
        raise ValueError(
            f"Cannot read {file}: it is truncated, damaged or in another format ({error!r})."
        ) from error


def read_text_sample(file: Path, encoding: str | None = None) -> TextSample:
    """Decompress and decode the start and the end of ``file``."""
    with get_handle(file, "rb", compression="infer", is_text=False) as handles:
        stream = handles.handle
        check_table_size(size := stream.seek(0, io.SEEK_END))
        stream.seek(0)
        head, tail = stream.read(min(size, SAMPLE_BYTES)), b""
        if size > SAMPLE_BYTES:
            stream.seek(size - MAX_LINE_BYTES)
            head, tail = head[: max(head.rfind(b"\n"), head.rfind(b"\r"))], stream.read()
    if encoding is not None:
        text = head.decode(encoding).removeprefix("\ufeff")
    elif match := charset_normalizer.from_bytes(head, cp_isolation=DETECTED_ENCODINGS).best():
        text, encoding = str(match), match.encoding
    else:
        raise ValueError("it is not UTF-8, UTF-16 or Windows-1252 text. Pass its encoding=.")
    return TextSample(text, tail.decode(encoding, "ignore") or text[-MAX_LINE_BYTES:], encoding)


def check_table_size(n_bytes: int) -> None:
    if n_bytes > MAX_TABLE_BYTES:
        raise ValueError(f"it holds {n_bytes / 1e9:.1f} GB, above the limit of 2 GB. Split it.")


def check_memory(n_bytes: float) -> None:
    if n_bytes > (memory := psutil.virtual_memory().total):
        raise ValueError(
            f"its values would take {n_bytes / 1e9:,.1f} GB, and this machine has "
            f"{memory / 1e9:,.1f} GB. If its header is right, read a part of it, or use Dask."
        )


def check_suffix(path: PathLike, *suffixes: str) -> None:
    if not str(path).endswith(suffixes):
        raise ValueError(f"path must end in one of {format_labels(suffixes)}, unlike {path}.")


def check_distinct_paths(outputs: Iterable[PathLike], hint: str) -> None:
    """Raise if two outputs are one file, directly or through a symbolic link."""
    paths = [Path(path).expanduser().resolve() for path in outputs]
    if repeated := {path for path in paths if paths.count(path) > 1}:
        raise ValueError(f"Two outputs would be written to {format_labels(repeated)}. {hint}")


@contextmanager
def open_for_writing(path: PathLike) -> Iterator[Path]:
    """Yield a temporary file, which replaces ``path`` only once it is complete."""
    target = Path(path).expanduser().resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(dir=target.parent, prefix=".") as directory:
        yield (temporary := Path(directory, target.name))
        temporary.replace(target)
