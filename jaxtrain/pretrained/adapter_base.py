"""Finds the model that a run's adapters go on, and proves that the run holds just its weights."""

from collections.abc import Mapping
from typing import Any, NoReturn

import numpy as np
from flax import nnx

from jaxtrain.config.schema import Config
from jaxtrain.errors import ConfigError
from jaxtrain.models import nf4
from jaxtrain.models.weights import Read, packed_shapes, shapes_in, stored_weights, token_tables
from jaxtrain.pretrained import hub, own
from jaxtrain.pretrained.families import Architecture
from jaxtrain.pretrained.source import open_source
from jaxtrain.pretrained.weights import read_model
from jaxtrain.storage.paths import as_path, is_remote


def verified_base(
    config: Config, origin: Mapping[str, Any], architecture: Architecture, model: nnx.Module
) -> hub.Source:
    """The base on which the model's adapters reproduce it. A hub model keeps its commit."""
    if config.model.pretrained is None:
        _refuse("the run has no model.pretrained for it to go on")
    name, revision = origin.get("base") or hub.Source(config.model.pretrained)
    try:
        base = open_source(name, weights=True, revision=revision)
    except ConfigError as error:
        _refuse(f"its base cannot be checked: {str(error).rstrip('.')}")
    if base.is_run:
        _refuse(f"its base, {name}, is a jaxtrain run, which PEFT cannot open")
    is_local = as_path(name).expanduser().exists()
    if not is_local and name.count("/") > 1:
        _refuse(f"its base, {name}, is a subfolder on the hub, which an adapter cannot name")
    if base.family is own.FAMILY:
        _refuse(f"transformers has no class for its base, {name}")
    theirs = own.shape_keys(base.architecture.shape)
    free = ("max_len", "vocab_size") if token_tables(model) else ("max_len",)
    for key, value in own.shape_keys(architecture.shape).items():
        if key not in free and value != theirs[key]:
            _refuse(f"model.{key} is {value} in the run, but {theirs[key]} in {name}")
    _require_same_weights(config, model, read_model(base), name)
    if is_remote(name):
        return hub.Source(name)
    return (
        hub.Source(str(base.folder.absolute())) if is_local else hub.Source(name, base.folder.name)
    )


def _require_same_weights(config: Config, model: nnx.Module, read_base: Read, name: str) -> None:
    """Refuses a model that differs from its base in more than its adapters and new tokens."""
    read, frozen_dtype = stored_weights(model), config.model.frozen_dtype
    tables, packed = token_tables(model), packed_shapes(model)
    for path in shapes_in(model):
        held = read(path)
        # A shorter context holds the first positions alone.
        original = read_base(path)[: len(held)].astype(np.float32)
        if table := tables.get(path):
            old = np.setdiff1d(np.arange(len(table.by_token(original))), table.ids)
            held, original = table.by_token(held)[old], table.by_token(original)[old]
        if np.array_equal(held, nf4.rounded(original) if path in packed else original):
            continue
        if frozen_dtype and np.array_equal(held, original.astype("bfloat16")):
            if frozen_dtype == "nf4":  # Beside 4 bits, this rounding is nothing.
                continue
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
