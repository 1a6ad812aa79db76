"""Which of a model's layers `model.frozen_dtype: nf4` keeps at 4 bits."""

import fnmatch
from collections.abc import Iterable, Sequence
from typing import Any

from flax import nnx

from jaxtrain.core.model_def import Trainable, describe, named_leaves
from jaxtrain.errors import ConfigError
from jaxtrain.models import nf4
from jaxtrain.models.layers import Linear
from jaxtrain.models.lora import linear_layers
from jaxtrain.models.weights import Read


def pack_frozen_layers(
    model: Any, trainable: Trainable, freeze: Sequence[str], keep_wide: Sequence[str]
) -> None:
    """Packs the frozen kernels of a model's blocks in place, but for the patterns `keep_wide`."""
    found = linear_layers(model) if isinstance(model, nnx.Module) else {}
    for pattern in keep_wide:
        if not fnmatch.filter(found, pattern):
            raise ConfigError(
                f"model.keep_wide has {pattern!r}, which matches no layer. Use a pattern such as "
                "blocks/0/* or blocks/*/down."
            )
    paths = packed_paths(found, keep_wide)
    layers = {path: found[path] for path in paths if type(found[path]) is Linear}
    frozen = named_leaves(describe(model, trainable, freeze).split(model).frozen)
    if not (chosen := [layer for path, layer in layers.items() if f"{path}/kernel" in frozen]):
        raise ConfigError(
            "model.frozen_dtype is nf4, which packs the frozen linear layers of jaxtrain's own "
            "blocks, but the model has none. Set model.lora or model.freeze, or use bfloat16."
        )
    for layer in chosen:
        if not layer.packed_shape:
            layer.pack()


def packed_paths(layers: Iterable[str], keep_wide: Sequence[str]) -> list[str]:
    """Those of the linear `layers` that are packed when they are frozen."""
    return [
        path
        for path in layers
        if "blocks" in path.split("/") and not any(fnmatch.fnmatch(path, own) for own in keep_wide)
    ]


def with_rounding(read: Read, layers: Iterable[str]) -> Read:
    """`read`, with the kernels of these layers as they come to be at 4 bits."""
    kernels = {f"{path}/kernel" for path in layers}
    return lambda path: nf4.rounded(read(path)) if path in kernels else read(path)
