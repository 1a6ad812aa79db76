"""Finds the user's own code that a config names as `module:name`."""

import importlib
import importlib.util
import inspect
import os
import sys
from collections.abc import Mapping
from importlib.machinery import ModuleSpec, PathFinder
from typing import Any

from jaxtrain.errors import ConfigError, did_you_mean

_folders: list[str] = []


def search_working_folder() -> None:
    """Lets `module:name` find the user's files, and nothing else find them.

    With the folder on `sys.path` from the start, a downloaded model's `torch.py` would be run when
    a library tries whether PyTorch is there.
    """
    _folders[:] = [os.getcwd()]


def names_a_module(target: str) -> bool:
    """Whether `target` is written as `module:name`."""
    return ":" in target


def find_module(target: str) -> ModuleSpec | None:
    """Where the top package of `target` would come from. Imports nothing."""
    top = (target.rpartition(":")[0] or "jaxtrain").partition(".")[0]
    if top in sys.modules:
        return getattr(sys.modules[top], "__spec__", None) or ModuleSpec(top, None)
    spec = importlib.util.find_spec(top) if top.isidentifier() else None
    return spec or PathFinder.find_spec(top, _folders)


def check_module(target: str, key: str) -> None:
    """Raises a ConfigError if the top package of `target` does not exist. Imports nothing."""
    module_name = _split(target, key)[0]
    if find_module(target) is None:
        raise _no_module(target, key, module_name)


def import_target(target: str, key: str) -> Any:
    """What `module:name` names. A bare name is looked up in `jaxtrain`. `key` is for errors."""
    module_name, name = _split(target, key)
    if module_name != "jaxtrain" and not module_name.startswith("jaxtrain."):
        sys.path += [folder for folder in _folders if folder not in sys.path]
    try:
        module = importlib.import_module(module_name)
    except ModuleNotFoundError as error:
        if not f"{module_name}.".startswith(f"{error.name}."):
            raise  # The module exists, and one of its own imports failed.
        raise _no_module(target, key, module_name) from None
    if not callable(getattr(module, name, None)):
        # The user's file may be hidden by a standard module of the same name.
        origin = getattr(module, "__file__", None) or "built into Python"
        raise ConfigError(
            f"{key}: {module_name} has no {name}.{did_you_mean(name, dir(module))} "
            f"That module is {origin}."
        )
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


def _split(target: str, key: str) -> tuple[str, str]:
    module_name, _, name = target.rpartition(":")
    module_name = module_name or "jaxtrain"
    if not all(part.isidentifier() for part in module_name.split(".")):
        raise ConfigError(f"{key} is {target!r}. Write it as module:name, as Python imports it.")
    return module_name, name


def _no_module(target: str, key: str, module_name: str) -> ConfigError:
    return ConfigError(
        f"{key} is {target!r}, but there is no module {module_name} in the working directory "
        "or on PYTHONPATH."
    )
