"""A check that an analysis does not overwrite its input files."""

import glob
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from fda_lib.core.validation import format_labels


def check_no_overwrite(outputs: Any, inputs: Any) -> None:
    """Raise an error if an output path is one of the input files.

    Files are compared by identity, so links, relative paths and case-insensitive file systems
    do not hide a collision.

    Parameters
    ----------
    outputs : path, or list or mapping of paths
        The files to be written. A placeholder such as ``{hemi}`` matches any text.
    inputs : path, or list or mapping of paths
        The files to be read, as the readers take them: paths or patterns. Lists may be nested.
        Other values, such as ``None`` for an unused argument, are ignored.

    Raises
    ------
    FileExistsError
        If an output would replace an input.

    Examples
    --------
    >>> (directory / "subjects.csv").touch()
    >>> fda.io.check_no_overwrite(directory / "test.csv", inputs=directory / "subjects.csv")
    >>> fda.io.check_no_overwrite(directory / "subjects.csv", directory / "*")  # doctest: +ELLIPSIS
    Traceback (most recent call last):
    FileExistsError: Writing the results would overwrite the input files ...
    """
    input_files = list(_find_existing_files(inputs))
    collisions = {
        str(path) for path in _find_existing_files(outputs) if any(map(path.samefile, input_files))
    }
    if collisions:
        raise FileExistsError(
            f"Writing the results would overwrite the input files "
            f"{format_labels(sorted(collisions))}. Choose another output directory."
        )


def _find_existing_files(paths: Any) -> Iterator[Path]:
    """Yield the existing files that ``paths`` names, either literally or as patterns."""
    if isinstance(paths, Mapping | list | tuple):
        for item in paths.values() if isinstance(paths, Mapping) else paths:
            yield from _find_existing_files(item)
    elif isinstance(paths, str | os.PathLike):
        path = os.path.expanduser(paths)
        for pattern in {path, glob.escape(path)}:
            yield from map(Path, glob.glob(re.sub(r"\{\w+\}", "*", pattern), recursive=True))
