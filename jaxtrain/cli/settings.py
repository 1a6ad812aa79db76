"""The config of a command, with what a resumed or pretrained run brings.

JAX takes seconds to import, so mistyped keys and paths are reported before anything needs it.
"""

import argparse
import logging
from pathlib import Path
from typing import Any

from jaxtrain.config import changes, sources, trust
from jaxtrain.config.schema import Config, Samples
from jaxtrain.config.targets import check_module
from jaxtrain.errors import ConfigError
from jaxtrain.pretrained.source import open_source
from jaxtrain.recipes import run_files
from jaxtrain.recipes.origins import is_resume
from jaxtrain.recipes.registry import configure, source_config
from jaxtrain.storage.paths import as_path
from jaxtrain.training import run_folder

logger = logging.getLogger(__name__)


def training_config(arguments: argparse.Namespace) -> Config:
    """Raises a ConfigError for a wrong key, or for a change that the stored run cannot take."""
    config = configure(_from_sources(arguments))
    for number, entry in enumerate(config.callbacks):
        check_module(entry["target"], f"callbacks.{number}")
    return config


def checkpoint_of(arguments: argparse.Namespace) -> str:
    """The one that `--checkpoint` or `SOURCE` names, or else the default."""
    return arguments.checkpoint or open_source(arguments.source).checkpoint


def sampling_flags(arguments: argparse.Namespace) -> dict[str, Any]:
    """The keys of `samples` that were given as flags."""
    given = vars(arguments)
    return {key: given[key] for key in Samples.model_fields if given.get(key) is not None}


def sampling_config(arguments: argparse.Namespace) -> Config:
    """The config of `SOURCE`, for sampling with the flags' options."""
    if not 0 <= arguments.seed < 2**31:
        raise ConfigError("--seed must be from 0 to 2**31 - 1.")
    flags = {"samples": sampling_flags(arguments)}
    return sources.with_settings(source_config(arguments.source), flags).with_purpose("load")


def _from_sources(arguments: argparse.Namespace) -> Config:
    own_run = _run_of(arguments.config)
    if own_run:
        run_files.mend_lost_config(own_run)
    settings = sources.read_settings(arguments.config, arguments.data, arguments.overrides)
    if own_run and not any(override.startswith("run_dir=") for override in arguments.overrides):
        # A run's own config means that run, even if its folder has been moved or copied.
        settings |= {"run_dir": str(own_run)}
    place = sources.resolve({key: settings[key] for key in settings.keys() & {"run_dir"}})
    typed = sources.read_settings(None, None, arguments.overrides) if own_run else settings
    if not is_resume(place.run_dir):
        trust.require(config := sources.resolve(settings), callbacks=True, given=typed)
        return config
    folder = as_path(place.run_dir)
    stored = run_files.recorded_config(folder)
    config = changes.with_same_source(stored, sources.resolve(settings, under=stored))
    as_stored = config.model_copy(update={"recipe_args": stored.recipe_args})
    trust.require(as_stored, callbacks=True, given=typed)
    for change in changes.compare(stored, config):
        logger.info("Changed: %s", change)
    _warn_of_unused_edits(folder, stored, config)
    return config


def _run_of(config_file: str | None) -> Path | None:
    """The run folder whose own config this is, if any."""
    if not config_file or as_path(config_file).name != run_files.CONFIG:
        return None
    folder = as_path(config_file).absolute().parent
    return folder if run_folder.is_run(folder) else None


def _warn_of_unused_edits(folder: Path, stored: Config, config: Config) -> None:
    """Warns that edits of the run's `config.yaml` are ignored unless it is passed as `--config`.

    An edit cannot be told from a flipped bit.
    """
    edited = changes.with_same_source(stored, sources.read_stored(folder))
    unused = changes.by_key(config, edited)
    if edits := [line for key, line in changes.by_key(stored, edited).items() if key in unused]:
        file = folder / run_files.CONFIG
        logger.warning(
            "%s has been changed or damaged since the run wrote it (%s), and that is not used. To "
            "go on with such an edit, pass --config %s",
            *(file, "; ".join(edits), file),
        )
