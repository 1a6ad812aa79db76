"""Qwen2 and Qwen2.5: Llama with biases on queries, keys and values."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from jaxtrain.models.transformer_config import TransformerConfig
from jaxtrain.pretrained import llama


def _can_store(shape: TransformerConfig) -> bool:
    return llama.is_llama_like(shape) and shape.qkv_bias and not shape.bias and not shape.qk_norm


def _read_config(source: Mapping[str, Any]) -> TransformerConfig:
    # Qwen2 ignores `attention_bias`, and ignores `sliding_window` without `use_sliding_window`.
    return llama.read_common({**source, "attention_bias": False}, qkv_bias=True)


FAMILY = dataclasses.replace(
    llama.FAMILY,
    model_type="qwen2",
    can_store=_can_store,
    read_config=_read_config,
    write_config=lambda shape: llama.write_common(shape, "Qwen2ForCausalLM"),
)
