"""Tiny random models of the families whose layers differ, as `transformers` saves them."""

import json

from jaxtrain.data.tokenizer.vocabulary import byte_tokenizer

SIZES = {
    "vocab_size": 264,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 256,
    "pad_token_id": 263,
    "bos_token_id": None,
    "eos_token_id": 256,
}
LOCAL, GLOBAL = "sliding_attention", "full_attention"
MISTRAL = {**SIZES, "sliding_window": 5}
GEMMA3 = {
    **MISTRAL,
    "layer_types": [LOCAL, GLOBAL],
    "query_pre_attn_scalar": 24,
    "rope_parameters": {
        LOCAL: {"rope_type": "default", "rope_theta": 100.0},
        GLOBAL: {"rope_type": "linear", "factor": 8.0, "rope_theta": 1000.0},
    },
}
GEMMA4 = {
    **MISTRAL,
    "num_hidden_layers": 4,
    "layer_types": [LOCAL, GLOBAL] * 2,
    "global_head_dim": 32,
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
    "hidden_size_per_layer_input": 8,
    "vocab_size_per_layer_input": 264,
    "final_logit_softcapping": 3.0,
}
LARGE_GEMMA4 = {
    **MISTRAL,
    "global_head_dim": 32,
    "hidden_size_per_layer_input": 0,
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
}
QWEN = {
    **SIZES,
    "layer_types": ["linear_attention", GLOBAL],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 6,
}
SIGLIP = {
    "hidden_size": 8,
    "intermediate_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
}
QWEN_TOWER = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 1}

MODELS = {
    "mistral": ("mistral", MISTRAL),
    "gemma3": ("gemma3_text", GEMMA3),
    "gemma4": ("gemma4_text", GEMMA4),
    "qwen3_5": ("qwen3_5_text", QWEN),
    "mistral3": ("mistral3", {"text_config": MISTRAL, "vision_config": SIGLIP | {"head_dim": 8}}),
    "gemma3_tower": ("gemma3", {"text_config": GEMMA3, "vision_config": SIGLIP}),
    "gemma4_tower": (
        "gemma4",
        {"text_config": LARGE_GEMMA4, "vision_config": SIGLIP | {"position_embedding_size": 4}},
    ),
    "qwen3_5_tower": ("qwen3_5", {"text_config": QWEN, "vision_config": QWEN_TOWER}),
}
TEXT_ONLY = ["mistral", "gemma3", "gemma4", "qwen3_5"]


def save_random(folder, name):
    """Every norm, bias and buffer is moved from its start, so that none can be forgotten."""
    import torch
    import transformers

    torch.manual_seed(0)
    model_type, settings = MODELS[name]
    config = transformers.AutoConfig.for_model(model_type, **json.loads(json.dumps(settings)))
    has_tower = "text_config" in settings
    kind = "AutoModelForImageTextToText" if has_tower else "AutoModelForCausalLM"
    model = getattr(transformers, kind).from_config(config)
    for key, tensor in model.state_dict().items():
        tensor += 0.1 * torch.randn_like(tensor)
        if key.endswith("A_log"):  # A state that lasts, so that its errors show.
            tensor -= 4
    model.save_pretrained(folder)
    (folder / "tokenizer.json").write_text(byte_tokenizer().to_json(), encoding="utf-8")
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "PreTrainedTokenizerFast"}')
    return folder
