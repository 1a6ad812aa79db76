"""Starts a language model from `model.pretrained`, and keeps what an export needs of that."""

import contextlib
import json
import logging
from pathlib import Path
from typing import Any

import numpy as np

from jaxtrain.config.schema import Config
from jaxtrain.core.sharding import make_mesh
from jaxtrain.core.state import TrainState
from jaxtrain.errors import ConfigError, DataError
from jaxtrain.models.lora import adapted_layers
from jaxtrain.models.pretrained import hub, hub_weights, model_folder
from jaxtrain.models.pretrained.adapter import Adapter, read_adapter
from jaxtrain.models.weights import (
    Read,
    fill_state,
    merged_weights,
    parameter_shapes,
    token_tables,
    with_new_rows,
)
from jaxtrain.recipes import model_sources
from jaxtrain.recipes.loading import run_state
from jaxtrain.recipes.origins import folder_of, pretrained_folder
from jaxtrain.recipes.tokenizer_files import tokenizer_in
from jaxtrain.storage import as_path
from jaxtrain.training.run_folder import is_run

logger = logging.getLogger(__name__)

_RECORD = "pretrained.json"


def with_pretrained(state: TrainState, source: str) -> TrainState:
    """`state` with the weights of a run, a model's folder, a hub name or a PEFT adapter.

    An adapter goes into the model's own adapters, or is merged if the model has none.
    """
    folder = folder_of(source, weights=True)
    if is_run(folder):
        return filled(state, folder, merged_weights(run_state(folder, make_mesh(1, -1)).model))
    base = hub_weights.read_folder(model_sources.base_folder(folder, weights=True))
    if unused := model_sources.unused_settings(folder):
        listed = ", ".join(f"{key}={value!r:.30}" for key, value in unused.items())
        logger.warning("jaxtrain does not use these settings of the model: %.600s", listed)
    if not model_folder.is_adapter_folder(folder):
        return filled(state, folder, base.read)

    adapter, shapes = read_adapter(folder, base.shape), parameter_shapes(base.shape)
    for path, (a, b) in adapter.layers.items():
        if (len(a), b.shape[1]) != shapes[f"{path}/kernel"]:
            raise DataError(
                f"The adapter {source} does not fit its base at {path}. Check "
                f"base_model_name_or_path in its {hub.ADAPTER_CONFIG}."
            )
    if layers := adapted_layers(state.model):
        return filled(state, folder, base.read, _factors_for(layers, adapter))

    def merged(path: str) -> np.ndarray:
        if (factors := adapter.layers.get(path.removesuffix("/kernel"))) is None:
            return base.read(path)
        return base.read(path).astype(np.float32) + adapter.scale * factors.a @ factors.b

    return filled(state, folder, merged)


def filled(
    state: TrainState, folder: Path, read: Read, adapters: dict[str, np.ndarray] | None = None
) -> TrainState:
    """`state` with the weights of `folder`, and with rows for the tokens that those lack."""
    if tables := token_tables(state.model):
        theirs = tokenizer_in(folder)
        read = with_new_rows(read, tables, theirs.vocab_size if theirs else None)
    return fill_state(state, read, adapters)


def _factors_for(layers: dict[str, Any], adapter: Adapter) -> dict[str, np.ndarray]:
    """The adapter as parameters by path. Where its rank is lower, the rest starts as new."""
    random, arrays = np.random.default_rng(0), {}
    for path, (a, b) in adapter.layers.items():
        if path not in layers or layers[path].lora_b.shape[0] < len(b):
            raise ConfigError(
                f"model.pretrained has an adapter of rank {len(b)} on {path}, which model.lora "
                "leaves no place for. Leave model.lora out: the adapter brings its own."
            )
        spare = layers[path].lora_b.shape[0] - len(b)
        noise = random.uniform(-1, 1, (len(a), spare)) * len(a) ** -0.5
        b = b * (adapter.scale / layers[path].lora_scale)
        arrays[f"{path}/lora_a"] = np.hstack([a, noise])
        arrays[f"{path}/lora_b"] = np.pad(b, ((0, spare), (0, 0)))
    return arrays


def source_files(config: Config) -> dict[str, str]:
    """What a new run keeps of its source for an export, since the source may go."""
    if (folder := pretrained_folder(config)) is None:
        kept = as_path(config.run_dir) / _RECORD
        is_kept = config.model.pretrained and config.purpose == "train" and kept.exists()
        return {_RECORD: kept.read_text("utf-8")} if is_kept else {}
    return {_RECORD: json.dumps(_describe(folder, str(config.model.pretrained)), indent=2)}


def source_record(config: Config) -> dict[str, Any]:
    """The `generation` settings of what a stored model began as, and its `base` if known."""
    folder, source = as_path(config.run_dir), config.model.pretrained
    if not is_run(folder):
        return _describe(folder, config.run_dir)
    if source is None:
        return {}
    if (folder / _RECORD).exists():
        return hub.read_json(folder / _RECORD)
    with contextlib.suppress(ConfigError):  # Older runs keep no record, but may have their source.
        return _describe(folder_of(source, weights=False), source)
    logger.warning("%s is gone, so its generation settings are not exported.", source)
    return {}


def _describe(folder: Path, name: str) -> dict[str, Any]:
    if is_run(folder):
        generation = hub.read_json(folder / _RECORD).get("generation", {})
        return {"base": hub.Source(name), "generation": generation}
    is_adapter = model_folder.is_adapter_folder(folder)
    return {
        "base": model_folder.base_source(folder) if is_adapter else hub.Source(name),
        "generation": model_sources.generation_settings(folder),
    }
