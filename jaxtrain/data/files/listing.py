"""Listing a folder of very many small files, quickly enough to do it on every start."""

import contextlib
import os
import stat
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from jaxtrain.data.files.paths import is_hidden, missing_path, walk
from jaxtrain.data.files.versions import check_version, version
from jaxtrain.errors import DataError
from jaxtrain.storage.cache import digest


@dataclass(frozen=True)
class Listing:
    """The files at a path.

    Attributes:
        path: The file or folder that was asked for.
        root: That folder, or the one that the file lies in.
        names: The files' paths from `root`, with forward slashes, sorted.
        stamp: A hash that changes when a file is added, removed, moved or written to.
        versions: What each file was when it was listed, by name.
        other_splits: Files that are there, but belong to another split than `names` do.
    """

    path: Path
    root: Path
    names: list[str]
    stamp: str
    versions: Mapping[str, str]
    other_splits: frozenset[str] = frozenset()

    def ending_in(self, suffixes: tuple[str, ...]) -> list[str]:
        """The names with one of the lower-case `suffixes`, in either case."""
        return [name for name in self.names if name.lower().endswith(suffixes)]

    def check_unchanged(self, names: Iterable[str]) -> None:
        """Raises a DataError if one of these files has been written to since it was listed."""
        for name in names:
            if name in self.versions:
                check_version(os.path.join(self.root, name), self.versions[name])


def composed(name: str) -> str:
    """One spelling for a name: macOS stores accented letters in two parts, other systems in one."""
    if name.isascii():
        return name
    with contextlib.suppress(UnicodeError):  # In an ASCII locale, UTF-8 names come as escapes.
        name = name.encode(errors="surrogateescape").decode()
    return unicodedata.normalize("NFC", name)


def existing(path: str | os.PathLike[str]) -> Path:
    """`path` with `~` expanded, or a DataError if it is neither a file nor a folder."""
    if not os.fspath(path):
        raise DataError("the path is empty. Give a file or a folder.")
    found = Path(os.path.expanduser(path))
    if not (os.path.isfile(found) or os.path.isdir(found)):
        raise missing_path(found)
    return found


def folder_beside(table: Path) -> Path:
    """The folder that holds the pictures of a metadata file."""
    is_coco = table.suffix.lower() == ".json" and table.parent.name == "annotations"
    return table.parent.parent if is_coco else table.parent


def list_files(path: Path, without: Sequence[Path] = (), siblings: bool = False) -> Listing:
    """Lists a file, or a folder to any depth, leaving out hidden files and the paths `without`.

    With `siblings`, a file stands for the whole folder that it lies in.
    """
    root = path if path.is_dir() else path.parent
    if siblings and path != root:
        root = folder_beside(path)
    inside = root.resolve()
    left_out = {Path(os.path.relpath(other.resolve(), inside)).as_posix() for other in without}

    def skip(entry: os.DirEntry[str], name: str) -> bool:
        return is_hidden(entry.name) or name in left_out

    try:
        found = {} if path == root else {path.relative_to(root).as_posix(): version(path.stat())}
        if path == root or siblings:
            for name, status in walk(root, skip):
                if stat.S_ISREG(status.st_mode):
                    found[name] = version(status)
    except OSError as error:
        raise DataError(f"cannot read {error.filename}: {error.strerror}.") from error
    names = sorted(found, key=composed)
    stamp = digest([str(inside), str(path.relative_to(root)), names, [found[n] for n in names]])
    return Listing(path, root, names, stamp, found)
