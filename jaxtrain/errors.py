"""The errors that jaxtrain raises on purpose. Each message names the cause and what to do."""

import difflib
import re
from collections.abc import Iterable


class JaxtrainError(Exception):
    """An expected failure: the command line shows the message without a traceback."""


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


def did_you_mean(name: str, choices: Iterable[str]) -> str:
    """A sentence, with a leading space, that offers the choice nearest to `name`; or nothing."""
    nearest = difflib.get_close_matches(name, list(choices), n=1)
    return f" Did you mean {nearest[0]}?" if nearest else ""


def printable(text: str) -> str:
    """`text` with control characters spelled out, so that users' text cannot drive a terminal."""
    unsafe = r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]"
    return re.sub(unsafe, lambda match: match[0].encode("unicode_escape").decode(), text)
