"""`jaxtrain generate`."""

import argparse
import itertools
import logging
import sys
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from jaxtrain.cli import runtime
from jaxtrain.config.keys import unread_keys
from jaxtrain.config.schema import Config, Samples
from jaxtrain.config.sources import resolve
from jaxtrain.errors import ConfigError, printable
from jaxtrain.recipes.registry import source_config

logger = logging.getLogger(__name__)


def run(arguments: argparse.Namespace) -> None:
    """Prints text samples as they come. With `--out`, writes each sample to a file as well."""
    if arguments.num_samples < 1 or not 0 <= arguments.seed < 2**31:
        raise ConfigError("--num-samples must be 1 or more, and --seed from 0 to 2**31 - 1.")
    given = vars(arguments)
    options = {key: given[key] for key in Samples.model_fields if given.get(key) is not None}
    config = resolve({"samples": options}, under=source_config(arguments.source))
    out = None if arguments.out is None else Path(arguments.out)
    try:
        if out:
            out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise ConfigError(f"--out {out} cannot be a folder: {error}") from None
    runtime.start_jax()
    import jax

    from jaxtrain.recipes.building import make_recipe
    from jaxtrain.recipes.generation import samples_of
    from jaxtrain.recipes.recipe import Request
    from jaxtrain.training.callbacks.samples import write_samples

    config, recipe = make_recipe(config.with_purpose("load"))
    _warn_of_unread_flags(config, recipe.reads, options)
    key = jax.random.key(arguments.seed)
    request = Request(arguments.prompt, arguments.num_samples, key, arguments.embeddings, bool(out))
    samples = [
        _shown(sample, number)
        for number, sample in enumerate(samples_of(config, recipe, arguments.checkpoint, request))
    ]
    if out:
        write_samples(_unused_stem(out), samples)
    if not all(isinstance(sample, str) for sample in samples):
        request.require_files()
        _show(f"{len(samples)} sample(s) in {out}\n")


def _shown(sample: Any, number: int) -> Any:
    """Prints a sample that is text, and gives it whole."""
    if isinstance(sample, str):
        _show(f"{sample}\n")
    if not isinstance(sample, Iterator):
        return sample
    if number:
        _show("---\n")
    pieces = []
    for piece in sample:
        pieces.append(piece)
        _show(piece)
    _show("\n")
    return "".join(pieces)


def _unused_stem(folder: Path) -> Path:
    """`sample`, then `sample2` and so on, so that no earlier sample is overwritten."""
    taken = {file.stem.partition("_")[0] for file in folder.iterdir()}
    names = (f"sample{number if number > 1 else ''}" for number in itertools.count(1))
    return folder / next(name for name in names if name not in taken)


def _warn_of_unread_flags(
    config: Config, reads: Collection[str] | None, options: Collection[str]
) -> None:
    unread = set(itertools.chain(*unread_keys(config, reads).values()))
    for name in options:
        if f"samples.{name}" in unread:
            logger.warning("--%s has no effect with this model.", name.replace("_", "-"))


def _show(text: str) -> None:
    print(printable(text) if sys.stdout.isatty() else text, end="", flush=True)
