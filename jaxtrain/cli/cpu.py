"""Tuning that only applies to training on a CPU. It runs before JAX starts, so it imports none."""

import ctypes
import os
import platform

from jaxtrain.cores import usable_cores

# From glibc's malloc.h.
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_M_MMAP_MAX = -4
_M_ARENA_MAX = -8

# The heap fragments, and ends up holding several copies of a step's buffer. Beyond this size that
# costs gigabytes, and the step is so long that fresh pages add little to it.
LARGEST_KEPT_MB = 128

# A step of adapters does little arithmetic for each byte of its buffer, so fresh pages would take a
# third of its time.
LORA_KEPT_MB = 1200


def keep_freed_memory(largest_mb: int = LARGEST_KEPT_MB) -> None:
    """Stops glibc from handing a step's buffers to the kernel, which must zero them for the next.

    Blocks of up to `largest_mb` (below 2,048) are kept. Call it before any thread starts. It does
    nothing without glibc, or if the user has tuned the allocator through the environment.
    """
    tuned = any(name.startswith("MALLOC_") for name in os.environ)
    if tuned or "glibc.malloc" in os.environ.get("GLIBC_TUNABLES", ""):
        return
    if platform.libc_ver()[0] != "glibc":
        return
    mallopt = ctypes.CDLL(None).mallopt
    if not mallopt(_M_MMAP_THRESHOLD, largest_mb << 20):
        mallopt(_M_MMAP_MAX, 0)  # Older glibc refuses a threshold above 32 MB.
    mallopt(_M_TRIM_THRESHOLD, -1)
    # Other arenas are limited to 64 MB a block, and map anything larger afresh each time.
    mallopt(_M_ARENA_MAX, 1)


def pick_device_count(batch_size: int, accumulation: int = 1) -> int:
    """The most XLA CPU devices, one a usable core at most, that divide a microbatch evenly."""
    rows = max(1, batch_size // accumulation)
    return max(count for count in range(1, usable_cores() + 1) if rows % count == 0)
