"""The config of a vision-language fine-tune, with what its model brings. Imports no JAX."""

from pathlib import Path
from typing import Any

from jaxtrain.config.schema import Config
from jaxtrain.config.sources import resolve
from jaxtrain.data.tokenizer.new_tokens import spelled_out
from jaxtrain.errors import ConfigError, one_line
from jaxtrain.models.pretrained import hub, hub_config
from jaxtrain.recipes.origins import (
    check_tasks,
    has_own_weights,
    pretrained_folder,
    run_keys,
    with_pretrained_keys,
)
from jaxtrain.recipes.vlm.source import Description, describe
from jaxtrain.training.run_folder import is_run

_LONGEST_ROW = 2048
_DEFAULTS: dict[str, Any] = {
    "data": {"pack": False},
    "train": {"exact_match": 50},
    "samples": {"format": "chat", "temperature": 0},
}


def configure(config: Config) -> Config:
    """Raises a ConfigError for what is wrong whatever the data holds."""
    config = config.with_defaults(**_DEFAULTS)
    _refuse_text_keys(config)
    if folder := pretrained_folder(config):
        model = describe(folder, f"model.pretrained ({config.model.pretrained})")
        config = with_pretrained_keys(
            config, run_keys(folder) if is_run(folder) else _keys_of(model)
        )
    elif not has_own_weights(config):
        raise ConfigError(
            "Recipe vlm tunes a trained model. Set model.pretrained, such as to "
            "HuggingFaceTB/SmolVLM-256M-Instruct."
        )
    spelled_out(config.tokenizer.add)
    check_tasks(config)
    return config


def folder_config(folder: Path, name: str) -> Config | None:
    """The config that describes a model's folder, if that model sees pictures."""
    if "vision_config" not in hub.read_json(folder / "config.json"):
        return None
    return resolve({"recipe": "vlm", **_keys_of(describe(folder, name))}).with_defaults(**_DEFAULTS)


def _keys_of(model: Description) -> dict[str, Any]:
    seq_len = min(model.language.max_len, _LONGEST_ROW)
    return {"model": hub_config.shape_keys(model.language), "data": {"seq_len": seq_len}}


def _refuse_text_keys(config: Config) -> None:
    if config.data.pack or config.data.stride:
        key = "data.pack" if config.data.pack else "data.stride"
        raise ConfigError(f"With recipe vlm, each record has a row to itself. Leave {key} out.")
    if config.samples.format not in ("chat", None):
        raise ConfigError("With recipe vlm, every prompt is a chat. Leave the format out.")
    for name, task in config.data.tasks.items():
        if task.ignore_image:
            raise ConfigError(
                f"Recipe vlm shows each picture. Leave data.tasks.{one_line(name)}.ignore_image "
                "out, or train on the text alone with recipe lm."
            )
