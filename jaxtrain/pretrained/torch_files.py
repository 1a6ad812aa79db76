"""The tensors of a PyTorch model's file, as NumPy arrays by name. Nothing is ever unpickled."""

import logging
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from jaxtrain.errors import DataError
from jaxtrain.pretrained.tensor_files import open_tensors
from jaxtrain.tensors import from_torch, is_torch, read_torch_file

logger = logging.getLogger(__name__)

_MODEL_KEYS = ("model_state_dict", "state_dict", "model", "model_state", "net")
_INSTEAD = "save the weights with safetensors.torch.save_model(model, 'model.safetensors')"


def read_weights(source: str | os.PathLike[str] | Mapping[str, Any]) -> dict[str, np.ndarray]:
    """The tensors of a file or of a state dict. Those that were one tensor share their memory."""
    if isinstance(source, Mapping):
        return _model_tensors(source, "The dict")
    file = Path(source).expanduser()
    if not file.is_file():
        raise DataError(
            f"{source} is not a file. Give a .safetensors file or a PyTorch checkpoint."
        )
    if file.suffix.lower() == ".safetensors":
        return _read_safetensors(file)
    return _model_tensors(read_torch_file(file, _INSTEAD), str(file))


def _read_safetensors(file: Path) -> dict[str, np.ndarray]:
    with open_tensors(file) as stored:
        tensors = {}
        for name in stored.keys():  # noqa: SIM118 - it is no dict.
            kind = stored.get_slice(name).get_dtype()
            if kind.startswith(("F8", "F6", "F4")):
                raise DataError(f"{file} holds {name} as {kind}. Quantised weights cannot be read.")
            tensors[name] = stored.get_tensor(name)
        # `save_model` stores a tied tensor once, and its other names in the metadata.
        others = stored.metadata() or {}
    return {name: tensors[kept] for name, kept in others.items() if kept in tensors} | tensors


def _is_state_dict(value: Any) -> bool:
    if not isinstance(value, Mapping) or not value:
        return False
    return all(is_torch(item) or isinstance(item, np.ndarray) for item in value.values())


def _model_tensors(content: Any, where: str) -> dict[str, np.ndarray]:
    if not isinstance(content, Mapping):
        raise DataError(f"{where} holds a {type(content).__name__}, not a state dict.")
    if not _is_state_dict(content):
        key = _model_key(content, where)
        if unread := [other for other in content if other != key]:
            logger.warning("%s: took the weights under %r, and not %s.", where, key, unread)
        content = content[key]
    tensors = {}
    for name, value in content.items():
        try:
            tensors[str(name)] = from_torch(value) if is_torch(value) else value
        except (TypeError, NotImplementedError) as error:
            raise DataError(f"{where}: {name} is no plain tensor ({error}).") from None
    return tensors


def _model_key(content: Mapping[Any, Any], where: str) -> Any:
    found = [key for key, value in content.items() if _is_state_dict(value)]
    usual = [key for key in found if key in _MODEL_KEYS]
    if len(choices := usual or found) == 1:
        return choices[0]
    problem = f"several state dicts, {found}" if found else f"no state dict, only {list(content)}"
    raise DataError(
        f"{where} holds {problem:.500}. Pass the tensors that you mean: "
        "load_torch(model, torch.load(path, weights_only=True)[KEY])."
    )
