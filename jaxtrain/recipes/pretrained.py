"""A pretrained language model, from the hub, a folder or a run: its settings and its tokenizer."""

from pathlib import Path
from typing import Any

from jaxtrain.config import sources
from jaxtrain.config.schema import Config
from jaxtrain.data.tokenizer.tokenizer import Tokenizer
from jaxtrain.errors import ConfigError
from jaxtrain.models.pretrained import hub, hub_config
from jaxtrain.training.run_folder import is_run

_HOW_TO_TRAIN = ("pretrained", "lora", "freeze", "frozen_dtype")
_SPECIAL_TOKENS = ("bos_token", "eos_token", "pad_token", "unk_token")


def folder_of(name: str, *, weights: bool) -> Path:
    """The run folder or model folder that `name` stands for, downloaded if need be."""
    folder = Path(name).expanduser()
    return folder if is_run(folder) else hub.locate(name, weights=weights)


def settings_of(name: str) -> dict[str, Any]:
    """The config keys that a pretrained model brings."""
    folder = folder_of(name, weights=False)
    if is_run(folder):
        stored = sources.as_plain(sources.read_stored(folder))
        model = {key: value for key, value in stored["model"].items() if key not in _HOW_TO_TRAIN}
        return {"model": model, "data": {"seq_len": stored["data"]["seq_len"]}}
    source = hub.read_json(folder / "config.json")
    shape = hub_config.read_shape(source, name)
    seq_len = source.get("jaxtrain_seq_len") or min(shape.max_len, 512)
    return {"model": hub_config.shape_keys(shape), "data": {"seq_len": seq_len}}


def fine_tuning_config(settings: dict[str, Any], config: Config) -> Config:
    """`config`, which came from `settings`, with the shape of its `model.pretrained`.

    Raises:
        ConfigError: if the settings ask for another shape.
    """
    name = str(config.model.pretrained)
    try:
        brought = settings_of(name)
    except ConfigError as error:
        raise ConfigError(f"model.pretrained: {error}") from None
    if config.recipe != "lm":
        if not is_run(Path(name)):
            raise ConfigError(
                f"model.pretrained is {name}, but your own recipe needs a run folder."
            )
        return sources.resolve(settings, under=brought)
    # The rate that suits a new model would wreck a trained one.
    brought["optimizer"] = {"lr": 5e-4 if config.model.lora else 5e-5, "weight_decay": 0}
    config, theirs = sources.resolve(settings, under=brought), sources.resolve(brought).model
    is_longer = (config.model.max_len or 0) > (theirs.max_len or 0)
    free = {*_HOW_TO_TRAIN, *hub_config.RUN_SETTINGS}
    if theirs.positions == "rotary" or not is_longer:
        free.add("max_len")
    if differences := [
        f"model.{key} is {value}, not {getattr(theirs, key)}"
        for key, value in config.model
        if key not in free and value != getattr(theirs, key)
    ]:
        raise ConfigError(
            f"model.pretrained ({name}) brings its own shape, but {'; '.join(differences)}. "
            "Leave these keys out."
        )
    return config


def source_config(name: str) -> Config:
    """A run's stored config, or one that describes a model's folder as its `run_dir`."""
    folder = folder_of(name, weights=False)
    if is_run(folder):
        return sources.read_stored(folder)
    settings = settings_of(name)
    settings["samples"] = {"format": hub.read_json(folder / "config.json").get("jaxtrain_format")}
    return sources.resolve({**settings, "run_dir": str(folder_of(name, weights=True))})


def tokenizer_in(folder: str | Path) -> Tokenizer | None:
    """The tokenizer of a run or a model's folder, with its special tokens and chat template."""
    folder = Path(folder)
    if not (folder / "tokenizer.json").exists():
        return None
    stored = hub.read_json(folder / "tokenizer_config.json")
    settings = {name: stored[name] for name in _SPECIAL_TOKENS if stored.get(name)}
    settings = {k: v.get("content") if isinstance(v, dict) else v for k, v in settings.items()}
    template = stored.get("chat_template")
    if (file := folder / "chat_template.jinja").is_file():
        template = file.read_text("utf-8", "replace")
    elif isinstance(template, list):
        template = next((t.get("template") for t in template if t.get("name") == "default"), None)
    if template:
        settings["chat_template"] = template
    ends = stored.get("stop_ids") or hub.read_json(folder / "generation_config.json").get(
        "eos_token_id"
    )
    if isinstance(ends, list) and len(ends) > 1:
        settings["stop_ids"] = ends
    return Tokenizer.from_file(folder, settings)
