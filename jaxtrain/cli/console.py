"""What reaches the terminal: notices on standard error, and a second Ctrl-C."""

import contextlib
import logging
import os
import signal
import sys
import threading
import warnings
from collections.abc import Iterator
from typing import Any

from jaxtrain.errors import printable

_NO_SIGNAL = 0


class _Notices(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        label = "warning: " if record.levelno >= logging.WARNING else ""
        # Looked up each time, since the progress bar puts its own stream there while it shows.
        print(printable(label + record.getMessage()), file=sys.stderr, flush=True)


def show_notices(level: int = logging.INFO) -> None:
    """Sends jaxtrain's log to standard error as plain lines."""
    logger = logging.getLogger("jaxtrain")
    # Orbax configures the root logger on import, which would print everything twice.
    logger.handlers, logger.propagate = [_Notices()], False
    logger.setLevel(level)
    warnings.showwarning = lambda message, *_, **__: logger.warning("%s", message)
    stream: Any
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):
            stream.reconfigure(errors="backslashreplace")


@contextlib.contextmanager
def exit_on_second_interrupt() -> Iterator[None]:
    """Python's own handlers wait for compiled code to return; a thread on this pipe does not."""
    if os.name != "posix" or threading.current_thread() is not threading.main_thread():
        yield
        return
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    previous = signal.set_wakeup_fd(writer)
    thread = threading.Thread(target=_watch, args=[reader], daemon=True, name="second-interrupt")
    thread.start()
    try:
        yield
    finally:
        signal.set_wakeup_fd(previous)
        # Closing would not wake the thread while a forked child still holds the pipe.
        os.write(writer, bytes([_NO_SIGNAL]))
        thread.join()
        os.close(writer)
        os.close(reader)


def _watch(reader: int) -> None:
    for message in ("Finishing the step and saving. Ctrl-C again exits at once.", "Exiting."):
        while (number := os.read(reader, 1)[0]) != signal.SIGINT:
            if number == _NO_SIGNAL:
                return
        os.write(2, f"\n{message}\n".encode())
    os.write(2, b"\x1b[?25h" if os.isatty(2) else b"")  # The progress bar hid the cursor.
    os._exit(128 + signal.SIGINT)
