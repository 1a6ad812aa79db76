"""Reading arrays from .npy, .npz, .pt and .safetensors files. Nothing is ever unpickled."""

import json
import math
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np

from jaxtrain.errors import DataError
from jaxtrain.tensors import from_torch, read_torch_file

ARRAY_SUFFIXES = (".npy", ".npz", ".pt", ".pth", ".safetensors")
BFLOAT16 = np.dtype(ml_dtypes.bfloat16)

_SAFETENSORS_DTYPES = {
    **{f"{kind}{8 * n}": f"<{kind.lower()}{n}" for kind in "IU" for n in (1, 2, 4, 8)},
    **{"F16": "<f2", "F32": "<f4", "F64": "<f8", "BF16": "bfloat16", "BOOL": "bool"},
}


def read_arrays(path: Path) -> dict[str, np.ndarray]:
    """A file's arrays by name; one that has no name is under "". Other values are left out.

    Those of .npy and .safetensors files are `np.memmap`s.
    """
    suffix = path.suffix.lower()
    if suffix not in ARRAY_SUFFIXES:
        raise DataError(f"{path} is not a file of arrays. Use {', '.join(ARRAY_SUFFIXES)}.")
    if suffix == ".npy":
        arrays = {"": load_npy(path)}
    elif suffix == ".npz":
        arrays = _read_npz(path)
    else:
        arrays = _read_safetensors(path) if suffix == ".safetensors" else _read_torch(path)
    # NumPy saves bfloat16 as two bytes of no type.
    return {name: a.view(BFLOAT16) if a.dtype == "V2" else a for name, a in arrays.items()}


def load_npy(path: Path) -> np.ndarray:
    """The array of a .npy file, memory-mapped."""
    try:
        return np.lib.format.open_memmap(path, mode="r")
    except Exception as error:  # A damaged header fails inside Python's parser, in many ways.
        raise DataError(
            f"{path} is not a whole .npy file of plain numbers ({error}). Save one array with "
            "numpy.save, padding the rows to one length."
        ) from error


def load_torch(path: Path) -> Any:
    """What a .pt file holds: tensors, and plain containers of them."""
    instead = "save the data as .npy with numpy.save"
    return read_torch_file(path, instead, mmap=zipfile.is_zipfile(path))


def _read_torch(path: Path) -> dict[str, np.ndarray]:
    value = load_torch(path)

    import torch

    arrays = {}
    for name, item in (value if isinstance(value, Mapping) else {"": value}).items():
        try:
            if isinstance(item, list | tuple) and item and all(map(torch.is_tensor, item)):
                item = torch.stack(item)
            if torch.is_tensor(item):
                arrays[str(name)] = from_torch(item)
        except (TypeError, RuntimeError) as error:
            raise DataError(
                f"{path} holds {name or 'tensors'!r:.60} in a form that is no array ({error}). "
                "Save one dense tensor of 16 or 32 bits, padded to one length."
            ) from error
    return arrays


def _read_npz(path: Path) -> dict[str, np.ndarray]:
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file) as archive:
            values = {name: _npz_member(archive, name) for name in archive.files}
    except MemoryError as error:
        raise DataError(
            f"{path} does not fit in memory ({error}), and a .npz file is read whole. Save each "
            "array with numpy.save: a .npy file is read from disk as it is used."
        ) from error
    except Exception as error:  # Zip files and .npy headers each fail in many ways.
        raise DataError(
            f"{path} is damaged, or holds Python objects, which are never unpickled. Save arrays "
            "of plain numbers with numpy.savez, padding the rows to one length."
        ) from error
    return {name: value for name, value in values.items() if isinstance(value, np.ndarray)}


def _npz_member(archive: Any, name: str) -> Any:
    try:
        return archive[name]
    except MemoryError as error:
        # A damaged header can ask for any size. NumPy's error tells what it asked for.
        shape, dtype = getattr(error, "shape", ()), getattr(error, "dtype", np.uint8)
        stored = max(member.file_size for member in archive.zip.infolist())
        if math.prod(shape) * np.dtype(dtype).itemsize > stored:
            raise ValueError(f"{name} is shorter than its header says") from error
        raise


def _read_safetensors(path: Path) -> dict[str, np.ndarray]:
    import safetensors

    try:
        # The library checks the header against the file, but would copy the arrays.
        with safetensors.safe_open(path, "numpy") as checked, path.open("rb") as file:
            names, size = checked.keys(), int.from_bytes(file.read(8), "little")
            header = json.loads(file.read(size))
    except (safetensors.SafetensorError, OSError) as error:
        raise DataError(f"{path} is not a whole safetensors file ({error}).") from error
    arrays = {}
    for name in names:
        kind, shape, (start, stop) = (header[name][k] for k in ("dtype", "shape", "data_offsets"))
        if (dtype := _SAFETENSORS_DTYPES.get(kind)) is None:
            raise DataError(f"{path} holds {name!r:.60} as {kind}. Save it with 16 or 32 bits.")
        where: Any = path, np.dtype(dtype), "r", 8 + size + start, tuple(shape)
        arrays[name] = np.memmap(*where) if stop > start else np.empty(shape, dtype)
    return arrays
