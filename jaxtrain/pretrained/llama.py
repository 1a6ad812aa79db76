"""Llama: rotary positions, RMSNorm and SwiGLU. Families that vary it use the public functions."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

from jaxtrain.models.transformer_config import TransformerConfig
from jaxtrain.pretrained.family import (
    Family,
    Tensor,
    check_common_settings,
    is_plain,
    require,
    torch_name,
)
from jaxtrain.pretrained.rotary import read_rotary, rotary_settings, write_scaling

_KEYS = {
    "vocab_size": "vocab_size",
    "max_len": "max_position_embeddings",
    "d_model": "hidden_size",
    "num_heads": "num_attention_heads",
    "num_layers": "num_hidden_layers",
    "d_ff": "intermediate_size",
    "num_kv_heads": "num_key_value_heads",
    "head_dim": "head_dim",
    "norm_eps": "rms_norm_eps",
    "tie_embeddings": "tie_word_embeddings",
}
# What `transformers` assumes for a key that is absent.
_DEFAULTS = {
    "max_position_embeddings": 2048,
    "num_key_value_heads": None,
    "head_dim": None,
    "rms_norm_eps": 1e-6,
    "tie_word_embeddings": False,
}
MODULES = {
    "embed_tokens": "model.embed_tokens",
    "blocks": "model.layers",
    "attention_norm": "input_layernorm",
    "q": "self_attn.q_proj",
    "k": "self_attn.k_proj",
    "v": "self_attn.v_proj",
    "out": "self_attn.o_proj",
    "mlp_norm": "post_attention_layernorm",
    "gate": "mlp.gate_proj",
    "up": "mlp.up_proj",
    "down": "mlp.down_proj",
    "final_norm": "model.norm",
    "head": "lm_head",
}


def is_llama_like(shape: TransformerConfig) -> bool:
    """Whether a shape is Llama's, leaving biases and `qk_norm` aside."""
    return (
        is_plain(shape)
        and shape.positions == "rotary"
        and shape.norm == "rmsnorm"
        and shape.activation == "swiglu"
        # `transformers` insists on this even where `head_dim` is given.
        and shape.d_model % shape.num_heads == 0
    )


def read_sizes(source: Mapping[str, Any], **own_fields: Any) -> TransformerConfig:
    """The shape from the keys that all such families have, and from a family's `own_fields`."""
    given: dict[str, Any] = {**_DEFAULTS, **source}
    return TransformerConfig(
        **{ours: given[theirs] for ours, theirs in _KEYS.items()}, **own_fields
    )


def write_sizes(shape: TransformerConfig, architecture: str) -> dict[str, Any]:
    """Those keys. `architecture` is the class in `transformers`."""
    return {
        "architectures": [architecture],
        **{theirs: getattr(shape, ours) for ours, theirs in _KEYS.items()},
        "num_key_value_heads": shape.kv_heads,
        "head_dim": shape.head_width,
    }


def read_common(source: Mapping[str, Any], **own_fields: Any) -> TransformerConfig:
    """`read_sizes`, with the biases and the rotation of a family whose layers are all alike."""
    check_common_settings(source)
    layers = set(source.get("layer_types") or ())
    require(layers <= {"full_attention"}, "layer_types", sorted(layers))
    bias = bool(source.get("attention_bias"))
    require(bias == bool(source.get("mlp_bias")), "attention_bias, unlike mlp_bias,", bias)
    shape = read_sizes(source, bias=bias, **own_fields)
    own = source.get("rope_scaling") or source.get("rope_parameters")
    settings = rotary_settings({**_DEFAULTS, **source}, own)
    share = settings.get("partial_rotary_factor", 1)
    require(share == 1, "partial_rotary_factor", share)
    rotary: Any = read_rotary(settings, shape.head_width)
    return dataclasses.replace(
        shape, rope_theta=rotary.theta, rope_scaling=rotary.scaling, rope_kind=rotary.kind
    )


def write_common(shape: TransformerConfig, architecture: str) -> dict[str, Any]:
    """The keys that `read_common` reads, but for the biases."""
    rotation = {"rope_theta": shape.rope_theta, "rope_scaling": write_scaling(shape.rotary)}
    return write_sizes(shape, architecture) | {"hidden_act": "silu"} | rotation


def tensors(paths: Iterable[str], modules: Mapping[str, str] = MODULES) -> dict[str, Tensor]:
    """One tensor a parameter. An `nn.Linear` stores `[out, in]`, where we store `[in, out]`."""
    return {
        # A name that ends in `!` is that of a bare parameter, and of no module with a weight.
        torch_name(path, modules).removesuffix("!.weight"): Tensor([path], path.endswith("/kernel"))
        for path in paths
    }


def _can_store(shape: TransformerConfig) -> bool:
    only_qkv_has_biases = shape.qkv_bias and not shape.bias
    return is_llama_like(shape) and not shape.qk_norm and not only_qkv_has_biases


def _read_config(source: Mapping[str, Any]) -> TransformerConfig:
    window = source.get("sliding_window")
    require(not window, "sliding_window", window)
    return read_common(source)


def _write_config(shape: TransformerConfig) -> dict[str, Any]:
    biases = {"attention_bias": shape.bias, "mlp_bias": shape.bias}
    return write_common(shape, "LlamaForCausalLM") | biases


FAMILY = Family(
    model_type="llama",
    can_store=_can_store,
    read_config=_read_config,
    write_config=_write_config,
    tensors=tensors,
    optional_prefix="model.",
    ignored_suffixes=(".rotary_emb.inv_freq",),
)
