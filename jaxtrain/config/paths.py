"""Makes a config's paths absolute, so that a stored config means the same files from anywhere."""

import os
import re
from typing import Any

from jaxtrain.config.schema import Config
from jaxtrain.errors import ConfigError

BUILTIN = "builtin:"
_TASK_PATHS = ("path", "val_path", "unconditional")
PATH_KEYS = (*_TASK_PATHS, "run_dir", "pretrained")
# What YAML makes of \n, \t and the like, and of \N, \L and \P.
_ESCAPED = re.compile(r"[\x00-\x1f\x85\u2028\u2029]")


def with_absolute_paths(config: Config, stored: Config | None) -> Config:
    """Raises a ConfigError for a path that cannot mean on this system what it was meant to.

    The paths of `stored` stay as they are: that run may have been trained on another system.
    """
    settled: list[Any] = [None]
    if stored:
        settled += [getattr(task, k) for task in stored.data.tasks.values() for k in _TASK_PATHS]
        settled += [stored.tokenizer.path, stored.model.pretrained]

    def absolute(key: str, path: Any) -> Any:
        if path in settled or (isinstance(path, str) and path.startswith(BUILTIN)):
            return path
        if isinstance(path, list):
            return [absolute(key, item) for item in path]
        return os.path.abspath(os.path.expanduser(_native(key, path)))

    tasks = {
        name: task.model_copy(
            update={k: absolute(f"data.tasks.{name}.{k}", getattr(task, k)) for k in _TASK_PATHS}
        )
        for name, task in config.data.tasks.items()
    }
    # Unless it is a folder here, this is the name of a model on the hub.
    pretrained = absolute("model.pretrained", config.model.pretrained)
    config = config.changed(
        data={"tasks": tasks},
        tokenizer={"path": absolute("tokenizer.path", config.tokenizer.path)},
        model={"pretrained": pretrained} if pretrained and os.path.exists(pretrained) else {},
    )
    return config.model_copy(update={"run_dir": absolute("run_dir", config.run_dir)})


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
