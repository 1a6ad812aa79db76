"""A model's shape as one of llama.cpp's architectures: its keys, and its tensors' names."""

import dataclasses
import logging
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxtrain.models.rotation import frequencies_of
from jaxtrain.models.transformer_config import Rotary, TransformerConfig
from jaxtrain.pretrained.family import torch_name
from jaxtrain.pretrained.gemma3 import SLIDING
from jaxtrain.pretrained.gguf_vocabulary import refusal
from jaxtrain.pretrained.rotary import read_rotary
from jaxtrain.pretrained.variants import FULL, settings_of

logger = logging.getLogger(__name__)

_MODULES = {
    "embed_tokens": "token_embd",
    "blocks": "blk",
    "attention_norm": "attn_norm",
    "q": "attn_q",
    "k": "attn_k",
    "v": "attn_v",
    "q_norm": "attn_q_norm",
    "k_norm": "attn_k_norm",
    "out": "attn_output",
    "attention_output_norm": "post_attention_norm",
    "mlp_norm": "ffn_norm",
    "gate": "ffn_gate",
    "up": "ffn_up",
    "down": "ffn_down",
    "mlp_output_norm": "post_ffw_norm",
    "final_norm": "output_norm",
    "head": "output",
}
_LLAMA = {"positions": "rotary", "norm": "rmsnorm", "activation": "swiglu", "logit_cap": None}
_LAYERS_OF_GEMMA_27B = 62


@dataclasses.dataclass(frozen=True)
class GgufModel:
    """How llama.cpp computes what a shape does.

    Attributes:
        architecture: llama.cpp's name for it.
        keys: its settings, without that name before them.
        constants: tensors that are none of our parameters, by name.
        query_gain: Gemma's scale of attention over the one that llama.cpp assumes.
    """

    shape: TransformerConfig
    architecture: str
    keys: Mapping[str, Any]
    constants: Mapping[str, np.ndarray] = dataclasses.field(default_factory=dict)
    query_gain: float = 1.0

    def tensor(self, path: str, value: np.ndarray) -> np.ndarray:
        """Our parameter as llama.cpp wants it. A matrix is `[out, in]`."""
        module = tensor_name(path).split(".")[-2]
        value = value.T if path.endswith("/kernel") else value
        if module in ("token_embd", "output"):
            return value[: self.keys["vocab_size"]]
        if self.architecture == "llama" and module in ("attn_q", "attn_k"):
            # It rotates neighbouring features, where we pair the two halves of a head.
            halves = value.reshape(-1, 2, self.shape.head_width // 2, *value.shape[1:])
            return halves.swapaxes(1, 2).reshape(value.shape)
        if self.architecture == "gemma3" and module.endswith("norm"):
            return (1 + value) * (self.query_gain if module == "attn_q_norm" else 1)
        return value


def tensor_name(path: str) -> str:
    """llama.cpp's name for our parameter.

    >>> tensor_name("blocks/0/q/kernel")
    'blk.0.attn_q.weight'
    """
    return torch_name(path, _MODULES)


def gguf_model(shape: TransformerConfig, vocab_size: int, seq_len: int) -> GgufModel:
    """For a model that keeps `vocab_size` of its tokens, and was trained on rows of `seq_len`.

    Raises:
        ConfigError: llama.cpp would compute something else.
    """
    keys = {
        "vocab_size": vocab_size,
        "context_length": shape.max_len,
        "embedding_length": shape.d_model,
        "block_count": shape.num_layers,
        "feed_forward_length": shape.d_ff,
        "attention.head_count": shape.num_heads,
        "attention.head_count_kv": shape.kv_heads,
        "attention.key_length": shape.head_width,
        "attention.value_length": shape.head_width,
        "attention.layer_norm_rms_epsilon": float(shape.norm_eps),
        "rope.dimension_count": shape.head_width,
    }
    if shape.variant is None:
        return _like_llama(shape, keys, seq_len)
    if (family := shape.variant.get("model_type")) != "gemma3_text":
        raise refusal(f"the model is {family}, not Llama, Mistral, Qwen2, Qwen3 or Gemma 3")
    return _gemma3(shape, keys)


def _like_llama(shape: TransformerConfig, keys: dict[str, Any], seq_len: int) -> GgufModel:
    for key, usual in _LLAMA.items():
        if (found := getattr(shape, key)) != usual:
            raise refusal(f"model.{key} is {found}, and llama.cpp's Llama has {usual or 'none'}")
    if shape.window and shape.window < shape.max_len:
        if shape.window < seq_len:
            raise refusal(
                f"the model attends to a window of {shape.window} tokens in rows of {seq_len}, "
                "and llama.cpp's Llama has no window"
            )
        logger.warning(
            "llama.cpp has no window for this model, so the file's context is the window: %d "
            "tokens. Do not raise it.",
            shape.window,
        )
        keys |= {"context_length": shape.window}
    has_factors = shape.rope_scaling is not None and shape.rope_kind == "llama3"
    rotary = shape.rotary._replace(scaling=None) if has_factors else shape.rotary
    keys |= _rotary_keys(rotary)
    if shape.qk_norm:
        if shape.bias or shape.qkv_bias or has_factors:
            other = "Llama 3's rope_scaling" if has_factors else "biases"
            raise refusal(f"llama.cpp has no model with both model.qk_norm and {other}")
        return GgufModel(shape, "qwen3", keys)
    if has_factors:
        return GgufModel(shape, "llama", keys, {"rope_freqs.weight": _slowing(shape.rotary)})
    # llama.cpp's Qwen2 has square projections. Its Llama takes any, and biases too.
    is_square = shape.num_heads * shape.head_width == shape.d_model
    is_qwen2 = shape.qkv_bias and not shape.bias and is_square
    return GgufModel(shape, "qwen2" if is_qwen2 else "llama", keys)


def _gemma3(shape: TransformerConfig, keys: dict[str, Any]) -> GgufModel:
    settings, width = settings_of(shape), shape.head_width
    full, local = (read_rotary(settings["rope_parameters"][x], width) for x in (FULL, SLIDING))
    if local != Rotary(width, local.theta) or (full.scaling and full.kind != "linear"):
        raise refusal("llama.cpp's Gemma 3 scales only the global layers' rotation, and linearly")
    if full.width != width or full.turning is not None:
        raise refusal("llama.cpp's Gemma 3 rotates the whole of each head")
    kinds = list(settings["layer_types"])
    if FULL not in kinds:
        raise refusal("llama.cpp's Gemma 3 needs a global layer, and layer_types has none")
    period = kinds.index(FULL) + 1
    if kinds != [SLIDING if n % period else FULL for n in range(1, len(kinds) + 1)]:
        raise refusal("llama.cpp's Gemma 3 has its global layers at even steps, unlike layer_types")
    keys |= _rotary_keys(full)
    if SLIDING in kinds:
        keys["attention.sliding_window"] = settings["sliding_window"]
        keys["attention.sliding_window_pattern"] = period
        keys["rope.freq_base_swa"] = local.theta
    if shape.logit_cap:
        keys["final_logit_softcapping"] = float(shape.logit_cap)
    # llama.cpp reads no scale of attention. It tells the one model that differs by its depth.
    is_27b = shape.num_layers == _LAYERS_OF_GEMMA_27B
    assumed = shape.d_model // shape.num_heads if is_27b else width
    gain = math.sqrt(assumed / settings["query_pre_attn_scalar"])
    return GgufModel(shape, "gemma3", keys, query_gain=gain)


def _rotary_keys(rotary: Rotary) -> dict[str, Any]:
    """For a rotation that is plain, linear or YaRN's."""
    keys: dict[str, Any] = {"rope.freq_base": float(rotary.theta)}
    if rotary.scaling is None:
        return keys
    factor = float(rotary.scaling[0])
    keys |= {"rope.scaling.type": rotary.kind, "rope.scaling.factor": factor}
    if rotary.kind == "yarn":
        _, slow, fast, length, gain = rotary.scaling
        if (slow, fast) != (1, 32) or factor < 1:
            raise refusal("llama.cpp's YaRN has beta_slow 1, beta_fast 32 and a factor from 1")
        keys["rope.scaling.original_context_length"] = int(length)
        keys["rope.scaling.attn_factor"] = gain / (1 + 0.1 * math.log(factor))  # Beyond its own.
    return keys


def _slowing(rotary: Rotary) -> np.ndarray:
    """What Llama 3's scaling divides each frequency by, `[width / 2]`."""
    plain = frequencies_of(rotary.width, rotary.theta)
    return np.asarray(plain / frequencies_of(rotary.width, rotary.theta, rotary.scaling))
