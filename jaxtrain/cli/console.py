"""What reaches the terminal: notices on standard error, and samples on standard output."""

import logging
import sys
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


def show(text: str) -> None:
    """Prints a model's text at once. It cannot drive a terminal, and reaches a pipe as it is."""
    print(printable(text) if sys.stdout.isatty() else text, end="", flush=True)
