"""`jaxtrain eval`."""

import argparse
import json
import math

from jaxtrain.cli import runtime, settings
from jaxtrain.config.sources import read_settings, resolve
from jaxtrain.errors import ConfigError, one_line
from jaxtrain.recipes.registry import source_config
from jaxtrain.storage.paths import as_path


def run(arguments: argparse.Namespace) -> None:
    """Prints the `val/` figures of a checkpoint."""
    if arguments.data == "":
        raise ConfigError("--data is empty. Give a file, a folder or a glob.")
    if arguments.task is not None and arguments.data is None:
        raise ConfigError("--task says how to read --data. Pass both, or neither.")
    keys = read_settings(None, None, arguments.overrides)
    if keys and (arguments.data is None or set(keys) != {"data"}):
        raise ConfigError("eval takes only keys of data, which say how to read --data.")
    config = source_config(arguments.source)
    if arguments.exact_match is not None:
        config = resolve({"train": {"exact_match": arguments.exact_match}}, under=config)
    config = runtime.tune_cpu(config)
    runtime.set_matmul_precision(config)
    runtime.start_jax()
    import jax

    from jaxtrain.recipes.scoring import evaluate

    out = None if arguments.predictions is None else as_path(arguments.predictions).expanduser()
    results = evaluate(
        config, settings.checkpoint_of(arguments), arguments.data, arguments.task, out, keys
    )
    if jax.process_index() != 0:
        return
    if arguments.json:
        print(json.dumps({k: v if math.isfinite(v) else None for k, v in results.items()}))
    else:
        for key, value in results.items():
            print(one_line(f"{key}  {value if isinstance(value, int) else f'{value:.6g}'}"))
