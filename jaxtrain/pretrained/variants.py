"""What the families share whose layers differ from one another. Imports no JAX.

A shape's `variant` holds such a family's own keys of `config.json`, checked and with every default
filled in. The family builds its blocks from them, and an export repeats them.
"""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from jaxtrain.errors import ConfigError
from jaxtrain.models.transformer_config import TransformerConfig
from jaxtrain.pretrained import llama, own
from jaxtrain.pretrained.family import Family, require

FULL = "full_attention"


def settings_of(shape: TransformerConfig) -> Mapping[str, Any]:
    """The `variant` of a shape that has one."""
    assert shape.variant is not None
    return shape.variant


def layer_types(source: Mapping[str, Any], other: str, period: int) -> list[str]:
    """Each layer's kind. Unless the file lists them, every `period`-th is full, and not `other`."""
    count = source["num_hidden_layers"]
    require(0 < count <= 4096, "num_hidden_layers", count)
    kinds = source.get("layer_types") or [
        other if n % period else FULL for n in range(1, count + 1)
    ]
    require(set(kinds) <= {FULL, other} and len(kinds) == count, "layer_types", kinds)
    return list(kinds)


def variant_family(
    model_type: str,
    architecture: str,
    read_config: Callable[[Mapping[str, Any]], TransformerConfig],
    modules: Mapping[str, str],
    more_keys: Callable[[TransformerConfig], dict[str, Any]] = lambda shape: {},
    **fields: Any,
) -> Family:
    """A family like Llama. Its `config.json` has the sizes, the `variant` and `more_keys`.

    Args:
        architecture: the class in `transformers`.
        modules: PyTorch's names for ours.
        fields: more of the `Family`.
    """

    def write_config(shape: TransformerConfig) -> dict[str, Any]:
        return {**llama.write_sizes(shape, architecture), **more_keys(shape), **settings_of(shape)}

    def can_store(shape: TransformerConfig) -> bool:
        if (shape.variant or {}).get("model_type") != model_type:
            return False
        try:
            return own.shape_keys(read_config(write_config(shape))) == own.shape_keys(shape)
        except (ConfigError, LookupError, TypeError):  # Someone has edited the variant.
            return False

    return dataclasses.replace(
        llama.FAMILY,
        model_type=model_type,
        can_store=can_store,
        read_config=read_config,
        write_config=write_config,
        tensors=lambda paths: llama.tensors(paths, modules),
        **fields,
    )
