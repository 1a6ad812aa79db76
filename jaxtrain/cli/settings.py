"""The config of a command, with what a resumed or pretrained run brings.

JAX takes seconds to import, so mistyped keys and paths are reported before anything needs it.
"""

import argparse
import logging
from typing import Any

from jaxtrain.config import changes, sources
from jaxtrain.config.schema import Config, Samples
from jaxtrain.config.targets import check_module
from jaxtrain.errors import ConfigError
from jaxtrain.recipes.origins import is_resume
from jaxtrain.recipes.registry import configure, source_config
from jaxtrain.storage import as_path
from jaxtrain.training import run_folder

logger = logging.getLogger(__name__)


def training_config(arguments: argparse.Namespace) -> Config:
    """Raises a ConfigError for a wrong key, or for a change that the stored run cannot take."""
    config = configure(_from_sources(arguments))
    for number, entry in enumerate(config.callbacks):
        check_module(entry["target"], f"callbacks.{number}")
    return config


def sampling_flags(arguments: argparse.Namespace) -> dict[str, Any]:
    """The keys of `samples` that were given as flags."""
    given = vars(arguments)
    return {key: given[key] for key in Samples.model_fields if given.get(key) is not None}


def sampling_config(arguments: argparse.Namespace) -> Config:
    """The config of `SOURCE`, for sampling with the flags' options."""
    if not 0 <= arguments.seed < 2**31:
        raise ConfigError("--seed must be from 0 to 2**31 - 1.")
    flags = {"samples": sampling_flags(arguments)}
    return sources.resolve(flags, under=source_config(arguments.source)).with_purpose("load")


def _from_sources(arguments: argparse.Namespace) -> Config:
    settings = sources.read_settings(arguments.config, arguments.data, arguments.overrides)
    is_placed = any(override.startswith("run_dir=") for override in arguments.overrides)
    if arguments.config and not is_placed and as_path(arguments.config).name == "config.yaml":
        # A run's own config means that run, even if its folder has been moved or copied.
        folder = as_path(arguments.config).absolute().parent
        settings |= {"run_dir": str(folder)} if run_folder.is_run(folder) else {}
    place = sources.resolve({key: settings[key] for key in settings.keys() & {"run_dir"}})
    if is_resume(place.run_dir):
        stored = sources.read_stored(as_path(place.run_dir))
        config = sources.resolve(settings, under=stored)
        for change in changes.compare(stored, config):
            logger.info("Changed: %s", change)
        return config
    return sources.resolve(settings)
