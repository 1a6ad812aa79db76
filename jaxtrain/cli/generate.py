"""`jaxtrain generate`."""

import argparse
import itertools
import logging
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from jaxtrain.cli import runtime, settings
from jaxtrain.config.recipe_keys import unused_keys
from jaxtrain.config.schema import Config
from jaxtrain.config.sources import resolve
from jaxtrain.errors import ConfigError, printable

if TYPE_CHECKING:
    from jaxtrain.recipes.recipe import Recipe

logger = logging.getLogger(__name__)

_TEXT_OPTIONS = ("max_new_tokens", "temperature", "top_k", "top_p", "format")
_DIFFUSION_OPTIONS = ("guidance_scale", "steps", "encoder", "decoder")
_NEEDS_OUT = "This run's samples are not text. Pass --out DIR to write them to files."


def run(arguments: argparse.Namespace) -> None:
    """Prints text samples as they come. With `--out`, writes each sample to a file as well."""
    if arguments.num_samples < 1 or not 0 <= arguments.seed < 2**31:
        raise ConfigError("--num-samples must be 1 or more, and --seed from 0 to 2**31 - 1.")
    given = {key: getattr(arguments, key) for key in (*_TEXT_OPTIONS, *_DIFFUSION_OPTIONS)}
    options = {key: value for key, value in given.items() if value is not None}
    config = resolve({"samples": options}, under=settings.source_config(arguments.source))
    _warn_of_unused(config, arguments, f"recipe: {config.recipe}")
    if arguments.embeddings is not None and (arguments.prompt or config.recipe != "diffusion"):
        raise ConfigError("--embeddings takes the place of --prompt, for a latent diffusion run.")
    if config.recipe == "diffusion" and arguments.out is None:
        raise ConfigError(_NEEDS_OUT)
    if arguments.out is not None:
        try:
            Path(arguments.out).mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise ConfigError(f"--out {arguments.out} cannot be a folder: {error}") from None
    runtime.start_jax()
    from jaxtrain.training.callbacks.samples import write_samples

    built_in = {"lm": _from_text_model, "diffusion": _from_diffusion_model}
    samples = list(built_in.get(config.recipe, _from_recipe)(config, arguments))
    if arguments.out is not None:
        write_samples(_unused_stem(Path(arguments.out)), samples)
    elif not all(isinstance(sample, str) for sample in samples):
        raise ConfigError(_NEEDS_OUT)


def _unused_stem(folder: Path) -> Path:
    """`sample`, then `sample2` and so on, so that no earlier sample is overwritten."""
    taken = {file.stem.partition("_")[0] for file in folder.iterdir()}
    names = (f"sample{number if number > 1 else ''}" for number in itertools.count(1))
    return folder / next(name for name in names if name not in taken)


def _warn_of_unused(config: Config, arguments: argparse.Namespace, subject: str) -> None:
    for key in unused_keys(config, subject):
        section, _, name = key.partition(".")
        if section == "samples" and getattr(arguments, name) is not None:
            logger.warning("--%s has no effect with %s.", name.replace("_", "-"), subject)


def _from_diffusion_model(config: Config, arguments: argparse.Namespace) -> Iterator[Any]:
    import jax

    from jaxtrain.recipes.diffusion_samples import Sampler
    from jaxtrain.recipes.loading import load

    sampler = Sampler.of_run(config)
    _warn_of_unused(config, arguments, "latents" if sampler.facts.is_latent else "images")
    prompts = sampler.prompts(arguments.prompt, arguments.embeddings)
    sampler.check()
    model = load(config.run_dir, arguments.checkpoint)
    repeated = [prompt for prompt in prompts for _ in range(arguments.num_samples)]
    yield from sampler(model, repeated, jax.random.key(arguments.seed))
    if sampler.facts.is_latent and not config.samples.decoder:
        logger.info("The samples are latents. For PNGs too, pass --decoder module:function.")
    _show(f"{len(repeated)} sample(s) in {arguments.out}\n")


def _from_text_model(config: Config, arguments: argparse.Namespace) -> Iterator[Any]:
    import jax

    from jaxtrain.recipes import lm_text
    from jaxtrain.recipes.loading import load
    from jaxtrain.recipes.pretrained import tokenizer_in

    tokenizer = tokenizer_in(config.run_dir)
    if tokenizer is None:
        raise ConfigError(
            f"{config.run_dir} has no tokenizer. Copy the tokenizer.json that made its training "
            "tokens into that folder."
        )
    model = load(config.run_dir, arguments.checkpoint)
    for number in range(arguments.num_samples):
        key = jax.random.fold_in(jax.random.key(arguments.seed), number)
        stream = lm_text.stream_text(model, tokenizer, arguments.prompt, key, config.samples)
        pieces = [arguments.prompt]
        _show("---\n" * bool(number) + arguments.prompt)
        for piece in stream:
            pieces.append(piece)
            _show(piece)
        _show("\n")
        yield "".join(pieces)


def _from_recipe(config: Config, arguments: argparse.Namespace) -> Iterator[Any]:
    import jax

    from jaxtrain.recipes.loading import load
    from jaxtrain.recipes.recipe import make_recipe

    recipe = make_recipe(config)
    if recipe.sample_fn is None:
        raise ConfigError(f"The recipe {config.recipe} has no sample_fn to generate with.")
    model = load(config.run_dir, arguments.checkpoint)
    choices = [arguments.prompt] if arguments.prompt else _training_prompts(config, recipe)
    prompts = list(itertools.islice(itertools.cycle(choices), arguments.num_samples))
    for sample in jax.device_get(recipe.sample_fn(model, prompts, jax.random.key(arguments.seed))):
        if isinstance(sample, str):
            _show(f"{sample}\n")
        yield sample


def _training_prompts(config: Config, recipe: "Recipe") -> Sequence[Any]:
    """Those that the recipe's `sample_fn` got during the run."""
    tasks = recipe.val_tasks or recipe.tasks
    rows = next(iter(tasks.values())) if isinstance(tasks, Mapping) else tasks
    count = min(config.samples.count, len(rows))
    return config.samples.prompts or recipe.prompts or [rows[index] for index in range(count)]


def _show(text: str) -> None:
    print(printable(text) if sys.stdout.isatty() else text, end="", flush=True)
