"""The errors that jaxtrain raises on purpose. Each message names the cause and what to do."""

import contextlib
import difflib
import errno
import os
import re
from collections.abc import Iterable, Iterator, Sequence

# The folders that hold copies of remote files, and what messages say in their place.
_COPIES: dict[str, str] = {}


class JaxtrainError(Exception):
    """An expected failure: the command line shows the message without a traceback."""

    is_on_all_processes = False

    def __str__(self) -> str:
        return as_given(super().__str__())


class ConfigError(JaxtrainError, ValueError):
    """A wrong setting or argument. The command line exits with status 2."""


class DataError(JaxtrainError, ValueError):
    """A file or dataset that cannot be used as it is. The command line exits with status 2."""


class CheckpointError(JaxtrainError):
    """A checkpoint or run folder that cannot be written or read."""


class StorageError(JaxtrainError):
    """A bucket that refuses or stays down. It is no OSError, so nothing takes it for damage."""


class NonFiniteError(JaxtrainError, FloatingPointError):
    """Training keeps producing NaN or infinity."""


class Interrupted(KeyboardInterrupt):
    """A signal ended `Trainer.fit`, after a save if the trainer has a run folder."""

    def __init__(self, signal_number: int, message: str) -> None:
        super().__init__(message)
        self.signal_number = signal_number


def is_peer_lost(error: BaseException) -> bool:
    """Whether `error` is JAX's report that an exchange with another process failed."""
    signs = r"Gloo [\w -]+ failed|NCCL operation .* failed|CoordinationService"
    return re.search(signs, str(error)) is not None


def is_disk_full(error: BaseException) -> bool:
    """Whether a write failed for lack of space, of quota, or of leave to make a file so large."""
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


@contextlib.contextmanager
def naming_file(path: object) -> Iterator[None]:
    """Gives an OSError the file's name, which Python leaves out where a write or a sync fails."""
    try:
        yield
    except OSError as error:
        if error.errno and error.filename is None:
            error.filename = str(path)
        raise


def did_you_mean(name: str, choices: Iterable[str]) -> str:
    """A sentence, with a leading space, that offers the choice nearest to `name`; or nothing."""
    nearest = difflib.get_close_matches(name, list(choices), n=1)
    return f" Did you mean {one_line(nearest[0])}?" if nearest else ""


def some_of(names: Sequence[object], most: int = 12) -> str:
    """The first few names and a count of the rest, for a message."""
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(map(str, names[:most])) + more


def show_as(folder: os.PathLike[str], prefix: str) -> None:
    """Has messages name the files in a folder of copies by where they came from."""
    for spelling in (os.fspath(folder), os.path.realpath(folder)):
        _COPIES[os.path.join(spelling, "")] = prefix


def as_given(text: str) -> str:
    """`text` with the paths of copies replaced by those that the user gave."""
    for folder, prefix in list(_COPIES.items()):
        text = text.replace(folder, prefix)
    return text


def printable(text: str) -> str:
    """`text` with control characters spelled out, so that users' text cannot drive a terminal.

    So are those that reorder the text around them. Tabs and line feeds stay.
    """
    unsafe = r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]"
    return re.sub(unsafe, lambda match: match[0].encode("unicode_escape").decode(), as_given(text))


def one_line(name: str) -> str:
    """A user's name for something, fit to stand in a message: it cannot start a line of its own."""
    return printable(name).replace("\n", "\\n").replace("\t", "\\t")
