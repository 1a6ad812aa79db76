"""Batches in step order, read ahead through Grain."""

import functools
import sys
import weakref
from collections.abc import Callable
from typing import Any, Self

from jaxtrain.data.loader.batches import Batch, BatchReader
from jaxtrain.data.loader.columns import as_given
from jaxtrain.workers import Worker, start_workers


class Stream:
    """The endless iterator `read(start)`, `read(start + 1)`, ... `step` is the next to come.

    Each worker, or this process if there are none, has a lane: a Grain dataset of every n-th
    step, whose thread keeps `prefetch` batches ready. Without workers, small batches are read
    and handed over a span of steps at a time. An error closes the stream.
    """

    def __init__(self, read: BatchReader, start: int, workers: int, prefetch: int) -> None:
        self._workers = start_workers(read, workers) if workers else []
        self._read = read
        self._span = read.span() if prefetch and not self._workers else 1
        self._span_batches: list[Batch] = []
        self._readers: list[Callable[[int], Any]] = [worker.ask for worker in self._workers]
        if self._span > 1:
            self._readers = [functools.partial(read.read_span, count=self._span)]
        elif not self._workers:
            self._readers = [read]
        self._prefetch = prefetch
        self._lanes: list[Any] = []
        self._release = weakref.finalize(self, _release, self._workers, self._lanes)
        self._open(start)

    @property
    def closed(self) -> bool:
        """Whether `close` has been called, or an error has ended the stream."""
        return not self._release.alive

    def seek(self, step: int) -> None:
        """Goes on from `step`, with the same worker processes."""
        if step != self.step:
            _close_lanes(self._lanes)
            self._open(step)

    def _open(self, start: int) -> None:
        import grain  # Takes seconds, and imports JAX.

        self.step = self._start = start
        stride = len(self._readers) * self._span
        for offset, read in enumerate(self._readers):
            steps = grain.MapDataset.range(start + offset, sys.maxsize, stride)
            # Grain's pool of read threads is not joined on close; its prefetch thread is.
            lane = steps.map(read).to_iter_dataset(grain.ReadOptions(0, 0))
            if self._prefetch:
                lane = grain.experimental.ThreadPrefetchIterDataset(
                    lane, prefetch_buffer_size=self._prefetch
                )
            self._lanes.append(iter(lane))
            if self._prefetch:
                self._lanes[-1].start_prefetch()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Batch:
        if self.closed:
            raise StopIteration
        try:
            batch = as_given(self._fetch(self.step - self._start))
        except BaseException:
            self.close()
            raise
        self.step += 1
        return batch

    def _fetch(self, number: int) -> Batch:
        if self._span == 1:
            return next(self._lanes[number % len(self._lanes)])
        place = number % self._span
        if place == 0:
            self._span_batches = next(self._lanes[0])
        return self._span_batches[place] if self._span_batches else self._read(self.step)

    def close(self) -> None:
        """Ends every thread and worker process. Calling it again does nothing."""
        self._release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _close_lanes(lanes: list[Any]) -> None:
    while lanes:
        lanes.pop().close()


def _release(workers: list[Worker], lanes: list[Any]) -> None:
    for worker in workers:
        worker.kill()
    _close_lanes(lanes)
    for worker in workers:
        worker.close()
