"""`LogFile`: a file that only grows, on a disk or in a bucket, and knows its own checksum."""

import contextlib
import os
import time
import zlib
from pathlib import Path
from typing import Any, cast

from jaxtrain.storage.locks import check_held
from jaxtrain.storage.paths import is_remote
from jaxtrain.training.run_folder import sync, write_file, writing

UPLOAD_SECONDS = 60.0


class LogFile:
    """Appends to a disk at once. For a bucket it collects what comes, and sends it once a minute.

    Args:
        found: what the file holds now.
        kept: what it is to hold from now on, in place of that.
    """

    def __init__(self, path: Path, found: bytes = b"", kept: bytes = b"") -> None:
        self.path = path
        self._size, self._crc = len(kept), zlib.crc32(kept)
        self._unsent, self._sent_at = bytearray(), time.monotonic()
        with writing(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            if found != kept and found.startswith(kept) and not is_remote(path):
                os.truncate(path, len(kept))
            elif found != kept or not path.exists():
                write_file(path, kept)

    @property
    def checksum(self) -> list[int]:
        """The length and CRC-32 of all that has been appended, for `starts_with`."""
        return [self._size, self._crc]

    def append(self, data: bytes) -> None:
        """Adds all of `data` or, if it raises, none."""
        if not is_remote(self.path):
            self._write(data)
        elif time.monotonic() - self._sent_at >= UPLOAD_SECONDS:
            self._send(data)
        else:
            self._unsent += data
        self._size, self._crc = self._size + len(data), zlib.crc32(data, self._crc)

    def sync(self) -> None:
        """Waits until all that has been appended would outlast this machine."""
        check_held(self.path)
        if not is_remote(self.path):
            with writing(self.path):
                sync(self.path)
        elif self._unsent:
            self._send(b"")

    def _write(self, data: bytes) -> None:
        check_held(self.path)
        with writing(self.path):
            try:
                with self.path.open("ab") as file:
                    file.write(data)
            except OSError:
                with contextlib.suppress(OSError):  # Half a line would spoil the next one too.
                    os.truncate(self.path, min(self._size, self.path.stat().st_size))
                raise

    def _send(self, more: bytes) -> None:
        sent = self._size - len(self._unsent)
        with writing(self.path):
            cast(Any, self.path).write_after(sent, bytes(self._unsent) + more)
        self._unsent, self._sent_at = bytearray(), time.monotonic()


def read_log(path: Path) -> bytes:
    """What a log holds. One that is missing holds nothing."""
    with writing(path):
        return path.read_bytes() if path.exists() else b""


def starts_with(data: bytes, checksum: list[int]) -> bool:
    """Whether `data` begins with all that a `LogFile` held when it had `checksum`."""
    size, crc = checksum
    return len(data) >= size and zlib.crc32(memoryview(data)[:size]) == crc
