"""A file's bytes: opening them, gzipped or not, and hashing them."""

import gzip
import hashlib
import io
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from jaxtrain.data.cache import cached
from jaxtrain.data.files.versions import watch
from jaxtrain.errors import DataError

# Smaller files are hashed on every start: it is quick, and trusts no timestamp.
_REMEMBER_DIGEST_BYTES = 64 << 20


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

    unchanged, stat = watch([path]), path.stat()
    if stat.st_size < _REMEMBER_DIGEST_BYTES:
        return read()["sha256"]
    key = [str(path.resolve()), stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns]
    return cached("digests", key, read, unchanged).metadata["sha256"]
