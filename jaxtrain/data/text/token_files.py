"""Reading ready-made token ids from .bin, .npy and .pt files into the cache."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from jaxtrain.data.files.arrays import load_npy, load_torch
from jaxtrain.data.files.content import file_digest
from jaxtrain.data.files.paths import format_suffix
from jaxtrain.data.files.versions import watch
from jaxtrain.data.text.bin_files import load_bin
from jaxtrain.data.text.token_rows import token_dtype
from jaxtrain.errors import ConfigError, DataError
from jaxtrain.storage.arrays import Array, ArrayWriter, writing_arrays
from jaxtrain.storage.cache import cached

_BLOCK_IDS = 1 << 22
_MAX_ID = (1 << 24) - 1
_BIN_DTYPES = ("auto", "uint8", "uint16", "int16", "uint32", "int32", "uint64", "int64")


@dataclass(frozen=True)
class TokenArray:
    """Checked ids: one long sequence, or a matrix with `columns`, stored row after row.

    `doubt` is a warning that a file looks misread.
    """

    tokens: Array
    columns: int | None
    largest_id: int
    largest_in: Path
    fingerprint: str
    doubt: str | None


def open_tokens(files: Sequence[Path], bin_dtype: str) -> TokenArray:
    """Joins the files' arrays along the first axis, once, in the cache.

    The copy keeps a run safe from later changes to the files, and needs no PyTorch to read.
    """
    if bin_dtype not in _BIN_DTYPES:
        raise ConfigError(f"dtype is {bin_dtype!r}. Use one of: {', '.join(_BIN_DTYPES)}.")

    def build(writer: ArrayWriter) -> dict[str, Any]:
        arrays, doubts = zip(*(_load(file, bin_dtype) for file in files), strict=True)
        largest = [_check(array, file) for array, file in zip(arrays, files, strict=True)]
        for array, file in zip(arrays, files, strict=True):
            if array.shape[1:] != arrays[0].shape[1:]:
                raise DataError(
                    f"{file} has shape {array.shape} but {files[0]} has {arrays[0].shape}. "
                    "Make them separate tasks."
                )
        dtype, sha256 = token_dtype(max(largest) + 1), hashlib.sha256()
        for block in (block for array in arrays for block in _blocks(array)):
            ids = block.astype(dtype, order="C").ravel()
            writer.extend("ids", ids)
            sha256.update(ids.data)
        return {
            "columns": arrays[0].shape[1] if arrays[0].ndim == 2 else None,
            "largest": largest,
            "doubt": next(filter(None, doubts), None),
            "sha256": sha256.hexdigest(),
        }

    unchanged = watch(files)
    key = ["checked ids", bin_dtype, [[format_suffix(file), file_digest(file)] for file in files]]
    entry = cached("tokens", key, writing_arrays(build), unchanged)
    metadata = entry.metadata
    tokens = Array.of([entry], "ids")
    largest_id, largest_in = max(zip(metadata["largest"], files, strict=True))
    return TokenArray(
        tokens, metadata["columns"], largest_id, largest_in, metadata["sha256"], metadata["doubt"]
    )


def _blocks(array: np.ndarray) -> Iterator[np.ndarray]:
    step = max(_BLOCK_IDS // array[0].size, 1)
    return (array[start : start + step] for start in range(0, len(array), step))


def _check(array: np.ndarray, path: Path) -> int:
    """Returns the largest id."""
    if array.size == 0:
        raise DataError(f"{path} is empty: it holds no tokens.")
    if array.dtype.kind not in "iu":
        raise DataError(f"{path} holds {array.dtype} values. Save token ids as integers.")
    if array.ndim not in (1, 2) or array.shape[1:] == (1,):
        raise DataError(
            f"{path} has shape {array.shape}. Save one long sequence, [tokens], or padded rows, "
            "[rows, columns], with at least 2 columns."
        )
    smallest, largest = int(array.min()), int(array.max())
    if smallest < 0 or largest > _MAX_ID:
        advice = "Check dtype." if format_suffix(path) == ".bin" else "Pad with pad_id."
        raise DataError(
            f"{path} holds the id {smallest if smallest < 0 else largest}, but ids go from 0 to "
            f"{_MAX_ID:,} and are never negative. {advice}"
        )
    return largest


def _load(path: Path, bin_dtype: str) -> tuple[np.ndarray, str | None]:
    if path.suffix.lower() != format_suffix(path):
        raise DataError(f"{path} is compressed, and tokens are read in place. Unpack it first.")
    if path.stat().st_size == 0:
        raise DataError(f"{path} is empty: it holds no tokens.")
    if format_suffix(path) == ".bin":
        return load_bin(path, bin_dtype)
    return load_npy(path) if format_suffix(path) == ".npy" else _load_torch(path), None


def _load_torch(path: Path) -> np.ndarray:
    value = load_torch(path)

    import torch

    if isinstance(value, dict):
        tensors = [item for item in value.values() if torch.is_tensor(item)]
        if len(tensors) != 1:
            keys = ", ".join(map(str, list(value)[:8]))
            raise DataError(
                f"{path} holds {len(tensors)} tensors (keys: {keys}). Save the ids alone."
            )
        value = tensors[0]
    try:
        return np.asarray(value.numpy(force=True) if torch.is_tensor(value) else value)
    except (ValueError, TypeError, RuntimeError) as error:
        raise DataError(
            f"{path} holds neither an integer tensor nor rows of equal length. Pad the rows with "
            "pad_id and save them as one tensor."
        ) from error
