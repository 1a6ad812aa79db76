"""Makes a config's paths absolute, so that a stored config means the same files from anywhere."""

import os
import re
from typing import Any

from jaxtrain.config.keys import walk
from jaxtrain.config.marks import Mark
from jaxtrain.config.schema import Config, Section
from jaxtrain.errors import ConfigError, one_line
from jaxtrain.storage.paths import as_path, is_remote

BUILTIN = "builtin:"
HUB = "hf://"
# What YAML makes of \n, \t and the like, and of \N, \L and \P.
_ESCAPED = re.compile(r"[\x00-\x1f\x85\u2028\u2029]")


def with_absolute_paths(config: Config, stored: Config | None) -> Config:
    """Raises a ConfigError for a path that cannot mean on this system what it was meant to.

    The paths of `stored` stay as they are: that run may have been trained on another system.
    """
    settled: list[Any] = [None]
    for _, field, value in walk(stored) if stored else ():
        if Mark.PATH in field.metadata or Mark.PATH_OR_HUB_NAME in field.metadata:
            settled.append(value)

    def absolute(key: str, path: Any) -> Any:
        if path in settled or (isinstance(path, str) and path.startswith(BUILTIN)):
            return path
        if isinstance(path, str) and path.startswith(HUB) and key.startswith("data.tasks."):
            return path
        if isinstance(path, list):
            return [absolute(key, item) for item in path]
        try:
            place = as_path(path)
        except ConfigError as error:
            raise ConfigError(f"{key}: {error}") from None
        if is_remote(place):
            return str(place)
        return os.path.abspath(os.path.expanduser(_native(key, path)))

    def settle(section: Any, prefix: str) -> Any:
        updates: dict[str, Any] = {}
        for name, value in section:
            key, marks = prefix + name, type(section).model_fields[name].metadata
            if isinstance(value, Section):
                updates[name] = settle(value, f"{key}.")
            elif key == "data.tasks":
                updates[name] = {
                    n: settle(task, f"{key}.{one_line(n)}.") for n, task in value.items()
                }
            elif Mark.PATH in marks:
                updates[name] = absolute(key, value)
            elif Mark.PATH_OR_HUB_NAME in marks and value:
                path = absolute(key, value)
                is_in_run = os.path.basename(parent := os.path.dirname(path)) == "checkpoints"
                is_there = is_remote(path) or os.path.exists(parent if is_in_run else path)
                updates[name] = path if is_there else value
        return section.model_copy(update=updates)

    return settle(config, "")


def _native(key: str, path: str) -> str:
    """`path` with this system's separators, unless something has the name as it is spelled."""
    if os.path.exists(path):
        return path
    if _ESCAPED.search(path):
        raise ConfigError(
            f"{key} is {path!r:.200}, which has a control character. In double quotes \\ starts "
            "an escape, such as \\n or \\t: write paths with /."
        )
    if os.name != "nt" and re.match(r"[A-Za-z]:[\\/]|\\\\", path):
        raise ConfigError(f"{key} is {path:.200}, a Windows path. Give its path on this machine.")
    return path.replace("\\", os.sep)
