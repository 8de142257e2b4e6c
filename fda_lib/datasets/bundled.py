"""The location of the bundled data files."""

from pathlib import Path

_PACKAGE_DIRECTORY = Path(__file__).parents[1]
# The files are inside the package in a wheel, and in data/ in a source checkout.
BUNDLED_DIRECTORY = (
    _PACKAGE_DIRECTORY / "bundled"
    if (_PACKAGE_DIRECTORY / "bundled").is_dir()
    else _PACKAGE_DIRECTORY.parent / "data/bundled"
)
