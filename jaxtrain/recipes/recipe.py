"""`Recipe`: what a config turns into, and how the function that makes one is found."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax

from jaxtrain.config.schema import Config
from jaxtrain.config.targets import call_target
from jaxtrain.core.loss import LossFn
from jaxtrain.core.model_def import Trainable
from jaxtrain.errors import ConfigError
from jaxtrain.training.callbacks.callback import Callback
from jaxtrain.training.callbacks.samples import SampleFn
from jaxtrain.training.evaluation import Metric

_BUILT_IN = {
    "lm": "jaxtrain.recipes.lm:language_model",
    "diffusion": "jaxtrain.recipes.diffusion:diffusion",
}


@dataclasses.dataclass(frozen=True)
class Recipe:
    """A model, a loss and data. `recipe: module:function` names a function that returns one.

    Attributes:
        init_model: builds the model from a key. It runs under `jit`, to be created sharded.
        loss_fn: as for `train_step`.
        tasks, val_tasks: sources of dict rows by name, as for `TaskLoader`.
        sample_fn: `sample_fn(model, prompts, key)`, for `SampleGenerator` and `generate`.
        prompts: used unless `samples.prompts` is set. By default, validation rows.
        trainable: as for `TrainState.create`.
        predict_fn, metrics, perplexity: as for `Trainer`.
        callbacks: added to those of the config.
        loader_options: more arguments of `TaskLoader`, such as `collate_fn` or `pad_to`.
        row_tokens: tokens in a row. Setting it lets CPU tuning split a batch into microbatches.
        config: the config with the values that the recipe has worked out; it is what is stored.
        files: texts to keep in the run folder, by file name.
        fingerprints: what a resume must find unchanged, such as hashes of data, by config key.
        summary: lines about the data, shown at the start.
    """

    init_model: Callable[[jax.Array], Any]
    loss_fn: LossFn
    tasks: Any
    val_tasks: Any = None
    sample_fn: SampleFn | None = None
    _: dataclasses.KW_ONLY
    prompts: Sequence[Any] | None = None
    trainable: Trainable = None
    predict_fn: Callable[[Any, Any], Any] | None = None
    metrics: Mapping[str, Metric] | None = None
    perplexity: bool = False
    callbacks: Sequence[Callback] = ()
    loader_options: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    row_tokens: int | None = None
    config: Config | None = None
    files: Mapping[str, str] = dataclasses.field(default_factory=dict)
    fingerprints: Mapping[str, str | None] = dataclasses.field(default_factory=dict)
    summary: Sequence[str] = ()


def make_recipe(config: Config) -> Recipe:
    """Calls the recipe that the config names."""
    target = _BUILT_IN.get(config.recipe, config.recipe)
    recipe = call_target(target, "recipe", config, arguments=config.recipe_args)
    if not isinstance(recipe, Recipe):
        raise ConfigError(
            f"recipe {target} returned a {type(recipe).__name__}, not a jaxtrain.Recipe."
        )
    return recipe
