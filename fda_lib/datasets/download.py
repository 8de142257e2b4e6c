"""Cached downloads, verified by checksum."""

import os
from pathlib import Path

import pooch

# The connect and read timeout, not a total timeout. Heuristic: short, to fail quickly offline.
TIMEOUT_SECONDS = 5


def get_cache_directory() -> Path:
    return Path(os.environ.get("FDA_LIB_DATA") or pooch.os_cache("fda_lib")).expanduser()


def fetch_file(file_name: str, url: str, sha256: str) -> Path:
    """Return a cached file's path, downloading it if absent. A cache hit needs no write access."""
    directory = get_cache_directory()
    # The directory may contain user files, so a file with another checksum is never overwritten.
    cache = pooch.Pooch(directory, "", {file_name: sha256}, {file_name: url}, allow_updates=False)
    try:
        return Path(
            cache.fetch(file_name, downloader=pooch.HTTPDownloader(timeout=TIMEOUT_SECONDS))
        )
    except (OSError, ValueError) as error:
        path = directory / file_name
        reason = "is not the expected file" if path.exists() else "could not be downloaded"
        raise OSError(
            f"{file_name} {reason}. Save {url} (SHA-256 {sha256}) as {path}, or set FDA_LIB_DATA "
            f"to a directory that contains it. Cause: {error}"
        ) from error
