"""Gemma 3: four norms a block, a GELU gate, and windows on five layers of six. Imports no JAX."""

from collections.abc import Mapping
from typing import Any

from jaxtrain.models.transformer_config import TransformerConfig
from jaxtrain.pretrained import llama
from jaxtrain.pretrained.family import check_common_settings, require
from jaxtrain.pretrained.rotary import read_rotary, rotary_settings
from jaxtrain.pretrained.variants import FULL, layer_types, settings_of, variant_family

SLIDING = "sliding_attention"
_GELU = "gelu_pytorch_tanh"
# What `transformers` assumes for a key that is absent. Published files leave many out.
DEFAULTS = {
    "vocab_size": 262208, "hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 26,
    "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256, "sliding_window": 4096,
    "max_position_embeddings": 131072, "tie_word_embeddings": True,
}  # fmt: skip
MODULES = {
    **llama.MODULES,
    "q_norm": "self_attn.q_norm",
    "k_norm": "self_attn.k_norm",
    "attention_output_norm": "post_attention_layernorm",
    "mlp_norm": "pre_feedforward_layernorm",
    "mlp_output_norm": "post_feedforward_layernorm",
}
KNOWN_KEYS = ("hidden_act", "use_bidirectional_attention", "cache_implementation")


def read_gemma(source: Mapping[str, Any], variant: dict[str, Any]) -> TransformerConfig:
    """The shape of Gemma 3 or 4, whose `source` has its defaults."""
    check_common_settings({**source, "hidden_act": None})
    for key in ("hidden_act", "hidden_activation"):
        require(source.get(key) in (None, _GELU), key, source.get(key))
    for key in ("attention_bias", "attn_logit_softcapping"):
        require(not source.get(key), key, source.get(key))
    both_ways = source.get("use_bidirectional_attention")
    require(both_ways in (None, False, "vision"), "use_bidirectional_attention", both_ways)
    window = source["sliding_window"]
    require(isinstance(window, int) and window > 0, "sliding_window", window)
    variant = variant | {"sliding_window": window}
    cap = source.get("final_logit_softcapping")
    shape = llama.read_sizes(
        source, activation="geglu", qk_norm=True, logit_cap=cap, variant=variant
    )
    for settings in variant["rope_parameters"].values():
        read_rotary(settings, shape.head_width)
    return shape


def write_gemma(shape: TransformerConfig) -> dict[str, Any]:
    """The keys that `read_gemma` puts in the shape itself."""
    return {"hidden_activation": _GELU, "final_logit_softcapping": shape.logit_cap}


def _read_config(source: Mapping[str, Any]) -> TransformerConfig:
    given: dict[str, Any] = {**DEFAULTS, **source}
    ropes = given.get("rope_parameters") or {}
    # Older files have the global layers' base and scaling at the top, and the others' base apart.
    full = {"rope_theta": given.get("rope_theta", 1e6), **(ropes.get(FULL) or {})}
    local = {"rope_theta": given.get("rope_local_base_freq", 1e4), **(ropes.get(SLIDING) or {})}
    require(ropes.keys() <= {FULL, SLIDING}, "rope_parameters", ropes)
    variant = {
        "model_type": "gemma3_text",
        "layer_types": layer_types(given, SLIDING, given.get("sliding_window_pattern", 6)),
        "query_pre_attn_scalar": given.get("query_pre_attn_scalar", 256),
        "rope_parameters": {
            FULL: rotary_settings(given, full | (given.get("rope_scaling") or {})),
            SLIDING: rotary_settings(given, local),
        },
    }
    return read_gemma(given, variant)


def _block_parts(shape: TransformerConfig) -> list[Any]:
    from jaxtrain.models.block_parts import BlockParts, SelfAttention, make_offset_norm

    settings = settings_of(shape)

    def block(kind: str) -> BlockParts:
        attention = SelfAttention(
            window=settings["sliding_window"] if kind == SLIDING else None,
            rotary=read_rotary(settings["rope_parameters"][kind], shape.head_width),
            scale=settings["query_pre_attn_scalar"] ** -0.5,
            offset_norms=True,
        )
        return BlockParts(attention, norm=make_offset_norm, norm_place="around")

    return list(map(block, settings["layer_types"]))


def _embedding(shape: TransformerConfig) -> Any:
    from jaxtrain.models.layer_inputs import Embedding

    return Embedding(is_scaled=True)


FAMILY = variant_family(
    "gemma3_text",
    "Gemma3ForCausalLM",
    _read_config,
    MODULES,
    write_gemma,
    block_parts=_block_parts,
    embedding=_embedding,
    known_keys=(
        *KNOWN_KEYS,
        "rope_theta",
        "rope_scaling",
        "rope_local_base_freq",
        "sliding_window_pattern",
    ),
    wrappers=(("gemma3", "model.language_model."),),
)
