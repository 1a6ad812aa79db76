"""A file's bytes: opening them, compressed or not, and hashing them."""

import gzip
import hashlib
import io
import sys
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from jaxtrain.data.files.versions import watch
from jaxtrain.errors import DataError
from jaxtrain.storage.cache import cached

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

# Published corpora are often packed with `zstd --long=31`, which is past the library's default.
_ANY_WINDOW: dict[int, int] = {zstd.DecompressionParameter.window_log_max: 31}

# Smaller files are hashed on every start: it is quick, and trusts no timestamp.
_REMEMBER_DIGEST_BYTES = 64 << 20


@contextmanager
def open_bytes(path: Path) -> Iterator[io.BufferedReader | gzip.GzipFile | zstd.ZstdFile]:
    """Opens a file, unpacking it if it is gzip or zstd. A failed read is a `DataError`."""
    try:
        with path.open("rb") as file:
            start = file.peek(4)
            is_zstd = start.startswith((b"\x28\xb5\x2f\xfd", b"\x50\x2a\x4d\x18"))
            if is_zstd:
                yield zstd.ZstdFile(file, options=_ANY_WINDOW)
            else:
                yield gzip.GzipFile(fileobj=file) if start.startswith(b"\x1f\x8b\x08") else file
    except (gzip.BadGzipFile, zstd.ZstdError, EOFError, zlib.error) as error:
        kind = "zstd" if is_zstd else "gzip"
        raise DataError(f"{path} is a damaged {kind} file ({error}). Copy it again.") from error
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

    unchanged, stat = watch([path]), path.stat()
    if stat.st_size < _REMEMBER_DIGEST_BYTES:
        return read()["sha256"]
    key = [str(path.resolve()), stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns]
    return cached("digests", key, read, unchanged).metadata["sha256"]
