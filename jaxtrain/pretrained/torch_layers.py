"""What PyTorch calls each variable of an NNX model, and how it lays that variable out."""

import dataclasses
import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from flax import nnx

from jaxtrain.models.layers import Linear, Norm
from jaxtrain.models.lm.transformer import Transformer

_NORMS = (nnx.BatchNorm, nnx.LayerNorm, nnx.RMSNorm, nnx.GroupNorm, nnx.InstanceNorm, Norm)
_LINEAR = (nnx.Linear, nnx.LinearGeneral, Linear)
_CONVOLUTIONS = (nnx.Conv, nnx.ConvTranspose)
_TORCH_NAMES: list[tuple[Any, dict[str, str]]] = [
    (_LINEAR + _CONVOLUTIONS, {"kernel": "weight"}),
    (nnx.Embed, {"embedding": "weight"}),
    (_NORMS, {"scale": "weight", "mean": "running_mean", "var": "running_var"}),
    (Transformer, {table: f"{table}.weight" for table in ("embed_tokens", "embed_positions")}),
]
_NOT_WEIGHTS = (nnx.RngState, nnx.Cache, nnx.Intermediate)


@dataclasses.dataclass(frozen=True, eq=False)
class Slot:
    """A variable at one place in a model. A shared variable has several slots.

    Attributes:
        path: the place, such as `net.layers.0.kernel`.
        name: the place as PyTorch has it, such as `net.0.weight`.
    """

    path: str
    name: str
    layer: Any
    variable: nnx.Variable

    @property
    def is_kernel(self) -> bool:
        return getattr(self.layer, "kernel", None) is self.variable

    @property
    def torch_shape(self) -> tuple[int, ...]:
        """The shape that PyTorch's tensor must have."""
        layer, shape = self.layer, tuple(self.variable.shape)
        if isinstance(layer, nnx.LinearGeneral):
            inputs = math.prod(layer.in_features)
            return (
                (math.prod(layer.out_features), inputs) if self.is_kernel else (math.prod(shape),)
            )
        if not self.is_kernel or not isinstance(layer, _LINEAR + _CONVOLUTIONS):
            return shape
        if _is_flipped(layer):
            return (*shape[-2:], *shape[:-2])
        return (shape[-1], shape[-2], *shape[:-2])

    def convert(self, tensor: np.ndarray) -> np.ndarray:
        """A tensor of `torch_shape` in the variable's layout. The layer decides, not the shape."""
        if self.is_kernel and isinstance(self.layer, _LINEAR + _CONVOLUTIONS):
            window = tuple(range(2, tensor.ndim))
            if _is_flipped(self.layer):
                tensor = np.flip(tensor, window).transpose(*window, 0, 1)
            else:
                tensor = tensor.transpose(*window, 1, 0)
        return tensor.reshape(self.variable.shape)


def _is_flipped(layer: Any) -> bool:
    """PyTorch's transposed convolution is a convolution's gradient; NNX's default is not."""
    return isinstance(layer, nnx.ConvTranspose) and not layer.transpose_kernel


def find_slots(
    node: Any, path: tuple[str, ...] = (), name: tuple[str, ...] = (), above: tuple[int, ...] = ()
) -> Iterator[Slot]:
    """Every place of every variable. NNX's own walks give only the first of a shared one."""
    if isinstance(node, nnx.Module):
        children: Any = vars(node).items()
    elif isinstance(node, Mapping):
        children = node.items()
    elif isinstance(node, list | tuple):
        children = enumerate(node)
    else:
        return
    if id(node) in above:
        return
    renamed = next((names for kinds, names in _TORCH_NAMES if isinstance(node, kinds)), {})
    for key, child in children:
        child_path, child_name = (*path, str(key)), (*name, renamed.get(key, str(key)))
        if isinstance(node, nnx.Sequential) and key == "layers":
            child_name = name
        if not isinstance(child, nnx.Variable):
            yield from find_slots(child, child_path, child_name, (*above, id(node)))
        elif not isinstance(child, _NOT_WEIGHTS):
            yield Slot(".".join(child_path), ".".join(child_name), node, child)


def likely_mistakes(slots: list[Slot]) -> list[str]:
    """What no file can show, and what changes a moved model's numbers without any error."""
    layers = {slot.name.rpartition(".")[0] or "The model": slot.layer for slot in slots}
    notes = []
    if flattened := _after_flatten(layers):
        notes.append(
            f"{flattened} may take a flattened feature map. PyTorch flattens channels first, so "
            "the model must too: jnp.moveaxis(x, -1, 1).reshape(len(x), -1)."
        )
    kinds = (nnx.LayerNorm, nnx.GroupNorm, nnx.InstanceNorm)
    if names := [n for n, x in layers.items() if isinstance(x, kinds) and x.epsilon == 1e-6]:
        notes.append(f"{names} have NNX's epsilon, 1e-6. PyTorch's default is epsilon=1e-5.")
    if names := [
        n for n, x in layers.items() if isinstance(x, nnx.BatchNorm) and x.momentum == 0.99
    ]:
        notes.append(f"{names} have NNX's momentum, 0.99. PyTorch's default is momentum=0.9 here.")
    return notes


def _after_flatten(layers: dict[str, Any]) -> list[str]:
    """Linear layers whose width is no layer's output, but a multiple of a convolution's."""
    channels = {x.out_features for x in layers.values() if isinstance(x, _CONVOLUTIONS)}
    linear = {name: x for name, x in layers.items() if isinstance(x, nnx.Linear)}
    found = []
    for name, layer in linear.items():
        outputs = channels | {x.out_features for x in linear.values() if x is not layer}
        width = layer.in_features
        if width not in outputs and any(width % count == 0 for count in channels):
            found.append(name)
    return found
