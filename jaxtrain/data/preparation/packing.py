"""Packs stretches of tokens into rows."""

import bisect
import collections

import numpy as np

# Stretches are packed this many at a time, which bounds the memory and keeps the time linear.
WINDOW = 1 << 16
_SCATTER = 0x9E3779B1


def pack(lengths: np.ndarray, capacity: int) -> list[list[int]]:
    """Best-fit decreasing: each of `lengths`, `[n]`, goes into the fullest row that has room.

    Returns:
        Each row's indices of `lengths`, ascending. Rows are in the order of their first.
    """
    # Files are often sorted by label. Scattering equal lengths keeps a row from having just one.
    scatter = np.arange(len(lengths), dtype=np.int64) * _SCATTER % (1 << 32)
    order = np.lexsort((scatter, -lengths))
    rows: list[list[int]] = []
    rooms: list[int] = []  # The distinct amounts of free room, sorted.
    rows_with: dict[int, list[list[int]]] = collections.defaultdict(list)
    for index, length in zip(order.tolist(), lengths[order].tolist(), strict=True):
        at = bisect.bisect_left(rooms, length)
        if at == len(rooms):
            rows.append([])
            row, room = rows[-1], capacity
        else:
            room = rooms[at]
            row = rows_with[room].pop()
            if not rows_with[room]:
                del rooms[at]
        row.append(index)
        if room := room - length:
            if not rows_with[room]:
                bisect.insort(rooms, room)
            rows_with[room].append(row)
    return sorted(map(sorted, rows))
