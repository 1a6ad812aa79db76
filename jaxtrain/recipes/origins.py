"""Where a run's weights and data come from: itself, `model.pretrained`, its tasks. No JAX."""

import glob
import os
from pathlib import Path
from typing import Any

from jaxtrain.config.keys import has_mark
from jaxtrain.config.marks import Mark
from jaxtrain.config.paths import BUILTIN, HUB
from jaxtrain.config.schema import Config
from jaxtrain.config.sources import resolve
from jaxtrain.data.files.paths import find_files
from jaxtrain.errors import ConfigError, DataError, one_line
from jaxtrain.pretrained import own
from jaxtrain.pretrained.families import SEARCH_KEYS
from jaxtrain.pretrained.source import ModelSource, open_source, usual_seq_len
from jaxtrain.recipes.run_files import recorded_config
from jaxtrain.storage.paths import as_path, is_remote
from jaxtrain.training.checkpoints.layout import saved_steps
from jaxtrain.training.run_folder import is_run


def is_resume(run_dir: str) -> bool:
    """Whether the folder holds a run with a checkpoint."""
    return is_run(as_path(run_dir)) and bool(saved_steps(as_path(run_dir)))


def has_own_weights(config: Config) -> bool:
    """Whether the weights come from `run_dir`, so that `model.pretrained` may be gone."""
    return config.purpose != "train" or is_resume(config.run_dir)


def pretrained_source(config: Config) -> ModelSource | None:
    """A new run's `model.pretrained`. Its weights may not have been downloaded yet."""
    if config.model.pretrained is None or has_own_weights(config):
        return None
    try:
        return open_source(config.model.pretrained)
    except ConfigError as error:
        raise ConfigError(f"model.pretrained: {error}") from None


def weights_source(config: Config) -> ModelSource | None:
    """Where the weights come from: `run_dir`, or `model.pretrained`. None if they are drawn."""
    if has_own_weights(config):
        return ModelSource(config.run_dir, as_path(config.run_dir))
    return pretrained_source(config)


def run_keys(folder: Path) -> dict[str, dict]:
    """The config keys that a run brings to another that starts from it."""
    try:
        stored = recorded_config(folder)
    except ConfigError as error:
        raise ConfigError(f"model.pretrained: {error}") from None
    model = {k: v for k, v in stored.model if not has_mark(("model", k), Mark.NOT_INHERITED)}
    search = stored.samples.model_dump(include=set(SEARCH_KEYS), exclude_defaults=True)
    return {"model": model, "data": {"seq_len": usual_seq_len(stored)}, "samples": search}


def with_open_rows(config: Config) -> Config:
    """`config` with `data.truncate` off by default, for a new run that sets no `data.seq_len`."""
    if "seq_len" in config.data.given() or has_own_weights(config):
        return config
    return config.with_defaults(data={"truncate": False})


def inherit_from_run(config: Config) -> Config:
    """`config` with a tuning rate, and with the keys of its `model.pretrained` if that is a run."""
    config, source = with_open_rows(config), pretrained_source(config)
    if source is None:
        return config
    return _with_gentle_rate(config).with_defaults(
        **run_keys(source.folder) if source.is_run else {}
    )


def _with_gentle_rate(config: Config) -> Config:
    """The rate that suits a new model would wreck a trained one."""
    rate = 5e-4 if config.model.lora else 5e-5
    return config.with_defaults(optimizer={"lr": rate, "weight_decay": 0})


def with_pretrained_keys(config: Config, model_keys: dict[str, Any]) -> Config:
    """`config` with the keys that `model.pretrained` brings, unless it asks for others."""
    name, theirs = config.model.pretrained, resolve(model_keys).model
    config = _with_gentle_rate(config).with_defaults(**model_keys)

    free = set(own.RUN_SETTINGS)
    is_longer = (config.model.max_len or 0) > (theirs.max_len or 0)
    if theirs.positions == "rotary" or not is_longer:
        free.add("max_len")
    if config.tokenizer.add and (config.model.vocab_size or 0) >= (theirs.vocab_size or 0):
        free.add("vocab_size")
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


def check_tasks(config: Config) -> None:
    """Refuses a config that has no data, or names a file that is not there."""
    if config.purpose == "load":
        return
    if not config.data.tasks:
        raise ConfigError("There is no data. Pass --data PATH, or set data.tasks in the config.")
    for name, task in config.data.tasks.items():
        for given in (task.path, task.val_path or []):
            for path in [given] if isinstance(given, str) else given:
                if path.startswith((BUILTIN, HUB)) or is_remote(as_path(path)):
                    continue
                if glob.has_magic(path) or os.path.exists(path):
                    continue
                try:
                    find_files(path)  # For its wording of what is wrong.
                except DataError as error:
                    raise DataError(f"tasks.{one_line(name)}: {error}") from None
