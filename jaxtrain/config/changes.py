"""Compares a resumed run's config with the stored one."""

from collections.abc import Iterable
from typing import Any

from jaxtrain.config.keys import has_mark, walk
from jaxtrain.config.marks import Mark
from jaxtrain.config.schema import Config
from jaxtrain.errors import ConfigError, one_line


def compare(stored: Config, config: Config) -> list[str]:
    """The harmless changes, as `key: old -> new`.

    Data files and task weights are judged later, by their content and by the step.

    Raises:
        ConfigError: for changes that would make the run's past and future two different runs.
    """
    old, new = _values(stored), _values(config)
    changed = [key for key in old | new if old.get(key) != new.get(key) and key != "run_dir"]
    if "data.tasks" in changed:
        changed = [key for key in changed if not key.startswith("data.tasks.")]
    lines = {key: one_line(f"{key}: {old.get(key)} -> {new.get(key)}") for key in changed}
    refused = [key for key in changed if has_mark(key.split("."), Mark.FIXED)]
    # These two change which arrays the state holds.
    if (stored.train.ema_decay is None) != (config.train.ema_decay is None):
        refused.append("train.ema_decay")
    if config.optimizer.name == "sgd" and bool(stored.optimizer.momentum) != bool(
        config.optimizer.momentum
    ):
        refused.append("optimizer.momentum")
    if refused:
        raise refusal(config.run_dir, [lines[key] for key in refused])
    return list(lines.values())


def refusal(run_dir: str, reasons: Iterable[str]) -> ConfigError:
    """The error for a resume that would corrupt the run, with the way forward."""
    lines = map(one_line, reasons)
    return ConfigError(
        "\n  ".join([f"{run_dir} holds a run that cannot go on with these changes:", *lines])
        + "\nUndo them, or start a new run with run_dir=NEW. To start that from this run's "
        f"weights, add model.pretrained={run_dir}"
    )


def _values(config: Config) -> dict[str, Any]:
    values = {key: value for key, _, value in walk(config)}
    return values | {"data.tasks": list(config.data.tasks)}
