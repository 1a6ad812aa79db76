"""The config of a command, with what a resumed or pretrained run brings. Imports no JAX."""

import argparse
import logging
from pathlib import Path

from jaxtrain.config import changes, sources
from jaxtrain.config.schema import Config
from jaxtrain.errors import ConfigError
from jaxtrain.training import run_folder

logger = logging.getLogger(__name__)


def is_resume(run_dir: str) -> bool:
    """Whether the folder holds a run with a checkpoint."""
    return run_folder.is_run(Path(run_dir)) and bool(run_folder.saved_steps(Path(run_dir)))


def training_config(arguments: argparse.Namespace) -> Config:
    """Raises a ConfigError for a wrong key, or for a change that the stored run cannot take."""
    settings = sources.read_settings(arguments.config, arguments.data, arguments.overrides)
    place = sources.resolve({key: settings[key] for key in settings.keys() & {"run_dir"}})
    if is_resume(place.run_dir):
        stored = sources.read_stored(Path(place.run_dir))
        config = sources.resolve(settings, under=stored)
        for change in changes.compare(stored, config):
            logger.info("Changed: %s", change)
        return config
    config = sources.resolve(settings)
    if pretrained := config.model.pretrained:
        if not run_folder.is_run(Path(pretrained)):
            raise ConfigError(f"model.pretrained is {pretrained!r}, which is not a run folder.")
        source = sources.as_plain(sources.read_stored(Path(pretrained)))
        shape = {key: value for key, value in source["model"].items() if key != "pretrained"}
        seq_len = {"seq_len": source["data"]["seq_len"]}
        config = sources.resolve(settings, under={"model": shape, "data": seq_len})
    if config.recipe == "lm" and not config.data.tasks:
        raise ConfigError("There is no data. Pass --data PATH, or set data.tasks in the config.")
    return config
