"""The config of a command, with what a resumed or pretrained run brings.

JAX takes seconds to import, so mistyped keys and paths are reported before anything needs it.
"""

import argparse
import glob
import logging
import os
from pathlib import Path

from jaxtrain.config import changes, sources
from jaxtrain.config.recipe_keys import unused_keys
from jaxtrain.config.schema import Config
from jaxtrain.config.targets import check_module
from jaxtrain.data.files.paths import find_files
from jaxtrain.errors import ConfigError, DataError
from jaxtrain.models.pretrained import hub
from jaxtrain.models.transformer_config import TransformerConfig
from jaxtrain.training import run_folder

logger = logging.getLogger(__name__)


def is_resume(run_dir: str) -> bool:
    """Whether the folder holds a run with a checkpoint."""
    return run_folder.is_run(Path(run_dir)) and bool(run_folder.saved_steps(Path(run_dir)))


def source_config(source: str) -> Config:
    """The config of a run folder, a model's folder or a hub name. Its `run_dir` is the folder."""
    if run_folder.is_run(folder := Path(source).expanduser()):
        return sources.read_stored(folder)
    hub.locate(source, weights=False)
    from jaxtrain.recipes import pretrained

    return pretrained.source_config(source)


def training_config(arguments: argparse.Namespace) -> Config:
    """Raises a ConfigError for a wrong key, or for a change that the stored run cannot take."""
    config = _from_sources(arguments)
    if config.recipe in ("lm", "diffusion"):
        _check_data(config)
        _check_heads(config)
    else:
        check_module(config.recipe, "recipe")
    for number, entry in enumerate(config.callbacks):
        check_module(entry["target"], f"callbacks.{number}")
    if unused := unused_keys(config, subject := f"recipe: {config.recipe}"):
        logger.warning("With %s, these have no effect: %s", subject, ", ".join(unused))
    return config


def _from_sources(arguments: argparse.Namespace) -> Config:
    settings = sources.read_settings(arguments.config, arguments.data, arguments.overrides)
    is_placed = any(override.startswith("run_dir=") for override in arguments.overrides)
    if arguments.config and not is_placed and Path(arguments.config).name == "config.yaml":
        # A run's own config means that run, even if its folder has been moved or copied.
        folder = Path(arguments.config).absolute().parent
        settings |= {"run_dir": str(folder)} if run_folder.is_run(folder) else {}
    place = sources.resolve({key: settings[key] for key in settings.keys() & {"run_dir"}})
    if is_resume(place.run_dir):
        stored = sources.read_stored(Path(place.run_dir))
        config = sources.resolve(settings, under=stored)
        for change in changes.compare(stored, config):
            logger.info("Changed: %s", change)
        return config
    config = sources.resolve(settings)
    if not (name := config.model.pretrained):
        return config
    if not run_folder.is_run(Path(name)):
        try:
            hub.locate(name, weights=False)
        except ConfigError as error:
            raise ConfigError(f"model.pretrained: {error}") from None
    from jaxtrain.recipes.pretrained import fine_tuning_config

    return fine_tuning_config(settings, config)


def _check_heads(config: Config) -> None:
    """The checks of the model's shape that need no data."""
    keys = {"d_model", "num_heads", "num_kv_heads", "head_dim", "positions"}
    TransformerConfig(1, 1, num_layers=1, d_ff=1, **config.model.model_dump(include=keys))


def _check_data(config: Config) -> None:
    if not config.data.tasks:
        raise ConfigError("There is no data. Pass --data PATH, or set data.tasks in the config.")
    for name, task in config.data.tasks.items():
        for given in (task.path, task.val_path or []):
            for path in [given] if isinstance(given, str) else given:
                if path.startswith(sources.BUILTIN) or glob.has_magic(path) or os.path.exists(path):
                    continue
                try:
                    find_files(path)  # For its wording of what is wrong.
                except DataError as error:
                    raise DataError(f"tasks.{name}: {error}") from None
