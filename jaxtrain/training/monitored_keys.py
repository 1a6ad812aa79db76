"""Finds a mistyped `monitor` before training, rather than hours into it."""

import difflib
import logging
import re
from typing import TYPE_CHECKING

from jaxtrain.errors import ConfigError, did_you_mean
from jaxtrain.training.callbacks.functions import FunctionCallback
from jaxtrain.training.callbacks.monitor import Monitor

if TYPE_CHECKING:
    from jaxtrain.training.trainer import Trainer

logger = logging.getLogger(__name__)

_SCORES = {"accuracy", "acc", "match", "f1", "auc", "precision", "recall", "bleu", "rouge"}


def default_key(trainer: "Trainer") -> str:
    """What a `Monitor` follows when it is given no key."""
    return "val/loss" if trainer.evaluator else "train/epoch_loss"


def check_monitors(trainer: "Trainer") -> None:
    """Raises a ConfigError for a monitored key that nothing will log."""
    monitors = trainer.callbacks.of_type(Monitor)
    usual = default_key(trainer)
    if not (wanted := [monitor for monitor in monitors if monitor.monitor != usual]):
        return
    keys = _logged_keys(trainer)
    # A host-side metric may give several figures, whose names only `compute` knows.
    families = tuple(f"val/{name}/" for name in getattr(trainer.evaluator, "metrics", ()))
    has_own = any(
        not type(c).__module__.startswith("jaxtrain.training") or isinstance(c, FunctionCallback)
        for c in trainer.callbacks
    )
    for monitor in wanted:
        key = str(monitor.monitor)
        if monitor.mode == "min" and _is_score(key):
            logger.warning(
                "%s takes the lowest %s as the best. If higher is better, set its mode to max.",
                type(monitor).__name__,
                key,
            )
        if key in keys or key.startswith(families):
            continue
        problem = f"{type(monitor).__name__} monitors {key!r}, which this run does not log."
        is_near = difflib.get_close_matches(key, keys, cutoff=0.8) or f"train/{key}" in keys
        if has_own and not is_near and key != "val/loss":
            logger.warning("%s If a callback of yours does, list it in its `logs`.", problem)
            continue
        if key.startswith("val/") and not trainer.evaluator:
            problem += " It has no validation data."
        raise ConfigError(f"{problem}{did_you_mean(key, keys)} The choices: {', '.join(keys)}.")


def _is_score(key: str) -> bool:
    """Whether the figure's name, leaving out any task's, ends like one that should rise."""
    name = key.split("/")[:2][-1]
    return re.split(r"[\W_]", name.lower())[-1] in _SCORES


def _logged_keys(trainer: "Trainer") -> list[str]:
    def by_task(prefix: str, names: list[str], tasks: list[str]) -> list[str]:
        suffixes = ["", *(f"/{task}" for task in tasks)]
        return [f"{prefix}/{name}{suffix}" for name in ["loss", *names] for suffix in suffixes]

    names = trainer.train_step.metric_names(trainer.state, trainer.loader.batch(trainer.step))
    keys = by_task("train", names, trainer.loader.task_names)
    keys += ["train/epoch_loss", "train/grad_norm", "train/lr"]
    if evaluator := trainer.evaluator:
        keys += by_task("val", evaluator.metric_names(trainer.state), evaluator.task_names())
        keys += [f"val/{name}" for name in evaluator.metrics]
        keys += ["val/perplexity"] if trainer.perplexity else []
    return keys + [key for callback in trainer.callbacks for key in callback.logs]
