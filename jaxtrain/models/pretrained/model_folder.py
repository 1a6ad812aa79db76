"""What the folder of a model, or of an adapter, says apart from weights. Imports no JAX."""

import dataclasses
import os
from pathlib import Path

import numpy as np

from jaxtrain.errors import ConfigError, as_given
from jaxtrain.models.pretrained import hub, hub_config
from jaxtrain.models.pretrained.tensor_files import find_tensors, read_tensor, weight_files
from jaxtrain.models.transformer_config import TransformerConfig

HEAD = "lm_head.weight"
TOKEN_IDS = ("bos_token_id", "eos_token_id", "pad_token_id")


def is_adapter_folder(folder: Path) -> bool:
    """Whether `folder` holds a PEFT adapter."""
    return (folder / hub.ADAPTER_CONFIG).is_file()


def base_source(folder: Path) -> hub.Source:
    """The model that the adapter in `folder` goes on."""
    if (folder / "config.json").is_file() and weight_files(folder):
        return hub.Source(as_given(str(folder.absolute())))  # As in `transformers`.
    options = hub.read_json(folder / hub.ADAPTER_CONFIG)
    name, revision = options.get("base_model_name_or_path"), options.get("revision")
    if not (name and isinstance(name, str)):
        raise ConfigError(
            f"{folder / hub.ADAPTER_CONFIG} names no base. Set base_model_name_or_path in it."
        )
    if os.path.exists(name):
        return hub.Source(os.path.abspath(name))
    return hub.Source(name, str(revision) if revision else None)


def stored_shape(folder: Path, name: str) -> TransformerConfig:
    """The shape of the model in `folder`. `name` names it in errors.

    As in `transformers`, a stored head that differs from the embedding is kept, whatever
    `config.json` says about tying them.
    """
    source = hub.read_json(folder / "config.json")
    shape = hub_config.read_shape(source, name)
    if not shape.tie_embeddings:
        return shape
    family = hub_config.family_named_in(source, name)
    [embedding] = family.tensors(["embed_tokens"])
    stored = find_tensors(folder, family.optional_prefix, [embedding])
    if HEAD not in stored or embedding not in stored:
        return shape
    are_equal = np.array_equal(read_tensor(*stored[HEAD]), read_tensor(*stored[embedding]))
    return dataclasses.replace(shape, tie_embeddings=are_equal)
