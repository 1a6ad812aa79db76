"""`Recipe`: what a config turns into, and how the function that makes one is found."""

import dataclasses
import importlib
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax

from jaxtrain.config.schema import Config
from jaxtrain.core.loss import LossFn
from jaxtrain.core.model_def import Trainable
from jaxtrain.errors import ConfigError, did_you_mean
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


def import_target(target: str, key: str) -> Any:
    """What `module:name` names. A bare name is looked up in `jaxtrain`. `key` is for errors."""
    module_name, _, name = target.rpartition(":")
    module_name = module_name or "jaxtrain"
    if not all(part.isidentifier() for part in module_name.split(".")):
        raise ConfigError(f"{key} is {target!r}. Write it as module:name, as Python imports it.")
    try:
        module = importlib.import_module(module_name)
    except ModuleNotFoundError as error:
        if not f"{module_name}.".startswith(f"{error.name}."):
            raise  # The module exists, and one of its own imports failed.
        raise ConfigError(
            f"{key} is {target!r}, but there is no module {module_name} in the working directory "
            "or on PYTHONPATH."
        ) from None
    if not callable(getattr(module, name, None)):
        raise ConfigError(f"{key}: {module_name} has no {name}.{did_you_mean(name, dir(module))}")
    return getattr(module, name)


def call_target(target: str, key: str, *first: Any, arguments: Mapping[str, Any]) -> Any:
    """Calls what `target` names with `arguments` from the config, checking their names first."""
    function = import_target(target, key)
    signature = inspect.signature(function)
    try:
        signature.bind(*first, **arguments)
    except TypeError as error:
        names = list(signature.parameters)[len(first) :]
        hints = "".join(did_you_mean(name, names) for name in arguments if name not in names)
        takes = ", ".join(names) or "no arguments"
        raise ConfigError(f"{key}: {target} {error}.{hints} It takes: {takes}.") from None
    return function(*first, **arguments)
