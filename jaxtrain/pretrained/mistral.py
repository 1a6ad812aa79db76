"""Mistral: Llama with a sliding window on every layer, or on none."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from jaxtrain.models.transformer_config import TransformerConfig
from jaxtrain.pretrained import llama
from jaxtrain.pretrained.family import require

# What `transformers` assumes for a key that is absent, where that differs from Llama.
_DEFAULTS = {"num_key_value_heads": 8, "max_position_embeddings": 131072, "sliding_window": 4096}


def _can_store(shape: TransformerConfig) -> bool:
    has_extras = shape.bias or shape.qkv_bias or shape.qk_norm
    # Unlike Llama's class, this one takes a width that its heads do not divide.
    as_llama = dataclasses.replace(shape, window=None, d_model=shape.num_heads * shape.head_width)
    return llama.is_llama_like(as_llama) and not has_extras


def _read_config(source: Mapping[str, Any]) -> TransformerConfig:
    for key in ("layer_types", "attention_bias", "mlp_bias"):
        require(not source.get(key), key, source.get(key))
    given = {**_DEFAULTS, **source}
    return llama.read_common(given, window=given["sliding_window"])


def _write_config(shape: TransformerConfig) -> dict[str, Any]:
    return llama.write_common(shape, "MistralForCausalLM") | {"sliding_window": shape.window}


FAMILY = dataclasses.replace(
    llama.FAMILY,
    model_type="mistral",
    can_store=_can_store,
    read_config=_read_config,
    write_config=_write_config,
    wrappers=(("mistral3", "model.language_model."),),
)
