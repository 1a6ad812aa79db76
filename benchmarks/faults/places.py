"""Where a run's files are: a folder, a disk that can be filled, or a bucket on the emulator.

The campaign reads them without jaxtrain, so that it does not share a mistake with it.
"""

import contextlib
import json
import logging
import multiprocessing
import os
import shutil
import signal
import subprocess
import sys
import urllib.parse
import urllib.request
from collections.abc import Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from tests import emulator

_ISOLATED = "JAXTRAIN_CAMPAIGN_ISOLATED"
_UNSHARE = ["unshare", "--map-root-user", "--net", "--mount"]


def isolate() -> bool:
    """Starts this program again with its own mounts and only loopback, if Linux lets it."""
    if _ISOLATED in os.environ:
        return True
    trial = "ip link set lo up && mount -t tmpfs trial /tmp"
    if not shutil.which("unshare"):
        return False
    if subprocess.run([*_UNSHARE, "sh", "-c", trial], capture_output=True).returncode:
        return False
    os.environ[_ISOLATED] = "1"
    script = 'ip link set lo up && exec "$@"'
    os.execvp("unshare", [*_UNSHARE, "sh", "-c", script, "sh", sys.executable, *sys.orig_argv[1:]])


@contextlib.contextmanager
def small_disk(folder: Path) -> Iterator[None]:
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=64m", "campaign", folder], check=True)
    try:
        yield
    finally:
        subprocess.run(["umount", "--lazy", folder], check=True)


@contextlib.contextmanager
def filled(disk: Path, free_bytes: int) -> Iterator[None]:
    """Leaves only so much room on a `small_disk`."""
    ballast = disk / "ballast"
    with ballast.open("wb") as file, contextlib.suppress(OSError):  # A save may take it first.
        os.posix_fallocate(file.fileno(), 0, shutil.disk_usage(disk).free - free_bytes)
    try:
        yield
    finally:
        ballast.unlink()


class Folder:
    def __init__(self, path: Path) -> None:
        self.path, self.address = path, str(path)

    def names(self) -> list[str]:
        files = (Path(top, name) for top, _, names in os.walk(self.path) for name in names)
        return sorted(file.relative_to(self.path).as_posix() for file in files)

    def read(self, name: str) -> bytes:
        return (self.path / name).read_bytes()

    def write(self, name: str, data: bytes) -> None:
        (self.path / name).write_bytes(data)


class Server:
    """The tests' emulator in a process of its own, since a parent of forks must have no threads."""

    def __init__(self) -> None:
        self._line, theirs = multiprocessing.Pipe()
        # Not a multiprocessing.Process, which each command would try to join at its exit.
        self._pid = os.fork()
        if not self._pid:
            try:
                self._serve(theirs)
            finally:
                os._exit(0)
        theirs.close()
        self.url = self._line.recv()
        emulator.point_clients_at(self.url)

    def _serve(self, line: Connection) -> None:
        self._line.close()
        logging.disable()  # It reports each file that is not found.
        server = emulator.Emulator()
        line.send(server.url)
        with contextlib.suppress(EOFError):
            while True:
                name, arguments = line.recv()
                if name == "count_requests":
                    line.send(len(server.requests))
                else:
                    line.send(getattr(server, name)(*arguments))

    def call(self, name: str, *arguments: Any) -> Any:
        self._line.send((name, arguments))
        return self._line.recv()

    def close(self) -> None:
        os.kill(self._pid, signal.SIGKILL)
        os.waitpid(self._pid, 0)


class Bucket:
    def __init__(self, server: Server) -> None:
        self.server, self._name = server, server.call("new_bucket").removeprefix("gs://")
        self.address = f"gs://{self._name}/run"

    def names(self) -> list[str]:
        items = json.loads(self._request(f"storage/v1/b/{self._name}/o")).get("items", [])
        names = (item["name"] for item in items)
        return sorted(name.removeprefix("run/") for name in names if not name.endswith("/"))

    def read(self, name: str) -> bytes:
        return self._request(f"download/storage/v1/b/{self._name}/o/{self._key(name)}?alt=media")

    def write(self, name: str, data: bytes) -> None:
        query = f"uploadType=media&name={self._key(name)}"
        self._request(f"upload/storage/v1/b/{self._name}/o?{query}", data)

    def _key(self, name: str) -> str:
        return urllib.parse.quote(f"run/{name}", safe="")

    def _request(self, path: str, data: bytes | None = None) -> bytes:
        headers = {"Content-Type": "application/octet-stream"}
        request = urllib.request.Request(f"{self.server.url}/{path}", data, headers)
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as answer:
            return answer.read()


Place = Folder | Bucket
