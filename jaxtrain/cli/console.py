"""What reaches the terminal: notices on standard error, and samples on standard output."""

import contextlib
import logging
import os
import sys
import warnings
from collections.abc import Iterator
from typing import Any, NoReturn

from jaxtrain.errors import printable
from jaxtrain.terminal import LossyStream


class AnswerLost(Exception):
    """What a command was run for could not be written to standard output."""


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


def guard_streams() -> None:
    """From here to the exit, no text and no lost reader can make a `print` fail."""
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:
            # It was closed at the start. The next file to be opened would get its descriptor, and
            # with it whatever compiled code prints.
            null = os.open(os.devnull, os.O_RDWR)
            os.set_inheritable(null, True)
            setattr(sys, name, os.fdopen(null, mode))
    for name in ("stdout", "stderr"):
        stream = getattr(sys, name)
        if hasattr(stream, "reconfigure"):
            stream.reconfigure(errors="backslashreplace")
        setattr(sys, name, LossyStream(stream))


@contextlib.contextmanager
def answering() -> Iterator[None]:
    """For a command whose result is its standard output: losing that raises AnswerLost."""

    def give_up(error: OSError) -> NoReturn:
        raise AnswerLost(f"Cannot write to standard output: {error.strerror}.") from error

    stdout: Any = sys.stdout
    stdout.on_loss = give_up
    try:
        yield
        stdout.flush()
    finally:
        stdout.on_loss = None


def show(text: str) -> None:
    """Prints a model's text at once. It cannot drive a terminal, and reaches a pipe as it is."""
    print(printable(text) if sys.stdout.isatty() else text, end="", flush=True)
