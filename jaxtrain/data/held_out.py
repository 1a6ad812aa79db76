"""Which of a task's items are held out for validation."""

import numpy as np


def count_held_out(count: int, fraction: float) -> int:
    """At least one of `count` items, unless `fraction` is 0, but never all."""
    return min(max(round(fraction * count), 1), count - 1) if fraction else 0


def draw_held_out(count: int, fraction: float, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """The ascending indices of the items that are trained on, and of those held out."""
    # Unlike Generator's methods, a bit generator's raw stream is the same in every NumPy.
    order = np.argsort(np.random.PCG64(seed % 2**64).random_raw(count), kind="stable")
    held_out = count_held_out(count, fraction)
    return np.sort(order[held_out:]), np.sort(order[:held_out])
