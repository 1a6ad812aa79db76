"""`jaxtrain inspect`."""

import argparse
import contextlib
import json
import logging
from typing import Any

from jaxtrain.cli import gpus, runtime, settings
from jaxtrain.config.schema import Config
from jaxtrain.errors import ConfigError, DataError, one_line, printable
from jaxtrain.recipes.run_files import mend_lost_config, recorded_config
from jaxtrain.storage.paths import as_path
from jaxtrain.tools.planning.cards import CARDS, memory_fraction
from jaxtrain.training.run_folder import is_run, write_file

logger = logging.getLogger(__name__)

Report = tuple[dict[str, Any], list[str]]

PROGRAM = "train_step.hlo"


def run(arguments: argparse.Namespace) -> None:
    """Prints what `train` would do. It fills the cache, but builds no model and no run folder."""
    if arguments.devices is not None and arguments.devices < 1:
        raise ConfigError("--devices must be 1 or more.")
    if arguments.out and not arguments.card:
        raise ConfigError("--out takes the program for a card. Name one, as in --card h100.")
    if arguments.card:
        memory_fraction()  # With a wrong one, the plugin would fail to start.
        gpus.load_compiler()
    first = arguments.overrides[0] if arguments.overrides else None
    names_a_run = first is not None and ("=" not in first or is_run(as_path(first).expanduser()))
    report, lines = _stored_run(arguments) if names_a_run else _training(arguments)
    print(json.dumps(report) if arguments.json else printable("\n".join(lines)))


def _training(arguments: argparse.Namespace) -> Report:
    config, name, count = settings.training_config(arguments), arguments.card, arguments.devices
    # Imported only now, so that a wrong config is reported without waiting for JAX.
    from jaxtrain.recipes.building import make_recipe, warn_of_unread_keys
    from jaxtrain.recipes.data_report import data_report
    from jaxtrain.recipes.memory_report import describe_memory, memory_report
    from jaxtrain.tools.planning.absent import absent_cards

    with contextlib.ExitStack() as planning:
        if name:
            count = count or config.mesh.fewest_devices
            runtime.set_matmul_precision(config)
            planning.enter_context(absent_cards(CARDS[name], count))
        config, recipe = make_recipe(config)
        warn_of_unread_keys(config, recipe)
        data, lines = data_report(config, recipe)
        memory = memory_report(config, recipe, count, activations=not name)
    report, lines = data | memory, [*lines, "", *describe_memory(memory)]
    if not name:
        return report, lines
    card, more_lines = _on_a_card(config, recipe, name, count, arguments.out)
    return report | card, [*lines, "", *more_lines]


def _on_a_card(config: Config, recipe: Any, name: str, count: int, out: str | None) -> Report:
    from jaxtrain.tools.planning.report import card_report, describe_card

    file = as_path(out).expanduser() / PROGRAM if out else None
    try:
        if file:
            file.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise ConfigError(
            f"--out {one_line(str(out))} cannot be a folder: {error.strerror}."
        ) from None
    logger.info("Compiling for the card. That may take a few minutes.")
    card, program = card_report(config, recipe, name, count)
    if file:
        write_file(file, program.text)
    return {"card": card}, list(describe_card(card))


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
        if arguments.card:
            raise ConfigError(f"{name} was trained from Python, so --card has no config to plan.")
        return {"run": report}, lines
    recorded_config(folder)  # Mends the file, or refuses it, before it is read as a config.
    arguments.config = arguments.config or str(folder / "config.yaml")
    arguments.overrides = [*overrides, f"run_dir={folder}"]
    try:
        training, more_lines = _training(arguments)
    except DataError as error:
        if arguments.card:
            raise
        logger.warning("The run's data cannot be shown: %s", error)
        return {"run": report}, lines
    return {"run": report, **training}, [*lines, "", *more_lines]
