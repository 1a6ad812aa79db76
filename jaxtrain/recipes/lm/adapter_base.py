"""Finds the model that a run's adapters go on, and proves that the run holds just its weights."""

from pathlib import Path
from typing import NoReturn

import numpy as np
from flax import nnx

from jaxtrain.config.schema import Config
from jaxtrain.errors import ConfigError
from jaxtrain.models.lm.transformer import Transformer
from jaxtrain.models.pretrained import hub, hub_config, hub_weights
from jaxtrain.models.weights import Read, shapes_in, stored_weights, token_tables
from jaxtrain.recipes.lm.pretrained import source_record
from jaxtrain.recipes.model_sources import locate
from jaxtrain.storage import as_path, is_remote
from jaxtrain.training.run_folder import is_run


def verified_base(config: Config, model: Transformer) -> hub.Source:
    """The base on which the model's adapters reproduce it."""
    source, folder, name = find_base(config)
    base = hub_weights.read_folder(folder)
    if hub_config.family_of(base.shape).model_type == hub_config.OWN_FAMILY:
        _refuse(f"transformers has no class for its base, {name}")
    ours, theirs = hub_config.shape_keys(model.config), hub_config.shape_keys(base.shape)
    free = ("max_len", "vocab_size") if model.new_tokens else ("max_len",)
    for key, value in ours.items():
        if key not in free and value != theirs[key]:
            _refuse(f"model.{key} is {value} in the run, but {theirs[key]} in {name}")
    require_same_weights(config, model, base.read, name)
    return source


def find_base(config: Config) -> tuple[hub.Source, Path, str]:
    """The base as an adapter names it, its folder, and its name. A hub model keeps its commit."""
    if config.model.pretrained is None:
        _refuse("the run has no model.pretrained for it to go on")
    name, revision = source_record(config).get("base") or hub.Source(config.model.pretrained)
    if is_run(as_path(name)):
        _refuse(f"its base, {name}, is a jaxtrain run, which PEFT cannot open")
    try:
        folder = locate(name, weights=True, revision=revision)
    except ConfigError as error:
        _refuse(f"its base cannot be checked: {str(error).rstrip('.')}")
    is_local = as_path(name).expanduser().exists()
    if not is_local and name.count("/") > 1:
        _refuse(f"its base, {name}, is a subfolder on the hub, which an adapter cannot name")
    if is_remote(name):
        return hub.Source(name), folder, name
    source = hub.Source(str(folder.absolute())) if is_local else hub.Source(name, folder.name)
    return source, folder, name


def require_same_weights(config: Config, model: nnx.Module, read_base: Read, name: str) -> None:
    """Refuses a model that differs from its base in more than its adapters and new tokens."""
    read, frozen_dtype = stored_weights(model), config.model.frozen_dtype
    tables = token_tables(model)
    for path in shapes_in(model):
        held = read(path)
        # A shorter context holds the first positions alone.
        original = read_base(path)[: len(held)].astype(np.float32)
        if table := tables.get(path):
            old = np.setdiff1d(np.arange(len(table.by_token(original))), table.ids)
            held, original = table.by_token(held)[old], table.by_token(original)[old]
        if np.array_equal(held, original):
            continue
        if frozen_dtype and np.array_equal(held, original.astype(frozen_dtype)):
            _refuse(f"model.frozen_dtype rounded the weights of {name}, such as {path}")
        _refuse(
            f"the run's {path} is not that of {name}. Either the base has changed since, or the "
            "run trained more than its adapters"
        )


def _refuse(reason: str) -> NoReturn:
    raise ConfigError(
        f"An adapter alone would not reproduce this run: {reason}. Leave --adapter out to export "
        "the whole model."
    )
