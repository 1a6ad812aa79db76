"""Reads the rows that a sampler drew, and makes this process's batch of them."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from jaxtrain.data.loader.collate import Collator
from jaxtrain.data.loader.columns import as_fields
from jaxtrain.data.loader.permutation import Shuffles
from jaxtrain.data.loader.samplers import Draw, TaskSampler
from jaxtrain.data.loader.seeding import seeded
from jaxtrain.data.loader.sources import Source, blame, is_batched
from jaxtrain.errors import DataError, JaxtrainError

Batch = dict[str, Any]

# How many rows of each task show the collator what its fields are like. A list's rows are free.
SAMPLE_ROWS = 16
SAMPLE_ROWS_OF_A_LIST = 1024

# Reading a small batch is nearly all fixed cost, so up to this many steps and bytes share one read.
SPAN_STEPS = 64
SPAN_BYTES = 1 << 18


@dataclasses.dataclass(frozen=True)
class BatchReader:
    """Maps a step to its batch. This is all that a worker process is sent."""

    tasks: Sequence[tuple[str, Source]]
    sampler: TaskSampler
    collate_fn: Callable[[list[Any]], Mapping[str, Any]] | None
    pad_to: int | Mapping[str, int] | None
    pad_value: float | Mapping[str, float]

    def __call__(self, step: int) -> Batch:
        return self.read(self.sampler.draw(step), step)

    def shard(self, values: np.ndarray, padding: int) -> np.ndarray:
        """This process's part of `values` [real rows], once padded to the global batch size."""
        if missing := self.sampler.batch_size - len(values):
            values = np.concatenate([values, np.full(missing, padding, np.int64)])
        return values[self.sampler.shard]

    def read(self, draw: Draw, number: int) -> Batch:
        """This process's part of a global batch. Padding copies that batch's first row.

        What a source or `collate_fn` draws at random follows the seed and the batch's `number`.
        """
        tasks, rows = (self.shard(values, values[0]) for values in draw)
        entropy = self.sampler.seed, number, self.sampler.shard.start or 0
        with seeded(*entropy) if self._may_draw else contextlib.nullcontext():
            batch = self._read_stacked(tasks, rows) or self._read_rows(
                tasks.tolist(), rows.tolist()
            )
        if "task_id" in batch:
            raise DataError("The rows have a field 'task_id', which the loader sets. Rename it.")
        return {**batch, "task_id": self.shard(draw[0], -1).astype(np.int32)}

    def span(self) -> int:
        """How many steps `read_span` should take at once. It is 1 unless rows come stacked."""
        if not self._may_stack:
            return 1
        tasks = np.arange(len(self.tasks))
        with contextlib.suppress(JaxtrainError):  # Reported when a batch meets it.
            if sample := self._read_stacked(tasks, np.zeros_like(tasks)):
                row_bytes = sum(array[:1].nbytes for array in sample.values())
                fitting = SPAN_BYTES // max(row_bytes * self.sampler.batch_size, 1)
                return max(1, min(SPAN_STEPS, fitting))
        return 1

    def read_span(self, first: int, count: int) -> list[Batch]:
        """The batches of `count` steps from `first`, with one read for each task.

        None are given if any row is amiss. Reading step by step then finds it at its own step.
        """
        draws = self.sampler.draw_together(range(first, first + count))
        tasks = np.concatenate([self.shard(tasks, tasks[0]) for tasks, _ in draws])
        rows = np.concatenate([self.shard(rows, rows[0]) for _, rows in draws])
        try:
            stacked = self._read_stacked(tasks, rows)
        except JaxtrainError:
            return []
        if not stacked or "task_id" in stacked:
            return []
        stacked["task_id"] = np.concatenate([self.shard(t, -1) for t, _ in draws], dtype=np.int32)
        size = len(rows) // count
        return [
            {name: array[start : start + size] for name, array in stacked.items()}
            for start in range(0, len(rows), size)
        ]

    @functools.cached_property
    def _may_draw(self) -> bool:
        return bool(self.collate_fn) or not all(
            isinstance(s, list | tuple) or is_batched(s) for _, s in self.tasks
        )

    @property
    def _may_stack(self) -> bool:
        return not self.collate_fn and all(is_batched(source) for _, source in self.tasks)

    def _read_stacked(self, tasks: np.ndarray, rows: np.ndarray) -> Batch | None:
        """The fast path, with one read for each task; None where it does not apply."""
        if not self._may_stack:
            return None
        batch: Batch = {}
        for task in set(tasks.tolist()):
            chosen = tasks == task
            part = self._take(task, rows[chosen])
            if not self._collator.accepts_stacked(part):
                return None
            for key, array in part.items():
                if key not in batch:
                    batch[key] = np.empty((len(rows), *array.shape[1:]), array.dtype)
                batch[key][chosen] = array
        return batch

    def _read_rows(self, tasks: list[int], rows: list[int]) -> Mapping[str, Any]:
        drawn = list(zip(tasks, rows, strict=True))
        read = {place: self._row(*place) for place in dict.fromkeys(drawn)}
        values = [read[place] for place in drawn]
        if self.collate_fn is None:
            return self._collator([*map(as_fields, values)], [self._place(*at) for at in drawn])
        with blame("collate_fn failed"):
            batch = self.collate_fn(values)
        if not isinstance(batch, Mapping):
            raise DataError(f"collate_fn returned a {type(batch).__name__}. Return a dict.")
        return batch

    def _place(self, task: int, row: int) -> str:
        return f"Task {self.tasks[task][0]!r} row {row}"

    def _row(self, task: int, row: int) -> Any:
        with blame(f"{self._place(task, row)} could not be read"):
            return self.tasks[task][1][row]

    def _take(self, task: int, rows: np.ndarray) -> Mapping[str, Any]:
        name, source = self.tasks[task]
        with blame(f"Task {name!r} could not be read"):
            part = source.take(rows)  # type: ignore[attr-defined]
            for key, array in part.items():
                if len(array) != len(rows):
                    raise DataError(f"take gave {len(array)} rows of {key!r} for {len(rows)}.")
        return part

    @functools.cached_property
    def _collator(self) -> Collator:
        sample = []
        for task, (_, source) in enumerate(self.tasks):
            size = len(source)
            count = min(size, SAMPLE_ROWS_OF_A_LIST if type(source) is list else SAMPLE_ROWS)
            # Scattered, because evenly spaced rows can fall in step with a pattern in the data.
            for row in Shuffles([size], [0]).at(np.zeros(count, int), np.arange(count)).tolist():
                with contextlib.suppress(DataError):  # Reported when the row is drawn.
                    sample.append(as_fields(self._row(task, row)))
        return Collator(sample, self.pad_to, self.pad_value, self.sampler.process_count)
