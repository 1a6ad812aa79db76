"""`TaskLoader`: batches of one or more tasks, as a pure function of the seed and the step."""

import functools
import logging
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Self

import numpy as np

from jaxtrain.data.loader.batches import Batch, BatchReader
from jaxtrain.data.loader.collate import check_padding
from jaxtrain.data.loader.columns import as_given, with_columns
from jaxtrain.data.loader.content import content_sums
from jaxtrain.data.loader.differences import order_differences
from jaxtrain.data.loader.quotas import Weights, read_schedules
from jaxtrain.data.loader.samplers import (
    BalancedSampler,
    RandomSampler,
    RoundRobinSampler,
    TaskSampler,
    whole_number,
)
from jaxtrain.data.loader.sources import Source, source_size
from jaxtrain.data.loader.stream import Stream
from jaxtrain.errors import ConfigError, did_you_mean

logger = logging.getLogger(__name__)

_SAMPLERS: dict[str, Callable[..., TaskSampler]] = {
    "balanced": BalancedSampler,
    "round_robin": RoundRobinSampler,
    "random": RandomSampler,
}


class TaskLoader:
    """Mixes tasks into batches. The global order depends on no count of processes or workers.

    >>> loader = TaskLoader({"a": [{"x": 1}] * 900, "b": [{"x": 2}] * 100}, batch_size=4)
    >>> loader.batch(step=1234)["task_id"]
    array([0, 1, 0, 1], dtype=int32)

    Args:
        tasks: Named sources of dict or tuple rows. A lone source is the task "default". Without a
            `collate_fn`, a tuple or a dict of numeric arrays is one source, by columns.
        batch_size: Rows in a batch, over all processes.
        strategy: "balanced", "round_robin" or "random".
        weights: For "balanced": a number or a schedule `{first step: weight}` by task; 1 if absent.
        temperature: For "balanced": multiplies each weight by `size ** temperature`.
        drop_last: If false, an epoch's short last batch is kept, and padded.
        process_index, process_count: Which part of each batch is read. JAX's by default.
        workers: Processes that read batches. With 0, a thread does.
        prefetch: Batches kept ready by each worker, or by the thread.
        collate_fn: Makes a dict from a list of rows, in place of the default stacking and padding.
        pad_to: The length of ragged fields, for all or by name. By default, a power of two.
        pad_value: What ragged fields are padded with, for all or by name.

    Raises:
        ConfigError: For a wrong argument.
        DataError: For an empty task; and, once it is drawn, for a row that cannot be used.
    """

    def __init__(
        self,
        tasks: Mapping[str, Source] | Source,
        batch_size: int,
        *,
        strategy: str = "balanced",
        weights: Weights | None = None,
        temperature: float | None = None,
        shuffle: bool = True,
        drop_last: bool = True,
        seed: int = 0,
        process_index: int | None = None,
        process_count: int | None = None,
        workers: int = 0,
        prefetch: int = 2,
        collate_fn: Callable[[list[Any]], Mapping[str, Any]] | None = None,
        pad_to: int | Mapping[str, int] | None = None,
        pad_value: float | Mapping[str, float] = 0,
    ) -> None:
        tasks = tasks if collate_fn else with_columns(tasks)
        named = dict(tasks) if isinstance(tasks, Mapping) else {"default": tasks}
        if strategy not in list(_SAMPLERS):
            raise ConfigError(
                f"strategy is {strategy!r}. Use one of: {', '.join(_SAMPLERS)}."
                + did_you_mean(str(strategy), _SAMPLERS)
            )
        mixing: dict[str, Any] = {}
        if strategy == "balanced":
            mixing = {"weights": weights, "temperature": temperature}
        elif temperature or _has_weights(list(named), weights):
            logger.warning("Strategy %s uses no weights or temperature; balanced does.", strategy)
        check_padding(pad_to, pad_value)
        process_index, process_count = _process(process_index, process_count)
        self.sampler = _SAMPLERS[strategy](
            {name: source_size(name, source) for name, source in named.items()},
            batch_size,
            shuffle=shuffle,
            drop_last=drop_last,
            seed=seed,
            process_index=process_index,
            process_count=process_count,
            **mixing,
        )
        self.task_names = list(named)
        self.batch_size = self.sampler.batch_size
        self.process_index, self.process_count = process_index, process_count
        self.workers = whole_number("workers", workers, 0)
        self.prefetch = whole_number("prefetch", prefetch, 0)
        self.epoch = 0
        self._reader = BatchReader(list(named.items()), self.sampler, collate_fn, pad_to, pad_value)
        self._streams: weakref.WeakSet[Stream] = weakref.WeakSet()
        self._idle: Stream | None = None

    def __len__(self) -> int:
        """Steps in an epoch. Raises DataError if `drop_last` leaves none."""
        return self.sampler.steps_per_epoch

    def __bool__(self) -> bool:
        # Otherwise `if loader:` would ask for the length, which a tiny validation set lacks.
        return True

    def batch(self, step: int) -> Batch:
        """This process's rows of `step` (from 0, across epochs): arrays [local rows, ...].

        "task_id" (int32) indexes `task_names`, and is -1 for padding rows.
        """
        return as_given(self._reader(step))

    def indices(self, step: int) -> np.ndarray:
        """The row numbers of `batch(step)` within their tasks, int64 [local rows]; -1 pads."""
        return self._reader.shard(self.sampler.draw(step)[1], -1)

    def stream(self, start: int = 0) -> Stream:
        """`batch(start)`, `batch(start + 1)`, ... read ahead, without end. Close it when done."""
        start = whole_number("start", start, 0)
        len(self)  # Too little data is refused before anything starts.
        stream = Stream(self._reader, start, self.workers, self.prefetch)
        self._streams.add(stream)
        return stream

    def sweep(self) -> Iterator[Batch]:
        """Every row of every task once, in order, whatever the sampling. The end is padded."""
        total = self.sampler.total_rows
        for first in range(0, total, self.batch_size):
            keys = np.arange(first, min(first + self.batch_size, total))
            yield as_given(self._reader.read(self.sampler.locate(keys), -1 - first))

    def set_epoch(self, epoch: int) -> None:
        """Chooses the epoch that iteration gives."""
        self.epoch = whole_number("epoch", epoch, 0)

    def __iter__(self) -> Iterator[Batch]:
        """The batches of the current epoch. Workers are kept if it is read to its end."""
        start = self.epoch * len(self)
        stream, self._idle = self._idle or self.stream(start), None
        try:
            stream.seek(start)
            for _ in range(len(self)):
                if stream.closed:
                    return
                yield next(stream)
            if self.workers and not stream.closed:
                self._idle = stream
        finally:
            if stream is not self._idle:
                stream.close()

    def close(self) -> None:
        """Ends the threads and workers of all of this loader's streams. It can be used again."""
        self._idle = None
        for stream in list(self._streams):
            stream.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def describe(self) -> dict[str, Any]:
        """The settings that determine the order, ready for JSON."""
        return self.sampler.describe()

    @functools.cached_property
    def content(self) -> list[Any]:
        """The `content_sums` of each task, as they were when they were first asked for."""
        return [content_sums(source) for _, source in self._reader.tasks]

    def differences(self, stored: Mapping[str, Any], step: int) -> list[str]:
        """Why a run with the `describe()` of `stored` cannot go on at `step`; empty if it can.

        Each sentence starts with the name of a setting.
        """
        return order_differences(self.describe(), stored, step)

    def get_task_distribution(self, num_batches: int | None = None) -> dict[str, float]:
        """Each task's fraction of the rows in `num_batches` global batches. Reads no data.

        They start at the current epoch, and by default cover it.
        """
        count = len(self) if num_batches is None else whole_number("num_batches", num_batches, 1)
        start = self.epoch * len(self)
        rows = np.zeros(len(self.task_names), np.int64)
        for step in range(start, start + count):
            rows += np.bincount(self.sampler.draw(step)[0], minlength=len(rows))
        return dict(zip(self.task_names, (rows / rows.sum()).tolist(), strict=True))

    def get_statistics(self) -> dict[str, Any]:
        """Sizes, settings and sharding, ready for JSON."""
        sampler = self.sampler
        too_small = sampler.drop_last and sampler.total_rows < self.batch_size
        return {
            "task_sizes": dict(sampler.sizes),
            "total_rows": sampler.total_rows,
            "steps_per_epoch": 0 if too_small else len(self),
            "strategy": sampler.strategy,
            "batch_size": self.batch_size,
            "local_batch_size": self.batch_size // self.process_count,
            "process_index": self.process_index,
            "process_count": self.process_count,
            "workers": self.workers,
        }


def _has_weights(names: list[str], weights: Weights | None) -> bool:
    return read_schedules(names, weights) != read_schedules(names, None)


def _process(index: int | None, count: int | None) -> tuple[int, int]:
    if count == 1 and index is None:
        return 0, 1
    if index is None or count is None:
        import jax  # Only here, so that workers and callers who know their place do without it.

        if count not in (None, jax.process_count()):
            raise ConfigError(f"process_count is {count!r}, but process_index is not set. Set it.")
        return jax.process_index() if index is None else index, jax.process_count()
    return index, count
