"""Between a Hugging Face `config.json` and a `TransformerConfig`, in both directions."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from jaxtrain.errors import ConfigError
from jaxtrain.models.transformer_config import TransformerConfig

OWN_FAMILY = "jaxtrain"
"""The `model_type` of a shape that `transformers` has no class for."""

_CLASSES = {
    "gpt2": "GPT2LMHeadModel",
    "llama": "LlamaForCausalLM",
    "qwen2": "Qwen2ForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
}
_GPT2_KEYS = {
    "vocab_size": "vocab_size",
    "max_len": "n_positions",
    "d_model": "n_embd",
    "num_heads": "n_head",
    "num_layers": "n_layer",
    "d_ff": "n_inner",
    "norm_eps": "layer_norm_epsilon",
    "tie_embeddings": "tie_word_embeddings",
}
_LLAMA_KEYS = {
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
_GPT2_DEFAULTS = {"n_inner": None, "layer_norm_epsilon": 1e-5, "tie_word_embeddings": True}
_LLAMA_DEFAULTS = {
    "max_position_embeddings": 2048,
    "num_key_value_heads": None,
    "head_dim": None,
    "rms_norm_eps": 1e-6,
    "tie_word_embeddings": False,
}
_GPT2_ACTIVATIONS = {
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu": "gelu",
    "relu2": "relu2",
}
_LLAMA3_KEYS = ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings")
# Settings that change the model's output, with the one value of each that is implemented.
_ONLY = {
    "scale_attn_weights": True,
    "scale_attn_by_inverse_layer_idx": False,
    "add_cross_attention": False,
    "hidden_act": "silu",
    "use_sliding_window": False,
    "partial_rotary_factor": 1,
    "rope_interleaved": False,
    "use_mrope": False,
    "is_causal": True,
    "quantization_config": None,
    "auto_map": None,
}
RUN_SETTINGS = ("dropout", "init_std", "attention", "remat", "scan_layers")


def shape_keys(shape: TransformerConfig) -> dict[str, Any]:
    """The fields that decide what a model computes, as opposed to how it is trained."""
    return {key: x for key, x in dataclasses.asdict(shape).items() if key not in RUN_SETTINGS}


def read_shape(source: Mapping[str, Any], name: str) -> TransformerConfig:
    """The shape that a `config.json` describes. `name` names the model in errors.

    Raises:
        ConfigError: for another family, or a setting that is not implemented.
    """
    family = source.get("model_type")
    if family not in (*_CLASSES, OWN_FAMILY):
        raise ConfigError(
            f"{name} has model_type {family!r}. jaxtrain opens: {', '.join(_CLASSES)}."
        )
    try:
        if family == OWN_FAMILY:
            return TransformerConfig(**source["shape"])
        for key, only in _ONLY.items():
            _require(source.get(key) in (None, only), key, source.get(key))
        return _gpt2_shape(source) if family == "gpt2" else _llama_shape(source)
    except ConfigError as error:
        raise ConfigError(f"{name}: {error}") from None
    except (KeyError, TypeError, AttributeError) as error:
        raise ConfigError(
            f"{name}: config.json has a missing or malformed key ({error})."
        ) from None


def _require(is_implemented: bool, key: str, value: Any) -> None:
    if not is_implemented:
        raise ConfigError(
            f"config.json sets {key} to {value!r:.80}, which jaxtrain does not implement."
        )


def _gpt2_shape(source: Mapping[str, Any]) -> TransformerConfig:
    keys: Any = {ours: {**_GPT2_DEFAULTS, **source}[theirs] for ours, theirs in _GPT2_KEYS.items()}
    activation = source.get("activation_function", "gelu_new")
    _require(activation in _GPT2_ACTIVATIONS, "activation_function", activation)
    keys["d_ff"] = keys["d_ff"] or 4 * keys["d_model"]
    keys["activation"] = _GPT2_ACTIVATIONS[activation]
    return TransformerConfig(**keys, positions="learned", norm="layernorm", bias=True)


def _llama_shape(source: Mapping[str, Any]) -> TransformerConfig:
    family = source["model_type"]
    given = {**_LLAMA_DEFAULTS, **({"head_dim": 128} if family == "qwen3" else {}), **source}
    keys = {ours: given[theirs] for ours, theirs in _LLAMA_KEYS.items()}
    # Qwen's configs name a window even when `use_sliding_window` turns it off.
    window = source.get("sliding_window")
    _require(family != "llama" or not window, "sliding_window", window)
    layers = set(source.get("layer_types") or ())
    _require(layers <= {"full_attention"}, "layer_types", sorted(layers))
    bias = bool(source.get("attention_bias")) and family != "qwen2"
    _require(bias == bool(source.get("mlp_bias")), "attention_bias, unlike mlp_bias,", bias)

    # transformers 5 moved these settings from the top level and `rope_scaling`.
    rope = {**source, **(source.get("rope_scaling") or source.get("rope_parameters") or {})}
    kind = rope.get("rope_type") or rope.get("type") or "default"
    _require(kind in ("default", "llama3"), "rope_scaling's rope_type", kind)
    share = rope.get("partial_rotary_factor")
    _require(share in (None, 1), "partial_rotary_factor", share)
    return TransformerConfig(
        **keys,
        bias=bias,
        qkv_bias=family == "qwen2",
        qk_norm=family == "qwen3",
        rope_theta=float(rope.get("rope_theta", 10000)),
        rope_scaling=tuple(float(rope[key]) for key in _LLAMA3_KEYS) if kind == "llama3" else None,
    )


def family_of(shape: TransformerConfig) -> str:
    """The family whose class in `transformers` computes this shape, or `OWN_FAMILY`."""
    # Their configs insist on this even where `head_dim` is given.
    if shape.d_model % shape.num_heads:
        return OWN_FAMILY
    is_plain = (
        shape.kv_heads * shape.head_width == shape.num_heads * shape.head_width == shape.d_model
    )
    if (shape.positions, shape.norm) == ("learned", "layernorm"):
        return (
            "gpt2"
            if is_plain and shape.activation != "swiglu" and not shape.qk_norm
            else OWN_FAMILY
        )
    if (shape.positions, shape.norm, shape.activation) != ("rotary", "rmsnorm", "swiglu"):
        return OWN_FAMILY
    if shape.qk_norm:
        return OWN_FAMILY if shape.bias or shape.qkv_bias else "qwen3"
    return "qwen2" if shape.qkv_bias and not shape.bias else "llama"


def write_shape(shape: TransformerConfig) -> dict[str, Any]:
    """The `config.json` of a shape."""
    family = family_of(shape)
    if family == OWN_FAMILY:
        return {"model_type": family, "shape": shape_keys(shape)}
    values = dataclasses.asdict(shape) | {
        "num_kv_heads": shape.kv_heads,
        "head_dim": shape.head_width,
    }
    names = _GPT2_KEYS if family == "gpt2" else _LLAMA_KEYS
    written: dict[str, Any] = {"model_type": family, "architectures": [_CLASSES[family]]}
    written |= {theirs: values[ours] for ours, theirs in names.items()}
    if family == "gpt2":
        activation = next(k for k, ours in _GPT2_ACTIVATIONS.items() if ours == shape.activation)
        dropout = {"embd_pdrop": shape.dropout, "resid_pdrop": shape.dropout, "attn_pdrop": 0.0}
        return {**written, "activation_function": activation, **dropout}
    scaling: dict[str, Any] | None = None
    if shape.rope_scaling:
        scaling = {
            "rope_type": "llama3",
            **dict(zip(_LLAMA3_KEYS, shape.rope_scaling, strict=True)),
        }
        scaling[_LLAMA3_KEYS[-1]] = int(shape.rope_scaling[-1])
    biases = {"attention_bias": shape.bias, "mlp_bias": shape.bias} if family == "llama" else {}
    return {
        **written,
        "hidden_act": "silu",
        "rope_theta": shape.rope_theta,
        "rope_scaling": scaling,
        **biases,
    }
