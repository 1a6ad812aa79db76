"""Preparing many files a shard at a time: on all cores, and shared between processes.

Each shard is an entry of the cache, keyed by its own content. So neither a kill nor an added file
repeats finished work, and processes that see one cache each take the shards that no other has.
"""

import functools
import os
import queue
import shutil
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from jaxtrain.cores import usable_cores
from jaxtrain.storage.cache import CacheEntry, cache_root, cached, find
from jaxtrain.workers import start_workers

Item = TypeVar("Item")

# An entry costs some milliseconds. Past this many files, small ones share shards of this size.
_FILES_ALONE, _SHARD_BYTES = 256, 4 << 20
# The tokenizer spreads each call over all cores. More threads would only wait for Python's lock.
_MOST_THREADS = 8
_MOST_PROCESSES, _SECONDS_WORTH_PROCESSES = 32, 2.0

_this_thread = threading.local()


class Shard(NamedTuple):
    """One entry's `key`, `build` and `check`, as `cached` takes them."""

    key: object
    build: Callable[[Path], dict[str, Any]]
    check: Callable[[], None] = lambda: None


class _Abandoned(Exception):
    """Ends a thread's shard, since the whole preparation has failed or been interrupted."""


def in_groups(
    items: Sequence[Item], hash_and_size: Callable[[Item], tuple[str, int]]
) -> list[list[Item]]:
    """Runs of neighbouring items, each for one shard.

    Where a run ends depends on that item's own hex hash and size, so a new item changes one run.
    """
    groups: list[list[Item]] = [[]]
    for item in items:
        sha256, size = hash_and_size(item)
        is_alone = len(items) <= _FILES_ALONE or size >= _SHARD_BYTES
        if is_alone:
            groups += [[item], []]
        else:
            groups[-1].append(item)
            groups += [[]] if int(sha256[:8], 16) % _SHARD_BYTES < size else []
    return [group for group in groups if group]


def thread_count() -> int:
    """The most shards that are worth preparing at once."""
    return min(usable_cores(), _MOST_THREADS)


def cached_shards(
    kind: str,
    shards: Sequence[Shard],
    announce: Callable[[list[int]], None] | None = None,
    threads: int = 1,
    *,
    in_processes: bool = False,
) -> list[CacheEntry]:
    """Each shard's entry. If any are to be built, `announce` first gets their numbers.

    Of several shards that fail, the first one's error is raised.

    Args:
        threads: for builders that let go of Python's lock.
        in_processes: for those that do not. The shards must then pickle.
    """

    def build(number: int) -> None:
        entries[number] = _build_unless_claimed(kind, shards, number)

    entries = [find(kind, shard.key) for shard in shards]
    missing = [number for number, entry in enumerate(entries) if entry is None]
    if missing and announce:
        announce(missing)
    if in_processes and len(missing) > 2:
        start, busy = time.perf_counter(), time.process_time()
        build(missing.pop(0))
        seconds = time.perf_counter() - start
        # The first shard has shown how long one takes, and how many cores it keeps busy.
        count = round(usable_cores() / max((time.process_time() - busy) / seconds, 1))
        if count > 1 and seconds * len(missing) > _SECONDS_WORTH_PROCESSES:
            _in_processes(kind, shards, missing, min(count, len(missing), _MOST_PROCESSES))
            missing = []
    if min(threads, len(missing)) > 1:
        _on_threads(build, missing, threads)
    else:
        for number in missing:
            build(number)
    # This waits for the shards that other processes are building.
    return [entry or cached(kind, *shard) for entry, shard in zip(entries, shards, strict=True)]


def _build_unless_claimed(kind: str, shards: Sequence[Shard], number: int) -> CacheEntry | None:
    try:
        return cached(kind, *shards[number], wait=False)
    except BlockingIOError:
        return None


def _in_processes(kind: str, shards: Sequence[Shard], numbers: list[int], count: int) -> None:
    """Builds these shards in `count` processes: this one, and `count - 1` workers."""
    build = functools.partial(_build_unless_claimed, kind, shards)
    workers, idle = start_workers(build, count - 1), queue.SimpleQueue[Callable[[int], object]]()
    idle.put(build)
    for worker in workers:
        idle.put(worker.ask)

    def hand_out(number: int) -> None:
        builder = idle.get()
        try:
            builder(number)
        finally:
            idle.put(builder)

    def end_workers() -> None:
        for worker in workers:
            worker.kill()

    try:
        _on_threads(hand_out, numbers, len(workers) + 1, end_workers)
    finally:
        for worker in workers:
            worker.close()


def _on_threads(
    function: Callable[[int], None],
    numbers: list[int],
    count: int,
    at_end: Callable[[], None] = lambda: None,
) -> None:
    abandoned = threading.Event()

    def start() -> None:
        _this_thread.abandoned = abandoned

    with ThreadPoolExecutor(count, "jaxtrain-shard", start) as threads:
        try:
            list(threads.map(function, numbers))
        finally:
            abandoned.set()
            at_end()


def until_abandoned(items: Iterable[Item]) -> Iterator[Item]:
    """`items`, for a shard's long loop, which an error elsewhere or a Ctrl-C then ends promptly."""
    abandoned = getattr(_this_thread, "abandoned", None)
    for item in items:
        if abandoned is not None and abandoned.is_set():
            raise _Abandoned
        yield item


def describe_need(size: float) -> str:
    """The words for an estimate of the bytes that are about to be added to the cache."""
    folders = cache_root(), *cache_root().parents
    free = shutil.disk_usage(next(filter(os.path.exists, folders))).free
    shortage = f", whose disk has only {free / 1e6:,.0f} MB free" if size > free else ""
    return f"about {size / 1e6:,.1f} MB of the cache{shortage}"
