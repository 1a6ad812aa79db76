"""The trainer's end of `relay.py`."""

import dataclasses
import json
import logging
import queue
import subprocess
import sys
import threading

from jaxtrain.training.trackers.tracker import StepLog, TrackedRun

logger = logging.getLogger(__name__)


class RelayProcess:
    """Starts a relay. One thread writes to it and one shows its notices, so nothing blocks."""

    def __init__(self, tracker: str) -> None:
        self._tracker = tracker
        self._waiting: queue.SimpleQueue[TrackedRun | StepLog | str] = queue.SimpleQueue()
        # In a group of its own, so that it can finish its work when the trainer is killed.
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", f"{__package__}.relay", tracker],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            process_group=0,
        )
        self._listener = threading.Thread(target=self._listen, daemon=True)
        self._listener.start()
        threading.Thread(target=self._write, daemon=True).start()

    def send(self, message: TrackedRun | StepLog) -> None:
        self._waiting.put(message)

    def close(self, outcome: str, patience_s: float) -> None:
        self._waiting.put(outcome)
        self._listener.join(patience_s)
        if self._listener.is_alive():
            logger.warning(
                "%s has not taken all of this run yet, and is left to go on for a few minutes. "
                "Running the same command again sends any numbers that it still lacks.",
                self._tracker,
            )

    def _write(self) -> None:
        assert self._process.stdin is not None
        try:
            with self._process.stdin as pipe:
                while not isinstance(message := self._waiting.get(), str):
                    pipe.write(json.dumps(dataclasses.asdict(message)).encode() + b"\n")
                    pipe.flush()
                pipe.write(json.dumps(message).encode() + b"\n")
        except BrokenPipeError:
            pass  # `_listen` reports it.

    def _listen(self) -> None:
        assert self._process.stdout is not None
        with self._process.stdout as pipe:
            for line in pipe:
                level, notice = json.loads(line)
                logger.log(level, "%s", notice)
        if status := self._process.wait():
            logger.warning(
                "The process that talks to %s has ended with status %d. Training is not affected, "
                "and the next start of this run sends the numbers that the tracker lacks.",
                *(self._tracker, status),
            )
