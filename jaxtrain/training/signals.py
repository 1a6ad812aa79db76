"""Turns a signal that would end the process into a request that the loop honours after the step."""

import contextlib
import ctypes
import signal
import threading
from collections.abc import Callable, Iterator
from typing import Any

# A closed terminal, Ctrl-\, and the warnings that schedulers send ahead of a time limit.
_UNLESS_HANDLED = ("SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2", "SIGXCPU")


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
    numbers = _signals_to_take() if is_main else []
    previous = {number: signal.signal(number, handle) for number in numbers}
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)


def _signals_to_take() -> list[int]:
    """SIGINT and SIGTERM unless they are ignored, and the others if they would kill."""
    usual = [signal.SIGINT, signal.SIGTERM]
    others = [getattr(signal, name) for name in _UNLESS_HANDLED if hasattr(signal, name)]
    return [
        *(number for number in usual if signal.getsignal(number) != signal.SIG_IGN),
        *(number for number in others if _has_default_action(number)),
    ]


def _has_default_action(number: int) -> bool:
    """`signal.getsignal` does not see handlers set from C, as by `faulthandler.register`."""
    get_handler = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int)(
        ("PyOS_getsig", ctypes.pythonapi)
    )
    return get_handler(number) is None
