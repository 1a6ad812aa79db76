"""Finds the recipe that a config names. Imports no JAX, so that mistakes are reported at once.

A built-in recipe is a folder here with `recipe.py`, which has `NAME_recipe(config)`;
`settings.py`, which has `configure(config)` and, if the recipe opens model folders,
`folder_config(source)`, which gives None for a model of another kind; and `starter.yaml`,
which `jaxtrain init` writes.
"""

import importlib
from types import ModuleType

from jaxtrain.config import trust
from jaxtrain.config.schema import Config
from jaxtrain.config.targets import check_module, names_a_module
from jaxtrain.errors import ConfigError
from jaxtrain.pretrained.source import open_source
from jaxtrain.recipes.origins import inherit_from_run
from jaxtrain.recipes.run_files import stored_config

BUILT_IN = ("lm", "diffusion", "dpo", "grpo", "vlm")
"""Of those that open a model's folder, a later one is asked first."""


def target_of(config: Config) -> str:
    """The function that makes the config's recipe, as `module:function`."""
    name = config.recipe
    return f"jaxtrain.recipes.{name}.recipe:{name}_recipe" if name in BUILT_IN else name


def configure(config: Config) -> Config:
    """`config` with its recipe's defaults, after the checks that need neither data nor JAX."""
    name = config.recipe
    if name in BUILT_IN:
        if config.recipe_args:
            raise ConfigError(f"recipe_args is for a recipe of your own; {name} takes none.")
        return _settings(name).configure(config)
    if not names_a_module(name):
        raise ConfigError(
            f"recipe is {name!r}. Use {', '.join(BUILT_IN)}, or module:function for your own."
        )
    check_module(name, "recipe")
    return inherit_from_run(config)


def source_config(source: str) -> Config:
    """The config of a run folder, a model's folder or a hub name. Its `run_dir` is the folder."""
    found = open_source(source)
    if found.is_run:
        trust.require(config := stored_config(found.folder))
        return config
    for settings in map(_settings, reversed(BUILT_IN)):
        if hasattr(settings, "folder_config") and (own := settings.folder_config(found)):
            folder = found.with_weights().folder.absolute()
            return own.model_copy(update={"run_dir": str(folder)})
    raise ConfigError(f"No recipe opens {source}.")


def _settings(name: str) -> ModuleType:
    return importlib.import_module(f"jaxtrain.recipes.{name}.settings")
