"""The process between a trainer and a tracker. Its one argument is the tracker's name.

It reads lines of JSON: a `TrackedRun`, any number of `StepLog`s, and the run's outcome. It writes
notices for the trainer to show. It keeps what a tracker that is down has not taken.
"""

import contextlib
import fcntl
import json
import logging
import os
import pkgutil
import signal
import sys
import tempfile
import threading
from collections import deque
from pathlib import Path

from jaxtrain.training.trackers.tracker import TRACKERS, StepLog, TrackedRun, Tracker

_SEND_EVERY_S = 1
_LONGEST_PAUSE_S = 60
# Once the trainer is gone, a tracker that hangs does not keep this process for longer.
_LIFE_ALONE_S = 300


class Relay:
    """Passes rows on as they come, and tries again for as long as the trainer runs."""

    def __init__(self, name: str, run: TrackedRun, notices: int) -> None:
        self._name, self._run, self._notices = name, run, notices
        self._rows: deque[StepLog] = deque()
        self._tracker: Tracker | None = None
        self._outcome = "killed"  # Unless the trainer says otherwise.
        self._is_over = threading.Event()

    def read(self) -> None:
        """Empties the pipe at once, so that a kill of the trainer loses nothing that it sent."""
        for line in sys.stdin.buffer:
            if not line.endswith(b"\n"):
                break
            if isinstance(message := json.loads(line), str):
                self._outcome = message
                break
            self._rows.append(StepLog(**message))
        signal.alarm(_LIFE_ALONE_S)
        self._is_over.set()

    def deliver(self) -> None:
        failures = 0
        while True:
            is_last = self._is_over.is_set()
            try:
                self._send(is_last)
            except Exception as error:
                self._tracker, failures = None, failures + 1
                if is_last or failures == 1:
                    self._report_failure(error, is_last)
            else:
                if failures:
                    self._say(logging.INFO, f"{self._name} is back, and has caught up.")
                failures = 0
            if is_last:
                return
            self._is_over.wait(min(_SEND_EVERY_S * 2 ** min(failures, 10), _LONGEST_PAUSE_S))

    def _send(self, is_last: bool) -> None:
        if self._tracker is None:
            self._tracker = pkgutil.resolve_name(TRACKERS[self._name])(self._run)
            self._say(logging.INFO, f"{self._name}: {self._tracker}")
        assert self._tracker is not None
        rows = list(self._rows.copy())
        try:
            self._tracker.send(rows)
        finally:  # The run has ended, even if the tracker cannot take all of it.
            if is_last:
                self._tracker.finish(self._outcome)
        for _ in rows:
            self._rows.popleft()

    def _report_failure(self, error: Exception, is_last: bool) -> None:
        advice = (
            "Run the same command again to send the numbers that it lacks."
            if is_last
            else "Training goes on, and the tracker catches up when it is back."
        )
        cause = f"{type(error).__name__}: {' '.join(str(error).split()):.300}"
        self._say(logging.WARNING, f"{self._name} cannot take this run ({cause}). {advice}")

    def _say(self, level: int, notice: str) -> None:
        with contextlib.suppress(BrokenPipeError):
            os.write(self._notices, json.dumps([level, notice]).encode() + b"\n")


def main(name: str) -> None:
    notices = os.dup(1)
    os.dup2(2, 1)  # What a client prints is no notice.
    os.nice(10)  # On a CPU, the trainer wants every core.
    # A scheduler signals every process of a job. This one ends when the trainer has.
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, signal.SIG_IGN)
    run = TrackedRun(**json.loads(sys.stdin.buffer.readline()))
    relay = Relay(name, run, notices)
    threading.Thread(target=relay.read, daemon=True).start()
    with Path(tempfile.gettempdir(), f"jaxtrain-{name}-{run.id}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # The relay of a killed start may still be at work.
        relay.deliver()
        os._exit(0)  # A client's own exit hooks may wait for a server that is down.


if __name__ == "__main__":
    main(sys.argv[1])
