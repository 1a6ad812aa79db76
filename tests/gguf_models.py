"""Tiny random models of each kind that is written as GGUF, as `transformers` saves them."""

import json

from jaxtrain.data.tokenizer.vocabulary import byte_tokenizer
from tests.families import GEMMA3, GLOBAL, LOCAL, SIZES


def _rope(kind, **settings):
    return {**SIZES, "rope_parameters": {"rope_type": kind, "rope_theta": 500.0, **settings}}


_STRETCH = {"factor": 4.0, "original_max_position_embeddings": 64}
MODELS = {
    "llama": ("llama", SIZES),
    "llama_biases": ("llama", SIZES | {"attention_bias": True, "mlp_bias": True}),
    "llama3": ("llama", _rope("llama3", low_freq_factor=1.0, high_freq_factor=4.0, **_STRETCH)),
    "linear": ("llama", _rope("linear", factor=4.0)),
    "yarn": ("llama", _rope("yarn", **_STRETCH)),
    "mistral": ("mistral", SIZES | {"sliding_window": None}),
    "qwen2": ("qwen2", SIZES | {"head_dim": 8, "tie_word_embeddings": True}),
    "qwen2_wide_heads": ("qwen2", SIZES),
    "qwen3": ("qwen3", SIZES),
    "qwen3_yarn": ("qwen3", _rope("yarn", attention_factor=1.5, **_STRETCH)),
    "gemma3": ("gemma3_text", GEMMA3),
    "gemma3_capped": (
        "gemma3_text",
        GEMMA3 | {"final_logit_softcapping": 1.0, "tie_word_embeddings": False},
    ),
    "gemma3_global": ("gemma3_text", GEMMA3 | {"layer_types": [GLOBAL] * 2}),
    "gemma3_deep": (
        "gemma3_text",
        GEMMA3 | {"num_hidden_layers": 62, "layer_types": (([LOCAL] * 5 + [GLOBAL]) * 11)[:62]},
    ),
}


def save_tiny(folder, name, **changes):
    """Every norm and bias is moved from its start, so that none can be forgotten."""
    import torch
    import transformers

    torch.manual_seed(0)
    model_type, settings = MODELS[name]
    settings = json.loads(json.dumps(settings | changes))
    config = transformers.AutoConfig.for_model(model_type, **settings)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for tensor in model.state_dict().values():
        tensor += 0.2 * torch.randn_like(tensor)
    model.save_pretrained(folder)
    (folder / "tokenizer.json").write_text(byte_tokenizer().to_json(), encoding="utf-8")
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "PreTrainedTokenizerFast"}')
    return folder
