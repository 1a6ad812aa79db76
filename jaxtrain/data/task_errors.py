"""The errors that tasks of every kind share."""

import logging
from collections.abc import Iterator, Sequence, Sized
from contextlib import contextmanager

from jaxtrain.errors import ConfigError, DataError, one_line, printable, some_of

logger = logging.getLogger(__name__)


def check_tasks(specs: Sized, val_fraction: float) -> None:
    """Raises a ConfigError if there is no task, or if `val_fraction` is no share of one."""
    if not 0 <= val_fraction < 1:
        raise ConfigError(f"data.val_fraction is {val_fraction}. Use 0 or more, and less than 1.")
    if not specs:
        raise ConfigError("There is no data. Pass --data PATH, or set data.tasks.")


@contextmanager
def naming(task: str) -> Iterator[None]:
    """Starts the message of an error with the task that it is about."""
    try:
        yield
    except (ConfigError, DataError) as error:
        raise type(error)(printable(f"tasks.{one_line(task)}: {error}")) from error


def tell_of_no_validation(names: Sequence[str]) -> None:
    """Says which tasks have nothing held out."""
    if names:
        logger.warning(
            "%s %s too small to validate on, and train%s without validation. Add data or a "
            "val_path, or raise data.val_fraction.",
            some_of([f"tasks.{one_line(name)}" for name in names], 5),
            *(("is", "s") if len(names) == 1 else ("are", "")),
        )
