"""A lock that a kill never leaves stuck: `flock` where there is one, and a lease elsewhere."""

import contextlib
import errno
import fcntl
import logging
import os
import socket
import threading
import time
import uuid
from collections.abc import Iterator
from pathlib import Path

from jaxtrain.errors import StorageError

logger = logging.getLogger(__name__)

RENEW_SECONDS = 3.0
EXPIRE_SECONDS = 20.0
_NO_FLOCK = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)
_RELEASED = b"released"
_guards: dict["_Lease", Path] = {}


@contextlib.contextmanager
def locked(path: Path, *, wait: bool = False, guards: Path | None = None) -> Iterator[None]:
    """Holds the lock named `path`, on a disk or in a bucket, against other processes and threads.

    Args:
        wait: waits for a live holder to finish, rather than raising BlockingIOError.
        guards: the folder for which `check_held` then answers.
    """
    if isinstance(path, Path):  # A bucket's path is not.
        with path.open("ab") as file:
            if _flock(file.fileno(), wait):
                try:
                    yield
                finally:
                    fcntl.flock(file, fcntl.LOCK_UN)  # A forked child may have the file open too.
                return
    lease = _Lease(path.with_name(f"{path.name}.lease"), wait)
    if guards is not None:
        _guards[lease] = guards
    try:
        yield
    finally:
        _guards.pop(lease, None)
        lease.release()


def check_held(path: Path) -> None:
    """Call before writing `path`. Raises StorageError if another job has taken its folder over.

    It costs nothing while the lease is fresh, or under `flock`, which cannot be lost.
    """
    for lease, folder in list(_guards.items()):
        is_guarded = path.is_relative_to(folder) and not path.is_relative_to(lease.folder)
        if is_guarded and not lease.is_held():
            raise StorageError(
                f"Another job has taken {folder} over, while this one was stalled or cut off from "
                "it. This one stops, and writes nothing more there."
            )


def _flock(descriptor: int, wait: bool) -> bool:
    """Locks an open file. Gives False if the file system has no `flock`."""
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
    except OSError as error:
        if error.errno in _NO_FLOCK:
            return False
        raise
    return True


class _Lease:
    """Numbered files in a folder. Whoever created the highest holds the lease, and rewrites it.

    Only one job can create a number. A contender watches for a change by its own clock, so the
    machines' clocks need not agree.
    """

    def __init__(self, folder: Path, wait: bool) -> None:
        self.folder = folder
        folder.mkdir(exist_ok=True)
        self._is_lost, self._ending = False, threading.Event()
        while not self._take():
            if not wait:
                raise BlockingIOError(errno.EAGAIN, "The lock is held", str(folder))
        self._thread = threading.Thread(target=self._keep, name="jaxtrain-lease", daemon=True)
        self._thread.start()

    def _take(self) -> bool:
        last = max(self._numbers(), default=0)
        theirs = self._read(last)
        if last and not self._is_abandoned(last, theirs):
            return False
        self._number = last + 1
        try:
            self._file(self._number).touch(exist_ok=False)
        except FileExistsError:
            return False
        # The holder writes and then looks for us; we write and then look for it. One must notice.
        if self._read(last) not in (theirs, _RELEASED) or not self._renew():
            self._file(self._number).unlink(missing_ok=True)
            self._is_lost = False
            return False
        for number in self._numbers():
            if number < self._number:
                self._file(number).unlink(missing_ok=True)
        return True

    def _is_abandoned(self, number: int, seen: bytes | None) -> bool:
        if seen == _RELEASED or _names_dead_process(seen or b""):
            return True
        logger.info(
            "Waiting up to %g s to see whether the holder of %s lives.", EXPIRE_SECONDS, self.folder
        )
        deadline = time.monotonic() + EXPIRE_SECONDS
        while True:
            time.sleep(RENEW_SECONDS / 3)
            is_expired = time.monotonic() > deadline
            if (now := self._read(number)) != seen:
                return now == _RELEASED
            if is_expired:
                return True

    def is_held(self) -> bool:
        # The wall clock, unlike the monotonic one, goes on while a machine is suspended.
        is_fresh = 0 <= time.time() - self._renewed_at < 2 * RENEW_SECONDS
        return not self._is_lost and (is_fresh or self._renew())

    def _renew(self) -> bool:
        began = time.time()
        self.folder.mkdir(exist_ok=True)
        self._file(self._number).write_text(f"{_machine()} {os.getpid()} {uuid.uuid4().hex}\n")
        self._is_lost |= max(self._numbers(), default=0) > self._number
        self._renewed_at = began
        return not self._is_lost

    def _keep(self) -> None:
        while not self._ending.wait(RENEW_SECONDS) and not self._is_lost:
            with contextlib.suppress(OSError, StorageError):  # The next write meets it too.
                self._renew()
        with contextlib.suppress(OSError, StorageError):
            if not self._is_lost:
                self._file(self._number).write_bytes(_RELEASED)

    def release(self) -> None:
        """Does not wait long for storage that is down: the lease then expires by itself."""
        self._ending.set()
        self._thread.join(RENEW_SECONDS)

    def _file(self, number: int) -> Path:
        return self.folder / str(number)

    def _numbers(self) -> list[int]:
        return [int(path.name) for path in self.folder.glob("*") if path.name.isdecimal()]

    def _read(self, number: int) -> bytes | None:
        try:
            return self._file(number).read_bytes()
        except FileNotFoundError:
            return None


def _machine() -> str:
    """A name for this machine and its namespace of process ids. It is known only on Linux."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{socket.gethostname()}/{boot}/{os.readlink('/proc/self/ns/pid')}"
    except OSError:
        return "unknown"


def _names_dead_process(note: bytes) -> bool:
    """Whether the holder ran on this machine and is gone, so that there is no need to wait."""
    words = note.decode(errors="replace").split()
    is_here = len(words) == 3 and words[0] == _machine() != "unknown" and words[1].isdecimal()
    try:
        if is_here:
            os.kill(int(words[1]), 0)
    except (OSError, OverflowError) as error:
        return isinstance(error, ProcessLookupError)
    return False
