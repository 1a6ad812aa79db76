"""How many of the processor's cores this process can use."""

import math
import os
from pathlib import Path

_CGROUP_ROOT = Path("/sys/fs/cgroup")
_OWN_CGROUPS = Path("/proc/self/cgroup")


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
