"""Says now and then how far a long evaluation has come. A short one says nothing."""

import logging
from collections.abc import Iterable, Iterator
from time import monotonic
from typing import TypeVar

logger = logging.getLogger(__name__)

Item = TypeVar("Item")
_SECONDS = 30


def with_progress(items: Iterable[Item], what: str, total: int | None = None) -> Iterator[Item]:
    """Yields `items`, and logs twice a minute how many are done, as in "Answered: 3 of 9"."""
    last = monotonic()
    for done, item in enumerate(items):
        if monotonic() - last >= _SECONDS:
            logger.info("%s: %s%s", what, f"{done:,}", f" of {total:,}" if total else "")
            last = monotonic()
        yield item
