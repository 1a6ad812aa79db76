"""PyTorch's tensors as NumPy arrays, and its files. Only reading a file imports PyTorch."""

import pickle
import re
import sys
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np

from jaxtrain.errors import DataError, one_line

_NUMPY_NAMES = [
    *("numpy.dtype", "numpy.ndarray"),
    *(f"numpy.{c}.multiarray.{f}" for c in ("core", "_core") for f in ("scalar", "_reconstruct")),
]


class _Unread:
    """Stands in for a NumPy value beside the weights, such as a loss. NumPy's code is not run."""

    def __init__(self, *arguments: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        pass


def is_torch(value: Any) -> bool:
    """Whether `value` is a PyTorch tensor."""
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def from_torch(tensor: Any) -> np.ndarray:
    """The tensor's values, in its own memory if it is on the CPU."""
    torch = sys.modules["torch"]
    if tensor.dtype == torch.bfloat16:  # PyTorch knows no NumPy type for it.
        return tensor.detach().view(torch.int16).numpy(force=True).view(ml_dtypes.bfloat16)
    return tensor.numpy(force=True)


def read_torch_file(file: Path, instead: str, *, mmap: bool = False) -> Any:
    """The tensors, and plain containers of them, that `torch.save` wrote. No code is run.

    Args:
        instead: advice on another way to save them, which follows "or".
        mmap: reads each tensor only as it is used.
    """
    try:
        import torch
    except ImportError:
        raise DataError(
            f"Reading {file} needs PyTorch. Run `pip install torch`, or {instead}."
        ) from None
    if torch.__version__ < "2.6":  # This class compares as versions do.
        raise DataError(
            f"PyTorch {torch.__version__} can run code in {file} even with weights_only "
            f"(CVE-2025-32434). Install 2.6 or newer, or {instead}."
        )
    try:
        with torch.serialization.safe_globals([(_Unread, name) for name in _NUMPY_NAMES]):
            return torch.load(file, map_location="cpu", weights_only=True, mmap=mmap)
    except Exception as error:  # Damage raises nearly any type, and some advise an unsafe load.
        needed = re.search(r"GLOBAL (\S+)", str(error))
        if needed and isinstance(error, pickle.UnpicklingError):
            raise DataError(
                f"{file} holds Python objects ({one_line(needed[1])}), which can run any code and "
                "are never unpickled. If you trust it, open it in PyTorch and save its tensors "
                f"alone, or {instead}."
            ) from None
        raise DataError(
            f"{file} is damaged, or is not from torch.save ({type(error).__name__}). Fetch it "
            f"again, or {instead}."
        ) from error
