"""Gemma 4: Gemma 3 with embeddings for each layer, and shared keys and values. Imports no JAX."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from jaxtrain.models.transformer_config import TransformerConfig
from jaxtrain.pretrained import gemma3
from jaxtrain.pretrained.family import layer_paths, require
from jaxtrain.pretrained.gemma3 import SLIDING
from jaxtrain.pretrained.rotary import read_rotary, rotary_settings
from jaxtrain.pretrained.variants import FULL, layer_types, settings_of, variant_family

# What `transformers` assumes for a key that is absent.
_DEFAULTS = {
    **gemma3.DEFAULTS, "vocab_size": 262144, "num_hidden_layers": 30, "sliding_window": 512,
    "vocab_size_per_layer_input": 262144, "global_head_dim": 512,
}  # fmt: skip
_OWN_DEFAULTS = {
    "hidden_size_per_layer_input": 256, "num_kv_shared_layers": 0, "attention_k_eq_v": False,
    "use_double_wide_mlp": False,
}  # fmt: skip
_ROPES: dict[str, dict[str, Any]] = {
    SLIDING: {"rope_theta": 1e4},
    FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
}
_MODULES = {
    **gemma3.MODULES,
    "layer_embeddings": "model",
    "table": "embed_tokens_per_layer",
    "projection": "per_layer_model_projection",
    "norm": "per_layer_projection_norm",
    "input_gate": "per_layer_input_gate",
    "input_out": "per_layer_projection",
    "input_norm": "post_per_layer_input_norm",
    "output_scale": "layer_scalar!",
}


class _Layer(NamedTuple):
    """One layer's attention. It may share keys and values (`leaves`) or reuse some (`takes`)."""

    kind: str
    head_dim: int
    kv_heads: int
    leaves: bool
    takes: bool
    keys_are_values: bool


def _read_config(source: Mapping[str, Any]) -> TransformerConfig:
    given: dict[str, Any] = {**_DEFAULTS, **_OWN_DEFAULTS, **source}
    require(not given.get("enable_moe_block"), "enable_moe_block, for experts,", True)
    kinds = [*layer_types(given, SLIDING, 6)[:-1], FULL]  # As `transformers` forces it.
    own = {key: given[key] or type(default)() for key, default in _OWN_DEFAULTS.items()}
    shared, vocabulary = own["num_kv_shared_layers"], given["vocab_size_per_layer_input"]
    require(set(kinds[: len(kinds) - shared]) == set(kinds), "num_kv_shared_layers", shared)
    is_alike = vocabulary == given["vocab_size"] or not own["hidden_size_per_layer_input"]
    require(is_alike, "vocab_size_per_layer_input, unlike vocab_size,", vocabulary)
    ropes = given.get("rope_parameters") or _ROPES
    variant = {
        "model_type": "gemma4_text",
        "layer_types": kinds,
        "rope_parameters": {kind: rotary_settings(given, ropes[kind]) for kind in _ROPES},
        **own,
        **_global_heads(given, kinds),
    }
    return gemma3.read_gemma(given, variant)


def _global_heads(given: Mapping[str, Any], kinds: list[str]) -> dict[str, int]:
    """The heads of the global layers, which newer files list layer by layer."""
    usual = {key: given[key] for key in ("head_dim", "num_key_value_heads")}
    heads = usual | {"head_dim": given["global_head_dim"]}
    if given["attention_k_eq_v"] and given.get("num_global_key_value_heads"):
        heads["num_key_value_heads"] = given["num_global_key_value_heads"]
    if "per_layer_config" in given:
        listed = {int(number): own for number, own in (given["per_layer_config"] or {}).items()}
        found = [usual | listed.get(number, {}) for number in range(len(kinds))]
        heads = found[-1]
        is_usual = found == [heads if kind == FULL else usual for kind in kinds]
        # `transformers` takes another count of heads from the older keys only beside this one.
        is_apt = given["attention_k_eq_v"] or heads | {"head_dim": usual["head_dim"]} == usual
        require(is_usual and is_apt and heads.keys() == usual.keys(), "per_layer_config", listed)
    return {
        "global_head_dim": heads["head_dim"],
        "num_global_key_value_heads": heads["num_key_value_heads"],
    }


def _layers(shape: TransformerConfig) -> Iterator[_Layer]:
    settings = settings_of(shape)
    kinds, own = settings["layer_types"], shape.num_layers - settings["num_kv_shared_layers"]
    for number, kind in enumerate(kinds):
        heads = shape.head_width, shape.kv_heads
        if kind == FULL:
            heads = settings["global_head_dim"], settings["num_global_key_value_heads"]
        leaves = number < own and kind not in kinds[number + 1 : own] and kind in kinds[own:]
        is_joined = kind == FULL and settings["attention_k_eq_v"]
        yield _Layer(kind, *heads, leaves, number >= own, is_joined)


def _block_parts(shape: TransformerConfig) -> list[Any]:
    from jaxtrain.models.block_parts import BlockParts, FeedForward, SelfAttention
    from jaxtrain.models.layer_inputs import LayerInput

    settings = settings_of(shape)

    def block(layer: _Layer) -> BlockParts:
        attention = SelfAttention(
            window=settings["sliding_window"] if layer.kind == SLIDING else None,
            rotary=read_rotary(settings["rope_parameters"][layer.kind], layer.head_dim),
            head_dim=layer.head_dim,
            kv_heads=layer.kv_heads,
            scale=1.0,
            normal_values=True,
            keys_are_values=layer.keys_are_values,
            leaves=layer.kind if layer.leaves else None,
            takes=layer.kind if layer.takes else None,
        )
        mlp = FeedForward(
            shape.d_ff * (2 if layer.takes and settings["use_double_wide_mlp"] else 1)
        )
        finish = LayerInput(settings["hidden_size_per_layer_input"])
        return BlockParts(attention, mlp, norm_place="around", finish=finish)

    return list(map(block, _layers(shape)))


def _embedding(shape: TransformerConfig) -> Any:
    from jaxtrain.models.layer_inputs import Embedding

    return Embedding(is_scaled=True, layer_width=settings_of(shape)["hidden_size_per_layer_input"])


def _linear_layers(shape: TransformerConfig) -> list[str]:
    has_inputs = bool(settings_of(shape)["hidden_size_per_layer_input"])
    rest = ["q", "out", "gate", "up", "down", *["input_gate", "input_out"] * has_inputs]
    own = (
        "" if layer.takes else "k" if layer.keys_are_values else "kv" for layer in _layers(shape)
    )
    blocks = layer_paths([*names, *rest] for names in own)
    return blocks + ["layer_embeddings/projection"] * has_inputs


def _spare_tensors(shape: TransformerConfig) -> list[str]:
    """Published files have keys and values for the layers that take another's, too."""
    return [
        f"model.layers.{number}.self_attn.{name}.weight"
        for number, layer in enumerate(_layers(shape))
        for name in ("k_proj", "v_proj", "k_norm")
        if layer.takes
    ]


FAMILY = variant_family(
    "gemma4_text",
    "Gemma4ForCausalLM",
    _read_config,
    _MODULES,
    lambda shape: gemma3.write_gemma(shape) | {"vocab_size_per_layer_input": shape.vocab_size},
    block_parts=_block_parts,
    embedding=_embedding,
    linear_layers=_linear_layers,
    spare_tensors=_spare_tensors,
    known_keys=(*gemma3.KNOWN_KEYS, "per_layer_config"),
    wrappers=(("gemma4", "model.language_model."),),
)
