"""What reaches the terminal: notices on standard error, and a second Ctrl-C."""

import logging
import os
import signal
import sys
import threading
import warnings
from typing import Any

from jaxtrain.errors import printable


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


def exit_on_second_interrupt() -> None:
    """Python's own handlers wait for compiled code to return; a thread on this pipe does not."""
    if os.name != "posix" or threading.current_thread() is not threading.main_thread():
        return
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    signal.set_wakeup_fd(writer)

    def watch() -> None:
        for message in ("Finishing the step and saving. Ctrl-C again exits at once.", "Exiting."):
            while os.read(reader, 1)[0] != signal.SIGINT:
                pass
            os.write(2, f"\n{message}\n".encode())
        os.write(2, b"\x1b[?25h" if os.isatty(2) else b"")  # The progress bar hid the cursor.
        os._exit(128 + signal.SIGINT)

    threading.Thread(target=watch, daemon=True, name="second-interrupt").start()
