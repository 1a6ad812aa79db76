"""Listing the objects of a bucket, and copying them into the cache, where they read as files."""

import contextlib
import fnmatch
import functools
import glob
import logging
import posixpath
import shutil
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from jaxtrain.errors import ConfigError, DataError, did_you_mean, is_disk_full, one_line, show_as
from jaxtrain.storage.cache import cache_root, cached
from jaxtrain.storage.paths import as_path, crc32c_of

logger = logging.getLogger(__name__)

_KIND = "objects"
_AT_ONCE = 32
_MAX_NAME_BYTES = 255


class Object(NamedTuple):
    """One version of a file in a bucket. `name` is its URL without `gs://`."""

    name: str
    size: int
    generation: str
    crc32c: str | None


def objects_at(url: str, *, recursive: bool = True) -> list[Object]:
    """The object of that name, or those in that folder, or none.

    Raises:
        DataError: There is no such bucket.
    """
    from jaxtrain.storage.buckets import client, with_retries

    def look() -> list[dict[str, Any]]:
        if recursive:
            return list(client().find(url, detail=True, update_cache=False).values())
        return client().ls(url, detail=True)

    url = str(as_path(url))
    try:
        listed = with_retries(url, look)
    except FileNotFoundError:
        if not recursive:  # `ls` says the same of a missing folder.
            return objects_at(url)
        bucket = url.split("/")[2]
        raise DataError(f"There is no bucket named {bucket}. Check {url:.200}.") from None
    return [
        # What is stored compressed arrives unpacked, so its checksum does not apply.
        Object(
            info["name"],
            info["size"],
            str(info.get("generation")),
            None if info.get("contentEncoding") == "gzip" else info.get("crc32c"),
        )
        for info in listed
        if info["type"] == "file" and not info["name"].endswith("/")  # The console's folders.
    ]


def find_objects(url: str) -> list[Object]:
    """The objects that a file name, a folder or a glob stands for. There must be some."""
    if found := objects_at(url):
        return found
    if not glob.has_magic(url):
        raise DataError(missing_object(url))
    pattern = url.removeprefix("gs://").rstrip("/").split("/")
    fixed = next(place for place, part in enumerate(pattern) if glob.has_magic(part))
    under = objects_at("gs://" + "/".join(pattern[:fixed]))
    if found := [one for one in under if _matches(one.name.split("/"), pattern)]:
        return found
    raise DataError(f"no file matches {url}.")


def missing_object(url: str) -> str:
    """Says that the bucket has nothing at `url`, and what it has nearby."""
    path = as_path(url)
    nearby = []
    with contextlib.suppress(FileNotFoundError):
        nearby = [one.name for one in path.parent.iterdir()] if str(path).count("/") > 2 else []
    return f"{url} does not exist in its bucket.{did_you_mean(path.name, nearby)}"


def fetch(objects: Iterable[Object]) -> Path:
    """A folder of the cache that holds each object under its name. Messages show it as `gs://`."""
    chosen = sorted(set(objects))
    _check_names([one.name for one in chosen])
    root = cached(_KIND, chosen, functools.partial(_fill, chosen)).folder / "gs"
    show_as(root, "gs://")
    return root


def local_copy(root: Path, url: str) -> Path:
    """Where `url` is in the folder that `fetch` gave."""
    _check_names([name := url.removeprefix("gs://").rstrip("/")])
    return root / name


def _matches(parts: Sequence[str], pattern: Sequence[str]) -> bool:
    """Whether a glob matches a file or one of the folders that it lies in."""
    if not (pattern and parts):
        return not pattern
    if pattern[0] == "**":
        return any(_matches(parts[skipped:], pattern[1:]) for skipped in range(len(parts)))
    # Brackets in the name of a folder that exists are no pattern.
    is_match = parts[0] == pattern[0] or fnmatch.fnmatchcase(parts[0], pattern[0])
    return is_match and _matches(parts[1:], pattern[1:])


def _check_names(names: Sequence[str]) -> None:
    """A bucket takes any text as a name, also one that would lead out of a folder."""
    files = set(names)
    for name in names:
        parts = name.split("/")
        is_odd = any(
            part in ("", ".", "..") or Path(part).name != part or "\0" in part for part in parts
        )
        if is_odd or max(len(part.encode()) for part in parts) > _MAX_NAME_BYTES:
            raise DataError(
                f"gs://{one_line(name):.300} cannot be a file's name: a part of it is empty, . or "
                f".., or over {_MAX_NAME_BYTES} bytes long. Rename it."
            )
        while name := posixpath.dirname(name):
            if name in files:
                raise DataError(f"gs://{one_line(name)} is both a file and a folder. Rename one.")


def _fill(objects: Sequence[Object], folder: Path) -> dict[str, Any]:
    root = folder / "gs"
    common = posixpath.commonpath([one.name for one in objects])
    earlier = [other for other in cache_root().glob(f"{_KIND}/*/gs") if (other / common).exists()]
    missing = []
    for one in objects:
        (root / one.name).parent.mkdir(parents=True, exist_ok=True)
        if not any(_reuse(one, other / one.name, root / one.name) for other in earlier):
            missing.append(one)
    if missing:
        megabytes = sum(one.size for one in missing) / 1e6
        logger.info("Fetching %d file(s), %.1f MB, from gs://%s", len(missing), megabytes, common)
    for start in range(0, len(missing), _AT_ONCE):
        _download(missing[start : start + _AT_ONCE], root, f"gs://{common}")
    return {}


def _reuse(one: Object, earlier: Path, file: Path) -> bool:
    """Copies an earlier download, if that is still what the bucket holds."""
    with contextlib.suppress(FileNotFoundError, NotADirectoryError, IsADirectoryError):
        if one.crc32c and _is_same(one, earlier):
            shutil.copyfile(earlier, file)
            return True
    return False


def _download(objects: Sequence[Object], root: Path, url: str) -> None:
    from jaxtrain.storage.buckets import client, with_retries

    urls, files = [f"gs://{one.name}" for one in objects], [root / one.name for one in objects]

    def get() -> None:
        try:
            # Lists are taken as they are, not as globs. One stream a file keeps memory small.
            client().get(urls, list(map(str, files)), concurrency=1)
        except OSError as error:
            if not is_disk_full(error):
                raise
            raise ConfigError(  # Or it would be waited out, as a failure of the bucket.
                f"{url} does not fit into the cache in {cache_root()}: {error.strerror}. Set "
                "JAXTRAIN_CACHE to a folder with free space."
            ) from error

    try:
        with_retries(url, get)
    except FileNotFoundError:
        raise DataError(f"A file of {url} was removed while it was fetched. Try again.") from None
    for one, file in zip(objects, files, strict=True):
        if one.crc32c and not _is_same(one, file):
            raise DataError(
                f"gs://{one.name} changed while it was fetched, or arrived damaged. Try again."
            )


def _is_same(one: Object, file: Path) -> bool:
    return file.stat().st_size == one.size and crc32c_of(file) == one.crc32c
