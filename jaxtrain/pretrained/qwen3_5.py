"""Qwen3.5: Gated DeltaNet in three layers of four, and gated attention. Imports no JAX."""

from collections.abc import Mapping
from typing import Any

from jaxtrain.models.transformer_config import TransformerConfig
from jaxtrain.pretrained import llama
from jaxtrain.pretrained.family import check_common_settings, layer_paths, require
from jaxtrain.pretrained.rotary import read_rotary, rotary_settings
from jaxtrain.pretrained.variants import FULL, layer_types, settings_of, variant_family

# What `transformers` assumes for a key that is absent.
_DEFAULTS = {
    "vocab_size": 248320, "hidden_size": 4096, "intermediate_size": 12288, "head_dim": 256,
    "num_hidden_layers": 32, "num_attention_heads": 16, "num_key_value_heads": 4,
    "max_position_embeddings": 32768, "partial_rotary_factor": 0.25,
}  # fmt: skip
# In the order of `GatedDeltaNet`'s fields.
_DELTA_DEFAULTS = {
    "linear_num_key_heads": 16, "linear_num_value_heads": 32, "linear_key_head_dim": 128,
    "linear_value_head_dim": 128, "linear_conv_kernel_dim": 4,
}  # fmt: skip
# Published files state these, though `transformers` computes no other value.
_STATED = {
    "attention_bias": False, "attn_output_gate": True, "output_gate_type": "swish",
    "mamba_ssm_dtype": "float32",
}  # fmt: skip
_DELTA_LAYERS = {
    "qkv": "in_proj_qkv", "out_gate": "in_proj_z", "strength": "in_proj_b", "decay": "in_proj_a",
    "mixed_out": "out_proj",
}  # fmt: skip
_DELTA_REST = {
    "conv": "conv1d",
    "decay_rate": "A_log!",
    "decay_bias": "dt_bias!",
    "out_norm": "norm",
}
_MODULES = {
    **llama.MODULES,
    "q_norm": "self_attn.q_norm",
    "k_norm": "self_attn.k_norm",
    **{ours: f"linear_attn.{theirs}" for ours, theirs in (_DELTA_LAYERS | _DELTA_REST).items()},
}


def _read_config(source: Mapping[str, Any]) -> TransformerConfig:
    given: dict[str, Any] = {**_DEFAULTS, **_DELTA_DEFAULTS, **source}
    check_common_settings({**given, "partial_rotary_factor": None})
    for key, value in _STATED.items():
        require(given.get(key) in (None, value), key, given.get(key))
    for key in _DELTA_DEFAULTS:
        require(isinstance(given[key], int) and given[key] > 0, key, given[key])
    heads = given["linear_num_value_heads"]
    require(heads % given["linear_num_key_heads"] == 0, "linear_num_value_heads", heads)
    rope = rotary_settings(given, given.get("rope_scaling") or given.get("rope_parameters"))
    read_rotary(rope, given["head_dim"])
    variant = {
        "model_type": "qwen3_5_text",
        "layer_types": layer_types(
            given, "linear_attention", given.get("full_attention_interval", 4)
        ),
        "rope_parameters": rope,
        **{key: given[key] for key in _DELTA_DEFAULTS},
    }
    return llama.read_sizes(given, qk_norm=True, variant=variant)


def _block_parts(shape: TransformerConfig) -> list[Any]:
    from jaxtrain.models.block_parts import BlockParts, SelfAttention, make_offset_norm
    from jaxtrain.models.delta_net import GatedDeltaNet

    settings = settings_of(shape)
    rotary = read_rotary(settings["rope_parameters"], shape.head_width)
    attention = SelfAttention(rotary=rotary, offset_norms=True, is_gated=True)
    delta = GatedDeltaNet(*(settings[key] for key in _DELTA_DEFAULTS))
    kinds = settings["layer_types"]
    return [
        BlockParts(attention if kind == FULL else delta, norm=make_offset_norm) for kind in kinds
    ]


def _linear_layers(shape: TransformerConfig) -> list[str]:
    return layer_paths(
        [*(("q", "k", "v", "out") if kind == FULL else _DELTA_LAYERS), "gate", "up", "down"]
        for kind in settings_of(shape)["layer_types"]
    )


FAMILY = variant_family(
    "qwen3_5_text",
    "Qwen3_5ForCausalLM",
    _read_config,
    _MODULES,
    block_parts=_block_parts,
    linear_layers=_linear_layers,
    # The last two describe a spare head that guesses further ahead.
    known_keys=(
        *(*_STATED, "full_attention_interval", "rope_theta", "rope_scaling"),
        *("mtp_num_hidden_layers", "mtp_use_dedicated_embeddings"),
    ),
    wrappers=(("qwen3_5", "model."),),
)
