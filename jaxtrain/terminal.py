"""Standard output and error that outlive their reader, so that a lost terminal costs no work."""

import contextlib
import errno
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

_MAY_PASS = (errno.ENOSPC, errno.EDQUOT, errno.EAGAIN)


class LossyStream:
    """A text stream that drops what it cannot write, and is otherwise `stream` itself.

    After a closed pipe, terminal or descriptor, all further text goes to the null device. After a
    full disk, each write is tried again.

    Args:
        on_loss: hears of each error, once the text is dropped.
    """

    def __init__(self, stream: Any, on_loss: Callable[[OSError], None] | None = None) -> None:
        self._stream, self.on_loss = stream, on_loss

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        with self._dropping_on_error():
            self._stream.write(text)
        return len(text)

    def writelines(self, lines: Iterable[str]) -> None:
        for line in lines:
            self.write(line)

    def flush(self) -> None:
        with self._dropping_on_error():
            self._stream.flush()

    @contextlib.contextmanager
    def _dropping_on_error(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            with contextlib.suppress(OSError):  # A notebook's stream has no descriptor.
                self._empty_buffer(for_good=error.errno not in _MAY_PASS)
            if self.on_loss:
                self.on_loss(error)
        except ValueError:
            if not self._stream.closed:
                raise

    def _empty_buffer(self, for_good: bool) -> None:
        """Text that stayed in the buffer would fail again at exit, and make the status 120."""
        descriptor = self._stream.fileno()
        original = None if for_good else os.dup(descriptor)
        null = os.open(os.devnull, os.O_WRONLY)
        if null != descriptor:  # It gets that very number if the descriptor was closed.
            os.dup2(null, descriptor)
            os.close(null)
        self._stream.flush()
        if original is not None:
            os.dup2(original, descriptor)
            os.close(original)


@contextlib.contextmanager
def lossy_output() -> Iterator[None]:
    """Within it, nothing that is printed to `sys.stdout` or `sys.stderr` can fail."""
    redirects = {"stdout": contextlib.redirect_stdout, "stderr": contextlib.redirect_stderr}
    with contextlib.ExitStack() as stack:
        for name, redirect in redirects.items():
            if (stream := getattr(sys, name)) is not None:
                lossy: Any = LossyStream(stream)
                stack.enter_context(redirect(lossy))
                stack.callback(lossy.flush)
        yield
