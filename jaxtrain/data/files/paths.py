"""Finding a task's files, opening them, and hashing their bytes."""

import glob
import gzip
import hashlib
import io
import logging
import os
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from jaxtrain.data.cache import cached
from jaxtrain.errors import DataError, did_you_mean

logger = logging.getLogger(__name__)

_CLUTTER_NAMES = {"thumbs.db", "desktop.ini", "__macosx", "__pycache__"}
_CLUTTER_SUFFIXES = (
    *(".jpg", ".jpeg", ".png", ".gif", ".webp", ".bmp", ".ico", ".mp3", ".mp4", ".wav"),
    *(".pdf", ".doc", ".docx", ".odt", ".rtf", ".xls", ".xlsx", ".epub", ".mobi"),
    *(".zip", ".7z", ".rar", ".tar", ".tar.gz", ".tgz"),
    *(".exe", ".dll", ".so", ".pyc", ".pkl", ".lnk", ".url", ".bak", ".tmp", ".swp", "~"),
)
# Smaller files are hashed on every start: it is quick, and trusts no timestamp.
_REMEMBER_DIGEST_BYTES = 64 << 20


def find_files(path: str | Sequence[str]) -> list[Path]:
    """The files that a file name, a folder, a glob or a list of them stands for.

    A list keeps its order; a folder (searched to any depth) or a glob is sorted, and loses its
    hidden files, empty files and clutter with a notice. A file named twice counts once.
    """
    patterns = [path] if isinstance(path, str | os.PathLike) else path
    if not patterns or not all(patterns):
        raise DataError("the path is empty. Give a file, a folder or a glob.")
    files: dict[Path, Path] = {}
    for pattern in patterns:
        try:
            for file in _expand(os.path.expanduser(pattern)):
                files.setdefault(file.resolve(), file)
        except OSError as error:
            raise DataError(f"cannot read {error.filename}: {error.strerror}.") from error
    return list(files.values())


def missing_path(path: Path) -> DataError:
    """The error for a path that is neither a file nor a folder."""
    if os.path.exists(path):
        return DataError(f"{path} is a pipe or a device. Save its content to a file.")
    nearby = os.listdir(path.parent) if os.path.isdir(path.parent) else []
    return DataError(
        f"{path} does not exist (working directory: {Path.cwd()})."
        + did_you_mean(path.name, nearby)
    )


def is_hidden(name: str) -> bool:
    """Whether a file or folder is one that systems leave behind, and never data."""
    return name.startswith(".") or name.lower() in _CLUTTER_NAMES


def format_suffix(path: Path) -> str:
    """The lower-case suffix that tells the format: `.txt` for `a.TXT` and for `a.txt.gz`."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def name_files(files: Sequence[Path], shown: int = 3) -> str:
    """The first few names, for a message."""
    more = f" and {len(files) - shown} more" if len(files) > shown else ""
    return ", ".join(map(str, files[:shown])) + more


@contextmanager
def open_bytes(path: Path) -> Iterator[io.BufferedReader | gzip.GzipFile]:
    """Opens a file, unpacking it if it is gzipped. A failed read is a `DataError`."""
    try:
        with path.open("rb") as file:
            yield gzip.GzipFile(fileobj=file) if file.peek(3)[:3] == b"\x1f\x8b\x08" else file
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise DataError(f"{path} is a damaged gzip file ({error}). Copy it again.") from error
    except OSError as error:
        raise DataError(f"cannot read {path}: {error.strerror or error}.") from error


def file_digest(path: Path) -> str:
    """A hash of a file's bytes. That of a large file is remembered until the file is touched."""

    def read(_: Path | None = None) -> dict[str, str]:
        try:
            with path.open("rb") as file:
                return {"sha256": hashlib.file_digest(file, "sha256").hexdigest()}
        except OSError as error:
            raise DataError(f"cannot read {path}: {error.strerror}.") from error

    stat = path.stat()
    if stat.st_size < _REMEMBER_DIGEST_BYTES:
        return read()["sha256"]
    key = [str(path.resolve()), stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns]
    return cached("digests", key, read).facts["sha256"]


def _expand(pattern: str) -> list[Path]:
    path = Path(pattern)
    if path.is_file():
        return [path]
    if path.is_dir():
        found = [path]
    elif path.exists():
        raise missing_path(path)
    else:
        found = sorted(map(Path, glob.glob(pattern, recursive=True)))
    if not found:
        if set(pattern) & set("*?"):
            raise DataError(f"no file matches {pattern} (working directory: {Path.cwd()}).")
        raise missing_path(path)
    files: list[Path] = []
    skipped: list[Path] = []
    _walk(sorted(path.iterdir()) if path.is_dir() else found, files, skipped, seen=set())
    if skipped:
        logger.warning("Skipping hidden, empty or non-text files: %s", name_files(skipped))
    if not files:
        raise DataError(f"{pattern} holds no data files.")
    return files


def _walk(paths: list[Path], files: list[Path], skipped: list[Path], seen: set[Path]) -> None:
    for path in paths:
        if is_hidden(path.name) or path.name.lower().endswith(_CLUTTER_SUFFIXES):
            skipped.append(path)
        elif not path.is_dir():
            # A broken link raises here: losing a file quietly would change the data.
            (files if path.stat().st_size else skipped).append(path)
        elif path.resolve() not in seen:  # Links can make a loop.
            seen.add(path.resolve())
            _walk(sorted(path.iterdir()), files, skipped, seen)
