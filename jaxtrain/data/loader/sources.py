"""Random-access sources of rows: reading them, splitting one into tasks, and joining tasks."""

import array
import bisect
import contextlib
import itertools
import numbers
import traceback
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Protocol

import numpy as np

from jaxtrain.errors import DataError, JaxtrainError, did_you_mean


class Source(Protocol):
    """Anything with a length whose items are dicts: a list, or a Grain or PyTorch dataset.

    A class that sets `batched = True` also has `take(indices)`, which gives the rows at
    `indices` (int64 [n]) as one dict of stacked arrays of fixed shapes.
    """

    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> Any: ...


def is_batched(source: Source) -> bool:
    """Asks the class, since NumPy arrays and Hugging Face datasets have an unrelated `take`."""
    return getattr(type(source), "batched", False) is True


def source_size(name: str, source: Any) -> int:
    """The number of rows of task `name`, or a DataError if `source` is not a source."""
    indexable = hasattr(source, "__len__") and hasattr(source, "__getitem__")
    if not indexable or isinstance(source, str | bytes | dict):
        raise DataError(
            f"Task {name!r} is a {type(source).__name__}. Give a list of dicts, or another "
            "object with __len__ and __getitem__ whose items are dicts."
        )
    return len(source)


@contextlib.contextmanager
def blame(what: str) -> Iterator[None]:
    """Turns a failure in the user's code into a DataError that starts with `what`."""
    try:
        yield
    except JaxtrainError as error:
        raise DataError(f"{what}: {error}") from error
    except Exception as error:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        raise DataError(
            f"{what}: {type(error).__name__}: {error} (at {frame.filename} line {frame.lineno})"
        ) from error


def require_dict(row: Any, where: str) -> Mapping[str, Any]:
    """`row` itself, or a DataError that starts with `where`."""
    if not isinstance(row, Mapping):
        raise DataError(
            f"{where} is a {type(row).__name__}, not a dict. "
            "Make each row a dict of named fields, such as {'x': ..., 'y': ...}."
        )
    return row


class Subset:
    """The rows of `source` at `indices`, in that order. Nothing is copied."""

    def __init__(self, source: Source, indices: np.ndarray) -> None:
        self.source, self.indices = source, indices

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, index: int) -> Any:
        row = self.source[int(self.indices[index])]
        if isinstance(row, Mapping) and "task_id" in row:
            # The split has made the tasks, and the loader numbers them anew.
            return {key: value for key, value in row.items() if key != "task_id"}
        return row


def split_by_indices(
    source: Source, indices: Mapping[str, Sequence[int] | np.ndarray]
) -> dict[str, Subset]:
    """One task for each named list of row numbers of `source`."""
    tasks = {}
    for name, given in indices.items():
        rows = np.asarray(given)
        if rows.ndim != 1 or (rows.size and rows.dtype.kind not in "iu"):
            raise DataError(f"The indices of task {name!r} must be a flat list of whole numbers.")
        if (outside := rows[(rows < 0) | (rows >= len(source))]).size:
            raise DataError(
                f"Task {name!r} lists row {outside[0]}, but the dataset has rows 0 to "
                f"{len(source) - 1}."
            )
        tasks[name] = Subset(source, rows.astype(np.int64))
    return tasks


def split_by_field(source: Source, field: str) -> dict[str, Subset]:
    """One task for each value of `field`, in order of first appearance. Reads every row once."""

    def rows() -> Iterator[tuple[str, Any]]:
        for index in range(len(source)):
            with blame(f"Row {index} could not be read"):
                row = source[index]
            yield f"Row {index}", row

    return split_by_indices(source, group_by_field(rows(), field))


def group_by_field(rows: Iterable[tuple[str, Any]], field: str) -> dict[str, np.ndarray]:
    """The row numbers for each value of `field`. Each row comes after its place, for errors."""
    groups: dict[str, array.array[int]] = {}
    for index, (place, row) in enumerate(rows):
        if field not in require_dict(row, place):
            raise DataError(
                f"{place} has no {field!r} to name its task (it has: {list(row)!r:.200})."
                + did_you_mean(field, map(str, row))
            )
        value = row[field]
        value = value.item() if getattr(value, "ndim", None) == 0 else value
        if not isinstance(value, str | numbers.Integral):
            raise DataError(
                f"{place} has {value!r:.60} as its {field!r}. "
                "A task is named by a string or a whole number."
            )
        groups.setdefault(str(value), array.array("q")).append(index)
    return {name: np.asarray(indices) for name, indices in groups.items()}


class ConcatSource:
    """Tasks laid end to end, for `grain.DataLoader` with a `TaskSampler`. Rows gain "task_id"."""

    def __init__(self, tasks: Mapping[str, Source]) -> None:
        self.sizes = {name: source_size(name, source) for name, source in tasks.items()}
        self._tasks = list(tasks.items())
        self._offsets = [0, *itertools.accumulate(self.sizes.values())]

    def __len__(self) -> int:
        return self._offsets[-1]

    def __getitem__(self, index: int) -> dict[str, Any]:
        index = range(len(self))[index]
        task = bisect.bisect_right(self._offsets, index) - 1
        (name, source), row = self._tasks[task], index - self._offsets[task]
        return {**require_dict(source[row], f"Task {name!r} row {row}"), "task_id": np.int32(task)}

    def __repr__(self) -> str:
        # Grain compares this text when it restores a DataLoader's state.
        return f"ConcatSource({self.sizes})"
