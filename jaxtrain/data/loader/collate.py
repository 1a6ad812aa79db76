"""From rows to a batch of arrays whose shapes and dtypes seldom change, since changes recompile."""

import contextlib
import dataclasses
import logging
import numbers
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jaxtrain.data.loader.samplers import whole_number
from jaxtrain.data.loader.sources import require_dict
from jaxtrain.errors import ConfigError, DataError, did_you_mean

logger = logging.getLogger(__name__)

MIN_BUCKET = 16
MAX_NESTING = 32


@dataclasses.dataclass(frozen=True)
class _Field:
    """What a field's values share. `shape` is None if ragged; `dtype` is object if all empty."""

    dtype: np.dtype
    shape: tuple[int, ...] | None


class Collator:
    """Stacks rows. A field whose first axis varies is padded, and gains a boolean `FIELD_mask`.

    One batch cannot tell a ragged field from a fixed one, nor integers from floats that happen to
    be whole. So both are judged from `sample`, a fixed set of rows, together with the batch.
    """

    def __init__(
        self,
        sample: Sequence[Any],
        pad_to: int | Mapping[str, int] | None = None,
        pad_value: float | Mapping[str, float] = 0,
        process_count: int = 1,
    ) -> None:
        self._pad_to, self._pad_value, self._process_count = pad_to, pad_value, process_count
        self._warned: set[str] = set()
        columns: dict[str, list[np.ndarray | None]] = {}
        for row in sample:
            # A bad row is reported when it is drawn, with its task and number.
            with contextlib.suppress(DataError):
                for name, value in _leaves(require_dict(row, "")).items():
                    columns.setdefault(name, []).append(_as_array(value, name, ""))
        self._fields = {
            name: _common_field([array for array in arrays if array is not None])
            for name, arrays in columns.items()
            if any(array is not None for array in arrays)
        }
        self._text = {name for name, arrays in columns.items() if any(a is None for a in arrays)}
        if not columns:  # No row of the sample could be read, so no field is known.
            return
        self._check_names("pad_to", pad_to)
        self._check_names("pad_value", pad_value)
        if isinstance(pad_to, Mapping):
            for name in pad_to:
                self._fields[name] = dataclasses.replace(self._fields[name], shape=None)

    def _check_names(self, option: str, given: object) -> None:
        if not isinstance(given, Mapping):
            return
        for name in given:
            if name not in self._fields:
                raise ConfigError(
                    f"{option} names {name!r}, but the numeric fields are {list(self._fields)}."
                    + did_you_mean(str(name), self._fields)
                )

    def accepts_stacked(self, part: Mapping[str, Any]) -> bool:
        """Whether stacked rows [rows, ...] are already just as collating them would leave them."""
        return part.keys() == self._fields.keys() and all(
            isinstance(array, np.ndarray)
            and _Field(array.dtype, array.shape[1:]) == self._fields[name]
            for name, array in part.items()
        )

    def __call__(self, rows: Sequence[Any], places: Sequence[str]) -> dict[str, Any]:
        """One dict of arrays [rows, ...]. `places` says where each row is from, for errors."""
        return self._stack(rows, places, "", 0)

    def _stack(
        self, rows: Sequence[Any], places: Sequence[str], prefix: str, depth: int
    ) -> dict[str, Any]:
        _check_nesting(depth)
        for row, place in zip(rows, places, strict=True):
            where = f"{place}, field {prefix[:-1]!r}," if prefix else place
            if require_dict(row, where).keys() != rows[0].keys():
                raise DataError(
                    f"{where} has the fields {list(row)}, but {_lower(places[0])} has "
                    f"{list(rows[0])}. Give all rows the same fields, or pass a collate_fn."
                )
        batch: dict[str, Any] = {}
        for key, first in rows[0].items():
            name, values = f"{prefix}{key}", [row[key] for row in rows]
            if isinstance(first, Mapping):
                batch[key] = self._stack(values, places, f"{name}.", depth + 1)
                continue
            batch[key], mask = self._column(name, values, places)
            if mask is not None and not name.endswith("_mask") and f"{key}_mask" not in rows[0]:
                batch[f"{key}_mask"] = mask
        return batch

    def _column(
        self, name: str, values: Sequence[Any], places: Sequence[str]
    ) -> tuple[np.ndarray, np.ndarray | None]:
        converted = [_as_array(v, name, place) for v, place in zip(values, places, strict=True)]
        arrays = [array for array in converted if array is not None]
        known = self._fields.get(name)
        holds_text = len(arrays) < len(values) or name in self._text
        # An empty list fits a field of strings as well as a field of numbers.
        if holds_text and not any(a.size for a in arrays) and not (known and known.dtype != object):
            return np.fromiter(values, object, len(values)), None
        for array, value, place in zip(converted, values, places, strict=True):
            if array is None:
                raise DataError(
                    f"{place} has {value!r:.60} in {name!r}, where other rows have numbers. "
                    "Fix the row, or pass a collate_fn."
                )
        field = _common_field(arrays, known)
        dtype = np.dtype(np.int64) if field.dtype == object else field.dtype
        if field.shape is not None:
            return np.array(arrays, dtype), None
        if known and known.shape is not None:
            self._note_surprise(name, known.shape, arrays, places)
        return self._pad(name, arrays, dtype, places)

    def _note_surprise(
        self, name: str, shape: tuple[int, ...], arrays: Sequence[np.ndarray], places: Sequence[str]
    ) -> None:
        odd = next(i for i, array in enumerate(arrays) if array.shape != shape)
        found = (
            f"{places[odd]} has shape {arrays[odd].shape} in {name!r}, where others have {shape}."
        )
        if not shape or (arrays[odd].size and arrays[odd].shape[1:] != shape[1:]):
            raise DataError(f"{found} Resize the values, or pass a collate_fn.")
        advice = f"If its length varies, say so with pad_to={{{name!r}: LENGTH}}."
        if self._process_count > 1:
            raise DataError(f"{found} {advice}")
        if name not in self._warned:
            self._warned.add(name)
            logger.warning("%s Only such batches are padded and masked. %s", found, advice)

    def _pad(
        self, name: str, arrays: Sequence[np.ndarray], dtype: np.dtype, places: Sequence[str]
    ) -> tuple[np.ndarray, np.ndarray]:
        largest = max(range(len(arrays)), key=lambda i: arrays[i].size)
        inner = arrays[largest].shape[1:]
        for array, place in zip(arrays, places, strict=True):
            if not array.ndim or (array.size and array.shape[1:] != inner):
                raise DataError(
                    f"{place} has shape {array.shape} in {name!r}, and {_lower(places[largest])} "
                    f"has {arrays[largest].shape}. Only the first axis of an array is padded: "
                    "resize the values, or pass a collate_fn."
                )
        lengths = np.array([len(array) for array in arrays])
        length = self._length(name, int(lengths.max()), places[int(lengths.argmax())])
        padded = np.full((len(arrays), length, *inner), self._fill(name, dtype), dtype)
        for row, array in zip(padded, arrays, strict=True):
            if array.size:
                row[: len(array)] = array
        return padded, np.arange(length) < lengths[:, None]

    def _length(self, name: str, longest: int, place: str) -> int:
        length = self._pad_to.get(name) if isinstance(self._pad_to, Mapping) else self._pad_to
        if length is None and self._process_count > 1:
            raise ConfigError(
                f"The field {name!r} varies in length, and {self._process_count} processes must "
                "agree on one shape. Set pad_to to its greatest length."
            )
        if length is None:
            return max(MIN_BUCKET, 1 << (longest - 1).bit_length())
        if longest > length:
            raise DataError(
                f"{place} has length {longest} in {name!r}, but pad_to is {length}. "
                "Raise pad_to, or shorten the row."
            )
        return length

    def _fill(self, name: str, dtype: np.dtype) -> float:
        if isinstance(self._pad_value, Mapping):
            value = self._pad_value.get(name, 0)
        else:
            value = 0 if dtype.kind == "b" or name.endswith("_mask") else self._pad_value
        if dtype.kind in "iu" and not (
            value % 1 == 0 and np.iinfo(dtype).min <= value <= np.iinfo(dtype).max
        ):
            raise ConfigError(f"pad_value {value} does not fit {name!r}, which holds {dtype}.")
        return value


def check_padding(pad_to: Any, pad_value: Any) -> None:
    """Raises ConfigError unless these are lengths and numbers, alone or by field."""
    if pad_to is not None:
        for length in pad_to.values() if isinstance(pad_to, Mapping) else [pad_to]:
            whole_number("pad_to", length, 1)
    for value in pad_value.values() if isinstance(pad_value, Mapping) else [pad_value]:
        if not isinstance(value, numbers.Real):
            raise ConfigError(f"pad_value is {value!r}. Use a number.")


def _as_array(value: Any, name: str, place: str) -> np.ndarray | None:
    """`value` as a numeric array, or None for strings and other things that stay on the host."""
    if isinstance(value, str | bytes):
        return None
    try:
        array = np.asarray(value)
    except (ValueError, TypeError, RuntimeError) as error:
        raise DataError(
            f"{place} has a value in {name!r} that is not one array ({error}). "
            "Fix the row, or pass a collate_fn."
        ) from error
    return None if array.dtype.kind in "OUSTMm" else array


def _common_field(arrays: Sequence[np.ndarray], known: _Field | None = None) -> _Field:
    # NumPy calls an empty list float64, so empty values have no say in the dtype.
    dtypes = {array.dtype for array in arrays if array.size}
    shapes: set[tuple[int, ...] | None] = {array.shape for array in arrays}
    if known:
        dtypes |= {known.dtype} - {np.dtype(object)}
        shapes.add(known.shape)
    dtype = np.result_type(*dtypes) if dtypes else np.dtype(object)
    return _Field(dtype, shapes.pop() if len(shapes) == 1 else None)


def _leaves(row: Mapping[str, Any], prefix: str = "", depth: int = 0) -> dict[str, Any]:
    _check_nesting(depth)
    leaves = {}
    for key, value in row.items():
        nested = isinstance(value, Mapping)
        name = f"{prefix}{key}"
        leaves.update(_leaves(value, f"{name}.", depth + 1) if nested else {name: value})
    return leaves


def _check_nesting(depth: int) -> None:
    if depth > MAX_NESTING:
        raise DataError(f"A row nests dicts more than {MAX_NESTING} deep. Flatten it.")


def _lower(place: str) -> str:
    return place[:1].lower() + place[1:]
