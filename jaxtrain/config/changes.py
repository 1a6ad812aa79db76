"""Compares a resumed run's config with the stored one."""

import fnmatch
from collections.abc import Iterable
from typing import Any

from jaxtrain.config.schema import Config
from jaxtrain.errors import ConfigError

_FIXED = (
    "recipe",
    "seed",
    "model.*",
    "diffusion.prediction",
    "diffusion.schedule",
    "tokenizer.kind",
    "tokenizer.vocab_size",
    "optimizer.name",
    "data.tasks",
    "data.val_fraction",
    "data.strategy",
    "data.temperature",
    "data.batch_size",
    "data.seq_len",
    "data.image_size",
    "data.channels",
    "data.stride",
    "data.pack",
    "data.shuffle",
    "data.drop_last",
)
_FREE = ("model.dropout", "model.attention", "model.remat", "model.scan_layers")


def compare(stored: Config, config: Config) -> list[str]:
    """The harmless changes, as `key: old -> new`.

    Data files and task weights are judged later, by their content and by the step.

    Raises:
        ConfigError: for changes that would make the run's past and future two different runs.
    """
    old, new = _flatten(stored), _flatten(config)
    changed = [key for key in old | new if old.get(key) != new.get(key) and key != "run_dir"]
    if "data.tasks" in changed:
        changed = [key for key in changed if not key.startswith("data.tasks.")]
    lines = {key: f"{key}: {old.get(key)} -> {new.get(key)}" for key in changed}
    refused = [key for key in changed if _is_fixed(key)]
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
    return ConfigError(
        "\n  ".join([f"{run_dir} holds a run that cannot go on with these changes:", *reasons])
        + "\nUndo them, or start a new run with run_dir=NEW. To start that from this run's "
        f"weights, add model.pretrained={run_dir}"
    )


def _is_fixed(key: str) -> bool:
    return key not in _FREE and any(fnmatch.fnmatchcase(key, pattern) for pattern in _FIXED)


def _flatten(config: Config) -> dict[str, Any]:
    flat: dict[str, Any] = {}

    def add(key: str, value: Any) -> None:
        if isinstance(value, dict) and not key.endswith(".weight"):
            for name, inner in value.items():
                add(f"{key}.{name}" if key else name, inner)
        else:
            flat[key] = value

    add("", config.model_dump())
    flat["data.tasks"] = list(config.data.tasks)
    return flat
