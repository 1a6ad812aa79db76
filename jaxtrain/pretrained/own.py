"""jaxtrain's own family, for shapes that `transformers` has no class for. Nothing is renamed."""

import dataclasses
from typing import Any

from jaxtrain.models.transformer_config import TransformerConfig
from jaxtrain.pretrained.family import Family, Tensor

RUN_SETTINGS = ("dropout", "init_std", "attention", "remat", "scan_layers")
"""The fields of a `TransformerConfig` that say how a model is trained, not what it computes."""


def shape_keys(shape: TransformerConfig) -> dict[str, Any]:
    """The fields that decide what a model computes."""
    keys = dataclasses.asdict(shape) | {"variant": shape.variant and dict(shape.variant)}
    return {key: value for key, value in keys.items() if key not in RUN_SETTINGS}


FAMILY = Family(
    model_type="jaxtrain",
    can_store=lambda shape: True,
    read_config=lambda source: TransformerConfig(**source["shape"]),
    write_config=lambda shape: {"shape": shape_keys(shape)},
    tensors=lambda paths: {path: Tensor([path], transposed=False) for path in paths},
)
