"""Samples from a stored model, for `jaxtrain generate`."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax

from jaxtrain.config.schema import Config
from jaxtrain.errors import ConfigError
from jaxtrain.recipes.loading import open_model
from jaxtrain.recipes.recipe import Recipe, Request, has_validation, is_loader, require


def samples_of(
    config: Config, recipe: Recipe, checkpoint: int | str, request: Request
) -> Iterable[Any]:
    """Each sample is a text, an image, or an iterator over the pieces of a text."""
    sample_fn = require(config, recipe, "sample_fn", "generate")
    usual = ("prompt", "embeddings", "images") if hasattr(sample_fn, "generate") else ("prompt",)
    inputs = getattr(sample_fn, "inputs", usual)
    if request.embeddings is not None and (request.prompt or "embeddings" not in inputs):
        raise ConfigError(
            "--embeddings takes the place of --prompt, for a run that was trained on text "
            "embeddings. Pass only one, and --prompt for any other run."
        )
    if request.images and "images" not in inputs:
        raise ConfigError("This model cannot see pictures. Leave --image out.")
    model = open_model(config, recipe, checkpoint)
    if hasattr(sample_fn, "generate"):
        return sample_fn.generate(model, request)
    choices = [request.prompt] if request.prompt else _training_prompts(config, recipe)
    prompts = list(itertools.islice(itertools.cycle(choices), request.count))
    return jax.device_get(sample_fn(model, prompts, request.key))


def _training_prompts(config: Config, recipe: Recipe) -> Sequence[Any]:
    """Those that the recipe's `sample_fn` got during the run."""
    if prompts := config.samples.prompts or recipe.prompts:
        return prompts
    tasks = recipe.val_tasks if has_validation(recipe) else recipe.tasks
    if is_loader(tasks) or not tasks:
        raise ConfigError("This run has no prompts of its own. Pass --prompt TEXT.")
    rows = next(iter(tasks.values())) if isinstance(tasks, Mapping) else tasks
    return [rows[index] for index in range(min(config.samples.count, len(rows)))]
