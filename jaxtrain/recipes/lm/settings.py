"""The config of a language model, with what `model.pretrained` brings. Imports no JAX."""

from pathlib import Path
from typing import Any

from jaxtrain.config.keys import has_mark
from jaxtrain.config.marks import Mark
from jaxtrain.config.schema import Config
from jaxtrain.config.sources import resolve
from jaxtrain.errors import ConfigError
from jaxtrain.models.pretrained import hub, hub_config
from jaxtrain.recipes.origins import check_tasks, pretrained_folder, run_keys
from jaxtrain.recipes.sizes import check_heads
from jaxtrain.training.run_folder import is_run


def configure(config: Config) -> Config:
    """Raises a ConfigError for what is wrong whatever the data holds."""
    if folder := pretrained_folder(config):
        config = _fine_tuning(config, folder)
    check_tasks(config)
    check_heads(config)
    return config


def folder_config(folder: Path, name: str) -> Config:
    """The config that describes a model's folder."""
    prompt_format = hub.read_json(folder / "config.json").get("jaxtrain_format")
    return resolve(_folder_keys(folder, name) | {"samples": {"format": prompt_format}})


def _folder_keys(folder: Path, name: str) -> dict[str, Any]:
    source = hub.read_json(folder / "config.json")
    shape = hub_config.read_shape(source, name)
    seq_len = source.get("jaxtrain_seq_len") or min(shape.max_len, 512)
    return {"model": hub_config.shape_keys(shape), "data": {"seq_len": seq_len}}


def _fine_tuning(config: Config, folder: Path) -> Config:
    """`config` with the shape of the model in `folder`, unless it asks for another."""
    name = str(config.model.pretrained)
    if is_run(folder):
        brought = run_keys(folder)
    else:
        try:
            brought = _folder_keys(folder, name)
        except ConfigError as error:
            raise ConfigError(f"model.pretrained: {error}") from None
    theirs = resolve(brought).model
    # The rate that suits a new model would wreck a trained one.
    gentle = {"lr": 5e-4 if config.model.lora else 5e-5, "weight_decay": 0}
    config = config.with_defaults(**brought, optimizer=gentle)

    free = set(hub_config.RUN_SETTINGS)
    is_longer = (config.model.max_len or 0) > (theirs.max_len or 0)
    if theirs.positions == "rotary" or not is_longer:
        free.add("max_len")
    if differences := [
        f"model.{key} is {value}, not {getattr(theirs, key)}"
        for key, value in config.model
        if key not in free
        and not has_mark(("model", key), Mark.NOT_INHERITED)
        and value != getattr(theirs, key)
    ]:
        raise ConfigError(
            f"model.pretrained ({name}) brings its own shape, but {'; '.join(differences)}. "
            "Leave these keys out."
        )
    return config
