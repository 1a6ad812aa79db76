"""Which rows make up the batch of a step: a pure function of the settings and the step.

Stored runs resume through these classes, so the orders that they give must never change.
"""

import abc
import functools
import itertools
import numbers
import operator
import sys
from collections.abc import Iterable, Mapping
from typing import Any, ClassVar

import numpy as np

from jaxtrain.data.loader.permutation import Shuffles, hash_key
from jaxtrain.data.loader.quotas import Mixture, Quotas, Weights, read_schedules
from jaxtrain.errors import ConfigError, DataError

Draw = tuple[np.ndarray, np.ndarray]  # task numbers and row numbers within them, int64 [rows]


def whole_number(name: str, value: Any, minimum: int | None = None) -> int:
    """`value` as an int, or a ConfigError that names the setting."""
    is_whole = isinstance(value, numbers.Integral) and not isinstance(value, bool)
    if not is_whole or (minimum is not None and int(value) < minimum):
        bound = "" if minimum is None else f", {minimum} or more"
        raise ConfigError(f"{name} is {value!r}. Use a whole number{bound}.")
    return int(value)


class TaskSampler(abc.ABC):
    """What the strategies share: epochs, sharding, and Grain's sampler protocol.

    `sizes` maps task names to their numbers of rows, and `batch_size` is global. For
    `grain.DataLoader`, `sampler[i]` is this process's i-th row, as a key of a `ConcatSource` of
    the same tasks; that sequence has no padding, and ends after `num_epochs` if that is given.
    """

    strategy: ClassVar[str]

    def __init__(
        self,
        sizes: Mapping[str, int],
        batch_size: int,
        *,
        shuffle: bool = True,
        drop_last: bool = True,
        seed: int = 0,
        process_index: int = 0,
        process_count: int = 1,
        num_epochs: int | None = None,
    ) -> None:
        if not sizes:
            raise DataError("There are no tasks. Give at least one.")
        for name, size in sizes.items():
            if not isinstance(name, str):
                raise ConfigError(f"A task is named {name!r}. Use strings as task names.")
            if size < 1:
                raise DataError(f"Task {name!r} is empty. Give it rows, or leave it out.")
        self.sizes = {name: int(size) for name, size in sizes.items()}
        self.batch_size = whole_number("batch_size", batch_size, 1)
        self.shuffle, self.drop_last = bool(shuffle), bool(drop_last)
        self.seed = whole_number("seed", seed)
        self.process_count = whole_number("process_count", process_count, 1)
        self.process_index = whole_number("process_index", process_index, 0)
        self.num_epochs = None if num_epochs is None else whole_number("num_epochs", num_epochs, 1)
        if process_index >= process_count:
            raise ConfigError(f"process_index is {process_index}. Use 0 to {process_count - 1}.")
        if batch_size % process_count:
            raise ConfigError(
                f"batch_size {batch_size} cannot be shared equally by {process_count} processes. "
                f"Use a multiple of {process_count}."
            )
        share = self.batch_size // self.process_count
        self.shard = slice(self.process_index * share, (self.process_index + 1) * share)
        self.total_rows = sum(self.sizes.values())
        self._offsets = np.cumsum([0, *self.sizes.values()], dtype=np.int64)
        self._full_batches, rest = divmod(self.total_rows, self.batch_size)
        self._short_rows = 0 if drop_last else rest
        keys = [hash_key(self.seed, "task", name) for name in sizes]
        # One range for each task, and a last one for all of their rows together.
        self._shuffles = Shuffles(
            [*self.sizes.values(), self.total_rows], [*keys, hash_key(self.seed, "all")]
        )
        self._last_keys = (-1, np.empty(0, np.int64))

    @property
    def steps_per_epoch(self) -> int:
        """Raises DataError if an epoch has no batch at all."""
        if steps := self._full_batches + bool(self._short_rows):
            return steps
        raise DataError(
            f"The data has {self.total_rows} rows, fewer than one batch of {self.batch_size}. "
            "Lower batch_size, add data, or set drop_last to false."
        )

    def draw(self, step: int) -> Draw:
        """The real rows of the global batch of `step`, which counts from 0 across epochs."""
        return self._rows_at(*self._places_of(whole_number("step", step, 0)))

    def draw_together(self, steps: Iterable[int]) -> list[Draw]:
        """`draw` of each step. One pass through the shuffle serves all, for the cost of one."""
        drawn = [self._places_of(step) for step in steps]
        tasks, rows = self._rows_at(*map(np.concatenate, zip(*drawn, strict=True)))
        edges = itertools.accumulate((len(places) for _, places in drawn), initial=0)
        return [(tasks[start:end], rows[start:end]) for start, end in itertools.pairwise(edges)]

    def _places_of(self, step: int) -> Draw:
        epoch, batch = divmod(step, self.steps_per_epoch)
        rows = self.batch_size if batch < self._full_batches else self._short_rows
        return self._places(epoch, batch, rows)

    def locate(self, keys: np.ndarray) -> Draw:
        """The tasks and rows at positions `keys` [rows] of all tasks laid end to end."""
        tasks = np.searchsorted(self._offsets, keys, side="right") - 1
        return tasks, keys - self._offsets[tasks]

    @abc.abstractmethod
    def _places(self, epoch: int, batch: int, rows: int) -> Draw:
        """The arguments of `_rows_at` for one batch."""

    def _in_turns(self, epoch: int, batch: int, rows: int) -> Draw:
        """`_places`, where tasks take turns row by row."""
        epoch_rows = self._full_batches * self.batch_size + self._short_rows
        first = epoch * epoch_rows + batch * self.batch_size
        places, tasks = np.divmod(np.arange(first, first + rows, dtype=np.int64), len(self.sizes))
        return tasks, places

    def _rows_at(self, tasks: np.ndarray, places: np.ndarray) -> Draw:
        """The rows that come at `places` in each task's own endless order."""
        if self.shuffle:
            return tasks, self._shuffles.at(tasks, places)
        return tasks, places % np.diff(self._offsets)[tasks]

    @property
    def _shard_options(self) -> Any:
        """Grain's DataLoader looks for this. The rows are sharded already."""
        import grain

        return grain.sharding.NoSharding()

    def _local_rows_per_epoch(self) -> int:
        short = len(range(self._short_rows)[self.shard])
        full = self.steps_per_epoch - bool(self._short_rows)
        return full * (self.batch_size // self.process_count) + short

    def __len__(self) -> int:
        rows = self._local_rows_per_epoch()
        return sys.maxsize if rows and not self.num_epochs else rows * (self.num_epochs or 0)

    def __getitem__(self, index: int) -> Any:
        import grain  # Takes seconds, and imports JAX.

        if not 0 <= index < len(self):
            raise IndexError(f"Row {index} is outside the sampler's {len(self)} rows.")
        epoch, place = divmod(index, self._local_rows_per_epoch())
        batch, row = divmod(place, self.batch_size // self.process_count)
        step = epoch * self.steps_per_epoch + batch
        last_step, keys = self._last_keys
        if step != last_step:
            tasks, rows = self.draw(step)
            keys = self._offsets[tasks] + rows
            self._last_keys = step, keys
        row += self.shard.start
        rng = np.random.default_rng(hash_key(self.seed, "row", step, row))
        return grain.RecordMetadata(index=index, record_key=int(keys[row]), rng=rng)

    def describe(self) -> dict[str, Any]:
        """The settings that determine the global order, ready for JSON."""
        return {
            "tasks": [[name, size] for name, size in self.sizes.items()],
            "batch_size": self.batch_size,
            "strategy": self.strategy,
            "shuffle": self.shuffle,
            "drop_last": self.drop_last,
            "seed": self.seed,
        }

    def __repr__(self) -> str:
        # Grain compares this text when it restores a DataLoader's state.
        return f"{type(self).__name__}({self.describe()}, shard={self.shard})"


class BalancedSampler(TaskSampler):
    """Every batch holds each task's share, rounded down or up.

    A share is in proportion to the task's weight, a number or a schedule such as `{0: 1, 5000: 3}`,
    times `size ** temperature`. The other arguments are those of `TaskSampler`.
    """

    strategy = "balanced"

    def __init__(
        self,
        sizes: Mapping[str, int],
        batch_size: int,
        *,
        weights: Weights | None = None,
        temperature: float | None = None,
        **options: Any,
    ) -> None:
        super().__init__(sizes, batch_size, **options)
        self._schedules = read_schedules(list(sizes), weights)
        self.mixture = Mixture(list(self.sizes.values()), self._schedules, temperature)
        self._temperature = float(temperature or 0)
        # Full and short batches are dealt apart, so that both kinds keep the one-row bound.
        starts, shares = self.mixture.starts, self.mixture.shares
        shorts = [step // self.steps_per_epoch if self._short_rows else 0 for step in starts]
        fulls = [step - short for step, short in zip(starts, shorts, strict=True)]
        self._full = Quotas(self.batch_size, fulls, shares)
        self._short = Quotas(self._short_rows, shorts, shares) if self._short_rows else None

    def _drawn_before(self, step: int) -> list[int]:
        if self._short is None:
            return self._full.totals(step)
        epochs = step // self.steps_per_epoch
        return list(map(operator.add, self._full.totals(step - epochs), self._short.totals(epochs)))

    def _places(self, epoch: int, batch: int, rows: int) -> Draw:
        if len(self.sizes) == 1:  # There is nothing to deal out, which takes most of the time.
            return self._in_turns(epoch, batch, rows)
        step = epoch * self.steps_per_epoch + batch
        before, after = self._drawn_before(step), self._drawn_before(step + 1)
        tasks, ranks = _interleave(tuple(map(operator.sub, after, before)))
        return tasks.copy(), np.array(before, np.int64)[tasks] + ranks

    def describe(self) -> dict[str, Any]:
        """The settings that determine the global order, ready for JSON."""
        weights = [[list(change) for change in schedule] for schedule in self._schedules]
        return super().describe() | {"weights": weights, "temperature": self._temperature}


@functools.lru_cache(64)
def _interleave(rows_by_task: tuple[int, ...]) -> Draw:
    """The task of each row of a batch, and the row's rank among that task's.

    Each task is spread evenly, so that every process and microbatch sees the mixture too.
    """
    counts = np.array(rows_by_task, np.int64)
    tasks = np.repeat(np.arange(len(counts)), counts)
    ranks = np.arange(len(tasks)) - (np.cumsum(counts) - counts)[tasks]
    order = np.argsort(((2 * ranks + 1) << 31) // counts[tasks], kind="stable")
    return tasks[order], ranks[order]


class RoundRobinSampler(TaskSampler):
    """Tasks take turns, row by row. A short one starts over."""

    strategy = "round_robin"

    def _places(self, epoch: int, batch: int, rows: int) -> Draw:
        return self._in_turns(epoch, batch, rows)


class RandomSampler(TaskSampler):
    """Each epoch is one shuffle of the rows of all tasks."""

    strategy = "random"

    def _places(self, epoch: int, batch: int, rows: int) -> Draw:
        first = epoch * self.total_rows + batch * self.batch_size
        return np.full(rows, -1), first + np.arange(rows, dtype=np.int64)

    def _rows_at(self, tasks: np.ndarray, places: np.ndarray) -> Draw:
        keys = self._shuffles.at(tasks, places) if self.shuffle else places % self.total_rows
        return self.locate(keys)
