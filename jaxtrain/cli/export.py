"""`jaxtrain export`."""

import argparse

from jaxtrain.cli import runtime, settings
from jaxtrain.errors import printable
from jaxtrain.recipes.registry import source_config
from jaxtrain.storage.paths import as_path


def run(arguments: argparse.Namespace) -> None:
    """Has the run's recipe write its model into `--out`."""
    config, out = source_config(arguments.source), as_path(arguments.out).expanduser()
    runtime.start_jax()
    from jaxtrain.recipes.exporting import export

    opener = export(
        config,
        settings.checkpoint_of(arguments),
        out,
        ema=arguments.ema,
        dtype=arguments.dtype,
        adapter=arguments.adapter,
    )
    print(printable(f"Exported to {out}; {opener}."))
