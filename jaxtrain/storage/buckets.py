"""A path in a bucket that waits out a failure, and never takes one for a missing file."""

import contextlib
import io
import logging
import math
import os
import time
import types
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Self, TypeVar, cast

import aiohttp
import requests
from etils.epath import backend, gpath
from gcsfs.retry import ChecksumError, HttpError
from google.auth.exceptions import GoogleAuthError

from jaxtrain.errors import ConfigError, StorageError
from jaxtrain.storage.locks import check_held

logger = logging.getLogger(__name__)

T = TypeVar("T")
_NETWORK_ERRORS = (aiohttp.ClientError, requests.RequestException, TimeoutError, ChecksumError)


def bucket_path(url: str) -> "BucketPath":
    """The path for `gs://...`, with the client that Orbax shares set up for a changing bucket."""
    shared = client()
    # It would keep each listing for ever, and miss what other processes and Orbax's arrays write.
    shared.dircache.use_listings_cache = False
    shared.dircache.clear()
    # It logs a traceback for each error that it also raises.
    logging.getLogger("gcsfs").setLevel(logging.CRITICAL)
    return BucketPath(url)


def client() -> Any:
    """The fsspec file system behind every `gs://` path."""
    return backend.fsspec_backend.fs("gs://")


def patience() -> float:
    """The seconds for which a failing bucket is tried again."""
    text = os.environ.get("JAXTRAIN_BUCKET_PATIENCE", "600")
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not seconds >= 0:
        raise ConfigError(f"JAXTRAIN_BUCKET_PATIENCE is {text!r:.40}. Give a number of seconds.")
    return seconds


def with_retries(path: os.PathLike[str] | str, action: Callable[[], T]) -> T:
    """Runs `action`, which uses the bucket at `path`, again and again while the bucket fails.

    Raises:
        FileNotFoundError, FileExistsError: where that is the bucket's answer.
        StorageError: if it refuses, or still fails after `patience()` seconds.
    """
    limit, began, pause = patience(), time.monotonic(), 0.0
    while True:
        try:
            return action()
        except (FileNotFoundError, FileExistsError):
            raise
        except (OSError, HttpError, GoogleAuthError, *_NETWORK_ERRORS) as error:
            reason = " ".join(str(error).split())[:300] or type(error).__name__
            if _is_refusal(error):
                raise StorageError(
                    f"The bucket refuses {path}: {reason}. Check this machine's Google Cloud "
                    "credentials, and their rights on the bucket."
                ) from error
            if (waited := time.monotonic() - began) >= limit:
                raise StorageError(
                    f"{path} cannot be reached, after trying for {waited:.0f} s: {reason}. Repeat "
                    "the command when the bucket is back; JAXTRAIN_BUCKET_PATIENCE sets the wait."
                ) from error
            if not pause:
                logger.warning("%s fails: %s. Trying again for up to %g s.", path, reason, limit)
            pause = min(2 * pause + 0.1, 30, limit - waited)
            time.sleep(pause)


def _is_refusal(error: Exception) -> bool:
    if isinstance(error, HttpError):
        return error.code in (400, 401, 403)
    return str(error).startswith("Forbidden")  # How gcsfs reports a 403.


class BucketPath(gpath.PosixGPath):
    """An `epath.Path` whose methods are retried, except on a stream opened for text or writing.

    A folder exists only while a file is in it. A write replaces the whole file in one move.
    """

    def resolve(self, strict: bool = False) -> Self:
        return self  # epath puts the working folder in front, for `absolute` too.

    def mkdir(self, mode: int | None = None, parents: bool = False, exist_ok: bool = False) -> None:
        """Does nothing, as a bucket has no empty folders."""

    def _info(self) -> dict[str, Any]:
        try:
            return self._call("info")
        except FileNotFoundError:
            return {}

    def exists(self) -> bool:
        return bool(self._info())

    def is_dir(self) -> bool:  # epath's answers False to any error.
        return self._info().get("type") == "directory"

    def is_file(self) -> bool:
        return self._info().get("type") == "file"

    def iterdir(self) -> Iterator[Self]:
        # A folder made in the cloud console lists itself.
        paths = (type(self)(f"gs://{name}") for name in self._call("ls"))
        return (path for path in paths if path != self)

    def glob(self, pattern: str) -> Iterator[Self]:
        """Lists one level at a time: gcsfs would list every file of every checkpoint."""
        first, _, rest = pattern.partition("/")
        if first == "**":
            raise NotImplementedError("A bucket is searched with *, not with **.")
        if not set(first) & set("*?["):
            found = [self / first] if rest or (self / first).exists() else []
        else:
            try:
                found = [path for path in self.iterdir() if path.match(first)]
            except FileNotFoundError:
                found = []
        for path in found:
            yield from path.glob(rest) if rest else [path]

    def stat(self) -> Any:
        """epath's result, which Orbax reads, with the size under pathlib's name too."""
        found = with_retries(self, super().stat)
        return types.SimpleNamespace(**vars(found), st_size=found.length)

    def open(self, mode: str = "r", **options: Any) -> Any:
        if mode == "rb":
            return io.BufferedReader(_Reader(self), 2**20)
        return super().open(mode, **options)

    def read_bytes(self) -> bytes:
        return self._call("cat_file")

    def read_text(self, encoding: str | None = None, errors: str | None = None) -> str:
        return self.read_bytes().decode(encoding or "utf-8", errors or "strict")

    def write_bytes(self, data: bytes) -> int:
        self._call("pipe_file", data)
        return len(data)

    def write_text(self, data: str, encoding: str | None = None, errors: str | None = None) -> int:
        self.write_bytes(data.encode(encoding or "utf-8", errors or "strict"))
        return len(data)

    def write_after(self, size: int, data: bytes) -> None:
        """Makes the file its first `size` bytes and then `data`, uploading just `data`.

        A bucket cannot append, but it can join two files.
        """
        if size and self._info().get("size") == size:
            # Not the file's own name, by which TensorBoard would take it for a log.
            tail = self.with_name(f".appending-{zlib.crc32(self.name.encode()):08x}")
            tail.write_bytes(data)
            with contextlib.suppress(FileNotFoundError):
                self._call("merge", [str(self), str(tail)])
            tail.unlink(missing_ok=True)
            # A request that is repeated, because its answer was lost, joins them twice.
            if self._info().get("size") == size + len(data):
                return
        self.write_bytes((self.read_bytes()[:size] if size and self.exists() else b"") + data)

    def touch(self, mode: int = 0o666, exist_ok: bool = True) -> None:
        """Of several jobs that ask at once, just one creates the file."""
        try:
            self._call("pipe_file", b"", mode="create")
        except FileExistsError:
            if not exist_ok:
                raise

    def unlink(self, missing_ok: bool = False) -> None:
        try:
            self._call("rm_file")
        except FileNotFoundError:
            if not missing_ok:
                raise

    def rmtree(self, missing_ok: bool = False) -> None:
        try:
            self._call("rm", recursive=True)
        except FileNotFoundError:
            if not missing_ok:
                raise

    def _call(self, method: str, *arguments: Any, **options: Any) -> Any:
        def attempt() -> Any:
            if method in ("pipe_file", "merge", "rm_file", "rm"):
                check_held(cast(Path, self))  # Each time: an outage can outlast the lease.
            return getattr(client(), method)(str(self), *arguments, **options)

        try:
            return with_retries(self, attempt)
        except FileNotFoundError:
            raise FileNotFoundError(2, "No such file or bucket", str(self)) from None


class _Reader(io.RawIOBase):
    """Reads a file in a bucket piece by piece, with retries."""

    def __init__(self, path: BucketPath) -> None:
        self._path, self._size, self._place = path, path._call("size"), 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self._place = (0, self._place, self._size)[whence] + offset
        return self._place

    def readinto(self, buffer: Any) -> int:
        end = min(self._place + len(buffer), self._size)
        data = self._path._call("cat_file", self._place, end) if self._place < end else b""
        buffer[: len(data)] = data
        self._place += len(data)
        return len(data)

    def readall(self) -> bytes:
        return self.read(max(self._size - self._place, 0)) or b""
