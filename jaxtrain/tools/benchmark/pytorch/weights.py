"""jaxtrain's parameters, by dotted path as in `blocks.0.q.kernel`, into the models written here."""

from collections.abc import Collection, Mapping

import numpy as np
import torch
from torch import Tensor, nn


class Linear(nn.Linear):
    """`load` may give it an adapter."""

    lora_scale = 0.0

    def forward(self, x: Tensor) -> Tensor:
        y = super().forward(x)
        return y + (self.lora_scale * (x @ self.lora_a)) @ self.lora_b if self.lora_scale else y


def can_join(weights: Mapping[str, np.ndarray], frozen: Collection[str]) -> bool:
    """Whether queries, keys and values can be one product: none is frozen or adapted."""
    special = [*frozen, *(path for path in weights if ".lora_" in path)]
    return not any(f".{layer}." in path for path in special for layer in "qkv")


def load(
    model: nn.Module, weights: Mapping[str, np.ndarray], frozen: Collection[str], lora_scale: float
) -> None:
    """Fills `model`, adds the adapters that `weights` has, and freezes the paths in `frozen`."""
    state = {}
    for path, array in weights.items():
        owner, _, leaf = path.rpartition(".")
        state[_torch_name(path)] = tensor = torch.tensor(array.T if leaf == "kernel" else array)
        if leaf.startswith("lora_"):
            model.get_submodule(owner).register_parameter(leaf, nn.Parameter(tensor))
            model.get_submodule(owner).lora_scale = lora_scale
    if can_join(weights, frozen):
        for name in [name for name in state if ".q." in name]:
            parts = [state.pop(name.replace(".q.", f".{layer}.")) for layer in "qkv"]
            state[name.replace(".q.", ".qkv.")] = torch.cat(parts)
    model.load_state_dict(state)
    for path in frozen:
        model.get_parameter(_torch_name(path)).requires_grad_(False)


def _torch_name(path: str) -> str:
    owner, _, leaf = path.rpartition(".")
    if leaf in ("kernel", "scale"):
        return f"{owner}.weight"
    return f"{path}.weight" if leaf.startswith("embed_") else path
