"""GPT-2: learned positions, LayerNorm, and one matrix for queries, keys and values."""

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

_KEYS = {
    "vocab_size": "vocab_size",
    "max_len": "n_positions",
    "d_model": "n_embd",
    "num_heads": "n_head",
    "num_layers": "n_layer",
    "d_ff": "n_inner",
    "norm_eps": "layer_norm_epsilon",
    "tie_embeddings": "tie_word_embeddings",
}
# What `transformers` assumes for a key that is absent.
_DEFAULTS = {
    "n_inner": None,
    "layer_norm_epsilon": 1e-5,
    "tie_word_embeddings": True,
    "activation_function": "gelu_new",
}
_WRITTEN_ACTIVATIONS = {"gelu_tanh": "gelu_new", "gelu": "gelu", "relu2": "relu2"}
_READ_ACTIVATIONS = {theirs: ours for ours, theirs in _WRITTEN_ACTIVATIONS.items()} | {
    "gelu_pytorch_tanh": "gelu_tanh"
}
_MODULES = {
    "embed_tokens": "transformer.wte",
    "embed_positions": "transformer.wpe",
    "blocks": "transformer.h",
    "attention_norm": "ln_1",
    "q": "attn.c_attn",
    "k": "attn.c_attn",
    "v": "attn.c_attn",
    "out": "attn.c_proj",
    "mlp_norm": "ln_2",
    "up": "mlp.c_fc",
    "down": "mlp.c_proj",
    "final_norm": "transformer.ln_f",
    "head": "lm_head",
}


def _can_store(shape: TransformerConfig) -> bool:
    return (
        is_plain(shape)
        and shape.positions == "learned"
        and shape.norm == "layernorm"
        and shape.activation in _WRITTEN_ACTIVATIONS
        and shape.kv_heads == shape.num_heads
        and shape.num_heads * shape.head_width == shape.d_model
        and not shape.qk_norm
    )


def _read_config(source: Mapping[str, Any]) -> TransformerConfig:
    check_common_settings(source)
    given: dict[str, Any] = {**_DEFAULTS, **source}
    fields = {ours: given[theirs] for ours, theirs in _KEYS.items()}
    activation = given["activation_function"]
    require(activation in _READ_ACTIVATIONS, "activation_function", activation)
    fields["d_ff"] = fields["d_ff"] or 4 * fields["d_model"]
    fields["activation"] = _READ_ACTIVATIONS[activation]
    return TransformerConfig(**fields, positions="learned", norm="layernorm", bias=True)


def _write_config(shape: TransformerConfig) -> dict[str, Any]:
    return {
        "architectures": ["GPT2LMHeadModel"],
        **{theirs: getattr(shape, ours) for ours, theirs in _KEYS.items()},
        "activation_function": _WRITTEN_ACTIVATIONS[shape.activation],
        "embd_pdrop": shape.dropout,
        "resid_pdrop": shape.dropout,
        "attn_pdrop": 0.0,
    }


def _tensors(paths: Iterable[str]) -> dict[str, Tensor]:
    tensors = {}
    for path in paths:
        if "/k/" in path or "/v/" in path:
            continue  # Stored with q.
        parts = [path]
        if "/q/" in path:
            parts += [path.replace("/q/", "/k/"), path.replace("/q/", "/v/")]
        # The blocks store `[in, out]`, as we do. The head is an `nn.Linear`, with `[out, in]`.
        tensors[torch_name(path, _MODULES)] = Tensor(parts, transposed=path == "head/kernel")
    return tensors


FAMILY = Family(
    model_type="gpt2",
    can_store=_can_store,
    read_config=_read_config,
    write_config=_write_config,
    tensors=_tensors,
    optional_prefix="transformer.",
    ignored_suffixes=(".attn.bias", ".attn.masked_bias"),  # The causal mask.
    # GPT-2 always has biases. A model without them is the same one with biases of zero.
    stored_shape=lambda shape: dataclasses.replace(shape, bias=True),
)
