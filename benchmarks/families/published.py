"""The values of published `config.json` files, in the form that those files have."""

from typing import Any


def _layers(count: int, other: str, period: int) -> dict[str, Any]:
    kinds = [other if n % period else "full_attention" for n in range(1, count + 1)]
    return {"num_hidden_layers": count, "layer_types": kinds}


def _sizes(width: int, inner: int, heads: int, kv_heads: int, vocabulary: int) -> dict[str, int]:
    names = "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads"
    sizes = dict(zip(names, (width, inner, heads, kv_heads), strict=True))
    return sizes | {"vocab_size": vocabulary}


_GEMMA3 = {
    "model_type": "gemma3_text", "head_dim": 256, "query_pre_attn_scalar": 256,
    "rope_theta": 1e6, "rope_local_base_freq": 1e4, "sliding_window_pattern": 6,
}  # fmt: skip
_GEMMA4 = {
    "model_type": "gemma4_text", "head_dim": 256, "global_head_dim": 512, "sliding_window": 512,
    "final_logit_softcapping": 30.0, "hidden_size_per_layer_input": 256,
    "vocab_size_per_layer_input": 262144, "enable_moe_block": False, "attention_k_eq_v": False,
}  # fmt: skip
_QWEN = {
    "model_type": "qwen3_5_text", "head_dim": 256, "attn_output_gate": True, "mlp_only_layers": [],
    "full_attention_interval": 4, "linear_conv_kernel_dim": 4, "linear_key_head_dim": 128,
    "linear_num_key_heads": 16, "linear_value_head_dim": 128, "mamba_ssm_dtype": "float32",
    "mtp_num_hidden_layers": 1, "tie_word_embeddings": True, "max_position_embeddings": 262144,
    "rope_parameters": {
        "mrope_interleaved": True, "mrope_section": [11, 11, 10], "rope_type": "default",
        "rope_theta": 1e7, "partial_rotary_factor": 0.25,
    },
}  # fmt: skip

PUBLISHED: dict[str, dict[str, Any]] = {
    "llama-2-7b": _sizes(4096, 11008, 32, 32, 32000)
    | {"model_type": "llama", "num_hidden_layers": 32, "max_position_embeddings": 4096},
    "mistral-7b": _sizes(4096, 14336, 32, 8, 32000)
    | {"model_type": "mistral", "num_hidden_layers": 32}
    | {"sliding_window": 4096, "rms_norm_eps": 1e-5},
    "gemma-3-270m": _GEMMA3
    | _sizes(640, 2048, 4, 1, 262144)
    | {"num_hidden_layers": 18, "sliding_window": 512},
    "gemma-3-4b": _GEMMA3
    | _sizes(2560, 10240, 8, 4, 262208)
    | {"num_hidden_layers": 34, "sliding_window": 1024}
    | {"rope_scaling": {"rope_type": "linear", "factor": 8.0}},
    "gemma-4-e2b": _GEMMA4
    | _sizes(1536, 6144, 8, 1, 262144)
    | _layers(35, "sliding_attention", 5)
    | {"num_kv_shared_layers": 20, "use_double_wide_mlp": True},
    "gemma-4-e4b": _GEMMA4
    | _sizes(2560, 10240, 8, 2, 262144)
    | _layers(42, "sliding_attention", 6)
    | {"num_kv_shared_layers": 18},
    "qwen3.5-0.8b": _QWEN
    | _sizes(1024, 3584, 8, 2, 248320)
    | _layers(24, "linear_attention", 4)
    | {"linear_num_value_heads": 16},
    "qwen3.5-4b": _QWEN
    | _sizes(2560, 9216, 16, 4, 248320)
    | _layers(32, "linear_attention", 4)
    | {"linear_num_value_heads": 32},
}  # fmt: skip
PUBLISHED["mistral-7b-half"] = PUBLISHED["mistral-7b"] | {"num_hidden_layers": 16}


def shallow(name: str) -> dict[str, Any]:
    """The same with few layers, but one of each kind."""
    config = PUBLISHED[name]
    if config["model_type"] == "gemma4_text":
        return config | _layers(4, "sliding_attention", 2) | {"num_kv_shared_layers": 2}
    if config["model_type"] == "qwen3_5_text":
        return config | _layers(2, "linear_attention", 2)
    if config["model_type"] == "gemma3_text":
        return config | {"num_hidden_layers": 2, "sliding_window_pattern": 2}
    return config | {"num_hidden_layers": 1}
