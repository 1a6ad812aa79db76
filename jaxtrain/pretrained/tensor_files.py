"""The safetensors files of a model's folder. Imports no JAX."""

from collections.abc import Container
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401 - it teaches NumPy bfloat16.
import numpy as np
from numpy.typing import DTypeLike

from jaxtrain.errors import ConfigError, DataError
from jaxtrain.pretrained import hub, towers

Place = tuple[Path, str]
"""A tensor's file, and its name there."""


def open_tensors(file: Path) -> Any:
    """The file's tensors, as a context manager. Each is read when it is asked for."""
    import safetensors

    try:
        return safetensors.safe_open(file, framework="numpy")
    except (OSError, safetensors.SafetensorError) as error:
        raise DataError(f"{file} is missing or damaged ({error}). Fetch it again.") from None


def read_tensor(file: Path, name: str) -> np.ndarray:
    """A tensor of floats, in the precision that it is stored in."""
    with open_tensors(file) as tensors:
        kind = tensors.get_slice(name).get_dtype()
        if kind not in ("F64", "F32", "F16", "BF16"):
            raise DataError(
                f"{file} holds {name} as {kind}. The only quantisation that is read is NF4."
            )
        return tensors.get_tensor(name)


def finite_as(name: str, value: np.ndarray, dtype: DTypeLike) -> np.ndarray:
    """The tensor `name` as it is to be written. A narrow dtype may not hold its values."""
    with np.errstate(over="ignore"):
        stored = np.ascontiguousarray(value, dtype)
    if not np.isfinite(stored).all():
        raise ConfigError(f"{name} is not finite in {stored.dtype.name}. Export in float32.")
    return stored


def write_tensors(file: Path, tensors: dict[str, np.ndarray]) -> None:
    """Raises an OSError that names the file, where safetensors has an error of its own."""
    from safetensors import SafetensorError
    from safetensors.numpy import save_file

    try:
        save_file(tensors, file, {"format": "pt"})
    except SafetensorError as error:
        raise OSError(None, str(error), str(file)) from error


def weight_files(folder: Path) -> list[Path]:
    """A model's one file of weights, or its shards, or none."""
    if (single := folder / "model.safetensors").exists():
        return [single]
    listed = hub.read_json(folder / hub.INDEX).get("weight_map")
    names = listed.values() if isinstance(listed, dict) else ()
    return sorted({folder / Path(str(name)).name for name in names})


def find_tensors(folder: Path, prefix: str, wanted: Container[str]) -> dict[str, Place]:
    """Where each tensor of a model is. Some checkpoints leave the model's `prefix` out.

    A language model's tensors go by the names that they would have without any towers beside them.
    """
    stored = {}
    for file in weight_files(folder):
        with open_tensors(file) as tensors:
            for name in tensors.keys():  # noqa: SIM118 - it is no dict.
                own = name if name in wanted else towers.text_name(name)
                stored[prefix + own if prefix + own in wanted else own] = (file, name)
    return stored
