"""Finds and loads the harness's tasks, by name or from YAML files."""

import logging
import random
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from lm_eval.defaults import DEFAULT_OTHER_SEED, DEFAULT_RANDOM_SEED
from lm_eval.tasks import TaskManager
from lm_eval.tasks._yaml_loader import load_yaml

from jaxtrain.errors import ConfigError, DataError, JaxtrainError, did_you_mean, one_line

logger = logging.getLogger(__name__)


def load_tasks(names: Sequence[str], shots: int | None, trust_code: bool) -> Mapping[str, Any]:
    """The `tasks` and `groups` of these names, seeded as the harness's own command seeds them."""
    random.seed(DEFAULT_RANDOM_SEED)
    np.random.seed(DEFAULT_OTHER_SEED)
    try:
        loaded = _manager(names, trust_code).load(list(names))
    except JaxtrainError:
        raise
    except Exception as error:  # A task is a program, and may raise anything.
        raise DataError(
            f"The harness cannot load {one_line(', '.join(names))}: {describe(error)}"
        ) from error
    for name, task in loaded["tasks"].items():
        if getattr(task, "UNSAFE_CODE", False) and not trust_code:
            raise _unsafe(name)
        own = task.get_config("num_fewshot")
        if shots and own == 0:
            logger.warning("--shots is not used for %s, which sets 0 itself.", one_line(name))
        task.set_config("num_fewshot", (own or 0) if shots is None or own == 0 else shots)
        task.set_fewshot_seed(DEFAULT_OTHER_SEED)
    return loaded


def describe(error: Exception) -> str:
    """An error of the harness or of a task, for a message."""
    return f"{type(error).__name__}: {one_line(str(error)):.500}"


def _manager(names: Sequence[str], trust_code: bool) -> TaskManager:
    """One that knows all of `names`. It imports none of a task's code."""
    files = {name: Path(name).expanduser() for name in names if name.endswith((".yaml", ".yml"))}
    for name, file in files.items():
        if not file.is_file():
            raise ConfigError(f"The task file {one_line(name)} does not exist.")
    groups = [file for file in files.values() if "group" in load_yaml(file, resolve_func=False)]
    # Listing the harness's own thousands of tasks takes seconds.
    manager = TaskManager(
        include_path=[file.parent for file in groups],
        include_defaults=bool(groups or set(names) - set(files)),
    )
    for name in names:
        if name not in files and name not in manager.task_index:
            raise ConfigError(
                f"The harness has no task {one_line(name)}.{did_you_mean(name, manager.all_tasks)} "
                "Give a name of its own, or the path of a .yaml file."
            )
        path = files.get(name) or manager.task_index[name].yaml_path
        if path and not trust_code and load_yaml(path, resolve_func=False).get("unsafe_code"):
            raise _unsafe(name)
    return manager


def _unsafe(name: str) -> ConfigError:
    return ConfigError(
        f"The task {one_line(name)} is marked as unsafe: it may run code that the model writes. "
        "To allow that, pass --trust-code, best in a sandbox."
    )
