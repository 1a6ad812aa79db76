"""Keeps each of pytest's workers to its own cores, on Linux.

XLA and Orbax wake threads thousands of times a test, and on a virtual machine a thread is slow to
wake on another core.
"""

import contextlib
import os

_ALL = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []


def take_own_share():
    """Call it before any thread starts."""
    worker = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
    workers = int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", "1"))
    if share := _ALL[worker::workers]:
        os.sched_setaffinity(0, share)


@contextlib.contextmanager
def unrestricted():
    """Threads and processes that start within the block may use every core."""
    if _ALL:
        os.sched_setaffinity(0, _ALL)
    try:
        yield
    finally:
        take_own_share()
