"""Data that is a tuple or a dict of arrays, and batches that are tuples.

Inside the loader a tuple is a dict with the fields "[0]", "[1]", ...
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxtrain.errors import DataError
from jaxtrain.tensors import from_torch, is_torch


class Columns:
    """Arrays that share their first axis, as a source. A batch costs one indexing of each."""

    batched = True

    def __init__(self, arrays: Mapping[str, Any]) -> None:
        # Unlike `asarray`, this keeps a memory map one, so that workers reopen it.
        self.arrays = {
            name: from_torch(array) if is_torch(array) else np.asanyarray(array)
            for name, array in arrays.items()
        }
        lengths = {name: len(array) for name, array in self.arrays.items()}
        if len(set(lengths.values())) > 1:
            raise DataError(f"Columns must have the same number of rows, but have {lengths}.")

    def __len__(self) -> int:
        return len(next(iter(self.arrays.values())))

    def __getitem__(self, index: Any) -> dict[str, Any]:
        return {name: array[index] for name, array in self.arrays.items()}

    take = __getitem__


def are_columns(data: Any) -> bool:
    """Whether `data` is a tuple or a dict of nothing but numeric arrays."""
    fields = as_fields(data)
    return isinstance(fields, Mapping) and bool(fields) and all(map(_is_column, fields.values()))


def _is_column(value: Any) -> bool:
    dtype = getattr(value, "dtype", None)
    is_numeric = isinstance(dtype, np.dtype) and np.can_cast(dtype, np.complex128)
    return (is_numeric or is_torch(value)) and hasattr(value, "__array__") and np.ndim(value) > 0


def with_columns(tasks: Any) -> Any:
    """`tasks` with a `Columns` in place of columns, whether they are all of it or one task."""
    if are_columns(tasks):
        return Columns(as_fields(tasks))
    if isinstance(tasks, Mapping):
        return {name: Columns(as_fields(x)) if are_columns(x) else x for name, x in tasks.items()}
    return tasks


def as_fields(row: Any) -> Any:
    """A tuple as a dict; anything else as it is."""
    return {f"[{place}]": item for place, item in enumerate(row)} if type(row) is tuple else row


def as_given(batch: dict[str, Any]) -> Any:
    """A batch in the form of its rows: a tuple again, if they were tuples."""
    if "[0]" not in batch:
        return batch
    from jaxtrain.tuple_batch import TupleBatch  # Only here, so that workers do without JAX.

    if masks := [name for name in batch if name.endswith("_mask")]:
        raise DataError(
            f"Item {masks[0].removesuffix('_mask')} of the rows varies in length, and a tuple has "
            "no place for its mask. Make each row a dict, or pass a collate_fn."
        )
    return TupleBatch([batch[f"[{place}]"] for place in range(len(batch) - 1)], batch["task_id"])
