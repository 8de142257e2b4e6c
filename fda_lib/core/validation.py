"""Parameter checks, warnings and the formatting of labels in messages."""

import os
import warnings
from collections.abc import Iterable
from numbers import Integral, Real
from pathlib import Path

PACKAGE_PREFIX = f"{Path(__file__).parents[1]}{os.sep}"


def format_labels(labels: Iterable[object], max_count: int = 8) -> str:
    """Format labels as ``'a', 'b' and 3 more``."""
    quoted_labels = [repr(str(label)) for label in labels]
    suffix = f" and {len(quoted_labels) - max_count} more" if len(quoted_labels) > max_count else ""
    return ", ".join(quoted_labels[:max_count]) + suffix


def warn(message: str) -> None:
    """Issue a warning attributed to the first stack frame outside the package."""
    warnings.warn(message, skip_file_prefixes=(PACKAGE_PREFIX,))


def check_open_unit_interval(name: str, value: object) -> None:
    if not isinstance(value, Real) or not 0 < float(value) < 1:
        raise ValueError(f"{name} must be between 0 and 1, not {value!r}.")


def check_choice(name: str, value: object, choices: Iterable[str]) -> None:
    if value not in list(choices):
        raise ValueError(f"{name} must be one of {format_labels(choices, 30)}, not {value!r}.")


def check_positive_integer(name: str, value: object) -> None:
    if not isinstance(value, Integral) or int(value) < 1:
        raise ValueError(f"{name} must be a positive integer, not {value!r}.")
