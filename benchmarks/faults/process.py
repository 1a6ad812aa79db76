"""Runs commands in forks of this process, which has imported everything but never starts JAX.

That spares the imports. All else is the real command, from `jaxtrain.main.main` to its exit.
"""

import atexit
import gc
import importlib
import json
import mmap
import os
import pkgutil
import resource
import select
import signal
import socket
import sys
import threading
import traceback
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

import jaxtrain
from benchmarks.faults import probe
from benchmarks.faults.judge import Failure

HANG_SECONDS = 120
_IMPORTED_LATE = (*("grain", "jaxlib.mlir.dialects.mhlo", "jaxlib.mlir.dialects.builtin"),)


def import_everything() -> None:
    ours = pkgutil.walk_packages(jaxtrain.__path__, "jaxtrain.")
    for name in (*(module.name for module in ours), *_IMPORTED_LATE):
        importlib.import_module(name)
    gc.freeze()  # A child's collector would otherwise touch, and so copy, every page.


class Process:
    """`function` in a child, whose output goes to `log`, or through a pipe if `piped`."""

    def __init__(
        self,
        function: Callable[[], int],
        log: Path,
        *,
        variables: Mapping[str, str] | None = None,
        pause_step: int = probe.NEVER,
        trigger: probe.FileTrigger | None = None,
        piped: bool = False,
    ) -> None:
        self.log, self.status, self.is_paused = log, None, False
        self.board = probe.Board.from_buffer(mmap.mmap(-1, mmap.PAGESIZE))
        self.board.first_step, self.board.pause_step = -1, pause_step
        self._line, theirs = socket.socketpair()
        log.touch()
        self._pipe, output = os.pipe() if piped else (None, os.open(log, os.O_WRONLY | os.O_APPEND))
        sys.stdout.flush()
        self.pid = os.fork()
        if not self.pid:
            self._line.close()
            if self._pipe is not None:
                os.close(self._pipe)
            os.environ.update(variables or {})
            probe.link = probe.Link(self.board, theirs, trigger)
            _run_and_exit(function, output)
        theirs.close()
        os.close(output)

    @property
    def output(self) -> str:
        return self.log.read_text(errors="replace")

    def next_pause(self, seconds: float = HANG_SECONDS) -> bytes | None:
        """Waits for a pause at a step (`s`) or a file (`f`), the exit (empty), or None in vain."""
        if self.status is not None:
            return b""
        if not select.select([self._line], [], [], seconds)[0]:
            return None
        try:
            reason = self._line.recv(1)
        except ConnectionResetError:
            reason = b""
        self.is_paused = bool(reason)
        if not reason:
            self.status = os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])
            self._line.close()
            self.close_pipe()
        return reason

    def wait_for_pause(self) -> bytes:
        if (reason := self.next_pause()) is None:
            raise Failure("hang", f"{self.log.name} did not go on or end in {HANG_SECONDS} s")
        return reason

    def go_on(self, pause_step: int = probe.NEVER) -> None:
        self.board.pause_step = pause_step
        if self.is_paused or self.next_pause(0):  # It may have paused since the last look.
            self.is_paused = False
            try:
                self._line.sendall(b"g")
            except BrokenPipeError:  # A signal has ended it, which `next_pause` will find.
                return

    def wait(self) -> int:
        self.go_on()
        while self.wait_for_pause():
            self.go_on()
        return self.status

    def send(self, number: int) -> None:
        if self.status is None:
            os.kill(self.pid, number)

    def kill(self) -> None:
        self.send(signal.SIGKILL)
        self.is_paused = False
        while self.wait_for_pause():
            pass

    def read_pipe(self) -> None:
        if self._pipe is not None and select.select([self._pipe], [], [], 0)[0]:
            with self.log.open("ab") as file:
                file.write(os.read(self._pipe, 1 << 20))

    def close_pipe(self) -> None:
        """Reads what has been written so far, and goes away as `tee` does."""
        self.read_pipe()
        if self._pipe is not None:
            os.close(self._pipe)
            self._pipe = None


def command(arguments: Sequence[str], log: Path, **options: Any) -> Process:
    """Starts `jaxtrain ARGUMENTS`."""
    from jaxtrain.main import main

    return Process(lambda: main(list(arguments)), log, **options)


def compute(function: Callable[[], Any], log: Path) -> Any:
    """The JSON value of a function that starts JAX."""
    result = log.with_suffix(".json")

    def write() -> int:
        result.write_text(json.dumps(function()))
        return 0

    child = Process(write, log)
    try:
        if child.wait():
            raise Failure("traceback", f"{log.name} ends with: {child.output[-300:]}")
    finally:
        child.kill()
    return json.loads(result.read_text())


def _run_and_exit(function: Callable[[], int], output: int) -> NoReturn:
    """Starts and ends as a fresh interpreter would, without returning into the campaign."""
    status = 1
    try:
        os.dup2(output, 1)
        os.dup2(output, 2)
        sys.stdout, sys.stderr = os.fdopen(1, "w"), os.fdopen(2, "w", buffering=1)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        # A campaign in the background, or under nohup, ignores some of these.
        for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1):
            signal.signal(number, signal.SIG_DFL)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        try:
            probe.link.reach(0)
            status = function()
        except SystemExit as ending:
            status = ending.code
        except BaseException:
            traceback.print_exc()
        threading._shutdown()
        atexit._run_exitfuncs()
        try:
            sys.stdout.flush()
            sys.stderr.flush()
        except OSError:
            status = 120
    finally:
        os._exit(status)
