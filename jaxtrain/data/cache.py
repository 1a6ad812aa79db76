"""The on-disk cache of prepared data: entries are built once, under a lock, whole or not at all."""

import hashlib
import json
import os
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jaxtrain.errors import ConfigError

# Part of every key. Raise it when the same input would now be prepared differently.
_FORMAT = 3
_MANIFEST = "manifest.json"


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


def cached(kind: str, key: object, build: Callable[[Path], dict[str, Any]]) -> CacheEntry:
    """The entry for `key`, built first if it is missing or damaged.

    Args:
        kind: The subfolder of the cache.
        key: JSON values that determine the entry's content.
        build: Writes files into the empty folder it is given, and returns their metadata as JSON.
            The folder is renamed afterwards, so the metadata must not hold its path.
    """
    folder = cache_root() / kind / digest([_FORMAT, key])[:32]
    if entry := _open_whole(folder):
        return entry

    from filelock import FileLock  # Slow to import, and a warm start takes no lock.

    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(folder.with_suffix(".lock")):
            return _open_whole(folder) or _build(folder, build)
    except OSError as error:
        raise ConfigError(
            f"Cannot write to the cache in {cache_root()}: {error.strerror or error}. "
            "Set JAXTRAIN_CACHE to a writable folder with free space."
        ) from error


def _open_whole(folder: Path) -> CacheEntry | None:
    try:
        manifest = json.loads((folder / _MANIFEST).read_bytes())
        whole = all((folder / name).stat().st_size == n for name, n in manifest["sizes"].items())
        return CacheEntry(folder, manifest["metadata"]) if whole else None
    except (OSError, ValueError, KeyError, TypeError):
        return None


def _build(folder: Path, build: Callable[[Path], dict[str, Any]]) -> CacheEntry:
    # The lock makes one fixed name safe, and the next builder then clears what a kill left behind.
    partial = folder.with_suffix(".partial")
    for stale in (partial, folder):
        shutil.rmtree(stale, ignore_errors=True)
    partial.mkdir()
    try:
        metadata = build(partial)
        files = [file for file in partial.rglob("*") if file.is_file()]
        sizes = {file.relative_to(partial).as_posix(): file.stat().st_size for file in files}
        manifest = json.dumps({"sizes": sizes, "metadata": metadata})
        (partial / _MANIFEST).write_text(manifest, encoding="utf-8")
        for file in [*files, partial / _MANIFEST]:
            with file.open("r+b") as written:
                os.fsync(written.fileno())
        partial.rename(folder)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
    return CacheEntry(folder, json.loads(manifest)["metadata"])
