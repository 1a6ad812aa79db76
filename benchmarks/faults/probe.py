"""The part that runs inside a command: it reports the step, and pauses where it is asked to.

A fault then lands at a chosen step or file operation, however fast or busy the machine is.
"""

import ctypes
import os
import socket
import sys
import threading
from dataclasses import dataclass, field
from typing import Any

NEVER = 2**31
_CHANGES = {"os.mkdir", "os.rename", "os.remove", "os.rmdir", "os.truncate"}


class Board(ctypes.Structure):
    """Memory that a command shares with the campaign. It outlives a kill."""

    _fields_ = (
        ("first_step", ctypes.c_long),  # -1 until training begins.
        ("step", ctypes.c_long),
        ("pause_step", ctypes.c_long),
    )


@dataclass(frozen=True)
class FileTrigger:
    """The `count`th time that Python changes, or else reads, a file with `text` in its path."""

    count: int
    text: str
    changes: bool = True
    from_step: int = 0

    def matches(self, event: str, arguments: tuple[Any, ...]) -> bool:
        if event == "open":
            is_change = bool(arguments[2] & (os.O_WRONLY | os.O_RDWR))
        elif event in _CHANGES:
            is_change = True
        else:
            return False
        # `shutil.rmtree` names each file from a descriptor of its folder, so the path is unknown.
        is_in_tree = event in ("os.remove", "os.rmdir") and arguments[1] != -1
        return is_change == self.changes and (is_in_tree or self.text in str(arguments[0]))


@dataclass
class Link:
    """A command's end of its connection to the campaign."""

    board: Board
    line: socket.socket
    trigger: FileTrigger | None
    _lock: threading.Lock = field(default_factory=threading.Lock)

    def pause(self, reason: bytes) -> None:
        with self._lock:
            self.line.sendall(reason)
            self.line.recv(1)

    def reach(self, step: int) -> None:
        self.board.step = step
        if self.trigger and step >= self.trigger.from_step:  # Not earlier: the hook is slow.
            self._watch_files(self.trigger)
            self.trigger = None
        if step >= self.board.pause_step:
            self.pause(b"s")

    def _watch_files(self, trigger: FileTrigger) -> None:
        left = trigger.count

        def hook(event: str, arguments: tuple[Any, ...]) -> None:
            nonlocal left
            if left > 0 and trigger.matches(event, arguments):
                left -= 1
                if not left:
                    self.pause(b"f")

        sys.addaudithook(hook)


link: Link | None = None


def callback() -> Any:
    """What a run's `callbacks` key names. It saves no state and changes nothing."""
    import jaxtrain

    class Probe(jaxtrain.Callback):
        def on_train_begin(self, trainer: Any) -> None:
            link.board.first_step = link.board.step = trainer.step

        def on_train_batch_end(self, trainer: Any, metrics: Any) -> None:
            link.reach(trainer.step)

    return Probe()


def reward(completions: list[str]) -> list[float]:
    """What a run's `grpo.rewards` names. It tells a random model's answers apart."""
    return [sum(text.encode()) % 7 for text in completions]
