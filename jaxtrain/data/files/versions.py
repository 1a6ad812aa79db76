"""Notices a file that is written to while it is being prepared, even if the edit is undone."""

import os
from collections.abc import Callable, Iterable
from pathlib import Path

from jaxtrain.errors import DataError


def version(status: os.stat_result) -> str:
    """A file's size, mtime and ctime. Any write changes it, as no program can set ctime back."""
    return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


def version_of(path: str | Path) -> str | None:
    """The `version` of a file, or None if it is missing."""
    try:
        return version(os.stat(path))
    except OSError:
        return None


def check_version(path: str | Path, expected: str | None) -> None:
    """Raises a DataError if the file is no longer at that version."""
    if version_of(path) != expected:
        raise DataError(
            f"{path} changed while it was being read. Run the command again once nothing is "
            "writing to it."
        )


def watch(files: Iterable[Path]) -> Callable[[], None]:
    """Call this before hashing `files`, and the check that it returns after reading them."""
    versions = {file: version_of(file) for file in files}

    def check() -> None:
        for file, expected in versions.items():
            check_version(file, expected)

    return check
