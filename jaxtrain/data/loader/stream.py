"""Batches in step order, read ahead through Grain."""

import sys
import weakref
from collections.abc import Callable
from typing import Any, Self

from jaxtrain.data.loader.batches import Batch
from jaxtrain.data.loader.workers import Worker, start_workers


class Stream:
    """The endless iterator `read(start)`, `read(start + 1)`, ... `step` is the next to come.

    Each worker, or this process if there are none, has a lane: a Grain dataset of every n-th
    step, whose thread keeps `prefetch` batches ready. An error closes the stream.
    """

    def __init__(
        self, read: Callable[[int], Batch], start: int, workers: int, prefetch: int
    ) -> None:
        self._workers = start_workers(read, workers) if workers else []
        remote: list[Callable[[int], Batch]] = [worker.ask for worker in self._workers]
        self._readers = remote or [read]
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
        for offset, read in enumerate(self._readers):
            steps = grain.MapDataset.range(start + offset, sys.maxsize, len(self._readers))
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
            batch = next(self._lanes[(self.step - self._start) % len(self._lanes)])
        except BaseException:
            self.close()
            raise
        self.step += 1
        return batch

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
