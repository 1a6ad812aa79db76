"""Writes a language model as a folder that `transformers` opens."""

import dataclasses
import json
import logging
from pathlib import Path
from typing import Any

import numpy as np
from flax import nnx

from jaxtrain.config.schema import Config
from jaxtrain.core.model_def import named_leaves
from jaxtrain.data.tokenizer.qwen2 import splits_as_qwen
from jaxtrain.data.tokenizer.tokenizer import Tokenizer
from jaxtrain.errors import ConfigError
from jaxtrain.models.lm.transformer import Transformer
from jaxtrain.models.lora import adapted_layers
from jaxtrain.models.pretrained import hub
from jaxtrain.models.pretrained.adapter import Adapter, Factors, write_adapter
from jaxtrain.models.pretrained.hub_config import OWN_FAMILY, family_of
from jaxtrain.models.pretrained.hub_weights import write_folder
from jaxtrain.models.pretrained.model_folder import TOKEN_IDS
from jaxtrain.models.weights import (
    Weights,
    merged_weights,
    parameter_shapes,
    stored_weights,
    token_tables,
    weights_of,
)
from jaxtrain.recipes.lm.adapter_base import verified_base
from jaxtrain.recipes.lm.pretrained import source_record
from jaxtrain.recipes.tokenizer_files import OWN_KEYS
from jaxtrain.storage import is_remote

logger = logging.getLogger(__name__)


def export_model(
    config: Config, tokenizer: Tokenizer | None, model: Any, folder: Path, dtype: str
) -> str:
    """Writes the whole model to `folder`, with adapters merged, and says what opens it."""
    _require_built_in(model)
    weights, generation = weights_of(model), generation_settings(config, tokenizer)
    is_qwen2 = family_of(weights.shape).model_type == "qwen2"
    if is_qwen2 and tokenizer and not splits_as_qwen(tokenizer.to_json()):
        weights = _with_all_biases(weights)  # A Llama, which may keep its own tokenizer.
    ids = {key: generation[key] for key in TOKEN_IDS}
    family = write_folder(folder, weights, dtype, ids | _own_keys(config))
    write_texts(folder, generation, tokenizer, model.config.max_len)
    if family == OWN_FAMILY:
        return "transformers has no class for this shape, so only jaxtrain opens it again"
    return f"transformers opens it as a {family} model"


def export_adapter(
    config: Config, tokenizer: Tokenizer | None, model: Any, folder: Path, dtype: str
) -> str:
    """Writes the adapters alone to `folder`, in PEFT's layout, and says what opens them."""
    _require_built_in(model)
    adapter, base = adapter_of(config, model), verified_base(config, model)
    write_adapter(folder, adapter, model.config, base, dtype)
    hub.write_text(folder / hub.ADAPTER_RECORD, json.dumps(_own_keys(config)))
    write_texts(folder, generation_settings(config, tokenizer), tokenizer, model.config.max_len)
    return adapter_opener(base, adapter, model.config.vocab_size)


def adapter_of(config: Config, model: Any) -> Adapter:
    """Any model's adapters, at one scale, and the trained rows of its new tokens."""
    if not (layers := adapted_layers(model)):
        raise ConfigError(
            f"{config.run_dir} is no run with model.lora, so it has no adapter to export. Leave "
            "--adapter out to export the whole model."
        )
    read, merged, tables = stored_weights(model), merged_weights(model), token_tables(model)
    rank = max(layer.lora_b.shape[0] for layer in layers.values())
    scale = max(layer.lora_scale for layer in layers.values())
    factors = {
        path: Factors(read(f"{path}/lora_a"), read(f"{path}/lora_b") * (layer.lora_scale / scale))
        for path, layer in layers.items()
    }
    rows = {path: table.by_token(merged(path))[table.ids] for path, table in tables.items()}
    ids = next((table.ids for table in tables.values()), [])
    return Adapter(rank, round(scale * rank, 12), factors, ids, rows)


def adapter_opener(base: hub.Source, adapter: Adapter, vocab_size: int) -> str:
    """A few words on how an exported adapter is opened."""
    resize = f", after resize_token_embeddings({vocab_size})" if adapter.new_tokens else ""
    if is_remote(base.name):
        return f"it is an adapter of {base.name}, which PEFT needs a local copy of{resize}"
    return f"PEFT opens it as an adapter of {base.name}{resize}"


def _own_keys(config: Config) -> dict[str, Any]:
    return {"jaxtrain_seq_len": config.data.seq_len, "jaxtrain_format": config.samples.format}


def _with_all_biases(weights: Weights) -> Weights:
    """The same function, with a bias of zero in each layer that has none."""
    shape = dataclasses.replace(weights.shape, bias=True)
    present, shapes = parameter_shapes(weights.shape), parameter_shapes(shape)
    return Weights(shape, lambda p: weights.read(p) if p in present else np.zeros(shapes[p]))


def write_texts(
    folder: Path, generation: dict[str, Any], tokenizer: Tokenizer | None, max_len: int
) -> None:
    """Writes the generation settings and the tokenizer."""
    files = {"generation_config.json": json.dumps(generation, indent=2)}
    if tokenizer:
        files |= _tokenizer_files(tokenizer, max_len)
    else:
        logger.warning("There is no tokenizer to export: add the one that made the tokens.")
    for name, text in files.items():
        hub.write_text(folder / name, text)


def _require_built_in(model: Any) -> None:
    """The folder has a place for the built-in model's weights alone, and none for code."""
    advice = "Give the recipe an export_fn of its own, or get the model with jaxtrain.load."
    if type(model) is not Transformer:
        raise ConfigError(
            f"The recipe's model is a {type(model).__name__}, not a jaxtrain.Transformer. {advice}"
        )
    own = named_leaves(nnx.to_pure_dict(nnx.state(model, nnx.Not(nnx.LoRAParam))))
    if extra := sorted(own.keys() - parameter_shapes(model.config).keys()):
        raise ConfigError(f"The export would lose the model's {', '.join(extra[:6])}. {advice}")


def generation_settings(config: Config, tokenizer: Tokenizer | None) -> dict[str, Any]:
    """Those of the model that the run began as, with the ids that the run ends on."""
    # The ids are written even when null, or `transformers` would assume its own models' ids.
    settings = dict.fromkeys(TOKEN_IDS) | source_record(config).get("generation", {})
    if tokenizer is None:
        return settings
    stops, start = tokenizer.stop_ids, tokenizer.encode(tokenizer.settings.get("bos_token", ""))
    if settings["bos_token_id"] is None:
        settings["bos_token_id"] = start[0] if start else tokenizer.eot_id
    settings["eos_token_id"] = stops[0] if len(stops) == 1 else stops or None
    return settings


def _tokenizer_files(tokenizer: Tokenizer, max_len: int) -> dict[str, str]:
    end = tokenizer.eot_text or None
    settings = {
        # The generic class takes tokenizer.json as it is; a model's own class may rebuild it.
        "tokenizer_class": "PreTrainedTokenizerFast",
        "model_input_names": ["input_ids", "attention_mask"],
        "model_max_length": max_len,
        "clean_up_tokenization_spaces": False,
        "eos_token": end,
        "pad_token": end,
        **tokenizer.settings,
        OWN_KEYS: list(tokenizer.settings),
    }
    return {**tokenizer.files(), "tokenizer_config.json": json.dumps(settings, indent=2)}
