"""Which of a task's items are held out for validation.

An item's side follows from a mark of its own content, so no edit of other items, no order and no
seed can move it.
"""

import hashlib
from typing import NamedTuple

import numpy as np

MARK = np.dtype("<u4")


def mark_of(content: bytes | memoryview) -> int:
    """A number that is evenly spread over the values of `MARK`."""
    return int.from_bytes(hashlib.sha256(content).digest()[:4], "little")


class Split(NamedTuple):
    """How much is held out. Runs of formats 1 and 2 drew the items by place, with a `seed`."""

    fraction: float = 0.0
    seed: int | None = None

    def sides(self, marks: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The ascending indices of the items that are trained on, and of those held out.

        If all would be held out, none is.
        """
        if self.seed is None:
            is_held = marks < self.fraction * 2.0**32
            is_held &= not is_held.all()
            return np.flatnonzero(~is_held), np.flatnonzero(is_held)
        # Unlike Generator's methods, a bit generator's raw stream is the same in every NumPy.
        order = np.argsort(np.random.PCG64(self.seed % 2**64).random_raw(len(marks)), kind="stable")
        count = self.drawn_of(len(marks))
        return np.sort(order[count:]), np.sort(order[:count])

    def drawn_of(self, count: int) -> int:
        """How many a seed draws: at least one, unless the fraction is 0, but never all."""
        wanted = max(round(self.fraction * count), 1) if self.fraction else 0
        return max(min(wanted, count - 1), 0)
