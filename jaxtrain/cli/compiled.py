"""Keeps JAX's compiled programs as entries of our cache, with its checksums and its size limit.

JAX's own files are written in place and never replaced, and with zstd, which Python has from 3.14,
they have no checksum: a program with a flipped bit would be run.
"""

from pathlib import Path
from typing import Any

import jax
from jax._src import compilation_cache  # JAX has no public way to give it another store.

from jaxtrain.storage.cache import cache_root, cached, find

_KIND = "compiled"
_jax_file_cache = compilation_cache.get_file_cache


class _Programs:
    """A store of compiled programs, with the interface of JAX's compilation cache."""

    def __init__(self, path: str) -> None:
        self._path = Path(path)

    def get(self, key: str) -> bytes | None:
        entry = find(_KIND, key)
        return (entry.folder / "program").read_bytes() if entry else None

    def put(self, key: str, value: bytes) -> None:
        def write(folder: Path) -> dict[str, Any]:
            (folder / "program").write_bytes(value)
            return {}

        cached(_KIND, key, write)


def cache_programs() -> None:
    """Turns the persistent compilation cache on, unless the user has given JAX a folder."""
    if jax.config.values["jax_compilation_cache_dir"] is None:
        compilation_cache.get_file_cache = _file_cache
        jax.config.update("jax_compilation_cache_dir", str(cache_root() / _KIND))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.05)


def _file_cache(path: str) -> Any:
    return (_Programs(path), path) if path == str(cache_root() / _KIND) else _jax_file_cache(path)
