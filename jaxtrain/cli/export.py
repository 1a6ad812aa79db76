"""`jaxtrain export`."""

import argparse
import logging
from pathlib import Path

from jaxtrain.cli import runtime, settings
from jaxtrain.errors import ConfigError, printable

logger = logging.getLogger(__name__)


def run(arguments: argparse.Namespace) -> None:
    """Writes the weights, with adapters merged, the config and the tokenizer."""
    config, out = settings.source_config(arguments.source), Path(arguments.out).expanduser()
    if config.recipe != "lm":
        raise ConfigError(
            f"export takes language models, but {arguments.source} is a run of {config.recipe}. "
            "Get its model with jaxtrain.load."
        )
    if arguments.ema and config.train.ema_decay is None:
        raise ConfigError(f"{arguments.source} has no averaged weights. Leave --ema out.")
    runtime.start_jax()
    from jaxtrain.models.pretrained.hub_config import OWN_FAMILY
    from jaxtrain.recipes import export, loading

    export.check_target(out)
    weights = loading.open_weights(config.run_dir, arguments.checkpoint, ema=arguments.ema)
    family = export.export(config, weights, out, arguments.dtype)
    if not (out / "tokenizer.json").exists():
        logger.warning("There is no tokenizer to export: add the one that made the tokens.")
    opener = f"transformers opens it as a {family} model"
    if family == OWN_FAMILY:
        opener = "transformers has no class for this shape, so only jaxtrain opens it again"
    print(printable(f"Exported to {out}; {opener}."))
