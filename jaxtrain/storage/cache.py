"""The on-disk cache of prepared data: built once under a lock, and verified at every use."""

import contextlib
import hashlib
import json
import logging
import os
import shutil
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jaxtrain.errors import ConfigError
from jaxtrain.storage import cache_space
from jaxtrain.storage.cache_space import MANIFEST
from jaxtrain.storage.locks import locked

logger = logging.getLogger(__name__)

# Part of every key. Raise it when the same input would now be prepared differently.
_FORMAT = 6
_LARGE_BYTES = 64 << 20
_large_sums: dict[tuple[int, ...], int] = {}


@dataclass(frozen=True)
class CacheEntry:
    """A finished folder of the cache, and what its builder returned."""

    folder: Path
    metadata: dict[str, Any]


def cache_root() -> Path:
    """`$JAXTRAIN_CACHE`, else `$XDG_CACHE_HOME/jaxtrain`, else `~/.cache/jaxtrain`."""
    if chosen := os.environ.get("JAXTRAIN_CACHE"):
        return Path(chosen).expanduser().absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").absolute() / "jaxtrain"


def digest(value: object) -> str:
    """A hash of anything that JSON can hold."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def cached(
    kind: str,
    key: object,
    build: Callable[[Path], dict[str, Any]],
    check: Callable[[], None] = lambda: None,
    *,
    wait: bool = True,
) -> CacheEntry:
    """The entry for `key`, built first if it is missing or damaged.

    Args:
        kind: The subfolder of the cache.
        key: JSON values that determine the entry's content.
        build: Writes files into the empty folder it is given, and returns their metadata as JSON.
            The folder is renamed afterwards, so the metadata must not hold its path.
        check: Raises if the sources are no longer those of `key`. Nothing is kept then.
        wait: Whether to wait for another process that is building it, or raise BlockingIOError.
    """
    if entry := find(kind, key):
        return entry
    folder, limit = _folder(kind, key), cache_space.size_limit()
    try:
        cache_space.make_folder(folder.parent)
        cache_space.use(cache_root(), folder)
        with locked(folder.with_suffix(".lock"), wait=wait):
            if entry := _open_whole(folder):
                return entry
            if folder.exists():
                logger.warning("The cache entry %s is damaged, and is being made again.", folder)
            entry, size = _build(folder, build, check)
        cache_space.make_room(cache_root(), size, limit)
    except BlockingIOError:
        raise
    except OSError as error:
        raise ConfigError(
            f"Cannot write to the cache in {cache_root()}: {error.strerror or error}. "
            "Set JAXTRAIN_CACHE to a writable folder with free space."
        ) from error
    return entry


def find(kind: str, key: object) -> CacheEntry | None:
    """The entry for `key`, if every byte of it is as it was built."""
    folder = _folder(kind, key)
    with contextlib.suppress(OSError):  # A cache that cannot be written can still be read.
        cache_space.use(cache_root(), folder)
    return _open_whole(folder)


def _folder(kind: str, key: object) -> Path:
    return cache_root() / kind / digest([_FORMAT, key])[:32]


def _open_whole(folder: Path) -> CacheEntry | None:
    try:
        manifest = (folder / MANIFEST).read_bytes()
        content = json.loads(manifest)["content"]
        if manifest != _manifest(content):
            return None
        whole = all(_checksum(folder / name) == sum_ for name, sum_ in content["files"].items())
        return CacheEntry(folder, content["metadata"]) if whole else None
    except (OSError, ValueError, KeyError, TypeError):
        return None


def _manifest(content: dict[str, Any]) -> bytes:
    sha256 = hashlib.sha256(json.dumps(content).encode()).hexdigest()
    return json.dumps({"sha256": sha256, "content": content}).encode()


def _checksum(file: Path) -> list[int]:
    """The size and the CRC-32. A process reads a large file once, unless it is written to."""
    status = file.stat()
    if status.st_size < _LARGE_BYTES:
        return [status.st_size, _crc32(file)]
    version = status.st_dev, status.st_ino, status.st_mtime_ns, status.st_ctime_ns
    if version not in _large_sums:
        if status.st_size > 10**9:
            logger.info("Checking %.1f GB in the cache", status.st_size / 1e9)
        _large_sums[version] = _crc32(file)
    return [status.st_size, _large_sums[version]]


def _crc32(file: Path) -> int:
    crc = 0
    with file.open("rb", buffering=0) as opened:
        while block := opened.read(1 << 20):
            crc = zlib.crc32(block, crc)
    return crc


def _build(
    folder: Path, build: Callable[[Path], dict[str, Any]], check: Callable[[], None]
) -> tuple[CacheEntry, int]:
    """The entry and its size. A damaged one stays until then, since a live run may be reading."""
    # The lock makes fixed names safe, and the next builder then clears what a kill left behind.
    partial, replaced = folder.with_suffix(".partial"), folder.with_suffix(".replaced")
    for stale in (partial, replaced):
        shutil.rmtree(stale, ignore_errors=True)
    partial.mkdir()
    try:
        metadata = build(partial)
        check()
        files = [file for file in partial.rglob("*") if file.is_file()]
        sums = {file.relative_to(partial).as_posix(): _checksum(file) for file in files}
        manifest = _manifest({"files": sums, "metadata": metadata})
        (partial / MANIFEST).write_bytes(manifest)
        for file in (*files, partial / MANIFEST):
            with file.open("r+b") as written:
                os.fsync(written.fileno())
        if folder.exists():
            folder.rename(replaced)
        partial.rename(folder)
    finally:
        for stale in (partial, replaced):
            shutil.rmtree(stale, ignore_errors=True)
    entry = CacheEntry(folder, json.loads(manifest)["content"]["metadata"])
    return entry, len(manifest) + sum(size for size, _ in sums.values())
