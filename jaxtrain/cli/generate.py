"""`jaxtrain generate`."""

import argparse
import itertools
import logging
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from jaxtrain.cli import runtime, settings
from jaxtrain.cli.console import show
from jaxtrain.config.keys import unread_keys
from jaxtrain.config.schema import Config
from jaxtrain.errors import ConfigError
from jaxtrain.storage.paths import as_path

logger = logging.getLogger(__name__)


def run(arguments: argparse.Namespace) -> None:
    """Prints text samples as they come. With `--out`, writes each sample to a file as well."""
    if arguments.num_samples < 1:
        raise ConfigError("--num-samples must be 1 or more.")
    config = settings.sampling_config(arguments)
    out = None if arguments.out is None else as_path(arguments.out)
    try:
        if out:
            out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise ConfigError(f"--out {out} cannot be a folder: {error}") from None
    runtime.set_matmul_precision(config)
    runtime.start_jax()
    import jax

    from jaxtrain.recipes.building import make_recipe
    from jaxtrain.recipes.generation import samples_of
    from jaxtrain.recipes.recipe import Request
    from jaxtrain.training.callbacks.samples import write_samples

    config, recipe = make_recipe(config)
    _warn_of_unread_flags(config, recipe.reads, settings.sampling_flags(arguments))
    key = jax.random.key(arguments.seed)
    request = Request(
        arguments.prompt,
        arguments.num_samples,
        key,
        arguments.embeddings,
        to_files=bool(out),
        images=arguments.image or (),
    )
    samples = [
        _shown(sample, number)
        for number, sample in enumerate(
            samples_of(config, recipe, settings.checkpoint_of(arguments), request)
        )
    ]
    if out:
        write_samples(_unused_stem(out), samples)
    if not all(isinstance(sample, str) for sample in samples):
        request.require_files()
        show(f"{sum(not isinstance(one, str) for one in samples)} sample(s) in {out}\n")


def _shown(sample: Any, number: int) -> Any:
    """Prints a sample that is text, and gives it whole."""
    if isinstance(sample, str):
        show(f"{sample}\n")
    if not isinstance(sample, Iterator):
        return sample
    if number:
        show("---\n")
    pieces = []
    for piece in sample:
        pieces.append(piece)
        show(piece)
    show("\n")
    return "".join(pieces)


def _unused_stem(folder: Path) -> Path:
    """`sample`, then `sample2` and so on, so that no earlier sample is overwritten."""
    taken = {file.stem.partition("_")[0] for file in folder.glob("*")}
    names = (f"sample{number if number > 1 else ''}" for number in itertools.count(1))
    return folder / next(name for name in names if name not in taken)


def _warn_of_unread_flags(
    config: Config, reads: Collection[str] | None, options: Collection[str]
) -> None:
    unread = set(itertools.chain(*unread_keys(config, reads).values()))
    for name in options:
        if f"samples.{name}" in unread:
            logger.warning("--%s has no effect with this model.", name.replace("_", "-"))
