"""Writes a diffusion model as a folder, and reads its weights back."""

import json
import os
import shutil
from pathlib import Path
from typing import Any

import numpy as np

from jaxtrain.config.schema import Config
from jaxtrain.core.model_def import named_leaves
from jaxtrain.core.state import TrainState
from jaxtrain.data.tokenizer.tokenizer import Tokenizer
from jaxtrain.models.diffusion.transformer import DiffusionTransformer
from jaxtrain.models.lora import is_adapter
from jaxtrain.models.weights import fill_state, fill_tree, merged_weights, shapes_in
from jaxtrain.pretrained import hub, own
from jaxtrain.pretrained.source import open_source
from jaxtrain.pretrained.tensor_files import find_tensors
from jaxtrain.pretrained.weights import reader, write_weights
from jaxtrain.recipes.diffusion.encoder_folders import files_of, find_autoencoder, find_text_encoder
from jaxtrain.recipes.diffusion.export_config import write_config
from jaxtrain.recipes.diffusion.model import DataSizes
from jaxtrain.storage.paths import is_remote


def write_export(
    config: Config,
    sizes: DataSizes,
    tokenizer: Tokenizer | None,
    model: DiffusionTransformer,
    folder: Path,
    dtype: str,
) -> str:
    """The recipe's `export_fn`. Adapters are merged. It holds none of the user's captions or paths.

    Encoders of the hub are named, and others are copied.
    """
    shapes = shapes_in(model)
    tensors = own.FAMILY.tensors(shapes)
    write_weights(folder, tensors, shapes, merged_weights(model), np.dtype(dtype))
    for name, text in (tokenizer.files() if tokenizer else {}).items():
        hub.write_text(folder / name, text)
    stored: dict[str, Any] = sizes.to_dict() | {"prompts": []}
    inside = []
    for key, find in (("autoencoder", find_autoencoder), ("text_encoder", find_text_encoder)):
        if (name := getattr(config.diffusion, key)) and (os.path.isabs(name) or is_remote(name)):
            _copy(files_of(encoder := find(name)), folder / key)
            if encoder.fingerprint == stored.get(key):
                stored[key] = find(str(folder / key)).fingerprint
            inside.append(key)
    write_config(folder, config, stored, inside)
    return "jaxtrain generate, jaxtrain.load and model.pretrained open it"


def _copy(files: list[Path], folder: Path) -> None:
    """An encoder's files, less the path that their library notes in a config."""
    folder.mkdir()
    for file in files:
        settings = hub.read_json(file) if file.name.endswith("config.json") else {}
        if kept := {key: x for key, x in settings.items() if not key.endswith("name_or_path")}:
            hub.write_text(folder / file.name, json.dumps(kept, indent=2))
        else:
            shutil.copyfile(file, folder / file.name)


def read_export(state: TrainState, source: str) -> TrainState:
    """The recipe's `pretrained_fn`. The unconditional context comes with the weights."""
    folder = open_source(source, weights=True).folder
    shapes = {
        path: leaf.shape
        for tree in (state.params, state.frozen, state.model_state)
        for path, leaf in named_leaves(tree).items()
        if not is_adapter(path)
    }
    wanted = own.FAMILY.tensors(shapes)
    read = reader(folder, find_tensors(folder, "", wanted), wanted, shapes)
    return fill_state(state, read).replace(model_state=fill_tree(state.model_state, read))
