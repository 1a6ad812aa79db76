"""A recipe's own `Settings`: `recipe_args`, checked, and held fixed by a resume."""

import inspect
from collections.abc import Callable
from typing import Any

from jaxtrain.config.changes import refusal
from jaxtrain.config.schema import Config, Settings
from jaxtrain.config.validation import validate_as
from jaxtrain.recipes.origins import is_resume
from jaxtrain.recipes.run_files import recorded_config
from jaxtrain.storage.paths import as_path


def own_settings(function: Callable[..., Any], config: Config) -> Settings | None:
    """The settings that the recipe's function takes, if it takes any.

    Raises:
        ConfigError: for a wrong key, or for one that differs from the stored run's.
    """
    parameters = list(inspect.signature(function).parameters.values())
    kind = parameters[1].annotation if len(parameters) > 1 else None
    if isinstance(kind, str):  # Under `from __future__ import annotations`.
        kind = getattr(inspect.getmodule(function), kind, None)
    if not (inspect.isclass(kind) and issubclass(kind, Settings)):
        return None
    settings = validate_as(kind, config.recipe_args, "recipe_args.")
    if is_resume(config.run_dir):
        stored = recorded_config(as_path(config.run_dir)).recipe_args
        old = validate_as(kind, stored, "recipe_args.")
        changed = [key for key, value in settings if value != getattr(old, key)]
        if changed:
            lines = (
                f"recipe_args.{k}: {getattr(old, k)} -> {getattr(settings, k)}" for k in changed
            )
            raise refusal(config.run_dir, lines)
    return settings
