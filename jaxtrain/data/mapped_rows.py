"""The base of prepared tasks, whose rows are read from memory-mapped files."""

import abc
import operator
from dataclasses import dataclass, fields
from typing import Any

import numpy as np


@dataclass(frozen=True)
class MappedRows(abc.ABC):
    """A source of rows. It pickles as paths, so worker processes share the files."""

    batched = True  # The loader may read many rows at once, with `take`.

    @abc.abstractmethod
    def __len__(self) -> int: ...

    @abc.abstractmethod
    def _read(self, indices: np.ndarray) -> dict[str, np.ndarray]: ...

    def __getitem__(self, index: int) -> dict[str, np.ndarray]:
        rows = self.take(np.array([operator.index(index)]))
        return {name: values[0] for name, values in rows.items()}

    def take(self, indices: np.ndarray) -> dict[str, np.ndarray]:
        """The rows at `indices`, `[n]`, stacked into arrays of `[n, ...]`."""
        indices, count = np.asarray(indices, np.int64), len(self)
        if (outside := (indices < -count) | (indices >= count)).any():
            raise IndexError(f"row {indices[outside][0]} is outside a task of {count} rows")
        return self._read(indices % max(count, 1))

    def __getstate__(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(self)}
