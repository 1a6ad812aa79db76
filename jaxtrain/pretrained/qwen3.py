"""Qwen3: Llama with a norm on each head's queries and keys."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from jaxtrain.models.transformer_config import TransformerConfig
from jaxtrain.pretrained import llama

# What `transformers` assumes for a key that is absent, where that differs from Llama.
_DEFAULTS = {"head_dim": 128}
_MODULES = {**llama.MODULES, "q_norm": "self_attn.q_norm", "k_norm": "self_attn.k_norm"}


def _can_store(shape: TransformerConfig) -> bool:
    return llama.is_llama_like(shape) and shape.qk_norm and not shape.bias and not shape.qkv_bias


def _read_config(source: Mapping[str, Any]) -> TransformerConfig:
    return llama.read_common({**_DEFAULTS, **source}, qk_norm=True)


FAMILY = dataclasses.replace(
    llama.FAMILY,
    model_type="qwen3",
    can_store=_can_store,
    read_config=_read_config,
    write_config=lambda shape: llama.write_common(shape, "Qwen3ForCausalLM"),
    tensors=lambda paths: llama.tensors(paths, _MODULES),
)
