"""PyTorch's tensors as NumPy arrays. PyTorch is used only if the user has imported it."""

import sys
from typing import Any

import ml_dtypes
import numpy as np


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
