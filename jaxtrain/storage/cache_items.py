"""Small results in the cache, a file each, that can be made again and so may go at any time."""

import contextlib
import os
import uuid
import zlib
from pathlib import Path

from jaxtrain.storage import cache_space
from jaxtrain.storage.cache import cache_root, digest


def recall(kind: str, key: object) -> bytes | None:
    """What was kept under `key`, if it is there and whole."""
    file = _file(kind, key)
    try:
        stored = file.read_bytes()
    except OSError:
        return None
    with contextlib.suppress(OSError):
        os.utime(file)  # Eviction goes by the last use.
    content = stored[4:]
    return content if stored[:4] == _checksum(file, content) else None


def keep(kind: str, key: object, content: bytes) -> None:
    """Keeps `content` for as long as the cache's limit allows. Raises an OSError if it cannot."""
    file, limit = _file(kind, key), cache_space.size_limit()
    cache_space.make_folder(file.parent)
    cache_space.use(cache_root(), file.parent)
    partial = file.with_stem(uuid.uuid4().hex)  # If a kill leaves it, it is evicted as any other.
    try:
        partial.write_bytes(_checksum(file, content) + content)
        with contextlib.suppress(FileNotFoundError):  # Another process has evicted it already.
            partial.replace(file)
    finally:
        partial.unlink(missing_ok=True)
    cache_space.make_room(cache_root(), len(content), limit)


def _file(kind: str, key: object) -> Path:
    return cache_root() / kind / f"{digest(key)[:32]}{cache_space.ITEM_SUFFIX}"


def _checksum(file: Path, content: bytes) -> bytes:
    return zlib.crc32(content, zlib.crc32(file.name.encode())).to_bytes(4)
