"""Tuning that only applies to training on a CPU. It runs before JAX starts, so it imports none."""

import ctypes
import math
import os
import platform
from pathlib import Path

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

_CGROUP_ROOT = Path("/sys/fs/cgroup")
_OWN_CGROUPS = Path("/proc/self/cgroup")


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


def usable_cores() -> int:
    """The cores that this process may run on, or fewer if a container's quota pays for fewer."""
    affinity = getattr(os, "sched_getaffinity", None)
    cores = len(affinity(0)) if affinity else os.cpu_count() or 1
    return max(1, int(min(cores, *map(_quota, _cgroup_folders()))))


def _cgroup_folders() -> list[Path]:
    """This process's control groups and their ancestors, any of which may hold the quota."""
    try:
        lines = os.fsdecode(_OWN_CGROUPS.read_bytes()).splitlines()
    except OSError:
        lines = []
    folders = [_CGROUP_ROOT]
    for line in lines:
        controllers, _, name = line.partition(":")[2].partition(":")
        if not controllers or "cpu" in controllers.split(","):
            group = Path(name.lstrip("/"))
            folders += [_CGROUP_ROOT / controllers / part for part in (group, *group.parents)]
    return folders


def _quota(folder: Path) -> float:
    """How many cores a control group may keep busy, from the files of cgroup version 2 or 1."""
    for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
        try:
            quota, period = map(int, " ".join((folder / n).read_text() for n in names).split())
        except (OSError, ValueError):
            continue
        if quota > 0 and period > 0:
            return quota / period
    return math.inf
