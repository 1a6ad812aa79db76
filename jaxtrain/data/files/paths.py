"""Finding a task's files, and naming them in messages."""

import glob
import logging
import os
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from jaxtrain.errors import DataError, did_you_mean, some_of

logger = logging.getLogger(__name__)

_CLUTTER_NAMES = {
    *("thumbs.db", "ehthumbs.db", "desktop.ini", "$recycle.bin", "system volume information"),
    *("__macosx", "icon\r", "@eadir", "lost+found", "__pycache__"),
}
_PICTURE_SUFFIXES = (".jpg", ".jpeg", ".png", ".gif", ".webp", ".bmp")
_CLUTTER_SUFFIXES = (
    *_PICTURE_SUFFIXES,
    *(".ico", ".mp3", ".mp4", ".wav"),
    *(".pdf", ".doc", ".docx", ".odt", ".rtf", ".xls", ".xlsx", ".epub", ".mobi"),
    *(".zip", ".7z", ".rar", ".tar", ".tar.gz", ".tar.zst", ".tgz"),
    *(".exe", ".dll", ".so", ".pyc", ".pkl", ".lnk", ".url", ".bak", ".tmp", ".swp", "~"),
)


def find_files(path: str | Sequence[str], notices: list[str] | None = None) -> list[Path]:
    """The files that a file name, a folder, a glob or a list of them stands for.

    A list keeps its order; a folder (searched to any depth) or a glob is sorted, and loses its
    hidden files, empty files and clutter with a notice, which is logged or added to `notices`.
    A file named twice counts once.
    """
    patterns = [path] if isinstance(path, str | os.PathLike) else path
    if not patterns or not all(patterns):
        raise DataError("the path is empty. Give a file, a folder or a glob.")
    files: dict[Path, Path] = {}
    for pattern in patterns:
        try:
            for file in _expand(os.path.expanduser(pattern), notices):
                files.setdefault(file.resolve(), file)
        except OSError as error:
            raise DataError(f"cannot read {error.filename}: {error.strerror}.") from error
    return list(files.values())


def walk(
    folder: Path, skip: Callable[[os.DirEntry[str], str], bool]
) -> Iterator[tuple[str, os.stat_result]]:
    """Yields the name from `folder` and the status of each file under it, depth first and sorted.

    Links are followed, but not in a loop. A broken one raises OSError, since losing a file quietly
    would change the data. `skip(entry, name)` leaves out a file or a whole folder.
    """

    def visit(prefix: str, above: set[Path]) -> Iterator[tuple[str, os.stat_result]]:
        for entry in sorted(os.scandir(folder / prefix), key=lambda entry: entry.name):
            name = prefix + entry.name
            if skip(entry, name):
                continue
            if not entry.is_dir():
                yield name, entry.stat()
            elif (real := Path(entry).resolve()) not in above:
                yield from visit(f"{name}/", above | {real})

    return visit("", {folder.resolve()})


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
    return name.startswith((".", "~$")) or name.lower() in _CLUTTER_NAMES


def format_suffix(path: Path) -> str:
    """The lower-case suffix that tells the format: `.txt` for `a.TXT` and for `a.txt.gz`."""
    return Path(unpacked_name(path.name.lower())).suffix


def unpacked_name(name: str) -> str:
    """A lower-case file name without the suffix of its compression."""
    return re.sub(r"\.(gz|zstd?)\Z", "", name)


def name_files(files: Sequence[Path], shown: int = 3) -> str:
    """The first few names, for a message."""
    return some_of(files, shown)


def _expand(pattern: str, notices: list[str] | None) -> list[Path]:
    path = Path(pattern)
    if path.is_file():
        if format_suffix(path) == ".rtf":  # Its markup is ASCII, so it would pass for text.
            raise DataError(f"{path} is an RTF document. Save it as plain text.")
        return [path]
    if path.is_dir():
        found = [path]
    elif path.exists():
        raise missing_path(path)
    else:
        # Brackets in the name of a folder that exists are no pattern.
        root = next((parent for parent in path.parents if os.path.isdir(parent)), Path())
        matches = glob.glob(str(path.relative_to(root)), root_dir=root, recursive=True)
        found = sorted(
            root / match
            for match in matches
            if _CLUTTER_NAMES.isdisjoint(Path(match.lower()).parent.parts)
        )
    if not found:
        if set(pattern) & set("*?"):
            raise DataError(f"no file matches {pattern} (working directory: {Path.cwd()}).")
        raise missing_path(path)
    files, skipped = _data_files(sorted(path.iterdir()) if path.is_dir() else found)
    if skipped:
        pictures = sum(file.suffix.lower() in _PICTURE_SUFFIXES for file in skipped)
        advice = (
            ". To train on pictures, set recipe=diffusion or vlm." if pictures >= len(files) else ""
        )
        listed = name_files(skipped) + (advice if pictures else "")
        notice = f"Skipping {len(skipped):,} hidden, empty or non-text files: {listed}"
        if notices is None or not files:
            logger.warning("%s", notice)
        else:
            notices.append(notice)
    if not files:
        raise DataError(f"{pattern} holds no data files.")
    return files


def _data_files(paths: Sequence[Path]) -> tuple[list[Path], list[Path]]:
    """The data files among and under `paths`, and what was skipped."""
    files: list[Path] = []
    skipped: list[Path] = []

    def skip(path: Path) -> bool:
        is_clutter = is_hidden(path.name) or path.name.lower().endswith(_CLUTTER_SUFFIXES)
        if is_clutter or not (path.is_dir() or path.stat().st_size):
            skipped.append(path)
            return True
        return False

    for path in paths:
        if skip(path):
            continue
        if path.is_dir():
            files += [path / name for name, _ in walk(path, lambda entry, _: skip(Path(entry)))]
        else:
            files.append(path)
    return files, skipped
