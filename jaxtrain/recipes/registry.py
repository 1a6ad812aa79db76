"""Finds the recipe that a config names. Imports no JAX, so that mistakes are reported at once.

A built-in recipe is a folder here with `recipe.py`, which has `NAME_recipe(config)`;
`settings.py`, which has `configure(config)` and, if the recipe opens model folders,
`folder_config(folder, name)`, which gives None for a model of another kind; and `starter.yaml`,
which `jaxtrain init` writes.
"""

import importlib
from types import ModuleType

from jaxtrain.config.schema import Config
from jaxtrain.config.targets import check_module
from jaxtrain.errors import ConfigError
from jaxtrain.recipes.origins import folder_of, inherit_from_run
from jaxtrain.recipes.run_files import stored_config
from jaxtrain.training.run_folder import is_run

BUILT_IN = ("lm", "diffusion", "dpo", "vlm")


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
    if ":" not in name:
        raise ConfigError(
            f"recipe is {name!r}. Use {', '.join(BUILT_IN)}, or module:function for your own."
        )
    check_module(name, "recipe")
    return inherit_from_run(config)


def source_config(source: str) -> Config:
    """The config of a run folder, a model's folder or a hub name. Its `run_dir` is the folder."""
    folder = folder_of(source, weights=False)
    if is_run(folder):
        return stored_config(folder)
    refusal = None
    for settings in map(_settings, BUILT_IN):
        if hasattr(settings, "folder_config"):
            try:
                config = settings.folder_config(folder, source)
            except ConfigError as error:
                refusal = error  # A later recipe that has tried is the closer one.
                continue
            if config is not None:
                weights = folder_of(source, weights=True).absolute()
                return config.model_copy(update={"run_dir": str(weights)})
    raise refusal or ConfigError(f"No recipe opens {source}.")


def _settings(name: str) -> ModuleType:
    return importlib.import_module(f"jaxtrain.recipes.{name}.settings")
