"""Calls the recipe that a config names, and applies what the config asks of every recipe."""

import contextlib
import dataclasses
import logging
from pathlib import Path
from typing import Any

import jax
from flax import nnx

from jaxtrain.config.keys import unread_keys
from jaxtrain.config.schema import Config
from jaxtrain.config.targets import call_target, import_target
from jaxtrain.core.model_def import Trainable
from jaxtrain.core.target import shapes_of
from jaxtrain.data.loader.seeding import seed_globals
from jaxtrain.errors import CheckpointError, ConfigError, one_line
from jaxtrain.models.lora import ADAPTERS, add_lora, is_adapter
from jaxtrain.models.packed_layers import pack_frozen_layers
from jaxtrain.recipes.own_settings import own_settings
from jaxtrain.recipes.recipe import LOADER_KEYS, Recipe, is_loader
from jaxtrain.recipes.registry import target_of
from jaxtrain.storage.paths import as_path
from jaxtrain.training.checkpoints.checkpoint import read_layout
from jaxtrain.training.checkpoints.layout import saved_folders

logger = logging.getLogger(__name__)


def make_recipe(config: Config) -> tuple[Config, Recipe]:
    """The config as the recipe has worked it out, and the recipe, with any adapters."""
    target = target_of(config)
    settings = own_settings(import_target(target, "recipe"), config)
    if config.purpose != "load":
        seed_globals(config.seed)
    if settings is None:
        recipe = call_target(target, "recipe", config, arguments=config.recipe_args)
    else:  # The run stores the defaults too, so that it keeps them if the code's change.
        config = config.model_copy(update={"recipe_args": settings.model_dump(mode="json")})
        recipe = call_target(target, "recipe", config, settings, arguments={})
    if not isinstance(recipe, Recipe):
        raise ConfigError(
            f"recipe {target} returned a {type(recipe).__name__}, not a jaxtrain.Recipe."
        )
    config = recipe.config or config
    return config, with_adapters(config, recipe)


def warn_of_unread_keys(config: Config, recipe: Recipe) -> None:
    """Names the keys that are set although the recipe does not read them."""
    for topic, keys in unread_keys(config, recipe.reads).items():
        logger.warning(
            "With recipe %s and this data, the %s keys have no effect: %s",
            *(config.recipe, topic, one_line(", ".join(keys))),
        )
    if is_loader(recipe.tasks):
        usual = type(config.data)()
        if keys := [k for k in LOADER_KEYS if getattr(config.data, k) != getattr(usual, k)]:
            logger.warning(
                "The recipe has its own loader, so data.%s has no effect.", ", data.".join(keys)
            )
    if config.model.lora and config.model.scan_layers:
        logger.warning(
            "model.scan_layers has no effect on blocks with adapters: it would copy their frozen "
            "weights at every step."
        )


def with_adapters(config: Config, recipe: Recipe) -> Recipe:
    """`recipe` with the adapters of `model.lora` and any 4-bit layers, unless it has them."""
    adapted = _with_lora(config, recipe)
    if config.model.frozen_dtype != "nf4":
        if config.model.keep_wide:
            raise ConfigError(
                "model.keep_wide is for model.frozen_dtype=nf4. Set both, or neither."
            )
        return adapted

    def init_model(key: jax.Array) -> Any:
        model = adapted.init_model(key)
        pack_frozen_layers(model, adapted.trainable, config.model.freeze, config.model.keep_wide)
        return model

    return dataclasses.replace(adapted, init_model=init_model)


def _with_lora(config: Config, recipe: Recipe) -> Recipe:
    lora = config.model.lora
    if lora is None or _has_adapters(recipe):
        return recipe
    if _was_trained_without_adapters(as_path(config.run_dir)):
        # Format 1 recorded the key for a user's recipe, and trained every weight all the same.
        logger.warning("%s was trained without adapters, so model.lora is unused.", config.run_dir)
        return recipe

    def init_model(key: jax.Array) -> Any:
        model = recipe.init_model(key)
        return add_lora(model, jax.random.fold_in(key, 2**31), **lora.model_dump())

    return dataclasses.replace(recipe, init_model=init_model, trainable=_or_adapters(recipe))


def _has_adapters(recipe: Recipe) -> bool:
    found: list[nnx.LoRAParam] = []

    def build() -> None:
        model = recipe.init_model(jax.random.key(0))
        found.extend(node for _, node in nnx.iter_graph(model) if isinstance(node, nnx.LoRAParam))

    shapes_of(build)
    return bool(found)


def _was_trained_without_adapters(run_dir: Path) -> bool:
    for folder in saved_folders(run_dir).values():
        with contextlib.suppress(OSError, ValueError, KeyError, CheckpointError):  # Damaged.
            return not any(map(is_adapter, read_layout(folder)))
    return False


def _or_adapters(recipe: Recipe) -> Trainable:
    own = recipe.trainable
    if own is None or own is nnx.LoRAParam:
        return ADAPTERS
    if isinstance(own, type):
        raise ConfigError(
            f"model.lora cannot join the recipe's trainable={own.__name__}. Name what trains "
            "beside the adapters with patterns, such as ['head']."
        )
    if callable(own):
        return lambda path: is_adapter(path) or own(path)
    return [*ADAPTERS, *([own] if isinstance(own, str) else own)]
