"""Finds the model that a run's adapters go on, and proves that the run holds just its weights."""

from typing import NoReturn

import numpy as np

from jaxtrain.config.schema import Config
from jaxtrain.errors import ConfigError
from jaxtrain.models.lm.transformer import Transformer
from jaxtrain.models.pretrained import hub, hub_config, hub_weights
from jaxtrain.models.weights import Weights, parameter_shapes, stored_weights
from jaxtrain.recipes.lm.pretrained import source_record
from jaxtrain.recipes.model_sources import locate
from jaxtrain.storage import as_path, is_remote
from jaxtrain.training.run_folder import is_run


def verified_base(config: Config, model: Transformer) -> hub.Source:
    """The base on which the model's adapters reproduce it. A hub model is pinned to its commit."""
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
    base = hub_weights.read_folder(folder)
    if hub_config.family_of(base.shape).model_type == hub_config.OWN_FAMILY:
        _refuse(f"transformers has no class for its base, {name}")
    _require_same_model(config, model, base, name)
    if is_remote(name):
        return hub.Source(name)
    return hub.Source(str(folder.absolute())) if is_local else hub.Source(name, folder.name)


def _require_same_model(config: Config, model: Transformer, base: Weights, name: str) -> None:
    ours, theirs = hub_config.shape_keys(model.config), hub_config.shape_keys(base.shape)
    for key, value in ours.items():
        if key != "max_len" and value != theirs[key]:
            _refuse(f"model.{key} is {value} in the run, but {theirs[key]} in {name}")
    read, frozen_dtype = stored_weights(model), config.model.frozen_dtype
    for path in parameter_shapes(model.config):
        held = read(path)
        # A shorter context holds the first positions alone.
        original = base.read(path)[: len(held)].astype(np.float32)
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
