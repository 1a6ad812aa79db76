"""`jaxtrain inspect`."""

import argparse
import json
import logging
from typing import Any

from jaxtrain.cli import settings
from jaxtrain.errors import ConfigError, DataError, printable
from jaxtrain.recipes.run_files import mend_lost_config, recorded_config
from jaxtrain.storage import as_path
from jaxtrain.training.run_folder import is_run

logger = logging.getLogger(__name__)

Report = tuple[dict[str, Any], list[str]]


def run(arguments: argparse.Namespace) -> None:
    """Prints what `train` would do. It fills the cache, but builds no model and no run folder."""
    if arguments.devices is not None and arguments.devices < 1:
        raise ConfigError("--devices must be 1 or more.")
    first = arguments.overrides[0] if arguments.overrides else None
    names_a_run = first is not None and ("=" not in first or is_run(as_path(first).expanduser()))
    report, lines = _stored_run(arguments) if names_a_run else _training(arguments)
    print(json.dumps(report) if arguments.json else printable("\n".join(lines)))


def _training(arguments: argparse.Namespace) -> Report:
    config = settings.training_config(arguments)
    # Imported only now, so that a wrong config is reported without waiting for JAX.
    from jaxtrain.recipes.building import make_recipe, warn_of_unread_keys
    from jaxtrain.recipes.data_report import data_report
    from jaxtrain.recipes.memory_report import describe_memory, memory_report

    config, recipe = make_recipe(config)
    warn_of_unread_keys(config, recipe)
    data, lines = data_report(config, recipe)
    memory = memory_report(config, recipe, arguments.devices)
    return data | memory, [*lines, "", *describe_memory(memory)]


def _stored_run(arguments: argparse.Namespace) -> Report:
    """Where the run stands and, if its data is still there, what a resume would train on."""
    name, *overrides = arguments.overrides
    if not is_run(folder := as_path(name).expanduser().absolute()):
        raise ConfigError(
            f"{name} is no run folder. To inspect a file, pass --data PATH or --config FILE; "
            "to set a key, write key.path=value."
        )
    from jaxtrain.recipes.run_report import run_report

    mend_lost_config(folder)
    report, lines = run_report(folder)
    if not (folder / "config.yaml").exists():  # It was trained from Python.
        return {"run": report}, lines
    recorded_config(folder)  # Mends the file, or refuses it, before it is read as a config.
    arguments.config = arguments.config or str(folder / "config.yaml")
    arguments.overrides = [*overrides, f"run_dir={folder}"]
    try:
        training, more_lines = _training(arguments)
    except DataError as error:
        logger.warning("The run's data cannot be shown: %s", error)
        return {"run": report}, lines
    return {"run": report, **training}, [*lines, "", *more_lines]
