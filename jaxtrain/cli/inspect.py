"""`jaxtrain inspect`."""

import argparse
import json

from jaxtrain.cli import settings
from jaxtrain.errors import ConfigError, printable


def run(arguments: argparse.Namespace) -> None:
    """Prints what `train` would do. It fills the cache, but builds no model and no run folder."""
    if arguments.devices is not None and arguments.devices < 1:
        raise ConfigError("--devices must be 1 or more.")
    config = settings.training_config(arguments)
    # Imported only now, so that a wrong config is reported without waiting for JAX.
    from jaxtrain.recipes.building import make_recipe, warn_of_unread_keys
    from jaxtrain.recipes.data_report import data_report
    from jaxtrain.recipes.memory_report import describe_memory, memory_report

    config, recipe = make_recipe(config)
    warn_of_unread_keys(config, recipe)
    data, lines = data_report(config, recipe)
    memory = memory_report(config, recipe, arguments.devices)
    lines += ["", *describe_memory(memory)]
    print(json.dumps(data | memory) if arguments.json else printable("\n".join(lines)))
