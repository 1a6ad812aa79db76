"""What the folder of a model, or of an adapter, says apart from weights. Imports no JAX."""

import dataclasses
import os
from pathlib import Path
from typing import Any

import numpy as np

from jaxtrain.errors import ConfigError
from jaxtrain.models.pretrained import adapter, hub, hub_config
from jaxtrain.models.pretrained.tensor_files import find_tensors, read_tensor, weight_files
from jaxtrain.models.transformer_config import TransformerConfig

HEAD = "lm_head.weight"
TOKEN_IDS = ("bos_token_id", "eos_token_id", "pad_token_id")
# Older models have these in `config.json`.
_SAMPLING = (
    "do_sample", "temperature", "top_k", "top_p", "min_p", "typical_p", "repetition_penalty",
    "no_repeat_ngram_size", "num_beams", "length_penalty", "max_length", "max_new_tokens",
)  # fmt: skip


def is_adapter_folder(folder: Path) -> bool:
    """Whether `folder` holds a PEFT adapter."""
    return (folder / hub.ADAPTER_CONFIG).is_file()


def base_source(folder: Path) -> hub.Source:
    """The model that the adapter in `folder` goes on."""
    if (folder / "config.json").is_file() and weight_files(folder):
        return hub.Source(str(folder.absolute()))  # As in `transformers`.
    options = hub.read_json(folder / hub.ADAPTER_CONFIG)
    name, revision = options.get("base_model_name_or_path"), options.get("revision")
    if not (name and isinstance(name, str)):
        raise ConfigError(
            f"{folder / hub.ADAPTER_CONFIG} names no base. Set base_model_name_or_path in it."
        )
    if os.path.exists(name):
        return hub.Source(os.path.abspath(name))
    return hub.Source(name, str(revision) if revision else None)


def base_folder(folder: Path, *, weights: bool) -> Path:
    """The folder of an adapter's base, downloaded if need be. A model's folder is its own."""
    if not is_adapter_folder(folder):
        return folder
    adapter.unused_options(folder)  # Refuses before a download, not after it.
    name, revision = base_source(folder)
    try:
        base = hub.locate(name, weights=weights, revision=revision)
        if not (base / "config.json").is_file():
            raise ConfigError(f"{name} is an adapter too.")
    except ConfigError as error:
        raise ConfigError(
            f"The adapter {folder} needs its base: {error} If the base has moved, set "
            f"base_model_name_or_path in {hub.ADAPTER_CONFIG}."
        ) from None
    return base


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


def generation_settings(folder: Path) -> dict[str, Any]:
    """How a model or an adapter asks to be sampled, and its special ids."""
    base = base_folder(folder, weights=False)
    config = hub.read_json(base / "config.json")
    own = hub.read_json(folder / "generation_config.json")
    own = own or hub.read_json(base / "generation_config.json")
    settings = {key: config.get(key) for key in (TOKEN_IDS if own else TOKEN_IDS + _SAMPLING)}
    settings = {key: x for key, x in [*settings.items(), *own.items()] if x is not None}
    # With the first, `transformers` would take the file for a mere copy of `config.json`.
    for key in ("_from_model_config", "transformers_version"):
        settings.pop(key, None)
    return settings


def unused_settings(folder: Path) -> dict[str, Any]:
    """The settings of a model or an adapter that jaxtrain neither follows nor refuses."""
    source = hub.read_json(base_folder(folder, weights=False) / "config.json")
    unused = hub_config.unread_settings(source) | generation_settings(folder)
    unused = {key: x for key, x in unused.items() if key not in (*TOKEN_IDS, "use_cache")}
    return unused | adapter.unused_options(folder)
