"""Makes Ctrl-C end a command even where Python would lose it or wait."""

import contextlib
import os
import signal
import sys
import threading
import traceback
from collections.abc import Iterator
from types import FrameType
from typing import NoReturn

_NO_SIGNAL = 0


def never_lose_interrupt() -> None:
    """Exits at once where a KeyboardInterrupt would be swallowed, or become another error.

    That is in JAX's callback from the garbage collector, at exit, and while modules are imported.
    """

    def on_signal(number: int, frame: FrameType | None) -> None:
        files = {frame.f_code.co_filename for frame, _ in traceback.walk_stack(frame)}
        if "<frozen importlib._bootstrap>" in files:
            _exit_now()
        raise KeyboardInterrupt

    def on_unraisable(event: "sys.UnraisableHookArgs") -> None:
        if isinstance(event.exc_value, KeyboardInterrupt):
            _exit_now()
        sys.__unraisablehook__(event)

    is_main = threading.current_thread() is threading.main_thread()
    if is_main and signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, on_signal)
        sys.unraisablehook = on_unraisable


@contextlib.contextmanager
def exit_on_second_interrupt() -> Iterator[None]:
    """Exits at once on a second Ctrl-C, even while compiled code runs.

    Python's own handlers wait for that code to return, so a thread watches the signal pipe.
    """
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
        _say(f"\n{message}\n")
    _exit_now()


def _exit_now() -> NoReturn:
    if os.isatty(2):
        _say("\x1b[?25h")  # The progress bar hid the cursor.
    os._exit(128 + signal.SIGINT)


def _say(text: str) -> None:
    with contextlib.suppress(OSError):  # The same Ctrl-C may have ended the reader, such as `tee`.
        os.write(2, text.encode())
