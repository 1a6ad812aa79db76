"""Compares a resumed run's config with the stored one."""

import filecmp
import hashlib
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from jaxtrain.config.keys import has_mark, walk
from jaxtrain.config.marks import Mark
from jaxtrain.config.schema import Config
from jaxtrain.errors import ConfigError, one_line
from jaxtrain.storage.paths import as_path

SOURCE_SAMPLE = "pretrained.sha256"
"""In a run: the `folder_sample` of its `model.pretrained`."""


def compare(stored: Config, config: Config) -> list[str]:
    """The harmless changes, as `key: old -> new`.

    Data files and task weights are judged later, by their content and by the step.

    Raises:
        ConfigError: for changes that would make the run's past and future two different runs.
    """
    if reasons := refused(stored, config):
        raise refusal(config.run_dir, reasons)
    return list(by_key(stored, config).values())


def by_key(stored: Config, config: Config) -> dict[str, str]:
    """Every change as `key: old -> new`, under its key."""
    old, new = _values(stored), _values(config)
    changed = [key for key in old | new if old.get(key) != new.get(key) and key != "run_dir"]
    if "data.tasks" in changed:
        changed = [key for key in changed if not key.startswith("data.tasks.")]
    return {key: one_line(f"{key}: {old.get(key)} -> {new.get(key)}") for key in changed}


def refused(stored: Config, config: Config) -> list[str]:
    """The changes that a stored run cannot take."""
    lines = by_key(stored, config)
    keys = [key for key in lines if has_mark(key.split("."), Mark.FIXED)]
    # These two change which arrays the state holds.
    if (stored.train.ema_decay is None) != (config.train.ema_decay is None):
        keys.append("train.ema_decay")
    if config.optimizer.name == "sgd" and bool(stored.optimizer.momentum) != bool(
        config.optimizer.momentum
    ):
        keys.append("optimizer.momentum")
    return [lines[key] for key in keys if key in lines]


def is_path(key: str) -> bool:
    """Whether `key` holds a path or a hub name."""
    return any(has_mark(key.split("."), mark) for mark in (Mark.PATH, Mark.PATH_OR_HUB_NAME))


def with_same_source(stored: Config, config: Config) -> Config:
    """`config` with the stored `model.pretrained`, if it names that folder moved, copied or gone.

    A resume never reads it, so it need not be where it was.
    """
    old, new = stored.model.pretrained, config.model.pretrained
    if not old or not new or old == new or not os.path.isabs(old):
        return config
    if os.path.isdir(old) and os.path.isdir(new):
        names = [entry.name for entry in os.scandir(old) if entry.is_file()]
        is_same = bool(names) and filecmp.cmpfiles(old, new, names)[0] == names
    elif os.path.isdir(new) and (file := as_path(stored.run_dir) / SOURCE_SAMPLE).exists():
        is_same = file.read_bytes().strip() == folder_sample(new).encode()
    elif os.path.isabs(new):
        is_same = Path(old).name == Path(new).name
    else:
        names = [name for name in Path(new).parts if name != ".."]
        is_same = list(Path(old).parts[-len(names) :]) == names
    return config.changed(model={"pretrained": old}) if is_same else config


def folder_sample(name: str | None) -> str:
    """A hash of stretches from all over the files of a local folder; "" for anything else."""
    if not (name and os.path.isabs(name) and os.path.isdir(name)):
        return ""
    sample = hashlib.sha256()
    for path in sorted(Path(name).glob("[!.]*")):
        if not (path.is_file() and os.access(path, os.R_OK)):
            continue
        with path.open("rb") as file:
            size = path.stat().st_size
            for start in range(0, size, max(size // 256, 4096)):
                file.seek(start)
                sample.update(file.read(4096))
    return sample.hexdigest()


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
