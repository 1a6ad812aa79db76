"""The config of a language model, with what `model.pretrained` brings. Imports no JAX."""

from pathlib import Path
from typing import Any

from jaxtrain.config.schema import Config, Lora
from jaxtrain.config.sources import resolve
from jaxtrain.data.tokenizer.new_tokens import spelled_out
from jaxtrain.errors import ConfigError
from jaxtrain.models.pretrained import hub, hub_config, model_folder
from jaxtrain.models.pretrained.adapter import read_adapter, targets_of
from jaxtrain.models.transformer_config import TransformerConfig
from jaxtrain.recipes import model_sources
from jaxtrain.recipes.origins import (
    check_tasks,
    folder_of,
    pretrained_folder,
    run_keys,
    with_pretrained_keys,
)
from jaxtrain.recipes.sizes import check_heads
from jaxtrain.training.run_folder import is_run


def configure(config: Config) -> Config:
    """Raises a ConfigError for what is wrong whatever the data holds."""
    if folder := pretrained_folder(config):
        config = _fine_tuning(config, folder)
    spelled_out(config.tokenizer.add)
    check_tasks(config)
    check_heads(config)
    return config


def folder_config(folder: Path, name: str) -> Config:
    """The config that describes a model's folder. An adapter counts as merged into its base."""
    samples = {"format": _exported_with(folder).get("jaxtrain_format")}
    return resolve(_folder_keys(folder, _shape(folder, name)) | {"samples": samples})


def _shape(folder: Path, name: str) -> TransformerConfig:
    source = hub.read_json(model_sources.base_folder(folder, weights=False) / "config.json")
    shape = hub_config.read_shape(source, name)
    if not shape.tie_embeddings:
        return shape
    # Only the weights tell whether the head is really tied.
    base = model_sources.base_folder(folder_of(name, weights=True), weights=True)
    return model_folder.stored_shape(base, name)


def _exported_with(folder: Path) -> dict[str, Any]:
    """Holds the keys that an export of ours adds, if the folder or its base is one."""
    base = model_sources.base_folder(folder, weights=False)
    return hub.read_json(base / "config.json") | hub.read_json(folder / hub.ADAPTER_RECORD)


def _folder_keys(folder: Path, shape: TransformerConfig) -> dict[str, Any]:
    seq_len = _exported_with(folder).get("jaxtrain_seq_len") or min(shape.max_len, 512)
    return {"model": hub_config.shape_keys(shape), "data": {"seq_len": seq_len}}


def _with_adapter(config: Config, folder: Path, shape: TransformerConfig) -> Config:
    """`config` with the `model.lora` of the adapter in `folder`. Setting it to null merges that."""
    given = config.model.lora.model_dump(exclude_unset=True) if config.model.lora else {}
    if "lora" in config.model.model_fields_set and config.model.lora is None:
        return config
    adapter = read_adapter(folder, shape)
    sizes = {"rank": adapter.rank, "alpha": adapter.alpha}
    for key, value in sizes.items():
        if given.get(key, value) != value:
            raise ConfigError(
                f"the adapter's {key} is {value}, but model.lora.{key} is {given[key]}. Leave that "
                "key out, or set model.lora=null to merge the adapter and train every weight."
            )
    lora = Lora.model_validate(sizes | {"targets": targets_of(adapter, shape)} | given)
    return config.changed(model={"lora": lora})


def _fine_tuning(config: Config, folder: Path) -> Config:
    """`config` with the shape of the model in `folder`, unless it asks for another."""
    name = str(config.model.pretrained)
    if is_run(folder):
        model_keys = run_keys(folder)
    else:
        try:
            shape = _shape(folder, name)
            model_keys = _folder_keys(folder, shape)
            if model_folder.is_adapter_folder(folder):
                config = _with_adapter(config, folder, shape)
        except ConfigError as error:
            raise ConfigError(f"model.pretrained: {error}") from None
    return with_pretrained_keys(config, model_keys)
