"""Turns SIGTERM and Ctrl-C into a request that the loop honours at the end of the step."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator
from typing import Any


@contextlib.contextmanager
def deferred_signals(notify: Callable[[int], None]) -> Iterator[None]:
    """Calls `notify(number)` for a signal in place of its handler, which is restored afterwards.

    A second Ctrl-C raises KeyboardInterrupt. Off the main thread, where Python allows no
    handlers, this does nothing.
    """
    seen: set[int] = set()

    def handle(number: int, frame: Any) -> None:
        if number == signal.SIGINT and number in seen:
            raise KeyboardInterrupt
        seen.add(number)
        notify(number)

    is_main = threading.current_thread() is threading.main_thread()
    numbers = (signal.SIGINT, signal.SIGTERM) if is_main else ()
    previous = {number: signal.signal(number, handle) for number in numbers}
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
