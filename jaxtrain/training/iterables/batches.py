"""What an iterable gives, made into a batch of arrays and checked to be one."""

import zlib
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from jaxtrain.core.loss import Batch, count_rows, task_ids
from jaxtrain.core.placement import without_text
from jaxtrain.errors import DataError
from jaxtrain.tensors import from_torch, is_torch

ROWS_ADVICE = "If these are rows, batch them: jaxtrain.TaskLoader(dataset, batch_size)."


def as_batch(item: Any, where: str) -> Batch:
    """`item` with NumPy arrays in place of tensors and of lists of numbers, and in its own memory.

    A step may still be reading a batch when its source writes the next into the same buffer.
    """
    try:
        batch = _converted(item)
        rows = rows_of(batch)
    except (ValueError, TypeError) as error:
        raise DataError(f"{where} is no batch. {error} {ROWS_ADVICE}") from None
    if not rows:
        raise DataError(f"{where} has no rows.")
    if (tasks := task_ids(batch)) is not None and not np.isin(tasks, (0, -1)).all():
        raise DataError(
            f"{where} has a field 'task_id', in which jaxtrain takes -1 for padding and 0 for a "
            "real row. Rename it, or mix the tasks with a TaskLoader."
        )
    return batch


def rows_of(batch: Batch) -> int:
    """The length of the first axis of a host batch's arrays."""
    return count_rows(without_text(batch))


def _converted(value: Any) -> Any:
    if is_torch(value):
        return from_torch(value).copy()
    if isinstance(value, np.ndarray):
        return np.array(value)
    if isinstance(value, Mapping):
        return {name: _converted(part) for name, part in value.items()}
    if type(value) in (list, tuple):
        if value and all(isinstance(part, str | bytes) for part in value):
            return np.fromiter(value, object)
        if type(value) is list and _holds_plain_numbers(value):
            return np.array(value)
        return tuple(map(_converted, value))
    if jax.tree_util.all_leaves([value]):
        return value
    return jax.tree.map(_converted, value)  # A named tuple, say.


def _holds_plain_numbers(value: Any) -> bool:
    """Whether a list holds numbers, as a column of `datasets` does, and not several arrays."""
    while isinstance(value, list) and value:
        value = value[0]
    return isinstance(value, int | float | np.number)


def checksum(batch: Batch) -> int:
    """A number that tells whether a source has given the same batch again."""
    total = 0
    for leaf in jax.tree.leaves(without_text(batch)):
        total = zlib.crc32(np.asarray(leaf).tobytes(), total)
    return total
