"""Tuning that only applies to training on a CPU. It runs before JAX starts, so it imports none."""

import contextlib
import ctypes
import functools
import mmap
import os
import platform
import threading
import time
from pathlib import Path

from jaxtrain.cores import usable_cores

# From glibc's malloc.h and mman.h.
_M_TRIM_THRESHOLD = -1
_M_MMAP_MAX = -4
_M_ARENA_MAX = -8
_MADV_HUGEPAGE = 14

# Each device repeats the optimizer's work and exchanges all gradients. Fewer tokens don't repay it.
_DEVICE_TOKENS = 512

_GROWTH = 64 << 20
_WATCH_SECONDS = 0.05


@functools.cache
def keep_freed_memory() -> None:
    """Stops glibc from handing a step's buffers to the kernel, which must zero them for the next.

    Fresh pages take up to a third of a step, and more with several devices, whose faults wait for
    one another. Call it before any thread starts. It does nothing without glibc, or if the user has
    tuned the allocator through the environment.
    """
    tuned = any(name.startswith("MALLOC_") for name in os.environ)
    if tuned or "glibc.malloc" in os.environ.get("GLIBC_TUNABLES", ""):
        return
    if platform.libc_ver()[0] != "glibc":
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_MAX, 0)
    libc.mallopt(_M_TRIM_THRESHOLD, -1)
    # Other arenas are limited to 64 MB a block, and map anything larger afresh each time.
    libc.mallopt(_M_ARENA_MAX, 1)
    threading.Thread(target=_tend_heap, args=[libc], name="jaxtrain-heap", daemon=True).start()


def _tend_heap(libc: ctypes.CDLL) -> None:
    """Asks for huge pages as the heap grows, and at each new peak gives its free pages back.

    Now and then glibc cannot put an aligned block where one of the same size was, and a step's
    buffer moves. The hole must not stay resident, and the new place should be quick to fill.
    """
    libc.sbrk.restype, libc.sbrk.argtypes = ctypes.c_size_t, [ctypes.c_ssize_t]
    libc.madvise.argtypes = [ctypes.c_size_t, ctypes.c_size_t, ctypes.c_int]
    start = advised = libc.sbrk(0) & -mmap.PAGESIZE
    with contextlib.suppress(OSError):  # Without /proc, the heap stays as it is.
        peak = 0
        while True:
            time.sleep(_WATCH_SECONDS)
            if (end := libc.sbrk(0)) > advised + _GROWTH:
                libc.madvise(start, end - start, _MADV_HUGEPAGE)
                advised = end
            if (resident := _resident_bytes()) > peak + _GROWTH:
                libc.malloc_trim(ctypes.c_size_t(2**46))  # The heap's free end is used first.
                peak = max(peak, min(resident, _resident_bytes()))


def _resident_bytes() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE


def pick_device_count(batch_size: int, accumulation: int = 1, seq_len: int | None = None) -> int:
    """The most XLA CPU devices, one a usable core at most, that divide a microbatch evenly.

    Where rows are known to have `seq_len` tokens, each device must get `_DEVICE_TOKENS`.
    """
    rows = max(1, batch_size // accumulation)
    most = min(usable_cores(), max(1, rows * seq_len // _DEVICE_TOKENS) if seq_len else rows)
    return max(count for count in range(1, most + 1) if rows % count == 0)
