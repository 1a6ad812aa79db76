"""Llama: rotary positions, RMSNorm and SwiGLU. Families that vary it use the public functions."""

from collections.abc import Iterable, Mapping
from typing import Any

from jaxtrain.models.transformer_config import TransformerConfig
from jaxtrain.pretrained.family import (
    Family,
    Tensor,
    check_common_settings,
    require,
    torch_name,
)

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
# In the order of `TransformerConfig.rope_scaling`.
_ROPE_KEYS = ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings")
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
        shape.positions == "rotary"
        and shape.norm == "rmsnorm"
        and shape.activation == "swiglu"
        # `transformers` insists on this even where `head_dim` is given.
        and shape.d_model % shape.num_heads == 0
    )


def read_common(source: Mapping[str, Any], **own_fields: Any) -> TransformerConfig:
    """The shape from the keys that all such families have, and from a family's `own_fields`."""
    check_common_settings(source)
    given: dict[str, Any] = {**_DEFAULTS, **source}
    fields = {ours: given[theirs] for ours, theirs in _KEYS.items()}
    layers = set(source.get("layer_types") or ())
    require(layers <= {"full_attention"}, "layer_types", sorted(layers))
    bias = bool(source.get("attention_bias"))
    require(bias == bool(source.get("mlp_bias")), "attention_bias, unlike mlp_bias,", bias)

    # transformers 5 moved these settings from the top level and `rope_scaling`.
    rope = {**source, **(source.get("rope_scaling") or source.get("rope_parameters") or {})}
    kind = rope.get("rope_type") or rope.get("type") or "default"
    require(kind in ("default", "llama3"), "rope_scaling's rope_type", kind)
    share = rope.get("partial_rotary_factor")
    require(share in (None, 1), "partial_rotary_factor", share)
    return TransformerConfig(
        **fields,
        **own_fields,
        bias=bias,
        rope_theta=float(rope.get("rope_theta", 10000)),
        rope_scaling=tuple(float(rope[key]) for key in _ROPE_KEYS) if kind == "llama3" else None,
    )


def write_common(shape: TransformerConfig, architecture: str) -> dict[str, Any]:
    """The keys that all such families have. `architecture` is the class in `transformers`."""
    scaling = None
    if shape.rope_scaling:
        factor, low, high, trained_length = shape.rope_scaling
        values = (factor, low, high, int(trained_length))
        scaling = {"rope_type": "llama3", **dict(zip(_ROPE_KEYS, values, strict=True))}
    return {
        "architectures": [architecture],
        **{theirs: getattr(shape, ours) for ours, theirs in _KEYS.items()},
        "num_key_value_heads": shape.kv_heads,
        "head_dim": shape.head_width,
        "hidden_act": "silu",
        "rope_theta": shape.rope_theta,
        "rope_scaling": scaling,
    }


def tensors(paths: Iterable[str], modules: Mapping[str, str] = MODULES) -> dict[str, Tensor]:
    """One tensor a parameter. An `nn.Linear` stores `[out, in]`, where we store `[in, out]`."""
    return {
        torch_name(path, modules): Tensor([path], transposed=path.endswith("/kernel"))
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
