"""Reads and writes a vision-language model, or its adapters, in the layout of `transformers`."""

import json
from pathlib import Path
from typing import Any

import jax
import numpy as np
from flax import nnx

from jaxtrain.config.schema import Config
from jaxtrain.core.sharding import make_mesh
from jaxtrain.core.state import TrainState
from jaxtrain.data.tokenizer.tokenizer import Tokenizer
from jaxtrain.errors import ConfigError, DataError
from jaxtrain.models.lm.transformer import Transformer
from jaxtrain.models.lora import linear_layers
from jaxtrain.models.pretrained import hub, hub_weights
from jaxtrain.models.pretrained.adapter import write_modules
from jaxtrain.models.pretrained.model_folder import HEAD
from jaxtrain.models.pretrained.tensor_files import find_tensors, read_tensor
from jaxtrain.models.weights import Read, merged_weights, shapes_in
from jaxtrain.recipes.lm import adapter_base, export
from jaxtrain.recipes.lm.pretrained import filled
from jaxtrain.recipes.loading import run_state
from jaxtrain.recipes.origins import folder_of
from jaxtrain.recipes.vlm.model import VisionLanguageModel
from jaxtrain.recipes.vlm.source import Description, describe
from jaxtrain.training.run_folder import is_run


def with_pretrained(state: TrainState, source: str) -> TrainState:
    """`state` with the weights of a run, a model's folder or a hub name."""
    folder = folder_of(source, weights=True)
    if is_run(folder):
        return filled(state, folder, merged_weights(run_state(folder, make_mesh(1, -1)).model))
    return filled(state, folder, _read_folder(folder))


def _read_folder(folder: Path) -> Read:
    model = describe(folder, str(folder))
    shapes = _shapes(model.language, model)
    wanted, stored = model.family.tensors(shapes), find_tensors(folder, "", ())
    if model.language.tie_embeddings and HEAD in stored:
        [embedding] = model.family.tensors(["language/embed_tokens"])
        head = stored.pop(HEAD)
        if not np.array_equal(read_tensor(*stored.setdefault(embedding, head)), read_tensor(*head)):
            raise DataError(
                f"{folder} has a head that differs from its embedding. Set tie_word_embeddings to "
                "false in its config.json."
            )
    return hub_weights.reader(folder, stored, wanted, shapes)


def _shapes(language: Any, model: Description) -> dict[str, tuple[int, ...]]:
    def build() -> VisionLanguageModel:
        key = jax.random.key(0)
        return VisionLanguageModel(Transformer(language, key), model.vision, key)

    return shapes_in(nnx.eval_shape(build))


def export_model(
    config: Config, source: Description, tokenizer: Tokenizer, model: Any, folder: Path, dtype: str
) -> str:
    """Writes the whole model to `folder`, with adapters merged, and says what opens it."""
    shapes = _checked_shapes(source, model)
    tensors = source.family.tensors(shapes)
    hub_weights.write_weights(folder, tensors, shapes, merged_weights(model), np.dtype(dtype))
    files = dict(source.family.with_language(source.files, model.language.config))
    files["config.json"] = {**files["config.json"], "dtype": dtype, "torch_dtype": dtype}
    _write_texts(config, files, tokenizer, folder)
    return f"transformers opens it as an {source.family.model_type} model, with its processor"


def export_adapter(
    config: Config, source: Description, tokenizer: Tokenizer, model: Any, folder: Path, dtype: str
) -> str:
    """Writes the adapters alone to `folder`, in PEFT's layout, and says what opens them."""
    _checked_shapes(source, model)
    adapter = export.adapter_of(config, model)
    base, base_folder, name = adapter_base.find_base(config)
    adapter_base.require_same_weights(config, model, _read_folder(base_folder), name)
    tensors = source.family.tensors(f"{path}/kernel" for path in linear_layers(model))
    modules = {name.removesuffix(".weight"): tensor for name, tensor in tensors.items()}
    write_modules(folder, adapter, modules, source.family.tensors, base, dtype)
    processor = {name: file for name, file in source.files.items() if name != "config.json"}
    _write_texts(config, processor, tokenizer, folder)
    return export.adapter_opener(base, adapter, model.language.config.vocab_size)


def _checked_shapes(source: Description, model: Any) -> dict[str, tuple[int, ...]]:
    """The folder has a place for the built-in model's weights alone, and none for code."""
    is_built_in = type(model) is VisionLanguageModel and type(model.language) is Transformer
    if not is_built_in or shapes_in(model) != _shapes(model.language.config, source):
        raise ConfigError(
            "The recipe's model is not the built-in one, so an export would lose a part of it. "
            "Give the recipe an export_fn of its own, or get the model with jaxtrain.load."
        )
    return shapes_in(model)


def _write_texts(config: Config, files: dict[str, Any], tokenizer: Tokenizer, folder: Path) -> None:
    for name, content in files.items():
        hub.write_text(folder / name, json.dumps(content, indent=2))
    hub.write_text(folder / "chat_template.jinja", tokenizer.settings["chat_template"])
    generation = export.generation_settings(config, tokenizer)
    export.write_texts(folder, generation, tokenizer, config.model.max_len or 0)
